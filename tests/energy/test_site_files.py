import os

import pytest

from chargefed.planning.input_directory import list_input_files, read_input_files
from chargefed.planning.site_files import load_site_directory, read_site, read_sites
from chargefed.runtime.errors import InputError
from tests.energy.factories import MIDNIGHT, ZONE


def write_site_file(path, grid_limit_kw, *, modified_at=MIDNIGHT, extra=""):
    path.write_text(f'timezone = "{ZONE}"\ngrid_limit_kw = {grid_limit_kw}\n{extra}')
    os.utime(path, (modified_at, modified_at))


def test_invalid_file_is_reported_without_affecting_other_sites(tmp_path):
    write_site_file(tmp_path / "depot.TOML", 10)
    for name in ("mall.toml", ".hidden.toml", "~lock.toml", "download.toml.part", "notes.txt"):
        write_site_file(tmp_path / name, -1)
    directory = load_site_directory(tmp_path)
    (error,) = directory.errors
    assert list(directory.site_files) == ["depot"]
    assert "mall.toml" in str(error)
    with pytest.raises(InputError, match=r"mall\.toml"):
        read_sites(tmp_path, ["depot"])


def test_newest_of_two_files_for_one_site_is_loaded_and_the_other_reported(tmp_path):
    write_site_file(tmp_path / "depot.toml", 10)
    write_site_file(tmp_path / "new.toml", 20, modified_at=MIDNIGHT + 1, extra='name = "depot"')
    assert load_site_directory(tmp_path).site_files["depot"].site.grid_limit_kw == 20
    with pytest.raises(InputError, match=r"depot\.toml is a second site file for depot"):
        read_sites(tmp_path, ["depot"])


def test_only_changed_files_are_parsed_again(tmp_path):
    for name in ("depot", "mall", "deleted"):
        write_site_file(tmp_path / f"{name}.toml", 10)
    previous = load_site_directory(tmp_path)
    write_site_file(tmp_path / "mall.toml", 20, modified_at=MIDNIGHT + 1)
    (tmp_path / "deleted.toml").unlink()
    site_files = load_site_directory(tmp_path, previous).site_files
    assert site_files.keys() == {"depot", "mall"}
    assert site_files["depot"].site is previous.site_files["depot"].site
    assert site_files["mall"].site.grid_limit_kw == 20


def test_invalid_file_keeps_the_site_that_it_named_last(tmp_path):
    write_site_file(tmp_path / "new.toml", 10, extra='name = "depot"')
    previous = load_site_directory(tmp_path)
    write_site_file(tmp_path / "new.toml", -10, extra='name = "depot"')
    assert list(load_site_directory(tmp_path, previous).errors_by_site) == ["depot"]


def test_file_that_failed_on_permissions_is_read_again(tmp_path):
    write_site_file(tmp_path / "depot.toml", 10)

    def deny_access(path):
        raise PermissionError(13, "Permission denied", str(path))

    files = list_input_files(tmp_path)
    denied = read_input_files(files, deny_access)
    assert "Permission denied" in str(denied.errors[files[0]])
    assert read_input_files(files, read_site, denied).contents[files[0]].grid_limit_kw == 10

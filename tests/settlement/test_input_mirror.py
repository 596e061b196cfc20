import os
import random
import shutil

import pytest

from csp_server.data_sources import input_mirror
from csp_server.data_sources.input_mirror import sync_input_files
from csp_server.storage.input_files import input_files


def write_file(directory, path, text, modified_s):
    target = directory / path
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text)
    os.utime(target, (modified_s, modified_s))


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_text()
        for name in input_mirror.MIRRORED_DIRECTORIES
        for path in (directory / name).rglob("*")
        if path.is_file()
    }


@pytest.fixture
def standby(tmp_path):
    (tmp_path / "standby").mkdir()
    return tmp_path / "standby"


def test_files_and_their_times_reach_a_standby(backend_provider, standby):
    files = {"sites/depot.toml": "a", "sites/mall/roof.toml": "b", "prices/ä b.csv": "c"}
    for path, text in (files | {"prices/next.csv.part": "d"}).items():
        write_file(backend_provider.directory, path, text, 1000)

    for directory in (backend_provider.directory, standby):
        assert sync_input_files(directory, backend_provider.database).problems == {}

    assert read_files(standby) == files
    assert (standby / "prices/ä b.csv").stat().st_mtime == 1000


@pytest.mark.parametrize("seed", range(3))
def test_edits_and_deletions_on_either_side_reach_the_other(provider, standby, seed):
    rng, directories, expected = random.Random(seed), [provider.directory, standby], {}
    for step in range(40):
        rng.shuffle(directories)
        path = f"meter/{rng.randrange(3)}.csv"
        if path in expected and rng.random() < 0.4:
            (directories[0] / path).unlink()
            del expected[path]
        else:
            expected[path] = str(rng.randrange(3))
            # A copied file can be older than the one that it replaces.
            write_file(directories[0], path, expected[path], 1000 * rng.randrange(9) + step)

        for directory in directories:
            sync_input_files(directory, provider.database)

        assert [read_files(directory) for directory in directories] == [expected, expected]


def test_the_newer_of_two_concurrent_edits_holds(provider, standby):
    for round_number, texts in enumerate((["same", "same"], ["older", "newer"])):
        for index, directory in enumerate((provider.directory, standby)):
            write_file(directory, "sites/a.toml", texts[index], 1000 * round_number + index + 1)
        for directory in (standby, provider.directory, standby):
            sync_input_files(directory, provider.database)

    assert read_files(provider.directory) == read_files(standby) == {"sites/a.toml": "newer"}


def test_neither_a_restored_database_nor_an_empty_directory_deletes_a_file(provider, standby):
    write_file(provider.directory, "sites/a.toml", "a", 1000)
    sync_input_files(provider.directory, provider.database)
    with provider.database.begin_write() as db:
        db.execute(input_files.delete())

    for directory in (provider.directory, standby):
        sync_input_files(directory, provider.database)
    shutil.rmtree(standby)
    standby.mkdir()
    for directory in (standby, provider.directory):
        sync_input_files(directory, provider.database)

    assert read_files(provider.directory) == read_files(standby) == {"sites/a.toml": "a"}


def test_an_oversized_file_is_reported_and_kept(provider, monkeypatch):
    monkeypatch.setattr(input_mirror, "MAX_FILE_BYTES", 3)
    write_file(provider.directory, "meter/large.csv", "1234", 1000)
    write_file(provider.directory, "meter/small.csv", "123", 1000)

    result = sync_input_files(provider.directory, provider.database)

    assert (list(result.files), list(result.problems)) == (["meter/small.csv"], ["meter/large.csv"])
    assert len(read_files(provider.directory)) == 2

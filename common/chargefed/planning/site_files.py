"""Loading one site file, or a directory of `SITE.toml` files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from chargefed.planning.input_directory import (
    FileVersion,
    ReadResults,
    list_input_files,
    read_input_files,
)
from chargefed.planning.site import Site
from chargefed.runtime.errors import InputError
from chargefed.runtime.files import read_toml
from chargefed.runtime.identifiers import SiteId

MAX_SITE_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class SiteFile:
    site: Site
    file: FileVersion


@dataclass(frozen=True)
class SiteDirectory:
    site_files: dict[SiteId, SiteFile]
    errors: list[InputError]  # one for each invalid or duplicate file
    read_results: ReadResults[Site]
    site_id_by_path: dict[Path, SiteId]  # an invalid file keeps the `name` that it had last

    @property
    def errors_by_site(self) -> dict[SiteId, str]:
        """The error of each site that has only an invalid file."""
        return {
            site_id: str(error)
            for file, error in self.read_results.errors.items()
            if (site_id := self.site_id_by_path[file.path]) not in self.site_files
        }


def read_site(path: Path) -> Site:
    if (size := path.stat().st_size) > MAX_SITE_FILE_BYTES:
        raise InputError(f"{path} has {size:,} bytes, but the limit for a site file is 1 MiB")
    return read_toml(path, Site)


def load_site_directory(directory: Path, previous: SiteDirectory | None = None) -> SiteDirectory:
    """Load each site's newest valid file. Files unchanged since `previous` are not read again."""
    files = [file for file in list_input_files(directory) if file.path.suffix.lower() == ".toml"]
    results = read_input_files(files, read_site, previous.read_results if previous else None)
    site_files: dict[SiteId, SiteFile] = {}
    errors = list(results.errors.values())
    known_ids = previous.site_id_by_path if previous else {}
    site_ids = {f.path: known_ids.get(f.path, SiteId(f.path.stem)) for f in results.errors}
    for file, site in results.contents.items():
        site_id = site_ids[file.path] = SiteId(site.name or file.path.stem)
        if newer := site_files.get(site_id):
            errors.append(
                InputError(
                    f"{file.path} is a second site file for {site_id}, besides the newer "
                    f"{newer.file.path.name}; keep one"
                )
            )
        else:
            site_files[site_id] = SiteFile(site, file)
    return SiteDirectory(site_files, errors, results, site_ids)


def read_sites(path: Path, site_ids: Sequence[SiteId]) -> dict[SiteId, Site]:
    """Return the settings of each of `site_ids` that has any, or raise the first file's error.

    If `path` is a single file without `name`, it applies to all of `site_ids`.
    """
    if path.is_dir():
        directory = load_site_directory(path)
        if directory.errors:
            raise directory.errors[0]
        sites = {site_id: entry.site for site_id, entry in directory.site_files.items()}
    elif (site := read_site(path)).name:
        sites = {SiteId(site.name): site}
    else:
        return dict.fromkeys(site_ids, site)
    if not (matched := {site_id: sites[site_id] for site_id in site_ids if site_id in sites}):
        raise InputError(
            f"{path} describes {_format_names(sorted(sites)) or 'no site'}, but the data has "
            f"{_format_names(site_ids)}; name each site file after its site, or set its `name`"
        )
    return matched


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(name[:60] for name in names[:5]) + (", ..." if len(names) > 5 else "")

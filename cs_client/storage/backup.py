"""A station's backup: a ZIP file of its directory, with a versioned list of SHA-256 checksums."""

import hashlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, is_zipfile

from pydantic import BaseModel

from chargefed.runtime.errors import InputError
from chargefed.runtime.files import sync_to_disk, write_atomically
from chargefed.runtime.formats import migrate_format

FORMAT_VERSION = 1
INDEX_NAME = "station-backup.json"
MAX_MEMBER_BYTES, MAX_TOTAL_BYTES = 2 << 30, 32 << 30


class _Index(BaseModel):
    format: int = FORMAT_VERSION
    checksums: dict[str, str] = {}  # relative path -> SHA-256


def write_backup(directory: Path, output_file: Path, excluded: Collection[Path]) -> int:
    """Archive `directory` without the `excluded` paths, and return the number of files."""
    if output_file.resolve().is_relative_to(directory.resolve()):
        raise InputError(f"{output_file} is inside {directory}; write the backup somewhere else")
    if output_file.exists() and not _is_backup(output_file):
        raise InputError(f"{output_file} exists and is not a station's backup; use another name")
    output_file.parent.mkdir(parents=True, exist_ok=True)
    index = _Index()
    # The temporary file has mode 0600, which the backup needs for the station's keys.
    with tempfile.NamedTemporaryFile(
        dir=output_file.parent, prefix=".", delete_on_close=False
    ) as file:
        with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
            for path in _list_files(directory, excluded):
                try:
                    content = path.read_bytes()
                except FileNotFoundError:
                    continue  # The running station has deleted it since the listing.
                name = path.relative_to(directory).as_posix()
                archive.writestr(name, content)
                index.checksums[name] = hashlib.sha256(content).hexdigest()
            archive.writestr(INDEX_NAME, index.model_dump_json())
        file.flush()
        os.fsync(file.fileno())
        shutil.move(file.name, output_file)
    sync_to_disk(output_file.parent)
    return len(index.checksums)


def extract_backup(backup_file: Path, directory: Path) -> None:
    """Verify every file of `backup_file`, and write it below `directory`."""
    try:
        with backup_file.open("rb") as file, ZipFile(file) as archive:
            sizes = [member.file_size for member in archive.infolist()]
            if not sizes or min(member.header_offset for member in archive.infolist()) < 0:
                raise BadZipFile(backup_file)
            if max(sizes) > MAX_MEMBER_BYTES or sum(sizes) > MAX_TOTAL_BYTES:
                raise InputError(f"{backup_file} exceeds 2 GiB per file or 32 GiB in total")
            index = _Index.model_validate_json(archive.read(INDEX_NAME))
            migrate_format(str(backup_file), index, index.format, FORMAT_VERSION)
            for name, checksum in index.checksums.items():
                path, content = directory / name, archive.read(name)
                is_inside = path.resolve().is_relative_to(directory.resolve())
                if not is_inside or hashlib.sha256(content).hexdigest() != checksum:
                    raise BadZipFile(name)
                write_atomically(path, content, secret=True)
    except (BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError) as error:
        raise InputError(f"{backup_file} is damaged, or is not a station's backup") from error


def _is_backup(path: Path) -> bool:
    if not is_zipfile(path):
        return False
    with ZipFile(path) as archive:
        return INDEX_NAME in archive.namelist()


def _list_files(directory: Path, excluded: Collection[Path]) -> Iterator[Path]:
    """Hidden files are the temporary files of atomic writes."""
    for path in sorted(directory.iterdir()):
        if path in excluded or path.name.startswith(".") or path.suffix == ".lock":
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _list_files(path, excluded)

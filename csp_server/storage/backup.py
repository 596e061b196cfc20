"""Backups: one ZIP archive with the provider's directory and a snapshot of its database.

The snapshot is always an SQLite file, so a backup restores to either backend, and the ordinary
schema migrations upgrade an old one.
"""

import errno
import hashlib
import os
import shutil
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import tomlkit
from pydantic import AwareDatetime, Field, TypeAdapter, ValidationError

from chargefed.runtime.documents import Document
from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.runtime.files import sync_to_disk, write_atomically
from chargefed.runtime.staging import stage_directory
from csp_server.paths import DATABASE_FILE, MASTER_KEY_FILE, SECRETS_FILE, SETTINGS_FILE
from csp_server.storage import history, recovery
from csp_server.storage.copying import copy_tables
from csp_server.storage.database import Database

# Archive entry names. The manifest's `format` is the version of the whole archive.
MANIFEST_ENTRY = "backup.json"
INDEX_ENTRY = "files.json"
TABLES_ENTRY = "tables.db"
DIRECTORY_ENTRY = "folder"

DATABASE_FILES = [DATABASE_FILE + suffix for suffix in ("", "-wal", "-shm", "-journal")]
EXCLUDED_NAMES = {*DATABASE_FILES, "run.lock", "lost+found", MASTER_KEY_FILE}
MAX_INDEX_BYTES = 256 << 20  # about four million files

# Raised while reading a corrupt archive.
_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    UnicodeDecodeError,
    KeyError,
    ValidationError,
)

# Relative path to mtime in nanoseconds. The mtime decides which price file takes precedence.
_INDEX_SCHEMA = TypeAdapter(dict[str, Annotated[int, Field(gt=-(2**63), lt=2**63)]])


class Manifest(Document):
    taken_at: AwareDatetime = Field(alias="taken_at")
    round_number: int = Field(alias="round")
    file_count: int = Field(alias="files")


def create_backup(
    directory: Path, database: Database, output_path: Path, *, now: float
) -> Manifest:
    """Write a backup to `output_path` atomically. The provider may be running."""
    if output_path.resolve().is_relative_to(directory.resolve()):
        raise InputError(
            f"--out must be outside {directory}, or each backup would include the previous ones"
        )
    if os.path.lexists(output_path):
        raise InputError(f"{output_path} already exists; a backup never overwrites a file")
    output_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _create_staging_directory(output_path.parent) as staging:
        snapshot_path, archive_path = staging / TABLES_ENTRY, staging / "zip"
        with closing(Database(snapshot_path, temporary=True)) as snapshot:
            round_number = _copy_and_verify_database(database, snapshot)
        with zipfile.ZipFile(
            archive_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
        ) as archive:
            archive.write(snapshot_path, TABLES_ENTRY)
            index = dict(_archive_directory(archive, directory))
            archive.writestr(INDEX_ENTRY, _INDEX_SCHEMA.dump_json(index))
            taken_at = datetime.fromtimestamp(int(now), UTC)
            manifest = Manifest(taken_at=taken_at, round=round_number, files=len(index))
            archive.writestr(MANIFEST_ENTRY, manifest.model_dump_json())
        _install_file(archive_path, output_path)
    return manifest


def restore_backup(backup_path: Path, directory: Path, database_url: str | None) -> Manifest:
    """Restore into `directory`, on SQLite if `database_url` is None."""
    with backup_path.open("rb") as stream, stage_directory(directory, SECRETS_FILE) as staged:
        _require_absent(directory, [SECRETS_FILE, *DATABASE_FILES])
        try:
            with zipfile.ZipFile(stream) as archive:
                manifest = _extract_archive(archive, staged.path, backup_path)
        except (*_ARCHIVE_ERRORS, OSError) as error:
            # An invalid offset in the archive makes seek() fail with EINVAL.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise InputError(f"{backup_path} is damaged, or is not a Chargefed backup") from error
        (staged.path / DIRECTORY_ENTRY).rename(staged.content)
        staged.require_no_conflict()
        settings_path = staged.content / SETTINGS_FILE
        write_atomically(
            settings_path, _replace_database_url(settings_path, database_url), secret=True
        )
        _restore_database(
            staged.path / TABLES_ENTRY, database_url or staged.content / DATABASE_FILE
        )
        staged.install()
    return manifest


def _restore_database(snapshot_path: Path, location: str | Path) -> None:
    with snapshot_path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    with (
        closing(Database(snapshot_path, temporary=True)) as source,
        closing(Database(location, temporary=True)) as target,
    ):
        source.ensure_current_schema()
        with target.begin_read() as db:
            if recovery.is_unused_restore(db, digest):
                return  # An earlier attempt was killed between its commit and its files.
        target.require_empty()
        with source.begin_write() as db:
            recovery.begin_recovery(db, digest)
        _copy_and_verify_database(source, target)


def _copy_and_verify_database(source: Database, target: Database) -> int:
    """Copy all tables, verify the blobs' checksums before the commit, and return the round."""
    with target.begin_write() as db:
        copy_tables(source, db)
        history.read_blob(db, "reference")
        return history.read_state(db).round


def _is_excluded(name: str) -> bool:
    """Dotfiles are temporary files of atomic writes, or internals of a mounted volume."""
    return name.startswith(".") or name in EXCLUDED_NAMES


def _iterate_files(directory: Path) -> Iterator[Path]:
    """Follow symlinks, except those that point to an ancestor of `directory`."""
    for path in sorted(directory.iterdir()):
        if _is_excluded(path.name):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not directory.resolve().is_relative_to(path.resolve()):
            yield from _iterate_files(path)


def _archive_directory(archive: zipfile.ZipFile, directory: Path) -> Iterator[tuple[str, int]]:
    """Add each file to `archive`, and yield its relative path and mtime in nanoseconds."""
    for path in _iterate_files(directory):
        name = path.relative_to(directory).as_posix()
        try:
            mtime_ns = path.stat().st_mtime_ns
            if name == SETTINGS_FILE:
                # Without `database_url`, a restored provider cannot connect to the live database.
                archive.writestr(f"{DIRECTORY_ENTRY}/{name}", _replace_database_url(path, None))
            else:
                archive.write(path, f"{DIRECTORY_ENTRY}/{name}")
        except FileNotFoundError:
            continue  # The running provider deletes old plans concurrently.
        except UnicodeEncodeError as error:
            raise InputError(f"rename {os.fsencode(path)!r}, whose name is not UTF-8") from error
        yield name, mtime_ns


def _extract_archive(archive: zipfile.ZipFile, staging: Path, backup_path: Path) -> Manifest:
    """Extract into `staging`, and return the manifest."""
    required_bytes = sum(entry.file_size for entry in archive.infolist())
    if required_bytes > (free_bytes := shutil.disk_usage(staging).free):
        raise ChargefedError(
            f"{backup_path} requires {required_bytes:,} bytes of disk space, "
            f"but only {free_bytes:,} are free"
        )
    try:
        manifest = Manifest.load(Path(archive.extract(MANIFEST_ENTRY, staging)))
    except ChargefedError as error:
        message = str(error).replace(str(staging / MANIFEST_ENTRY), str(backup_path))
        raise type(error)(message) from error
    with archive.open(INDEX_ENTRY) as index_file:
        index = _INDEX_SCHEMA.validate_json(index_file.read(MAX_INDEX_BYTES))
    if not {SETTINGS_FILE, SECRETS_FILE} <= index.keys() or any(
        not part or _is_excluded(part) for name in index for part in name.split("/")
    ):
        raise zipfile.BadZipFile
    archive.extract(TABLES_ENTRY, staging)
    for name, mtime_ns in index.items():
        os.utime(archive.extract(f"{DIRECTORY_ENTRY}/{name}", staging), ns=(mtime_ns, mtime_ns))
    return manifest


def _replace_database_url(settings_path: Path, database_url: str | None) -> str:
    """Return the settings file's text with `database_url` replaced, or removed if it is None."""
    try:
        document = tomlkit.parse(settings_path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{SETTINGS_FILE} is not valid TOML in UTF-8: {error}") from error
    document.pop("database_url", None)
    if database_url:
        document["database_url"] = database_url
    return document.as_string()


def _require_absent(directory: Path, names: Collection[str]) -> None:
    for name in names:
        if os.path.lexists(directory / name):
            raise InputError(f"{directory / name} already exists; restore into a new directory")


@contextmanager
def _create_staging_directory(parent: Path) -> Iterator[Path]:
    """Create a private temporary directory on the file system of `parent`, for atomic renames."""
    with TemporaryDirectory(prefix=".chargefed-", dir=parent) as name:
        yield Path(name)


def _install_file(staged_path: Path, target_path: Path) -> None:
    staged_path.chmod(0o600)
    sync_to_disk(staged_path)
    target_path.touch(0o600, exist_ok=False)  # Exclusive creation, because a rename overwrites.
    staged_path.replace(target_path)
    sync_to_disk(target_path.parent)

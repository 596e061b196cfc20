"""Two-way synchronisation of the operator's input files with the database.

Each provider's directory records, in `STATE_FILE`, the version of each file at its last
synchronisation. A file that has changed since is stored in the database, and otherwise the
database's version is written to the directory. If both have changed, the newer one holds.
"""

import hashlib
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from chargefed.planning.input_directory import FileVersion, list_input_files
from chargefed.runtime.files import write_atomically
from csp_server.storage import input_files
from csp_server.storage.database import Database
from csp_server.storage.input_files import StoredFile

MIRRORED_DIRECTORIES = ("sites", "prices", "weather", "meter", "imbalance", "positions")
MAX_FILE_BYTES = 64 << 20
MAX_DEPTH = 3
MAX_TRANSACTION_BYTES = 8 << 20
# Dotfiles are not part of a backup. The name carries the format version.
STATE_FILE, LOCK_FILE = ".inputs.v1.json", ".inputs.lock"


class LocalFile(NamedTuple):
    digest: str
    modified_ns: int
    size: int


@dataclass
class MirrorResult:
    files: dict[str, LocalFile] = field(default_factory=dict)  # equal to the database's copy
    problems: dict[str, str] = field(default_factory=dict)  # by path


# None records that the file was deleted.
type _State = dict[str, LocalFile | None]
_STATE_SCHEMA: TypeAdapter[_State] = TypeAdapter(_State)


@contextmanager
def lock_inputs(directory: Path) -> Iterator[None]:
    """Exclude other threads and processes from synchronising or importing in `directory`."""
    with FileLock(directory / LOCK_FILE, is_singleton=True, mode=0o600):
        yield


def sync_input_files(
    directory: Path, database: Database, subdirectories: Collection[str] = MIRRORED_DIRECTORIES
) -> MirrorResult:
    with lock_inputs(directory):
        previous_state = _load_state(directory)
        with database.begin_read() as db:
            stored_files = input_files.list_stored_files(db, subdirectories)
        synchronizer = _Synchronizer(directory, database, dict(previous_state))
        local_files = {
            path: version
            for name in subdirectories
            for path, version in _iterate_files(directory / name, name, MAX_DEPTH)
        }
        for path in sorted(local_files.keys() | stored_files.keys()):
            try:
                synchronizer.sync_file(path, local_files.get(path), stored_files.get(path))
            except OSError as error:
                synchronizer.result.problems[path] = f"{path}: {error.strerror or error}"
        synchronizer.flush_uploads()
        if synchronizer.state != previous_state:
            content = _STATE_SCHEMA.dump_json(synchronizer.state)
            write_atomically(directory / STATE_FILE, content, secret=True)
        return synchronizer.result


def delete_input_file(directory: Path, database: Database, path: str) -> None:
    """Delete `path` here, and at every other provider on its next synchronisation."""
    with lock_inputs(directory):
        (directory / path).unlink(missing_ok=True)
        sync_input_files(directory, database, [path.partition("/")[0]])


class _Synchronizer:
    def __init__(self, directory: Path, database: Database, state: _State) -> None:
        self.state, self.result = state, MirrorResult()
        self._directory, self._database = directory, database
        self._uploads: list[tuple[str, LocalFile, bytes]] = []
        self._upload_bytes = 0

    def sync_file(self, path: str, version: FileVersion | None, stored: StoredFile | None) -> None:
        last = self.state.get(path)
        if version is None:
            if stored:
                self._sync_absent_file(path, last, stored)
            return
        local, content = last, None
        if not local or (local.modified_ns, local.size) != (version.modified_ns, version.size):
            local, content = _read_file(version)
        if stored is None or self._is_local_newer(path, local, stored):
            if content is None:
                local, content = _read_file(version)
            self._queue_upload(path, local, content)
        elif stored.is_deleted:
            version.path.unlink()
            self.state[path] = None
        elif stored.digest == local.digest:
            self.state[path] = self.result.files[path] = local
        else:
            self._download(path)

    def flush_uploads(self) -> None:
        if self._uploads:
            with self._database.begin_write() as db:
                for path, local, content in self._uploads:
                    input_files.add_stored_file(db, path, local.digest, local.modified_ns, content)
        for path, local, _ in self._uploads:
            self.state[path] = self.result.files[path] = local
        self._uploads, self._upload_bytes = [], 0

    def _sync_absent_file(self, path: str, last: LocalFile | None, stored: StoredFile) -> None:
        if not stored.is_deleted:
            if last is None or last.digest != stored.digest:
                self._download(path)
                return
            # Raises PermissionError if the file is only hidden by an unreadable directory.
            with suppress(FileNotFoundError, NotADirectoryError):
                (self._directory / path).stat()
                return
            with self._database.begin_write() as db:
                input_files.mark_file_deleted(db, path)
        self.state[path] = None

    def _is_local_newer(self, path: str, local: LocalFile, stored: StoredFile) -> bool:
        if path in self.state:
            last = self.state[path]
            if last == local:
                return False
            if stored.is_deleted or (last and last.digest == stored.digest):
                return True
        elif stored.is_deleted and local.digest != stored.digest:
            return True
        return local.modified_ns > stored.modified_ns

    def _queue_upload(self, path: str, local: LocalFile, content: bytes) -> None:
        self._uploads.append((path, local, content))
        self._upload_bytes += len(content)
        if self._upload_bytes > MAX_TRANSACTION_BYTES:
            self.flush_uploads()

    def _download(self, path: str) -> None:
        if any(part.startswith(".") for part in PurePosixPath(path).parts):
            raise OSError("the stored path is outside the input directories")
        with self._database.begin_read() as db:
            row = input_files.read_stored_file(db, path)
        if row.content is None:
            return  # It was deleted after the listing, which the next synchronisation handles.
        target = self._directory / path
        write_atomically(target, row.content)
        # The modification time decides which of two price files takes precedence.
        os.utime(target, ns=(row.modified_ns, row.modified_ns))
        local = LocalFile(row.digest, target.stat().st_mtime_ns, len(row.content))
        self.state[path] = self.result.files[path] = local


def _iterate_files(directory: Path, prefix: str, depth: int) -> Iterator[tuple[str, FileVersion]]:
    for version in list_input_files(directory):
        if version.path.name.isprintable():  # False for bytes that are not UTF-8
            yield f"{prefix}/{version.path.name}", version
    if depth > 1:
        for child in directory.glob("[!.~]*/"):
            if child.name.isprintable():
                yield from _iterate_files(child, f"{prefix}/{child.name}", depth - 1)


def _read_file(version: FileVersion) -> tuple[LocalFile, bytes]:
    if version.size > MAX_FILE_BYTES:
        raise OSError(f"is larger than {MAX_FILE_BYTES >> 20} MiB; split it")
    content = version.path.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    return LocalFile(digest, version.modified_ns, version.size), content


def _load_state(directory: Path) -> _State:
    """Without a state, every difference is decided by modification time, which loses no file."""
    try:
        return _STATE_SCHEMA.validate_json((directory / STATE_FILE).read_bytes())
    except FileNotFoundError, ValidationError:
        return {}

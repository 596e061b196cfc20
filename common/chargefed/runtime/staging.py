"""Filling a directory from a backup, so that an interrupted attempt can always be repeated."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chargefed.runtime.errors import InputError
from chargefed.runtime.files import sync_to_disk, write_atomically

STAGING_NAME = ".chargefed-restore"


class StagedDirectory:
    """Write the result below `content`, and temporary files anywhere else below `path`."""

    def __init__(self, path: Path, target: Path, marker_name: str) -> None:
        self.path, self.content = path, path / "content"
        self._target, self._marker_name, self._journal = target, marker_name, path / "journal"

    def require_no_conflict(self) -> None:
        for path in self.content.iterdir():
            if os.path.lexists(existing := self._target / path.name):
                raise InputError(f"{existing} already exists; restore into a new directory")

    def install(self) -> None:
        """Move `content` to the target: by one rename or, if that exists, the marker file last."""
        for path in (self.content, *self.content.rglob("*")):
            path.chmod(0o700 if path.is_dir() else 0o600)
            sync_to_disk(path)
        if not self._target.exists():
            self.content.rename(self._target)
            sync_to_disk(self._target.parent)
            return
        self.require_no_conflict()
        names = sorted((p.name for p in self.content.iterdir()), key=self._marker_name.__eq__)
        write_atomically(self._journal, b"\0".join(map(os.fsencode, names)))
        for name in names:
            (self.content / name).rename(self._target / name)
            sync_to_disk(self._target)

    def clear(self) -> None:
        """Delete the staged files, and take back those of an incomplete `install`."""
        if self._journal.exists() and (self.content / self._marker_name).exists():
            for name in map(os.fsdecode, self._journal.read_bytes().split(b"\0")):
                if not (self.content / name).exists() and (self._target / name).exists():
                    (self._target / name).rename(self.content / name)
        self._journal.unlink(missing_ok=True)
        for path in self.path.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


@contextmanager
def stage_directory(target: Path, marker_name: str) -> Iterator[StagedDirectory]:
    """Stage files for `target`, which is complete once it has the file `marker_name`.

    An existing `target` may be a mount point, so its files are staged inside it.
    """
    path = target / STAGING_NAME
    if not target.exists():
        path = target.with_name(f"{STAGING_NAME}-{target.name}")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    staged, descriptor = StagedDirectory(path, target, marker_name), os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another restore into {target} is running") from None
        try:
            staged.clear()
            staged.content.mkdir()
            yield staged
        finally:
            staged.clear()
            path.rmdir()
    finally:
        os.close(descriptor)

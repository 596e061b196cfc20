"""The files of a station's history, and the checksummed JSON format of those that are not rows."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from chargefed.runtime.formats import migrate_format

FORMAT_VERSION = 2  # version 1 is the `cache` directory of release 0.1.0


class ChecksumError(ValueError):
    """A file's content does not match its checksum."""


@dataclass(frozen=True)
class HistoryLayout:
    station_directory: Path

    @property
    def directory(self) -> Path:
        return self.station_directory / "history"

    @property
    def replica_directories(self) -> tuple[Path, Path]:
        """Each holds the manifest and every segment, so that one repairs the other."""
        return self.directory / "primary", self.directory / "replica"

    @property
    def damaged_directory(self) -> Path:
        return self.directory / "damaged"

    @property
    def feed_cursor_file(self) -> Path:
        return self.directory / "feed" / "cursor"

    @property
    def feed_batch_directory(self) -> Path:
        """CDRs that were fetched, and are not yet in a segment."""
        return self.directory / "feed" / "batches"

    @property
    def legacy_directory(self) -> Path:
        return self.station_directory / "cache"

    def list_feed_batches(self) -> list[Path]:
        return sorted(self.feed_batch_directory.glob("*.cdrs"))

    def create_lock(self) -> BaseFileLock:
        """Commands such as `forecast` update the history while the station runs."""
        self.station_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory.mkdir(mode=0o700, exist_ok=True)
        return FileLock(self.directory / "history.lock")


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def encode_document(fields: Mapping[str, Any]) -> bytes:
    """Return a line with the SHA-256 of the rest, followed by `fields` as JSON."""
    body = json.dumps({"format": FORMAT_VERSION, **fields}).encode()
    return compute_checksum(body).encode() + b"\n" + body


def read_document(path: Path) -> dict[str, Any]:
    """Invert `encode_document`. Raise ChecksumError, or ChargefedError for a later format."""
    checksum, _, body = path.read_bytes().partition(b"\n")
    if checksum != compute_checksum(body).encode():
        raise ChecksumError(path)
    fields: dict[str, Any] = json.loads(body)
    return migrate_format(str(path), fields, fields.pop("format"), FORMAT_VERSION)

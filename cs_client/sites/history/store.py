"""Durable storage of a `History`.

Segments are immutable Parquet files, named by their SHA-256. The manifest lists them, and replacing
it is the commit. Everything is stored twice. A damaged file is moved aside and never deleted.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import polars as pl

from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.files import write_atomically
from cs_client.sites.history.layout import (
    ChecksumError,
    HistoryLayout,
    compute_checksum,
    encode_document,
    read_document,
)
from cs_client.sites.history.model import Change, History, Segment, conform_records

MANIFEST_NAME = "manifest"
SEGMENT_SUFFIX = ".parquet"


class ManifestError(ChargefedError):
    """No copy of the manifest is intact."""


class HistoryStore:
    """The caller holds the lock of `layout`."""

    def __init__(self, layout: HistoryLayout) -> None:
        self.layout = layout
        self.repairs: list[str] = []
        self._damaged_names: set[str] = set()  # of the files without an intact copy

    @property
    def is_initialized(self) -> bool:
        return any(self._list_files(MANIFEST_NAME) + self._list_files(f"*{SEGMENT_SUFFIX}"))

    def load(self) -> History:
        """Verify both copies of every file, repair one from the other, and extend `repairs`."""
        if not self.is_initialized:
            return History()
        manifests = self._read_copies(MANIFEST_NAME, read_document)
        if not manifests:
            raise ManifestError(
                f"both manifests in {self.layout.directory} are damaged or missing; run "
                "`cs-client restore` with a backup, or move that directory away to start again "
                "from the exports that are present"
            )
        # A crash between the two writes leaves the replica one generation behind.
        manifest = max(manifests, key=lambda manifest: manifest["generation"])
        return History(
            tuple(self._load_segment(entry) for entry in manifest["segments"]),
            manifest["renamed_sites"],
            tuple(Change(*change) for change in manifest["changes"]),
            manifest["generation"],
        )

    def save(self, history: History) -> History:
        """Commit `history`, and return it with the checksums of its segments."""
        if not self.is_initialized:
            self._write_manifest(History())  # Segments without a manifest count as damage.
        history = replace(history, segments=tuple(map(self._save_segment, history.segments)))
        self._write_manifest(history)
        names = {segment.checksum + SEGMENT_SUFFIX for segment in history.segments}
        # Hidden files are the temporary files of writes that a crash interrupted.
        for path in self._list_files(f"*{SEGMENT_SUFFIX}") + self._list_files(".*"):
            if path.name in names:
                continue
            if path.name in self._damaged_names:
                self.quarantine_file(path)
            path.unlink(missing_ok=True)
        return history

    def quarantine_file(self, path: Path) -> Path:
        """Move the damaged file at `path` aside, and return its new path."""
        self.layout.damaged_directory.mkdir(mode=0o700, exist_ok=True)
        name = f"{path.parent.name}-{path.name}.{compute_checksum(path.read_bytes())[:8]}"
        return path.replace(self.layout.damaged_directory / name)

    def _list_files(self, pattern: str) -> list[Path]:
        return [path for root in self.layout.replica_directories for path in root.glob(pattern)]

    def _read_copies[Content](self, name: str, read: Callable[[Path], Content]) -> list[Content]:
        """Return the content of the intact copies. Without one, the damaged files stay in place."""
        contents, invalid_paths = {}, []
        for path in (root / name for root in self.layout.replica_directories):
            try:
                contents[path] = read(path)
            except ChecksumError, FileNotFoundError:
                invalid_paths.append(path)
        if not contents:
            self._damaged_names.add(name)
            return []
        for path in invalid_paths:
            try:
                cause = "was missing"
                if path.exists():
                    cause = f"was damaged (kept as {self.quarantine_file(path)})"
                write_atomically(path, next(iter(contents)).read_bytes(), secret=True)
                self.repairs.append(f"{path} {cause}, and was repaired from its second copy")
            except OSError as error:
                self.repairs.append(f"{path} is damaged and cannot be repaired: {error.strerror}")
        return list(contents.values())

    def _load_segment(self, entry: dict[str, Any]) -> Segment:
        copies = self._read_copies(entry["checksum"] + SEGMENT_SUFFIX, _read_segment_file)
        return Segment(
            records=conform_records(pl.read_parquet(copies[0])) if copies else None, **entry
        )

    def _save_segment(self, segment: Segment) -> Segment:
        if segment.records is None or segment.checksum:
            return segment
        buffer = BytesIO()
        segment.records.write_parquet(buffer, statistics=False)
        checksum = compute_checksum(content := buffer.getvalue())
        for root in self.layout.replica_directories:
            path = root / (checksum + SEGMENT_SUFFIX)
            if path.exists() and path.read_bytes() != content:
                self.quarantine_file(path)
            if not path.exists():
                write_atomically(path, content, secret=True)
        return replace(segment, checksum=checksum)

    def _write_manifest(self, history: History) -> None:
        keys = [field.name for field in fields(Segment) if field.name != "records"]
        content = encode_document(
            {
                "generation": history.generation,
                "segments": [{key: getattr(s, key) for key in keys} for s in history.segments],
                "renamed_sites": history.renamed_sites,
                "changes": history.changes,
            }
        )
        for root in self.layout.replica_directories:
            write_atomically(root / MANIFEST_NAME, content, secret=True)


def _read_segment_file(path: Path) -> bytes:
    content = path.read_bytes()
    if compute_checksum(content) != path.stem:
        raise ChecksumError(path)
    return content

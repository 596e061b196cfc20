"""Follow a log as it grows, through rotation, truncation and restarts."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, BinaryIO

from pydantic import Field

from cs_client.guard.stored_model import StoredModel

MAX_READ_BYTES = 4 * 2**20
_FINGERPRINT_BYTES = 256


class LogPosition(StoredModel):
    """`fingerprint` hashes the bytes before `offset`, to identify the file after rotation."""

    offset: Annotated[int, Field(alias="offset")] = 0
    line: Annotated[int, Field(alias="line")] = 1
    fingerprint: Annotated[str, Field(alias="mark")] = hashlib.sha256().hexdigest()


@dataclass(frozen=True)
class LogChunk:
    data: bytes  # Complete lines.
    first_line: int
    head: bytes  # The first bytes of the file.


class LogFollower:
    def __init__(self, path: Path, position: LogPosition, head_bytes: int) -> None:
        self.path, self.position, self._head_bytes = path, position, head_bytes

    def read_chunk(self) -> LogChunk | None:
        """Return the next complete lines, or None. The rest of a rotated file is read first."""
        for path in self._iterate_candidate_paths():
            try:
                with path.open("rb") as file:
                    if (
                        self._compute_fingerprint(file, self.position.offset)
                        != self.position.fingerprint
                    ):
                        continue
                    if (chunk := self._read_lines(file)) or path == self.path:
                        return chunk
                    break
            except FileNotFoundError:
                continue
        # After a rename, the writer may append to the old file until the new one has data.
        if not self.position.offset or not self.path.exists() or not self.path.stat().st_size:
            return None
        self.position = LogPosition()
        return self.read_chunk()

    def _iterate_candidate_paths(self) -> Iterator[Path]:
        yield self.path
        if self.position.offset and self.path.parent.is_dir():
            stem = self.path.name.partition(".")[0]
            for path in sorted(self.path.parent.iterdir()):
                is_rotated = path.name.startswith(stem) and path != self.path
                if is_rotated and path.is_file() and os.access(path, os.R_OK):
                    yield path

    def _read_lines(self, file: BinaryIO) -> LogChunk | None:
        start = self.position
        file.seek(start.offset)
        data = file.read(MAX_READ_BYTES)
        # A line over MAX_READ_BYTES is returned in parts, which parsers skip as damaged.
        end = data.rfind(b"\n") + 1 or (len(data) if len(data) == MAX_READ_BYTES else 0)
        if not end:
            return None
        offset = start.offset + end
        line = start.line + data.count(b"\n")
        self.position = LogPosition(
            offset=offset, line=line, fingerprint=self._compute_fingerprint(file, offset)
        )
        file.seek(0)
        return LogChunk(data[:end], start.line, file.read(self._head_bytes))

    @staticmethod
    def _compute_fingerprint(file: BinaryIO, offset: int) -> str:
        file.seek(max(offset - _FINGERPRINT_BYTES, 0))
        return hashlib.sha256(file.read(min(offset, _FINGERPRINT_BYTES))).hexdigest()

"""The log of every message that the station has sent: JSON Lines, one file per UTC month."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.formats import migrate_format

FORMAT_VERSION = 1
MAX_MONTH_COUNT = 36  # Counted in files, so that a clock jump displaces at most one month.
# The keys of a line and the columns of `statement --sent`, in the order of SentRecord's fields.
RECORD_KEYS = ("at", "kind", "round", "bytes", "sha256", "summary")


class SentRecord(NamedTuple):
    at: str  # ISO 8601
    kind: str
    round: int
    bytes: int
    sha256: str
    summary: str

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        return cls(*(fields[key] for key in RECORD_KEYS))

    def to_dict(self) -> dict[str, Any]:
        return dict(zip(RECORD_KEYS, self, strict=True))

    @property
    def timestamp(self) -> float:
        return datetime.fromisoformat(self.at).timestamp()


class SentLog:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._terminated_file: Path | None = None  # known to end with a newline

    def append_record(
        self, kind: str, payload: bytes, summary: str, round_number: int = 0, *, now: float
    ) -> None:
        """Call this before sending `payload`, so that a failed write prevents the send."""
        sent_at = datetime.fromtimestamp(now, UTC)
        record = SentRecord(
            sent_at.isoformat(timespec="seconds"),
            kind,
            round_number,
            len(payload),
            hashlib.sha256(payload).hexdigest(),
            summary,
        )
        line = json.dumps({"format": FORMAT_VERSION, **record.to_dict()}) + "\n"
        path = self._directory / f"{sent_at:%Y-%m}.jsonl"
        if path != self._terminated_file:
            self._directory.mkdir(exist_ok=True)
            if path.exists():
                line = "\n" + line  # A crash may have truncated the last line.
            else:
                for expired in sorted(self._directory.glob("*.jsonl"))[: 1 - MAX_MONTH_COUNT]:
                    expired.unlink()
        self._terminated_file = None
        with path.open("a", encoding="utf-8") as file:
            file.write(line)
        self._terminated_file = path

    def read_records(self) -> Iterator[SentRecord]:
        for path in sorted(self._directory.glob("*.jsonl")):
            description = str(path)
            with path.open(encoding="utf-8", errors="replace") as file:
                for line_number, line in enumerate(file, 1):
                    try:
                        fields = json.loads(line)
                    except ValueError:
                        continue  # Empty, or truncated by a crash before its message was sent.
                    try:
                        fields = migrate_format(
                            description, fields, fields["format"], FORMAT_VERSION
                        )
                        record = SentRecord.from_dict(fields)
                    except (KeyError, TypeError) as error:
                        raise ChargefedError(
                            f"{path}, line {line_number}: expected a JSON object with the keys "
                            f"format, {', '.join(RECORD_KEYS)}"
                        ) from error
                    yield record

"""The messages between `DemandWatcher` and its subprocess.

The request is JSON. The response is one JSON line per site, followed by the site's float64 values
unless the watcher already has them, and a final line with the problems. Neither side holds a second
copy of all series.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Self

import numpy as np
from pydantic import BaseModel

from chargefed.demand.directories import list_files
from chargefed.demand.options import ReadOptions
from chargefed.demand.series import DemandSeries, Outage
from chargefed.runtime.identifiers import SiteId
from cs_client.sites.history.layout import HistoryLayout

if TYPE_CHECKING:
    from cs_client.storage.station_store import StationStore


class ReadRequest(BaseModel):
    paths: list[Path]
    station_directory: Path
    timezone: str
    resolution_minutes: int = 15
    options: ReadOptions = ReadOptions()
    aliases: dict[str, SiteId] = {}
    digests: dict[SiteId, str] = {}  # of the series that the watcher has

    @classmethod
    def from_store(cls, store: StationStore) -> Self:
        options = store.load_options()
        return cls(
            paths=sorted(options.data),
            station_directory=store.path,
            timezone=options.timezone,
            options=options.read_options,
            aliases=dict(store.load_settings().get_site_aliases()),
        )

    @property
    def read_settings(self) -> str:
        """A file is read again when this text changes."""
        return f"{self.timezone} {self.options.model_dump_json(exclude_defaults=True)}"

    def list_export_files(self) -> list[Path]:
        """List the files in `paths`, without the station's own if its directory is among them."""
        layout = HistoryLayout(self.station_directory)
        return list_files(self.paths, excluded=[self.station_directory, layout.directory])

    def to_bytes(self) -> bytes:
        # Unlike pydantic, `json` encodes a path that is not UTF-8.
        return json.dumps(self.model_dump(), default=str).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        fields = json.loads(content)
        paths = {"paths": [*map(Path, fields["paths"])]}
        return cls(**fields | paths | {"station_directory": Path(fields["station_directory"])})


@dataclass(frozen=True)
class ReadResponse:
    problems: list[str]
    digests: dict[SiteId, str] | None  # of every site; None if the history could not be read
    changed_series: dict[SiteId, DemandSeries]


def write_series(
    stream: IO[bytes], all_series: Iterable[DemandSeries], request: ReadRequest
) -> None:
    for series in all_series:
        values = series.kwh.tobytes()
        header = {"site": series.site_id, "start": series.start, "outages": series.outages}
        digest = hashlib.sha256(json.dumps(header).encode() + values).hexdigest()
        is_changed = request.digests.get(series.site_id) != digest
        _write_line(
            stream, header | {"digest": digest, "size": len(values) if is_changed else None}
        )
        if is_changed:
            stream.write(values)


def write_problems(stream: IO[bytes], problems: list[str], *, is_complete: bool) -> None:
    """End the response. Unless `is_complete`, the watcher keeps the series that it has."""
    printable = [problem.encode(errors="replace").decode() for problem in problems]
    _write_line(stream, {"problems": printable, "is_complete": is_complete})
    stream.flush()


def _write_line(stream: IO[bytes], fields: dict[str, object]) -> None:
    stream.write(json.dumps(fields).encode() + b"\n")


def read_response(stream: IO[bytes], request: ReadRequest) -> ReadResponse:
    """Raise EOFError if the subprocess ends before its final line."""
    digests: dict[SiteId, str] = {}
    changed_series: dict[SiteId, DemandSeries] = {}
    while (line := stream.readline()).endswith(b"\n"):
        header = json.loads(line)
        if "problems" in header:
            return ReadResponse(
                header["problems"], digests if header["is_complete"] else None, changed_series
            )
        site_id = SiteId(header["site"])
        digests[site_id] = header["digest"]
        if header["size"] is None:
            continue
        if len(values := stream.read(header["size"])) < header["size"]:
            break
        changed_series[site_id] = DemandSeries(
            site_id,
            request.timezone,
            request.resolution_minutes,
            header["start"],
            np.frombuffer(values).copy(),
            tuple(Outage(*outage) for outage in header["outages"]),
        )
    raise EOFError("the reading process crashed or timed out")

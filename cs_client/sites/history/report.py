"""What a station's history holds and why it changed, for `cs-client inspect --station`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from chargefed.demand.directories import get_file_fingerprint
from chargefed.demand.reading import DemandDataset
from chargefed.demand.records import SCHEMA
from chargefed.runtime.local_time import format_local_time
from cs_client.sites.history.layout import FORMAT_VERSION
from cs_client.sites.history.model import History
from cs_client.sites.history.updating import list_unread_files, open_history
from cs_client.sites.reader_protocol import ReadRequest
from cs_client.storage.station_store import StationStore

MAX_LISTED_CHANGES = 10
ROW_SOURCES = {
    "current": "in files that are present",
    "retained": "retained from overwritten or deleted files",
    "feed": "from the OCPI feed",
}


@dataclass(frozen=True)
class HistoryReport:
    history: History
    timezone: str
    notes: list[str]
    problems: list[str]

    def to_json(self) -> dict[str, Any]:
        history = self.history
        return {
            "format": FORMAT_VERSION,
            "rows": {
                state: sum(s.rows.height for s in history.segments if s.state == state)
                for state in ROW_SOURCES
            },
            "sources": [
                {"path": segment.path, "state": segment.state, "rows": segment.rows.height}
                for segment in history.segments
            ],
            "renamed_sites": history.renamed_sites,
            "changes": [
                {"at": format_local_time(int(at), self.timezone), "description": description}
                for at, description in reversed(history.changes)
            ],
            "notes": self.notes,
            "problems": self.problems,
        }

    def format_lines(self) -> Iterator[str]:
        fields = self.to_json()
        yield ""
        yield "Stored rows"
        yield from (f"{fields['rows'][state]:>13,}  {text}" for state, text in ROW_SOURCES.items())
        yield "Latest changes" if fields["changes"] else "No data has been read yet."
        for change in fields["changes"][:MAX_LISTED_CHANGES]:
            yield f"  {change['at']}  {change['description']}"
        yield from (f"Note: {note}" for note in self.notes)
        yield from (f"Problem: {problem}" for problem in self.problems)


def load_history_report(store: StationStore, now: float) -> tuple[DemandDataset, HistoryReport]:
    """Open the history without reading any export."""
    request = ReadRequest.from_store(store)
    with open_history(request, now) as opened:
        history, layout = opened.history, opened.store.layout
        dataset = opened.build_dataset(history) or _create_empty_dataset(request)
    notes = []
    fingerprints = {path: get_file_fingerprint(path) for path in request.list_export_files()}
    if unread := list_unread_files(history, fingerprints, request):
        notes.append(
            f"{len(unread):,} file(s) such as {unread[0]} are not read in their present state"
        )
    retained = history.select_segments("retained")
    if other := [s for s in retained if s.read_settings not in ("", request.read_settings)]:
        notes.append(
            f"{sum(s.rows.height for s in other):,} retained row(s), such as those of "
            f"{other[0].path}, were read with another zone or options; if they are wrong, run "
            "`cs-client discard` on their file and export the period again"
        )
    if any(layout.legacy_directory.glob("*.rows")):
        notes.append(
            f"{layout.legacy_directory} has files of release 0.1.0 that are damaged or were read "
            "with earlier options; they are not in use"
        )
    return dataset, HistoryReport(history, request.timezone, notes, opened.list_problems())


def _create_empty_dataset(request: ReadRequest) -> DemandDataset:
    records = pl.DataFrame(schema=SCHEMA | {"file": pl.UInt32, "until": pl.Float64})
    return DemandDataset([], records, request.timezone, request.resolution_minutes, [])

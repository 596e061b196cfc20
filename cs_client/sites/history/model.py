"""A station's history in memory: segments of rows, and the log of their changes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import polars as pl

from chargefed.demand.records import SCHEMA, Export, build_record_frame
from chargefed.demand.sites import normalize_site_name
from chargefed.demand.versions import hash_row_content

MAX_CHANGES = 200
FEED_PATH = "OCPI feed"

type SegmentState = Literal["current", "retained", "superseded", "feed"]
"""
current: the rows of a file that is present, as last read.
retained: rows that have left their file, and that nothing has replaced.
superseded: rows that one file corrected while another still has them. They hide those copies.
feed: the CDRs of one month.
"""


@dataclass(frozen=True, eq=False)
class Segment:
    """The field names, except `records`, are keys of the stored manifest."""

    state: SegmentState
    path: str
    records: pl.DataFrame | None  # None if every stored copy is damaged
    checksum: str = ""  # of the stored records; empty until they are saved
    generation: int = 0  # of the history, when the rows were read
    modified_at: int = 0  # the file's mtime in ns, which orders the files of one generation
    fingerprint: list[int] = field(default_factory=list)
    content_checksum: str = ""  # of the file
    read_settings: str = ""  # the time zone and reading options, as JSON
    roles: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    row_label: str = "line"
    date_order: str | None = None
    has_end_bounds: bool = False  # see `Export`

    @property
    def rows(self) -> pl.DataFrame:
        return pl.DataFrame(schema=SCHEMA) if self.records is None else self.records

    def replace_rows(self, records: pl.DataFrame, state: SegmentState | None = None) -> Self:
        return replace(self, records=records, checksum="", state=state or self.state)

    def to_export(self, records: pl.DataFrame) -> Export:
        return Export(
            path=FEED_PATH if self.state == "feed" else self.path,
            records=records,
            roles=self.roles,
            notes=tuple(self.notes) if self.state == "current" else (),
            row_label=self.row_label,
            date_order=self.date_order,
        )


class Change(NamedTuple):
    at: float
    description: str


@dataclass(frozen=True)
class History:
    segments: tuple[Segment, ...] = ()
    # Former site name -> current name. Stored rows keep their names. "" stands for no name.
    renamed_sites: Mapping[str, str] = field(default_factory=dict)
    changes: tuple[Change, ...] = ()
    generation: int = 0  # incremented by each change

    def select_segments(self, *states: SegmentState) -> list[Segment]:
        """Return the segments in `states` whose rows are readable."""
        return [s for s in self.segments if s.state in states and s.records is not None]

    def commit(self, segments: Iterable[Segment], descriptions: Iterable[str], now: float) -> Self:
        changes = (*self.changes, *(Change(now, description) for description in descriptions))
        return replace(
            self,
            segments=tuple(segments),
            changes=changes[-MAX_CHANGES:],
            generation=self.generation + 1,
        )

    def list_exports(self, aliases: Mapping[str, str]) -> list[Export]:
        """Return the rows in use, with renamed sites and then `aliases` applied."""
        segments = self.select_segments("current", "retained")
        if feed := self.select_segments("feed"):
            segments.append(feed[0].replace_rows(pl.concat(segment.rows for segment in feed)))
        targets = {normalize_site_name(name): target for name, target in aliases.items()}
        superseded = stack_rows(self.select_segments("superseded"), self.renamed_sites)
        hidden = superseded.select(hash_row_content()).to_series().implode()
        exports = []
        for segment in segments:
            rows = _rename_sites(segment.rows, self.renamed_sites)
            if superseded.height:
                rows = rows.filter(~hash_row_content().is_in(hidden))
            if targets:
                keys = {n: normalize_site_name(n) for n in rows["site"].drop_nulls().unique()}
                rows = _rename_sites(rows, {n: targets[k] for n, k in keys.items() if k in targets})
            if rows.height:
                exports.append(segment.to_export(rows))
        return exports


def _rename_sites(rows: pl.DataFrame, names: Mapping[str, str]) -> pl.DataFrame:
    if not names:
        return rows
    return rows.with_columns(pl.col("site").fill_null("").replace(dict(names)).replace("", None))


def stack_rows(segments: list[Segment], renamed_sites: Mapping[str, str]) -> pl.DataFrame:
    """Concatenate `segments`, adding `row`, `file` (an index into `segments`) and `stored_site`."""
    rows = pl.concat([pl.DataFrame(schema=SCHEMA), *(s.rows for s in segments)])
    ends = pl.Series([segment.rows.height for segment in segments], dtype=pl.UInt32).cum_sum()
    rows = rows.with_row_index("row")
    site = pl.col("site").fill_null("")
    return rows.with_columns(
        file=ends.search_sorted(rows["row"], "right"),
        stored_site="site",
        site=site.replace(dict(renamed_sites)) if renamed_sites else site,
    )


def conform_records(records: pl.DataFrame) -> pl.DataFrame:
    """Convert stored records to `SCHEMA`, which may have gained columns and enum values since."""
    return build_record_frame(**records.to_dict())

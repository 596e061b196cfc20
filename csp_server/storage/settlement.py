"""Storage of the series that settlement needs, as imported from the operator's files.

Each file's values are stored per UTC day on a 15-minute grid, with which every time zone and
resolution aligns. Where files overlap, the value that was imported last holds.
"""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import date
from typing import Literal

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray
from sqlalchemy import BigInteger, Column, Connection, Date, Double, Integer, LargeBinary, Text

from chargefed.planning.cost_share import Array
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.storage.database import build_upsert
from csp_server.storage.tables import metadata

type SeriesName = Literal["meter", "position", "day_ahead", "shortage_price", "surplus_price"]

STEP_S, DAY_S = 900, 86_400
STEPS_PER_DAY = DAY_S // STEP_S
ENERGY_SERIES: tuple[SeriesName, ...] = ("meter", "position")  # kWh; the others are per MWh
VALUE_DTYPE = np.dtype("<f8")

settlement_files = sa.Table(
    "settlement_files",
    metadata,
    Column("path", Text, primary_key=True),  # relative to the provider's directory
    Column("digest", Text, nullable=False),
    Column("options", Text, nullable=False),  # everything else that the result depends on
    Column("sequence", BigInteger, nullable=False),
    Column("imported_at", BigInteger, nullable=False),
    Column("first_start", BigInteger),  # NULL if the file was refused
    Column("last_end", BigInteger),
    Column("error", Text),
    Column("warning", Text),
)

settlement_values = sa.Table(
    "settlement_values",
    metadata,
    Column("series", Text, primary_key=True),
    Column("day_number", Integer, primary_key=True),  # UTC days since 1970
    Column("path", Text, primary_key=True),
    Column("sequence", BigInteger, nullable=False),
    Column("content", LargeBinary, nullable=False),  # STEPS_PER_DAY of VALUE_DTYPE
)

meter_revisions = sa.Table(
    "meter_revisions",
    metadata,
    Column("day", Date, primary_key=True),
    Column("sequence", BigInteger, primary_key=True),
    Column("revised_at", BigInteger, nullable=False),
    Column("previous_kwh", Double, nullable=False),
)


@dataclass(frozen=True)
class GridValues:
    """Values for consecutive intervals of `STEP_S`. NaN is unknown."""

    start: int
    values: Array

    @property
    def end(self) -> int:
        return self.start + STEP_S * len(self.values)

    def get_range(self, start: int, end: int) -> Array:
        indices = np.arange(start - self.start, end - self.start, STEP_S) // STEP_S
        is_inside = (indices >= 0) & (indices < len(self.values))
        values = np.full(len(indices), np.nan)
        values[is_inside] = self.values[indices[is_inside]]
        return values


@dataclass(frozen=True)
class ImportedFile:
    """A row of `settlement_files`, with the fields in column order."""

    path: str
    digest: str
    options: str
    sequence: int
    imported_at: int
    first_start: int | None
    last_end: int | None
    error: str | None
    warning: str | None


def list_imported_files(db: Connection) -> dict[str, ImportedFile]:
    """Return the files by path, the last imported first."""
    query = sa.select(settlement_files).order_by(settlement_files.c.sequence.desc())
    return {row.path: ImportedFile(*row) for row in db.execute(query)}


def get_imported_file(db: Connection, path: str) -> ImportedFile | None:
    row = db.execute(sa.select(settlement_files).where(settlement_files.c.path == path)).first()
    return None if row is None else ImportedFile(*row)


def get_next_sequence(db: Connection) -> int:
    columns = settlement_files.c.sequence, meter_revisions.c.sequence
    return 1 + max(db.scalar(sa.select(sa.func.max(column))) or 0 for column in columns)


def add_imported_file(db: Connection, file: ImportedFile) -> None:
    db.execute(build_upsert(db, settlement_files), vars(file))


def delete_imported_file(db: Connection, path: str) -> None:
    for table in (settlement_values, settlement_files):
        db.execute(table.delete().where(table.c.path == path))


def delete_files_without_values(db: Connection, paths: Collection[str]) -> None:
    """A file keeps its row while values of an earlier version remain, so it can be withdrawn."""
    path = settlement_files.c.path
    has_values = sa.exists().where(settlement_values.c.path == path)
    db.execute(settlement_files.delete().where(path.in_(paths), ~has_values))


def add_values(
    db: Connection, series: SeriesName, path: str, sequence: int, grid: GridValues
) -> None:
    """Store `grid` so that it takes precedence, and keep the earlier values of `path` in its gaps.

    A file that is overwritten each day with the latest days thereby accumulates.
    """
    start, end = grid.start // DAY_S * DAY_S, -(-grid.end // DAY_S) * DAY_S
    new = grid.get_range(start, end).reshape(-1, STEPS_PER_DAY)
    own = _load_days(db, series, start, end, path)
    # The row gets a new sequence, so its older values must not override other files' revisions.
    own = np.where(np.isnan(own), np.nan, _load_days(db, series, start, end))
    merged = np.where(np.isnan(new), own, new).astype(VALUE_DTYPE)
    rows = [
        {
            "series": series,
            "day_number": start // DAY_S + index,
            "path": path,
            "sequence": sequence,
            "content": merged[index].tobytes(),
        }
        for index in np.flatnonzero(~np.isnan(new).all(axis=1)).tolist()
    ]
    if rows:
        db.execute(build_upsert(db, settlement_values), rows)


def clear_values(db: Connection, path: str, start: int, end: int) -> None:
    """Remove the values of `path` from `start` to `end`, in every series."""
    columns = settlement_values.c
    query = sa.select(settlement_values).where(
        columns.path == path, columns.day_number.between(start // DAY_S, end // DAY_S)
    )
    for row in db.execute(query).all():
        starts = row.day_number * DAY_S + STEP_S * np.arange(STEPS_PER_DAY)
        values = np.frombuffer(row.content, VALUE_DTYPE).copy()
        values[(starts >= start) & (starts < end)] = np.nan
        db.execute(
            build_upsert(db, settlement_values), row._asdict() | {"content": values.tobytes()}
        )


def load_values(db: Connection, series: SeriesName, start: int, end: int) -> GridValues:
    first_midnight = start // DAY_S * DAY_S
    days = _load_days(db, series, first_midnight, -(-end // DAY_S) * DAY_S)
    return GridValues(start, GridValues(first_midnight, days.ravel()).get_range(start, end))


def load_intervals(
    db: Connection, series: SeriesName, starts: NDArray[np.int64], step_s: int
) -> Array:
    grid = load_values(db, series, int(starts[0]), int(starts[-1]) + step_s)
    return resample_values(series, grid, starts, step_s)


def resample_values(
    series: SeriesName, grid: GridValues, starts: NDArray[np.int64], step_s: int
) -> Array:
    """Return the energy, or the mean price, of the consecutive intervals at `starts`."""
    parts = grid.get_range(int(starts[0]), int(starts[-1]) + step_s).reshape(len(starts), -1)
    return parts.sum(axis=1) if series in ENERGY_SERIES else parts.mean(axis=1)


def is_day_settled(db: Connection, calendar: MarketCalendar, day: date) -> bool:
    """Return whether the meter total of `day` is complete, and its position has no gap."""
    starts, step_s = calendar.list_interval_starts(day), calendar.resolution_minutes * 60
    if np.isnan(load_intervals(db, "meter", starts, step_s)).any():
        return False
    is_missing = np.isnan(load_intervals(db, "position", starts, step_s))
    return bool(is_missing.all() or not is_missing.any())


def add_meter_revisions(
    db: Connection, previous_kwh: dict[date, float], sequence: int, now: int
) -> None:
    rows = [
        {"day": day, "sequence": sequence, "revised_at": now, "previous_kwh": kwh}
        for day, kwh in previous_kwh.items()
    ]
    if rows:
        db.execute(meter_revisions.insert(), rows)


def list_meter_revisions(db: Connection, first_day: date, last_day: date) -> list[sa.Row]:
    query = sa.select(meter_revisions).where(meter_revisions.c.day.between(first_day, last_day))
    return list(db.execute(query.order_by(meter_revisions.c.sequence)))


def _load_days(
    db: Connection, series: SeriesName, start: int, end: int, path: str | None = None
) -> Array:
    """Return one row for each UTC day from the midnight `start` to the midnight `end`."""
    columns, first_day = settlement_values.c, start // DAY_S
    query = sa.select(columns.day_number, columns.content).where(
        columns.series == series, columns.day_number.between(first_day, end // DAY_S - 1)
    )
    if path is not None:
        query = query.where(columns.path == path)
    days = np.full(((end - start) // DAY_S, STEPS_PER_DAY), np.nan)
    for day_number, content in db.execute(query.order_by(columns.sequence)):
        values = np.frombuffer(content, VALUE_DTYPE)
        np.copyto(days[day_number - first_day], values, where=~np.isnan(values))
    return days

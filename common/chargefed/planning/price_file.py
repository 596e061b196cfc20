"""Reading of price files and feed responses: tables, JSON, and ENTSO-E's XML."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from chargefed.planning.price_formats import (
    find_price_columns,
    parse_prices_per_mwh,
    select_main_auction,
    select_price_column,
)
from chargefed.planning.price_xml import PricesNotPublishedError, is_xml, parse_price_document
from chargefed.planning.prices import Prices
from chargefed.tables.columns import (
    END_PATTERN,
    find_start_columns,
    match_columns,
    parse_header_timezone,
    read_starts,
)
from chargefed.tables.dates import DateOrder
from chargefed.tables.reading import parse_table
from chargefed.tables.table import EmptyTableError, Table
from chargefed.tables.times import TimeColumns, classify_time_column, parse_timestamps
from chargefed.tables.unpacking import read_file_bytes, unpack_bytes

HOUR_S = 3600
MIN_PLACEHOLDER_S = 20 * HOUR_S  # a day with zeros for this long, and no other price

_RANGE_SEPARATOR = r"\s+(?:-|–|to)\s+"
_END_COLUMN = "\0end"


def read_prices(
    path: Path,
    timezone: str,
    date_order: DateOrder | None = None,
    *,
    area: str | None = None,
    preferred_column: str = "day ?ahead",
) -> Prices:
    """Read the file `path`. See `parse_prices` for the parameters."""
    content = read_file_bytes(path)
    return parse_prices(
        content, str(path), timezone, date_order, area=area, preferred_column=preferred_column
    )


def parse_prices(
    content: bytes,
    name: str,
    timezone: str,
    date_order: DateOrder | None = None,
    *,
    area: str | None = None,
    preferred_column: str = "day ?ahead",
) -> Prices:
    """Parse `content` into prices per MWh. `name` identifies it in errors and `Prices.source`.

    `timezone` applies to timestamps with no zone in the cell, header or title. Among several price
    columns, the regular expression `preferred_column` selects by lower-case header words, and then
    `area` by bidding zone, EIC code or header. Raise `PricesNotPublishedError`, an InputError, if
    the content is valid but has no price yet.
    """
    path = Path(name)
    content = unpack_bytes(path, content)
    try:
        table = (
            parse_price_document(content, path)
            if is_xml(content)
            else parse_table(content, path, _is_price_header)
        )
    except EmptyTableError as error:
        raise PricesNotPublishedError(str(error)) from error
    table = select_main_auction(table, area)
    column = select_price_column(table, area, preferred_column)
    return extract_prices(table, column, timezone, date_order, source=name)


def extract_prices(
    table: Table,
    column: str,
    timezone: str,
    date_order: DateOrder | None = None,
    *,
    source: str | None = None,
) -> Prices:
    """Return the prices in `column` of `table`. `source` defaults to the table's path."""
    name = source or str(table.path)
    price = parse_prices_per_mwh(table, column)

    rows, starts, ends = _read_periods(table, timezone, date_order)
    is_priced = ~np.isnan(price[rows])
    if not is_priced.any():
        raise PricesNotPublishedError(
            f"{name}: every price is missing; they may not be published yet"
        )
    rows, starts, ends = rows[is_priced], starts[is_priced], ends[is_priced]
    repeated = (np.diff(starts) == 0) & (np.diff(price[rows]) == 0) & (np.diff(ends) == 0)
    for conflict in np.flatnonzero((starts[1:] < ends[:-1]) & ~repeated)[:1]:
        problem = (
            f"is a second price for the time on {table.row_label} {table.lines[rows[conflict]]}"
        )
        raise table.build_cell_error(int(rows[conflict + 1]), column, f"{problem}; keep one")
    keep = np.r_[True, ~repeated] & ~_is_placeholder(starts, ends, price[rows], timezone)
    if not keep.any():
        raise PricesNotPublishedError(
            f"{name}: every price is 0, which is how some sources write unpublished prices; "
            "download them again after the auction"
        )
    return Prices(name, starts[keep], ends[keep], price[rows][keep])


def _is_price_header(names: Sequence[str]) -> bool:
    names = [name for name in names if not name.startswith("parent.")]
    return bool(find_price_columns(names)) and len(names) > 1


def _is_placeholder(
    starts: NDArray[np.int64], ends: NDArray[np.int64], price: NDArray[np.float64], timezone: str
) -> NDArray[np.bool_]:
    """Return a mask of the zeros that stand for a day of unpublished prices."""
    is_zero = price == 0
    run = np.cumsum(np.diff(is_zero, prepend=False))
    is_long_run = is_zero & (np.bincount(run, ends - starts)[run] >= MIN_PLACEHOLDER_S)
    if not is_long_run.any():
        return is_long_run
    # True zeros may adjoin the placeholders, in the last or first hours of a published day.
    local_start = pl.from_epoch(pl.Series(starts), "s").dt.convert_time_zone(timezone)
    day = np.unique(local_start.dt.date().to_numpy(), return_inverse=True)[1]
    is_zero_day = np.bincount(day, is_long_run) > 0.8 * np.bincount(day)
    return is_long_run & is_zero_day[day]


def _read_periods(
    table: Table, timezone: str, date_order: DateOrder | None
) -> tuple[NDArray[np.intp], NDArray[np.int64], NDArray[np.int64]]:
    """Return the indices of the rows whose time exists, their starts and their ends, in order."""
    start = find_start_columns(table, accept_end=True)
    title_zone = re.search(r"(?im)(?:time ?zone\W+|\d:\d\d - )([a-z][a-z/+\d:-]+)", table.title)
    zone = parse_header_timezone(
        f"{start.date} {start.clock or ''}",
        parse_header_timezone(title_zone[1], timezone) if title_zone else timezone,
    )
    if match_columns([start.date], "^mtu"):
        date_order = "day-first"
    stamp_column = start.clock or start.date
    end_columns = [
        name
        for name in match_columns(table.columns, END_PATTERN)
        if name not in (start.date, start.clock)
        and classify_time_column(table.frame[name].head(200))
    ]
    cells = table.frame[stamp_column]
    if cells.str.contains(_RANGE_SEPARATOR).any():
        bounds = cells.str.replace(_RANGE_SEPARATOR, "\0").str.split_exact("\0", 1).struct.unnest()
        frame = table.frame.with_columns(
            bounds[:, 0].alias(stamp_column), bounds[:, 1].alias(_END_COLUMN)
        )
        table, end_columns = replace(table, frame=frame), [_END_COLUMN]

    parsed, seconds = read_starts(table, start, zone, date_order)
    if match_columns([stamp_column], END_PATTERN) and not end_columns and not parsed.is_ordinal:
        ends = parsed.resolve_interval_ends().astype(np.int64)
        rows = np.argsort(ends, kind="stable")
        distinct, index = np.unique(ends[rows], return_inverse=True)
        return rows, ends[rows] - _infer_durations(-distinct[::-1])[::-1][index], ends[rows]

    durations = np.full(len(table), np.nan)
    if end_columns:
        is_clock = classify_time_column(table.frame[end_columns[-1]].head(200)) == "clock"
        end = TimeColumns(start.date, end_columns[-1]) if is_clock else TimeColumns(end_columns[0])
        (parsed_ends,) = parse_timestamps(
            table, [end], zone, date_order=parsed.date_order or date_order
        )
        durations = (parsed_ends.seconds - seconds + 30) // 60 * 60  # Round up ends like 00:59:59.
        repeated_hour = (parsed.second_occurrence > parsed.seconds) | (
            parsed_ends.second_occurrence > parsed_ends.seconds
        )
        durations[repeated_hour] = (durations[repeated_hour] - 1) % HOUR_S + 1
    rows = np.flatnonzero(~parsed.nonexistent)
    rows = rows[np.argsort(seconds[rows], kind="stable")]
    # Infer durations from all rows, so that an empty price stays a gap in the series.
    distinct, index = np.unique(seconds[rows], return_inverse=True)
    durations = np.where(durations[rows] > 0, durations[rows], _infer_durations(distinct)[index])
    return rows, seconds[rows], seconds[rows] + durations.astype(np.int64)


def _infer_durations(starts: NDArray[np.int64]) -> NDArray[np.int64]:
    """A price lasts until the next start, unless that gap is missing data in a finer series."""
    gaps = np.diff(starts).tolist()
    durations, current = [], HOUR_S
    for index, gap in enumerate(gaps):
        following = gaps[index : index + 3]
        if len(following) > 1 and set(following) == {HOUR_S}:
            current = HOUR_S
        elif gap < current:
            current = min(g for g in following if g <= gap)
        durations.append(current)
    return np.array([*durations, current])

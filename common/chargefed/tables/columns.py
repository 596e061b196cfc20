"""Column matching and timestamp parsing shared by the price and forecast file readers."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from chargefed.runtime.errors import InputError
from chargefed.tables.dates import DateOrder
from chargefed.tables.table import Table
from chargefed.tables.times import (
    ParsedTimestamps,
    TimeColumns,
    classify_time_column,
    infer_ordinal_step,
    parse_timestamps,
)

END_PATTERN = r"\b(end|ending|ende|to|until|till|bis|tot|fin|he)\b"
# ENTSO-E writes "CET" for Central European clock time, in summer too.
_HEADER_ZONES = {
    "bst": "Europe/London",
    "utc|gmt": "UTC",
    "ces?t": "Europe/Brussels",
    "ees?t": "Europe/Athens",
    "wet": "Europe/Lisbon",
}


def match_columns(names: Sequence[str], pattern: str) -> list[str]:
    """Return the `names` that match `pattern` after normalisation to lower-case words."""

    def normalize_name(name: str) -> str:
        spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).replace("€", " eur ")
        return " ".join(re.findall(r"[^\W_]+", spaced.lower()))

    return [name for name in names if re.search(pattern, normalize_name(name))]


def require_single_column(
    table: Table, candidates: Sequence[str], column_role: str, example_header: str
) -> str:
    if len(candidates) > 1:
        raise InputError(
            f"{table.path} has several {column_role} columns "
            f"({_format_column_names(candidates)}); keep one"
        )
    if not candidates:
        raise InputError(
            f"{table.path} has no {column_role} column, only "
            f"{_format_column_names(table.columns)}; the header should be like {example_header}"
        )
    return candidates[0]


def _format_column_names(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:8])


def find_start_columns(table: Table, *, accept_end: bool = False) -> TimeColumns:
    """Find the start column (by name, else the first with dates) and any time-of-day column.

    With `accept_end`, fall back to columns such as "Hour Ending".
    """
    excluded = match_columns(table.columns, r"\b(issued|intraday|updated|created)\b")
    ends = match_columns(table.columns, END_PATTERN)
    start_named = match_columns(table.columns, r"\b(start|mtu|from|begin)")
    names = [name for name in [*start_named, *table.columns[:50]] if name not in ends]
    names.sort(key=lambda name: name.startswith("parent."))
    column_types = {
        name: classify_time_column(cells.str.replace(r"\s+(-|–|to)\s.*", ""))
        for name in [*names, *(ends if accept_end else [])]
        if name not in excluded and len(cells := table.frame[name].drop_nulls().head(200))
    }
    date_columns = [
        name for name, column_type in column_types.items() if column_type in ("datetime", "date")
    ]
    column = require_single_column(table, (date_columns or start_named)[:1], "start", "start,...")
    clock_columns = match_columns(
        [
            name
            for name, column_type in column_types.items()
            if column_type == "clock" or infer_ordinal_step(table.frame[name])
        ],
        r"time|hour|start|from|zeit|uur|heure|period|interval|stunde|\b(von|van|h?ora|he)\b",
    )
    return TimeColumns(
        column, clock_columns[0] if clock_columns and column_types.get(column) == "date" else None
    )


def parse_header_timezone(header: str, default_timezone: str) -> str:
    if offset := re.search(r"(?i)(?:utc|gmt) ?([-+]\d\d?)[:.]?(\d*)", header):
        if offset[2].strip("0") or not -12 <= int(offset[1]) <= 14:
            raise InputError(
                f"the offset in the header {header[:60]!r} is not one of -12 to +14 whole hours; "
                "remove it, and add it to each timestamp, like 2026-01-15T13:00+05:30"
            )
        return f"Etc/GMT{-int(offset[1]):+d}"  # These names have the opposite sign.
    zones = (
        zone for label, zone in _HEADER_ZONES.items() if match_columns([header], rf"\b({label})\b")
    )
    return next(zones, default_timezone)


def read_starts(
    table: Table,
    columns: TimeColumns,
    zone: str,
    date_order: DateOrder | None,
    groups: NDArray[np.integer] | None = None,
) -> tuple[ParsedTimestamps, NDArray[np.int64]]:
    (timestamps,) = parse_timestamps(table, [columns], zone, date_order=date_order)
    for row in np.flatnonzero(~((timestamps.seconds > 0) & (timestamps.seconds < 2**33)))[
        :1
    ].tolist():
        raise table.build_cell_error(
            row, columns.date, "is not a time; write it like 2026-01-15T13:00+01:00"
        )
    return timestamps, timestamps.resolve_repeated_hour(groups).round().astype(np.int64)

"""A table with assigned column roles and parsed timestamps: the input of the record builders."""

import re
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from chargefed.demand.clock_errors import repair_false_utc
from chargefed.demand.columns import build_column_error, find_columns
from chargefed.demand.components import sum_component_columns
from chargefed.demand.options import ReadOptions
from chargefed.demand.quantities import (
    TYPICAL_SESSION_LIMIT_KWH,
    Amounts,
    compute_positive_median,
    read_amounts,
)
from chargefed.demand.vocabulary import normalize_header, tokenize_header
from chargefed.runtime.errors import InputError
from chargefed.tables.dates import DateOrder
from chargefed.tables.reshaping import build_several_tables_error
from chargefed.tables.table import Table, is_blank
from chargefed.tables.times import ParsedTimestamps, TimeColumns, parse_timestamps

type MeterIdentifiers = dict[str, pl.Series | str | None]  # site, charger and connector


class SourceTable:
    def __init__(self, table: Table, timezone: str, options: ReadOptions) -> None:
        self.timezone, self.options = timezone, options
        self.table = sum_component_columns(_select_rows(table, options), options)
        self.columns = find_columns(self.table, options)
        self.roles = self.columns.roles
        self.channel_headers: set[str] = set()  # columns that label a quantity, and so no meter
        self.has_end_bounds = False  # see `Export`
        self._components: pl.Series | None = None
        self.data_timezone = options.data_timezone or self.columns.convention.timezone or timezone
        self.timestamps = self._read_times()
        self.primary_role = "start" if "start" in self.timestamps else "end"
        self.primary_times = self.timestamps[self.primary_role]
        self._check_single_table()
        self._check_unparsed_cells(
            np.isnan(self.primary_times.seconds),
            self.roles.get(f"{self.primary_role}_time", self.roles[self.primary_role]),
            "is not a readable time; write times like 2024-06-04 13:00",
        )

    def _read_times(self) -> dict[str, ParsedTimestamps]:
        roles, fields = self.roles, {}
        for role in ("start", "end", "charge_start", "charge_end"):
            clock = roles.get(f"{role}_time")
            # An end with only a time of day uses the start's date.
            if not (date := roles.get(role, clock and roles.get("start"))):
                continue
            if "utc" in tokenize_header(date) | tokenize_header(clock or ""):
                fields[role] = TimeColumns(date, clock, timezone="UTC")
            else:
                fields[role] = TimeColumns(
                    date, clock, roles.get(f"{role}_zone", roles.get("zone"))
                )
        format_timezone = self.columns.convention.timezone
        if format_timezone and not self.options.data_timezone:
            self.table.notes.append(
                f"timestamps without a zone are read as {format_timezone}, as in this format"
            )
        headers = list(dict.fromkeys(field.date for field in fields.values()))
        self.table = repair_false_utc(
            self.table, headers, self.options.data_timezone or self.timezone
        )
        timestamps = parse_timestamps(
            self.table,
            list(fields.values()),
            self.data_timezone,
            date_order=_parse_header_date_order(next(iter(fields.values())).date)
            or self.options.date_order,
            swapped=self.options.swapped_dates,
        )
        return dict(zip(fields, timestamps, strict=True))

    def _check_single_table(self) -> None:
        """Raise InputError if a row between the timestamps is the header of another table."""
        is_undated = np.isnan(self.primary_times.seconds)
        for row in np.flatnonzero(is_undated[:-1] & ~is_undated[1:])[:100].tolist():
            cells = [cell for cell in self.table.frame.row(row) if cell]
            is_text = len(cells) > 1 and all(re.search(r"[^\W\d]{2}", cell) for cell in cells)
            if row and is_text and any(tokenize_header(c) & {"time", "start"} for c in cells):
                raise build_several_tables_error(self.table, row)

    def keep_rows(self, keep: NDArray[np.bool_]) -> None:
        self.table = self.table.filter(keep)
        self.timestamps = {role: times.filter(keep) for role, times in self.timestamps.items()}
        self.primary_times = self.timestamps[self.primary_role]
        if self._components is not None:
            self._components = self._components.filter(keep)

    def add_components(self, labels: pl.Series) -> None:
        """Treat the rows of each phase or tariff in `labels` as a meter of their own."""
        self._components = _join_labels(self._components, labels)

    def _check_unparsed_cells(self, missing: NDArray[np.bool_], header: str, problem: str) -> None:
        """Raise InputError if over 5% of the cells are unparsed. Fewer are rejected row by row."""
        unparsed = missing & ~is_blank(self.table.frame[header])
        if unparsed.sum() > max(2, 0.05 * len(unparsed)) or (unparsed.any() and missing.all()):
            others = f" ({unparsed.sum() - 1:,} more rows are like it)"
            raise self.table.build_cell_error(int(unparsed.argmax()), header, problem + others)

    @property
    def has_both_ends(self) -> bool:
        return {"start", "end"} <= self.timestamps.keys()

    def get_cells(self, role: str) -> pl.Series | None:
        return self.table.frame[self.roles[role]] if role in self.roles else None

    def get_identifiers(self, role: str) -> pl.Series | None:
        """Return the cells of `role` without ".0", which tools add to integers next to nulls."""
        cells = self.get_cells(role)
        return None if cells is None else cells.str.strip_suffix(".0")

    def is_filled(self, role: str) -> NDArray[np.bool_]:
        cells = self.get_cells(role)
        return np.zeros(len(self.table), dtype=bool) if cells is None else ~is_blank(cells)

    def is_true(self, role: str) -> NDArray[np.bool_]:
        if (cells := self.get_cells(role)) is None:
            return np.zeros(len(self.table), dtype=bool)
        return cells.str.to_lowercase().is_in(["true", "1", "yes"]).fill_null(False).to_numpy()

    def has_status(self, pattern: str) -> NDArray[np.bool_]:
        if (cells := self.get_cells("status")) is None:
            return np.zeros(len(self.table), dtype=bool)
        return cells.str.contains(f"(?i)^({pattern})$").fill_null(False).to_numpy()

    @property
    def meter_identifiers(self) -> MeterIdentifiers:
        site: pl.Series | str | None = self.get_cells("site")
        if self.options.site_per_file:
            sheets = self.table.row_label == "row" and "sheet" in self.table.columns
            stem = re.sub(r"(\.\w{2,7})?(\.gz|\.zip)?$", "", self.table.path.name, count=1)
            site = self.table.frame["sheet"] if sheets else stem
        connector = self.get_identifiers("connector")
        if self._components is not None:
            connector = _join_labels(connector, self._components)
        return {
            "site": site,
            "charger": self.get_identifiers("charger"),
            "connector": connector,
        }

    def compute_meter_groups(self, names: MeterIdentifiers) -> NDArray[np.uint64]:
        """Return a key per row that is equal for the rows of one meter."""
        keys = {role: cells for role, cells in names.items() if isinstance(cells, pl.Series)}
        if not keys:
            return np.zeros(len(self.table), dtype=np.uint64)
        return pl.DataFrame(keys).hash_rows().to_numpy()

    def parse_amounts(self) -> Amounts:
        table, columns, roles = self.table, self.columns, self.roles
        role = columns.amount_role
        if role and ("meter_stop" not in roles or self.is_filled(role).any()):
            amounts = read_amounts(table, columns, roles[role])
            if "unit" not in roles:
                problem = "is not a number; correct the column"
                self._check_unparsed_cells(np.isnan(amounts.values), amounts.header, problem)
            negative = amounts.values[amounts.values < 0]
            if (
                len(negative) > max(3, int((amounts.values > 0).sum()))
                and np.nansum(amounts.values) < 0
            ):
                problem = "is negative, like most values; export the energy drawn as positive"
                raise table.build_cell_error(
                    int(np.argmax(amounts.values < 0)), amounts.header, problem
                )
            return amounts
        before = read_amounts(table, columns, roles["meter_start"])
        after = read_amounts(table, columns, roles["meter_stop"])
        values = (after.values - before.values).round(9)
        if after.unit is None and compute_positive_median(values) > TYPICAL_SESSION_LIMIT_KWH:
            table.notes.append("the meter readings name no unit and are read as Wh")
            return replace(after, values=values / 1000, unit="wh")
        return replace(after, values=values)


def _join_labels(first: pl.Series | None, second: pl.Series) -> pl.Series:
    if first is None:
        return second
    return (first + " " + second).fill_null(first).fill_null(second)


def _select_rows(table: Table, options: ReadOptions) -> Table:
    headers = {normalize_header(header): header for header in table.columns}
    for name, value in options.select.items():
        if (header := headers.get(normalize_header(name))) is None:
            raise build_column_error(table, f"has no column {name!r} for --select", None)
        keep = table.frame[header].str.to_lowercase().eq_missing(value.lower()).to_numpy()
        if not keep.any():
            raise InputError(f"{table.path} has no row in which {header!r} is {value!r}")
        table.notes.append(
            f"{(~keep).sum():,} rows in which {header!r} is not {value!r} are skipped"
        )
        table = table.filter(keep)
    return table


def _parse_header_date_order(header: str) -> DateOrder | None:
    """Return the date order declared in a header such as "Start (dd/mm/yyyy)"."""
    if re.search(r"(?i)\b(dd|tt|jj)\Wmm\W", header):
        return "day-first"
    return "month-first" if re.search(r"(?i)\bmm\Wdd\Wyy", header) else None

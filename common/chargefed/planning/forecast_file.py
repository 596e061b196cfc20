"""Reading a forecast file, `site,start,mean,q10,...,q90`. `start` and `mean` are required."""

import re
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from chargefed.forecasting.day_forecast import QUANTILE_LEVELS
from chargefed.planning.demand_distribution import DemandDistribution
from chargefed.planning.site import Site
from chargefed.planning.site_validation import validate_timezone
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.local_time import format_local_time, get_local_day, get_local_timestamp
from chargefed.tables.columns import (
    find_start_columns,
    match_columns,
    parse_header_timezone,
    read_starts,
    require_single_column,
)
from chargefed.tables.dates import DateOrder
from chargefed.tables.numbers import parse_numbers
from chargefed.tables.reading import read_table
from chargefed.tables.table import Table

MAX_PLAN_DAYS = 7
MAX_INTERVAL_KWH = 1e6
STEPS_S = (300, 600, 900, 1200, 1800, 3600)
ROUNDING_TOLERANCE_KWH = 1e-3


class ForecastFile:
    """Rows grouped by site. `read_demand` parses timestamps, since that needs the time zone."""

    def __init__(self, path: Path, date_order: DateOrder | None = None) -> None:
        self._table = table = read_table(path, lambda names: bool(_find_mean_columns(names)))
        self._date_order = date_order
        self._start = find_start_columns(table)
        self._mean = _parse_energy(
            table,
            require_single_column(table, _find_mean_columns(table.columns), "mean", "start,mean"),
        )
        self._deciles = _parse_deciles(table, self._mean)

        names = pl.Series(["site"] * len(table))
        for column in match_columns(table.columns, r"^(site|station)( name| id)?$")[:1]:
            if 0 < table.frame[column].null_count() < len(table):
                row = table.frame[column].is_null().arg_true()[0]
                raise table.build_cell_error(row, column, "is empty; name the site on every row")
            # Remove the apostrophe that the CSV writer adds to escape spreadsheet formulas.
            names = table.frame[column].fill_null("site").str.replace(r"^'([=+\-@])", "$1")
        names = names.str.replace_all(r"[\s\p{Cc}]+", " ").str.normalize("NFC")
        self._group = names.rank("dense").to_numpy() - 1
        order = np.argsort(self._group, kind="stable")
        rows = np.split(order, np.flatnonzero(np.diff(self._group[order])) + 1)
        self._rows: dict[SiteId, NDArray[np.intp]] = {
            names[int(site_rows[0])]: site_rows for site_rows in rows
        }
        self._statuses = [
            table.frame[column].to_numpy() for column in match_columns(table.columns, "^status$")
        ]
        self._starts: dict[str, NDArray[np.int64]] = {}

    @property
    def site_ids(self) -> list[SiteId]:
        return list(self._rows)

    def list_status_flags(self, site_id: SiteId) -> list[str]:
        """List which of `stale` and `no-history` occur in the status column for `site_id`."""
        flags = {flag for cells in self._statuses for flag in cells[self._rows[site_id]].tolist()}
        return sorted(flags & {"stale", "no-history"})

    def validate_timezone(self, demand: DemandDistribution, site: Site) -> None:
        """Refuse `site` if its zone disagrees with the UTC offsets of `demand`'s rows.

        Timestamps in UTC say nothing about the site, unless they are +00:00 and cover whole days.
        """
        rows, starts = self._rows[demand.site_id], self._starts[site.timezone]
        edges = int(demand.starts[0]), int(demand.starts[-1])
        cells = self._table.frame[self._start.date]
        offsets = [_parse_offset(cells[int(rows[starts[rows] == edge][0])]) for edge in edges]
        covers_utc_days = edges[0] % 86400 == (edges[1] + demand.step_s) % 86400 == 0
        if set(offsets) != {"+00:00"} or covers_utc_days:
            for timestamp, offset in zip(edges, offsets, strict=True):
                if offset:
                    validate_timezone(site, demand.site_id, timestamp, offset)

    def read_demand(
        self, site_id: SiteId, zone: str, day: date | None = None
    ) -> DemandDistribution:
        table, rows = self._table, self._rows[site_id]
        if zone not in self._starts:
            file_timezone = parse_header_timezone(self._start.date, zone)
            _, self._starts[zone] = read_starts(
                table, self._start, file_timezone, self._date_order, self._group
            )
        starts = self._starts[zone]
        rows = rows[np.argsort(starts[rows], kind="stable")]
        span = f"{get_local_day(starts[rows[0]], zone)} to {get_local_day(starts[rows[-1]], zone)}"
        if day:
            begin, end = (
                get_local_timestamp(day, zone),
                get_local_timestamp(day + timedelta(days=1), zone),
            )
            rows = rows[(starts[rows] >= begin) & (starts[rows] < end)]
            if not len(rows):
                raise InputError(
                    f"{table.path} forecasts {site_id} for {span}, not for the day {day}"
                )
        if starts[rows[-1]] - starts[rows[0]] >= MAX_PLAN_DAYS * 86400 + 3600:
            raise InputError(
                f"{table.path} forecasts {span}, but a plan covers at most {MAX_PLAN_DAYS} days; "
                "choose one with --day"
            )
        rows = self._drop_duplicate_rows(rows, starts)
        if len(rows) == 1:
            raise InputError(
                f"{table.format_location(rows[0])} is the only interval of {site_id[:60]!r}, "
                "so its length is unknown; give two or more"
            )
        step_s = _infer_step(
            table, rows, starts, lambda timestamp: format_local_time(timestamp, zone)
        )
        return DemandDistribution(
            site_id, starts[rows], step_s, self._mean[rows], self._deciles[rows]
        )

    def _drop_duplicate_rows(
        self, rows: NDArray[np.intp], starts: NDArray[np.int64]
    ) -> NDArray[np.intp]:
        is_duplicate = np.diff(starts[rows]) == 0
        differs = (np.diff(self._mean[rows]) != 0) | np.diff(self._deciles[rows], axis=0).any(
            axis=1
        )
        for index in np.flatnonzero(is_duplicate & differs)[:1]:
            problem = "is forecast twice, differently; keep one, or add a site column"
            raise self._table.build_cell_error(rows[index + 1], self._start.date, problem)
        return rows[np.r_[True, ~is_duplicate]]


def _parse_offset(cell: str) -> str | None:
    match = re.search(r":\d\d(?:\.\d+)? ?([-+]\d\d):?(\d\d)?$", cell.strip())
    return match and f"{match[1]}:{match[2] or '00'}".replace("-00:00", "+00:00")


def _find_mean_columns(names: Sequence[str]) -> list[str]:
    return match_columns(names, r"^mean\b") or match_columns(
        names, r"^((demand|energy|forecast) )?k ?wh$"
    )


def _parse_energy(table: Table, column: str) -> NDArray[np.float64]:
    if match_columns([column], r"\b(kw|mw|wh|mwh|w)$") and not match_columns([column], "k wh$"):
        raise InputError(f"{table.path}: wrong unit in {column!r}; give kWh per interval")
    kwh = parse_numbers(table, column, magnitude="small")
    for row in np.flatnonzero(~((kwh >= 0) & (kwh <= MAX_INTERVAL_KWH)))[:1].tolist():
        reason = "is negative" if kwh[row] < 0 else "is too large" if kwh[row] > 0 else "is missing"
        raise table.build_cell_error(
            row, column, f"{reason}; give 0 to {MAX_INTERVAL_KWH:,.0f} kWh"
        )
    return kwh


def _parse_deciles(table: Table, mean: NDArray[np.float64]) -> NDArray[np.float64]:
    """Interpolate omitted deciles. Without any quantile column, all deciles equal `mean`."""
    columns = {
        level: matches[0]
        for level in QUANTILE_LEVELS
        if (matches := match_columns(table.columns, rf"^[qp] ?{round(100 * level)}\b"))
    }
    if not columns:
        return np.repeat(mean[:, None], len(QUANTILE_LEVELS), axis=1)
    quantiles = np.column_stack([_parse_energy(table, column) for column in columns.values()])
    for row, index in np.argwhere(np.diff(quantiles) < -ROUNDING_TOLERANCE_KWH)[:1].tolist():
        lower, upper = list(columns.values())[index : index + 2]
        raise table.build_cell_error(row, upper, f"is below {lower}; quantiles must be in order")
    levels = [float(level) for level in columns]
    if 0.5 not in columns and not levels[0] < 0.5 < levels[-1]:
        quantiles, levels = np.sort(np.column_stack([quantiles, mean])), sorted([*levels, 0.5])
    weights = np.array([np.interp(QUANTILE_LEVELS, levels, unit) for unit in np.eye(len(levels))])
    return np.maximum.accumulate(quantiles, axis=1) @ weights


def _infer_step(
    table: Table,
    rows: NDArray[np.intp],
    starts: NDArray[np.int64],
    format_timestamp: Callable[[int], str],
) -> int:
    gaps = np.diff(starts[rows])
    step_s = int(gaps.min())
    if step_s not in STEPS_S:
        raise InputError(
            f"{table.format_location(rows[gaps.argmin() + 1])}: intervals are "
            f"{step_s / 60:g} minutes apart; use 5, 10, 15, 20, 30 or 60"
        )
    for index in np.flatnonzero(gaps != step_s)[:1]:
        raise InputError(
            f"{table.format_location(rows[index])}: the next interval, "
            f"{format_timestamp(starts[rows[index]] + step_s)}, is missing; "
            "missing demand is not treated as zero"
        )
    return step_s

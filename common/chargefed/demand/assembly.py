"""Conversion of screened records into one series per site, with NaN for unknown intervals."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched

import numpy as np
import polars as pl

from chargefed.demand.grid import IntervalGrid
from chargefed.demand.outages import find_file_gaps, find_meter_outages
from chargefed.demand.records import HOUR, IS_ACCEPTED, Floats, Reason
from chargefed.demand.series import DemandSeries
from chargefed.runtime.identifiers import SiteId

# The time masked after the start of a pending or an unfinished session, and the maximum time by
# which charging extends a series past the last start.
PENDING_S, UNFINISHED_S, OVERHANG_S = 12 * HOUR, HOUR, 24 * HOUR
# The rows of the sites are copied in batches, each of which costs one pass over all rows.
MIN_BATCH_ROWS, MAX_BATCH_COUNT = 100_000, 16

_SESSION = pl.col("kind") == "sessions"
_OPEN = pl.col("reason").is_in([Reason.PENDING.value, Reason.UNFINISHED.value])
# Rows that prove that the export covers their start time, even if they are rejected.
_DATED = (
    IS_ACCEPTED | _OPEN | pl.col("reason").is_in([Reason.DUPLICATE.value, Reason.CONFLICT.value])
)


class _SessionCoverage:
    """The period that the session files cover for each site, including times without sessions."""

    def __init__(self, records: pl.DataFrame) -> None:
        rows = records.lazy().filter(_SESSION & _DATED)
        self.starts = rows.select("file", "start").collect()
        accepted = pl.when(IS_ACCEPTED)
        self.periods = (
            rows.group_by("file")
            .agg(
                first=pl.col("start").min(),
                last=pl.col("start").max(),
                charging_end=accepted.then("until").max(),
                disconnect=accepted.then(pl.max_horizontal("until", "end")).max(),
            )
            .collect()
        )
        site_files = rows.group_by("site", "file").agg().collect().group_by("site").agg("file")
        self.files = {site: frozenset(files) for site, files in site_files.iter_rows()}
        self.file_groups = set(self.files.values())
        self.cache: dict[frozenset[int], tuple[float, list[tuple[float, float]]]] = {}

    def get_coverage(self, site_id: SiteId) -> tuple[float, list[tuple[float, float]]]:
        """Return the end timestamp of the site's data and the gaps between its files."""
        # A site without sessions is absent from a fleet's export, which still covers it.
        files = frozenset().union(
            *(other for other in self.file_groups if other & self.files[site_id])
        )
        if files not in self.cache:
            in_files = pl.col("file").is_in(list(files))
            periods = self.periods.filter(in_files)
            spans = periods["first", "last"].rows()
            latest, last_charging_end, last_disconnect = (
                periods["last", "charging_end", "disconnect"].max().row(0)
            )
            # After the last start, only sessions already in progress are known.
            end = max(
                latest + 1,
                min(last_charging_end or 0, latest + OVERHANG_S),
                min(last_disconnect or 0, latest + HOUR),
            )
            gaps = []
            if len(spans) > 1:
                starts = self.starts.filter(in_files)["start"].to_numpy()
                gaps = find_file_gaps(spans, np.sort(starts))
            self.cache[files] = end, gaps
        return self.cache[files]


def build_series(
    records: pl.DataFrame, timezone: str, resolution_minutes: int, site_id: SiteId | None = None
) -> Iterator[DemandSeries]:
    """Yield the series of each site in sorted order, or only that of `site_id`."""
    coverage = _SessionCoverage(records)
    used = records.lazy().filter(IS_ACCEPTED | _OPEN)
    used = used if site_id is None else used.filter(pl.col("site") == site_id)
    used = used.select(
        "site", "kind", "charger", "connector", "start", "delay_s", "until", "kwh", "reason"
    )
    site_ids = used.filter(IS_ACCEPTED).group_by("site").agg().collect()["site"].to_list()
    batch_count = min(MAX_BATCH_COUNT, records.height // MIN_BATCH_ROWS + 1)
    for batch in batched(sorted(site_ids), len(site_ids) // batch_count + 1, strict=False):
        batch_rows = used.filter(pl.col("site").is_in(batch)).collect()
        rows_by_site = batch_rows.partition_by("site", as_dict=True)
        for site in batch:
            rows = rows_by_site.pop((site,))
            yield _build_site_series(SiteId(site), rows, coverage, timezone, resolution_minutes)


def _build_site_series(
    site_id: SiteId,
    rows: pl.DataFrame,
    coverage: _SessionCoverage,
    timezone: str,
    resolution_minutes: int,
) -> DemandSeries:
    start, until, kwh = (rows[name].to_numpy() for name in ("start", "until", "kwh"))
    accepted, session = rows["reason"].is_null().to_numpy(), (rows["kind"] == "sessions").to_numpy()
    end, gaps = coverage.get_coverage(site_id) if session.any() else (0, [])
    last = max(end, until[~session].max(initial=0))
    grid = IntervalGrid.from_period(start[accepted].min(), last, resolution_minutes * 60, timezone)

    values = np.full(grid.size, np.nan)
    if (sessions := accepted & session).any():
        covered = grid.get_slice(start[sessions].min(), end)
        charging_start = (start + rows["delay_s"].fill_null(0).to_numpy())[sessions]
        energy = grid.distribute_amounts(charging_start, until[sessions], kwh[sessions])
        values[covered] = energy[covered]
        unfinished = []
        for row in np.flatnonzero(~accepted):
            if rows["reason"][int(row)] == Reason.PENDING:
                values[grid.get_slice(start[row], start[row] + PENDING_S)] = np.nan
            else:
                unfinished.append((start[row], start[row] + UNFINISHED_S))
        for period in (*gaps, *unfinished):
            # Keep the recorded energy, and mask only the zeros.
            part = values[grid.get_slice(*period)]
            part[part == 0] = np.nan
    if not session.all():
        metered = _sum_meters(rows.filter(~_SESSION), grid)
        values = np.where(np.isnan(metered), values, metered)

    series = DemandSeries(site_id, timezone, resolution_minutes, grid.start, values)
    outages = find_meter_outages(series)
    for outage in outages:
        values[grid.get_slice(outage.start, outage.end)] = np.nan
    return replace(series, outages=tuple(outages))


def _sum_meters(rows: pl.DataFrame, grid: IntervalGrid) -> Floats:
    """Sum a site's meters. An interval is NaN unless every active meter covers it completely."""
    total, seen = np.zeros(grid.size), np.zeros(grid.size, dtype=bool)
    meters = rows.partition_by("charger", "connector")
    for meter in meters:
        start, until, kwh = (meter[name].to_numpy() for name in ("start", "until", "kwh"))
        energy, seconds = (
            grid.distribute_amounts(start, until, amount) for amount in (kwh, until - start)
        )
        if meter["kind"][0] == "intervals" and _omits_zeros(start, until, kwh):
            is_covered = seconds <= 1.01 * grid.step
        else:
            is_covered = np.abs(seconds - grid.step) <= 0.02 * grid.step
            # A register's first and last readings, and a reset, fall inside an interval.
            is_covered |= (meter["kind"][0] == "register") & (seconds > 0)
        span = grid.get_slice(start.min(), until.max())
        total[span] += np.where(is_covered, energy, np.nan)[span]
        seen[span] = True
    return np.where(seen, total, np.nan)


def _omits_zeros(start: Floats, until: Floats, kwh: Floats) -> bool:
    """Return whether the meter appears to log rows only for intervals with nonzero energy."""
    breaks = np.count_nonzero(np.sort(start)[1:] > np.sort(until)[:-1])
    filled = (until - start).sum() / (until.max() - start.min())
    return bool(breaks >= 5 and filled < 0.8 and (kwh == 0).mean() < 0.01)

"""Summary statistics of a `DemandDataset`, as printed by `inspect`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from chargefed.demand.anomalies import screen_series
from chargefed.demand.reading import DemandDataset, RowTotals
from chargefed.demand.records import DAY, HOUR, IS_ACCEPTED, Floats
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.local_time import format_local_time

MAX_EXAMPLES = 3


@dataclass(frozen=True)
class SiteCoverage:
    site_id: SiteId
    first: str
    last: str
    kwh: float
    known_fraction: float  # fraction of intervals that are not NaN
    outage_count: int
    outliers: list[str]  # the local start of each interval that forecasts ignore
    outlier_kwh: float
    silent_days: int

    def to_json(self) -> dict[str, Any]:
        return {
            "site": self.site_id,
            "first": self.first,
            "last": self.last,
            "kwh": self.kwh,
            "known_share": self.known_fraction,
            "dead_meters": self.outage_count,
            "outliers": self.outliers,
            "outlier_kwh": self.outlier_kwh,
            "silent_days": self.silent_days,
        }


@dataclass(frozen=True)
class DatasetSummary:
    dataset: DemandDataset
    coverage: list[SiteCoverage]
    week_kw: Floats  # total mean load by local weekday (Monday is 0) and hour
    masked_kwh: float  # accepted energy in masked intervals

    def format_time_range(self) -> tuple[str | None, str | None]:
        """Return the local start times of the first and last accepted rows."""
        start = pl.col("start").filter(IS_ACCEPTED)
        first, last = self.dataset.records.select(first=start.min(), last=start.max()).row(0)
        if first is None:
            return None, None
        timezone = self.dataset.timezone
        return format_local_time(first, timezone), format_local_time(last, timezone)

    def list_example_locations(self, reason: str) -> list[str]:
        rows = self.dataset.records.select("file", "line", "reason").filter(reason=reason)
        exports = self.dataset.exports
        return [
            f"{exports[file].path}, {exports[file].row_label} {line}"
            for file, line, _ in rows.head(MAX_EXAMPLES).iter_rows()
        ]

    def to_json(self) -> dict[str, Any]:
        dataset = self.dataset
        first, last = self.format_time_range()
        return {
            "rows": dataset.row_count,
            "kept": _serialize_totals(dataset.accepted),
            "set_aside": {
                reason: _serialize_totals(totals) for reason, totals in dataset.rejected.items()
            },
            "sites": dataset.site_ids,
            "first": first,
            "last": last,
            "masked_kwh": round(self.masked_kwh, 3),
            "coverage": [site.to_json() for site in self.coverage],
            "files": [
                {"path": export.path, "kind": export.kind, "columns": export.roles}
                for export in dataset.exports
            ],
            "notes": list(dataset.notes),
        }


def _serialize_totals(totals: RowTotals) -> dict[str, float]:
    return {"rows": totals.row_count, "kwh": round(totals.kwh, 6)}


def summarize_dataset(dataset: DemandDataset) -> DatasetSummary:
    coverage, week_kw, unmasked_kwh = [], np.zeros(7 * 24), 0.0
    first, hours = 0, np.zeros(0, dtype=np.int64)
    for series in dataset.iterate_series():
        if not len(hours):
            first, hours = _compute_hours_of_week(dataset, series.start)
        known = ~np.isnan(series.kwh)
        kwh = np.where(known, series.kwh, 0)
        offset = (series.start - first) // series.step_s
        slots = hours[offset : offset + len(kwh)]
        screened = screen_series(series)
        is_plotted = known & ~np.isin(series.starts, screened.outlier_starts)
        seconds = np.bincount(slots, is_plotted, 7 * 24) * series.step_s
        week_kw += np.bincount(slots, kwh * is_plotted, 7 * 24) / np.maximum(seconds, 1) * HOUR
        unmasked_kwh += kwh.sum()
        coverage.append(
            SiteCoverage(
                series.site_id,
                format_local_time(series.start, series.timezone),
                format_local_time(series.end, series.timezone),
                round(float(kwh.sum()), 3),
                round(float(known.mean()), 4),
                len(series.outages),
                [format_local_time(t, series.timezone) for t in screened.outlier_starts.tolist()],
                round(screened.outlier_kwh, 3),
                screened.silent_days,
            )
        )
    masked = max(0.0, dataset.accepted.kwh - float(unmasked_kwh))
    return DatasetSummary(dataset, coverage, week_kw.reshape(7, 24), masked)


def _compute_hours_of_week(dataset: DemandDataset, grid_timestamp: int) -> tuple[int, np.ndarray]:
    """Return the start of a grid covering all sites, and each interval's local hour of the week."""
    step = dataset.resolution_minutes * 60
    start = pl.col("start").filter(IS_ACCEPTED).min()
    until = pl.col("until").filter(IS_ACCEPTED).max()
    earliest, latest = dataset.records.select(start, until).row(0)
    first = grid_timestamp - int((grid_timestamp - earliest) // step + 2) * step
    timestamps = pl.from_epoch(pl.Series(np.arange(first, int(latest) + 3 * DAY, step)), "s")
    local = timestamps.dt.replace_time_zone("UTC").dt.convert_time_zone(dataset.timezone)
    return first, ((local.dt.weekday().cast(pl.Int64) - 1) * 24 + local.dt.hour()).to_numpy()

"""Analysis of timestamp spacing, to distinguish series from sessions and infer interval lengths.

In every function, `groups` contains the meter key of each row.
"""

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.records import HOUR, Floats

type Groups = NDArray[np.uint64]
STEPS = np.array([3600, 1800, 900])
MIN_REGULAR_RUN = 12  # consecutive equal gaps that indicate a new resolution, not missing rows


def _compute_gaps(timestamps: Floats, groups: Groups) -> tuple[NDArray[np.intp], Floats]:
    """Return the sort order by meter and time, and each gap to the next row (NaN for the last)."""
    order = np.lexsort((timestamps, groups))
    gaps = np.diff(timestamps[order], append=np.nan)
    gaps[:-1][groups[order][1:] != groups[order][:-1]] = np.nan
    return order, gaps


def is_series(starts: Floats, ends: Floats | None, groups: Groups) -> bool:
    dated = ~np.isnan(starts)
    if not dated.any():
        return False
    if ends is not None:
        lengths = (ends - starts)[dated]
        is_typical = (lengths > 0) & (lengths <= HOUR) & ((lengths + 1) % 60 < 2)
        if is_typical.mean() < 0.95:
            return False
        # In a series, each interval starts at the end of the previous one.
        order, gaps = _compute_gaps(starts, groups)
        contiguous = np.abs(gaps - (ends - starts)[order])[gaps > 0] <= 60
        has_simultaneous_rows = (gaps == 0).mean() > 0.05
        return bool(
            not has_simultaneous_rows
            and len(contiguous) >= 3
            and contiguous.mean() >= 0.8
            and len(np.unique(lengths[is_typical])) <= 6
        )
    return bool((starts[dated] % 900 == 0).mean() >= 0.95) or is_regular(
        starts, groups, min_gap_count=3
    )


def is_regular(timestamps: Floats, groups: Groups, *, min_gap_count: int) -> bool:
    """Return whether 80% of at least `min_gap_count` gaps are near a median of up to 1.1 hours."""
    gaps = _compute_gaps(timestamps, groups)[1]
    positive_gaps = gaps[gaps > 0]
    if len(positive_gaps) < min_gap_count or np.median(positive_gaps) > 1.1 * HOUR:
        return False
    return bool((np.abs(positive_gaps / np.median(positive_gaps) - 1) < 0.1).mean() >= 0.8)


def compute_register_rates(timestamps: Floats, readings: Floats, groups: Groups) -> Floats:
    """Return the increase per hour between consecutive register readings."""
    rows = readings > 0
    order, gaps = _compute_gaps(timestamps[rows], groups[rows])
    return np.diff(readings[rows][order], append=np.nan) / np.where(gaps > 0, gaps, np.nan) * HOUR


def infer_interval_lengths(timestamps: Floats, groups: Groups) -> Floats:
    order, gaps = _compute_gaps(timestamps, groups)
    lengths = np.empty(len(timestamps))
    overall = _infer_step(timestamps, gaps)
    for rows in np.split(np.arange(len(order)), np.flatnonzero(np.diff(groups[order])) + 1):
        meter_gaps = gaps[rows]
        step = _infer_step(timestamps[order[rows]], meter_gaps) if len(rows) > 100 else overall
        # Equal timestamps use the gap after the last of them.
        meter_gaps = meter_gaps[
            np.minimum.accumulate(
                np.where(meter_gaps == 0, len(meter_gaps), np.arange(len(meter_gaps)))[::-1]
            )[::-1]
        ]
        run = np.cumsum(np.diff(meter_gaps, prepend=0) != 0)
        regular = (np.bincount(run)[run] >= MIN_REGULAR_RUN) & (meter_gaps <= HOUR)
        length = np.where(regular | (meter_gaps < 1.5 * step), meter_gaps, step)
        if len(meter_gaps) > 1 and regular[-2]:
            length[-1] = meter_gaps[-2]
        lengths[order[rows]] = length
    return lengths


def _infer_step(timestamps: Floats, gaps: Floats) -> float:
    positive_gaps = gaps[gaps > 0]
    if not len(positive_gaps):
        return float(next((step for step in STEPS if not (timestamps % step > 0).any()), STEPS[-1]))
    if (positive_gaps % 900 == 0).mean() < 0.95:
        typical = float(np.median(positive_gaps))
        return round(typical / 60) * 60 or typical
    coarse = len(positive_gaps) >= 4 and np.median(positive_gaps) > HOUR
    if coarse and (np.abs(positive_gaps - np.median(positive_gaps)) <= HOUR).mean() > 0.9:
        return float(np.median(positive_gaps))
    return float(next(step for step in STEPS if (positive_gaps % step == 0).mean() >= 0.95))


def is_cumulative(timestamps: Floats, values: Floats, groups: Groups, *, named: bool) -> bool:
    """Return whether `values` are register readings. `named` means that the header says so."""
    rows = (values > 0) & ~np.isnan(timestamps)
    order, gaps = _compute_gaps(timestamps[rows], groups[rows])
    readings = values[rows][order]
    changes = np.diff(readings, append=np.nan)[gaps > 0]
    rises, falls = (changes > 0).sum(), (changes < 0).sum()
    if named:
        return bool(falls < 5 or falls < 0.3 * rises)
    if rises and falls <= 1 and readings.max() > 1000 * max(np.median(changes[changes > 0]), 1):
        return True
    if not rises or falls > 0.02 * rises:
        return False
    # A short increasing run may be ordinary load, unless its level far exceeds its increments.
    level = np.median(readings)
    return bool(rises >= 24 or level > max(1000, 20 * np.median(changes[changes > 0])))

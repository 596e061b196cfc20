"""Choosing an earlier delivery day to estimate from, and mapping its intervals onto another."""

from datetime import date, timedelta
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.day_grid import DAY_S, to_wall_clock
from chargefed.runtime.local_time import list_interval_starts

HISTORY_DAYS = 14
FIRST_WEEKEND_DAY = 5


def list_history_days(day: date) -> list[date]:
    """Return the HISTORY_DAYS before `day`: the same weekday first, then the same kind of day."""
    is_weekend = day.weekday() >= FIRST_WEEKEND_DAY

    def compute_distance(earlier_day: date) -> tuple[bool, bool, timedelta]:
        weekday = earlier_day.weekday()
        is_other_kind = (weekday >= FIRST_WEEKEND_DAY) != is_weekend
        return weekday != day.weekday(), is_other_kind, day - earlier_day

    earlier_days = (day - timedelta(days=age_days) for age_days in range(1, HISTORY_DAYS + 1))
    return sorted(earlier_days, key=compute_distance)


@lru_cache(maxsize=1024)
def align_intervals(
    source: tuple[date, str], target: tuple[date, str], minutes: int
) -> NDArray[np.intp] | slice:
    """Map each `target` interval to the `source` interval at the same time in the source's zone.

    Where the two days overlap, that is the same instant.
    """
    if source == target:
        return slice(None)
    source_slots, target_slots = (
        to_wall_clock(list_interval_starts(*grid, minutes), source[1]) % DAY_S // (60 * minutes)
        for grid in (source, target)
    )
    return np.abs(np.subtract.outer(target_slots, source_slots)).argmin(axis=1)

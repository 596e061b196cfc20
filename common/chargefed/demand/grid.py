"""Distribution of energy over a regular interval grid."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np

from chargefed.demand.records import HOUR, Floats
from chargefed.runtime.local_time import find_zone

MAX_CHARGING_KW = 400
# The default charging time is TAPER_S plus the energy at ASSUMED_KW, capped by the connection time.
TAPER_S, ASSUMED_KW = HOUR, 5.0
MAX_ASSUMED_CHARGING_S = 12 * HOUR


def estimate_charging_seconds(kwh: Floats, connected_s: Floats, reported_s: Floats) -> Floats:
    """Return each session's charging time. It uses no other session, and thus no future data."""
    assumed = np.minimum(TAPER_S + kwh / ASSUMED_KW * HOUR, MAX_ASSUMED_CHARGING_S)
    min_seconds = kwh / MAX_CHARGING_KW * HOUR
    seconds = np.fmin(np.where(reported_s >= min_seconds, reported_s, assumed), connected_s)
    return np.maximum(np.where(seconds < min_seconds / 4, min_seconds, seconds), 1)


@dataclass(frozen=True)
class IntervalGrid:
    start: int
    step: int
    size: int

    @classmethod
    def from_period(cls, first: float, last: float, step: int, timezone: str) -> IntervalGrid:
        offset = datetime.fromtimestamp(first, find_zone(timezone)).utcoffset()
        start = int(first - (first + (offset.total_seconds() if offset else 0)) % step)
        return cls(start, step, max(1, int(np.ceil((last - start) / step))))

    def get_slice(self, start: float, end: float) -> slice:
        """Return the slice of the intervals that overlap the period from `start` to `end`."""
        first, last = (start - self.start) // self.step, np.ceil((end - self.start) / self.step)
        return slice(max(0, int(first)), max(0, int(last)))

    def distribute_amounts(self, starts: Floats, ends: Floats, amounts: Floats) -> Floats:
        """Distribute each amount uniformly over its period; exact within a single interval."""
        begin, finish = (starts - self.start) / self.step, (ends - self.start) / self.step
        first = np.floor(begin).astype(np.int64)
        last = np.maximum(np.ceil(finish).astype(np.int64) - 1, first)
        size = max(self.size, int(last.max(initial=0)) + 1)
        is_multi_interval = last > first
        totals = np.bincount(first[~is_multi_interval], amounts[~is_multi_interval], size).astype(
            float
        )
        if is_multi_interval.any():
            first, last, begin, finish = (
                first[is_multi_interval],
                last[is_multi_interval],
                begin[is_multi_interval],
                finish[is_multi_interval],
            )
            rate = amounts[is_multi_interval] / (finish - begin)
            totals += np.bincount(first, rate * (first + 1 - begin), size)
            totals += np.bincount(last, rate * (finish - last), size)
            middle = np.cumsum(np.bincount(first + 1, rate, size) - np.bincount(last, rate, size))
            # The cumulative sum leaves rounding errors in intervals that must be exactly zero.
            totals += np.where(middle > 1e-9, middle, 0)
        return totals[: self.size]

"""A site's demand as a matrix of local days by wall-clock slots.

A day number counts days since 1970-01-01.
"""

from dataclasses import dataclass
from datetime import date, datetime
from functools import lru_cache
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.series import DemandSeries
from chargefed.demand.weather import Weather
from chargefed.runtime.local_time import find_zone, list_interval_starts

DAY_S = 86_400
_EPOCH = date(1970, 1, 1).toordinal()


def to_day_number(day: date) -> int:
    return day.toordinal() - _EPOCH


def from_day_number(number: int | np.integer) -> date:
    return date.fromordinal(int(number) + _EPOCH)


def get_weekdays(days: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the weekday of each day number in `days`. Monday is 0."""
    return (days + 3) % 7


def to_wall_clock(starts: NDArray[np.int64], timezone: str) -> NDArray[np.int64]:
    """Convert the ascending Unix times `starts` to local wall-clock seconds since 1970."""

    def get_offsets(timestamps: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.fromiter(map(_get_utc_offset_s, timestamps.tolist(), repeat(timezone)), np.int64)

    # Sample the offset every `stride` timestamps, and look up each one only where it changes.
    stride = 96
    probes = get_offsets(np.append(starts[::stride], starts[-1:]))
    shifts = np.repeat(probes[:-1], stride)[: len(starts)]
    for block in np.flatnonzero(np.diff(probes)):
        span = slice(block * stride, (block + 1) * stride)
        shifts[span] = get_offsets(starts[span])
    return starts + shifts


@lru_cache(maxsize=16_384)
def _get_utc_offset_s(timestamp: int, timezone: str) -> int:
    offset = datetime.fromtimestamp(timestamp, find_zone(timezone)).utcoffset()
    return int(offset.total_seconds()) if offset else 0


def get_day_slots(day: date, series: DemandSeries) -> NDArray[np.int64]:
    """Return the wall-clock slot of each interval of `day`. DST skips or repeats slots."""
    starts = list_interval_starts(day, series.timezone, series.resolution_minutes)
    return to_wall_clock(starts, series.timezone) % DAY_S // series.step_s


@dataclass(frozen=True)
class DayGrid:
    """Demand by day and wall-clock slot. A cell index is `day_number * slots_per_day + slot`."""

    timezone: str
    first_day: int
    kwh: NDArray[np.float32]  # shape (days, slots_per_day); NaN is unknown
    weather: Weather | None = None
    region: str | None = None

    @property
    def slots_per_day(self) -> int:
        return self.kwh.shape[1]

    @property
    def days(self) -> NDArray[np.int64]:
        return self.first_day + np.arange(len(self.kwh))

    @classmethod
    def from_series(cls, series: DemandSeries) -> DayGrid:
        slots = DAY_S // series.step_s
        if not len(series.kwh):
            unknown_day = np.full((1, slots), np.nan, np.float32)
            return cls(series.timezone, 0, unknown_day, series.weather, series.region)
        cells = to_wall_clock(series.starts, series.timezone) // series.step_s
        first_day = int(cells.min()) // slots
        kwh = np.full((int(cells.max()) // slots - first_day + 1, slots), np.nan, np.float32)
        # In a repeated DST hour, the second occurrence overwrites the first.
        kwh.reshape(-1)[cells - first_day * slots] = series.kwh.clip(min=0)
        return cls(series.timezone, first_day, kwh, series.weather, series.region)

    def get_rows(self, days: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the rows of the day numbers `days`, with NaN outside the grid."""
        index = days - self.first_day
        rows = self.kwh[index.clip(0, len(self.kwh) - 1)]
        rows[(index < 0) | (index >= len(self.kwh))] = np.nan
        return rows

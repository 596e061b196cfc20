"""Hourly weather for an area: observations, followed by forecasts. `weather_file` reads it."""

from dataclasses import dataclass
from datetime import date

import numpy as np
from numpy.typing import NDArray

from chargefed.runtime.local_time import list_interval_starts

HOUR_S = 3600

# The plausible range of each variable, slightly beyond the records for inhabited places.
VARIABLE_RANGES = {
    "temperature_c": (-70.0, 60.0),
    "precipitation_mm": (0.0, 310.0),
    "wind_ms": (0.0, 80.0),
}
VARIABLES = tuple(VARIABLE_RANGES)
TEMPERATURE, PRECIPITATION, WIND = range(len(VARIABLES))

MAX_HOURS = 100 * 366 * 24
# Above this fraction of implausible values the unit is wrong, so the others are wrong too.
_MAX_IMPLAUSIBLE_FRACTION = 0.05


@dataclass(frozen=True, eq=False)
class Weather:
    """Every value is within `VARIABLE_RANGES`, or NaN for unknown."""

    start: int  # Unix time in seconds, a multiple of HOUR_S
    values: NDArray[np.float32]  # (hours, VARIABLES)
    problems: tuple[str, ...] = ()  # what the source had that was discarded

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Weather)
            and self.start == other.start
            and np.array_equal(self.values, other.values, equal_nan=True)
        )

    @property
    def end(self) -> int:
        return self.start + len(self.values) * HOUR_S

    @property
    def starts(self) -> NDArray[np.int64]:
        return np.arange(self.start, self.end, HOUR_S, dtype=np.int64)

    def get_values_at(self, timestamps: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return (..., VARIABLES) for the hours that contain `timestamps`; NaN outside."""
        index = (timestamps - self.start) // HOUR_S
        inside = (index >= 0) & (index < len(self.values))
        values = np.full((*timestamps.shape, len(VARIABLES)), np.nan, np.float32)
        values[inside] = self.values[index[inside]]
        return values

    def covers_day(self, day: date, timezone: str) -> bool:
        """Return whether at least half of the hours of the local `day` have a known value."""
        values = self.get_values_at(list_interval_starts(day, timezone, 60))
        return bool(np.isnan(values).all(axis=1).mean() <= 0.5)

    def select_period(self, start: float, end: float) -> Weather:
        """Return the hours that begin in [start, end)."""
        first, stop = np.searchsorted(self.starts, [start, end]).tolist()
        return Weather(self.start + first * HOUR_S, self.values[first:stop], self.problems)

    def merge(self, newer: Weather) -> Weather:
        """Return the union of both periods. A known value of `newer` takes precedence."""
        problems = self.problems + newer.problems
        if not (len(self.values) and len(newer.values)):
            source = self if len(self.values) else newer
            return Weather(source.start, source.values, problems)
        starts = np.arange(min(self.start, newer.start), max(self.end, newer.end), HOUR_S)
        values = newer.get_values_at(starts)
        values = np.where(np.isnan(values), self.get_values_at(starts), values)
        return Weather(int(starts[0]), values, problems)


def describe_missing_day(weather: Weather | None, day: date, timezone: str) -> list[str]:
    """Return the problem to report if `weather` does not cover `day`."""
    if weather and weather.covers_day(day, timezone):
        return []
    return [f"there is no weather for {day}, so that day is forecast without it"]


def discard_implausible_values(
    values: NDArray[np.floating], source: str
) -> tuple[NDArray[np.float32], tuple[str, ...]]:
    """Replace values outside `VARIABLE_RANGES` with NaN, and describe what was replaced."""
    values, problems = values.astype(np.float64), []
    for index, (name, (low, high)) in enumerate(VARIABLE_RANGES.items()):
        column = values[:, index]
        is_implausible = (column < low) | (column > high)
        if not (count := int(is_implausible.sum())):
            continue
        known_count = int((~np.isnan(column)).sum())
        problem = (
            f"{source}: {count:,} of {known_count:,} values of {name} are outside {low:g} to "
            f"{high:g}, such as {column[is_implausible][0]:g}"
        )
        if count > _MAX_IMPLAUSIBLE_FRACTION * known_count:
            problems.append(f"{problem}, so {name} is not used; check its unit")
            column[:] = np.nan
        else:
            problems.append(f"{problem}, and are treated as unknown")
            column[is_implausible] = np.nan
    return values.astype(np.float32), tuple(problems)

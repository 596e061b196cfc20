"""A site's forecast for one local day."""

from dataclasses import dataclass
from datetime import date
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.local_time import list_interval_starts

QUANTILE_LEVELS = np.arange(1, 10) / 10
QUANTILE_COLUMNS = tuple(f"q{10 * decile}" for decile in range(1, 10))

# Not a `type` statement: the codec lists the values with `typing.get_args`.
ForecastStatus = Literal["ok", "masked", "silent", "stale", "no-history"]
CURRENT_STATUSES = frozenset({"ok", "masked", "silent"})  # The forecast rests on recent data.


@dataclass(frozen=True)
class DayForecast:
    site_id: SiteId
    day: date
    timezone: str
    resolution_minutes: int
    mean: NDArray[np.float64]  # kWh per interval
    quantiles: NDArray[np.float64]  # kWh, (intervals, QUANTILE_LEVELS); sorted and non-negative
    issued_at: int  # Unix time in seconds
    data_until: int | None  # end of the latest observed interval that the forecast used
    model_version: int
    status: ForecastStatus
    # The largest ratio, up or down, by which the weather scaled an interval. It is never sent.
    weather_ratio: float = 1.0

    @property
    def starts(self) -> NDArray[np.int64]:
        return list_interval_starts(self.day, self.timezone, self.resolution_minutes)

"""A forecast of the total from the meter alone: the first model, with the pool as one site.

It lacks the stations' latest hours and their plans, but it has no privacy noise, and it sees how
the sites vary together.
"""

from datetime import date
from functools import cache, lru_cache

import numpy as np

from chargefed.demand.day_grid import DAY_S
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.forecasting.first_model import load_shipped_weights
from chargefed.forecasting.history_window import WINDOW_DAYS
from chargefed.forecasting.model import SiteModel
from chargefed.runtime.identifiers import SiteId

_CACHED_DAYS = 128  # more than the days that one correction forecasts


def forecast_from_meter(meter: DemandSeries, day: date, until: int) -> DayForecast:
    """Forecast `day` from the intervals of `meter` that end by the Unix time `until`."""
    known = meter.until(until)
    skipped_count = max(0, len(known.kwh) - WINDOW_DAYS * DAY_S // meter.step_s)
    return _forecast_from_window(
        meter.timezone,
        meter.resolution_minutes,
        meter.start + skipped_count * meter.step_s,
        known.kwh[skipped_count:].astype(np.float32).tobytes(),
        day,
    )


# Each day's correction repeats the past days' forecasts. The key holds the readings themselves, so
# a revised meter total never gets a stale result.
@lru_cache(maxsize=_CACHED_DAYS)
def _forecast_from_window(
    timezone: str, resolution_minutes: int, start: int, readings: bytes, day: date
) -> DayForecast:
    kwh = np.frombuffer(readings, np.float32).astype(np.float64)
    series = DemandSeries(SiteId("meter"), timezone, resolution_minutes, start, kwh)
    return _load_model().forecast_day(series, day, series.end)


@cache
def _load_model() -> SiteModel:
    return SiteModel.from_shared_weights(load_shipped_weights(), 0)

"""Forecasts as CSV, in kWh per interval."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np

from chargefed.forecasting.day_forecast import QUANTILE_COLUMNS, DayForecast
from chargefed.runtime.local_time import format_local_time
from chargefed.tables.writing import format_csv

COLUMNS = (
    *("site", "start", "mean", *QUANTILE_COLUMNS),
    *("issued_at", "data_until", "model_version", "status"),
)

# Cached because all sites of a fleet have the same timestamps.
_format_timestamp = lru_cache(maxsize=65_536)(format_local_time)


def format_forecast_csv(forecasts: Iterable[DayForecast]) -> str:
    return format_csv(COLUMNS, (row for forecast in forecasts for row in _iterate_rows(forecast)))


def _iterate_rows(forecast: DayForecast) -> Iterator[tuple[object, ...]]:
    timezone, data_until = forecast.timezone, forecast.data_until
    metadata = (
        _format_timestamp(forecast.issued_at, timezone),
        None if data_until is None else _format_timestamp(data_until, timezone),
        forecast.model_version,
        forecast.status,
    )
    kwh = np.column_stack([forecast.mean, forecast.quantiles]).round(4) + 0.0  # -0.0 becomes 0.0
    for start, values in zip(forecast.starts.tolist(), kwh.tolist(), strict=True):
        yield (forecast.site_id, _format_timestamp(start, timezone), *values, *metadata)

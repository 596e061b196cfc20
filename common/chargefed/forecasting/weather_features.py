"""The weather neuron's inputs: each indicator's departure from that of the preceding days.

A site's baseline profiles already reflect the recent weather, so only the departure is news. An
input is 0 where the weather is unknown. Nothing after the end of the target day is read.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from chargefed.demand.day_grid import from_day_number
from chargefed.demand.weather import HOUR_S, Weather
from chargefed.forecasting.feature_layout import WEATHER_FEATURES
from chargefed.runtime.local_time import get_local_timestamp

type Floats = NDArray[np.float32]

WEATHER_WINDOW_DAYS = 16  # the target day, the issue day, and the days of the baseline

_BASELINE_HALF_LIFE_DAYS = 4
_BASELINE_WEIGHTS = np.repeat(
    0.5 ** (np.arange(WEATHER_WINDOW_DAYS - 2)[::-1] / _BASELINE_HALF_LIFE_DAYS), 24
).astype(np.float32)
_MIN_BASELINE_HOURS = 48
_HEATING_BELOW_C, _COOLING_ABOVE_C, _SNOW_BELOW_C = 15, 22, 2.5
_MAX_INPUT = 2


def build_weather_features(
    weather: Weather | None, timezone: str, days: NDArray[np.int64]
) -> Floats:
    """Return (days, 24, WEATHER_FEATURES), by the hours since each day's local midnight."""
    if weather is None:
        return np.zeros((len(days), 24, len(WEATHER_FEATURES)), np.float32)
    midnights, ends = (
        np.array([[get_local_timestamp(from_day_number(day), timezone)] for day in boundaries])
        for boundaries in (days, days + 1)
    )
    offsets_s = HOUR_S * np.arange(24 - 24 * WEATHER_WINDOW_DAYS, 24)
    values = weather.get_values_at(np.minimum(midnights + offsets_s, ends - HOUR_S))
    temperature_c, precipitation_mm, wind_ms = np.moveaxis(values, -1, 0)
    # The divisors give the indicators' departures similar variances.
    cold = _subtract_baseline((_HEATING_BELOW_C - temperature_c).clip(min=0) / 10)
    heat = _subtract_baseline((temperature_c - _COOLING_ABOVE_C).clip(min=0) / 5)
    wind = _subtract_baseline(wind_ms / 8)
    # Whether it rains matters more than how much.
    rain = _subtract_baseline(np.tanh(precipitation_mm))
    is_cold = np.heaviside(_SNOW_BELOW_C - temperature_c, np.float32(0))
    snow = _subtract_baseline(2 * is_cold * np.tanh(4 * precipitation_mm))
    features = {
        "cold": _compute_moving_mean(cold, 23, 0),
        "heat": _compute_moving_mean(heat, 23, 0),
        "wind": _compute_moving_mean(wind, 23, 0),
        "rain": _compute_moving_mean(rain, 1, 1),
        "snow": _compute_moving_mean(snow, 2, 1),
        "day_rain": _compute_day_mean(rain[:, 24:], is_known=~np.isnan(rain[:, 24:])),
        "previous_day_rain": _compute_day_mean(rain[:, :24], is_known=~np.isnan(rain[:, 24:])),
    }
    stacked = np.stack([features[name] for name in WEATHER_FEATURES], axis=-1)
    return stacked.clip(-_MAX_INPUT, _MAX_INPUT)


def _subtract_baseline(indicator: Floats) -> Floats:
    """Return the last 48 hours of `indicator`, less its weighted mean over the earlier ones."""
    earlier, latest = indicator[:, :-48], indicator[:, -48:]
    is_known = ~np.isnan(earlier)
    support = is_known @ _BASELINE_WEIGHTS
    support[is_known.sum(axis=1) < _MIN_BASELINE_HOURS] = np.nan
    return latest - (np.nan_to_num(earlier) @ _BASELINE_WEIGHTS / support)[:, None]


def _compute_moving_mean(departures: Floats, hours_before: int, hours_after: int) -> Floats:
    """Smooth the last 24 hours. An unknown hour counts as 0 for its neighbours, and stays 0."""
    padded = np.pad(np.nan_to_num(departures), ((0, 0), (0, hours_after)), mode="edge")
    windows = sliding_window_view(padded, hours_before + 1 + hours_after, axis=1)
    return np.where(np.isnan(departures[:, 24:]), 0, windows[:, -24:].mean(axis=2))


def _compute_day_mean(departures: Floats, *, is_known: NDArray[np.bool_]) -> Floats:
    """Return the mean of `departures` for each target hour whose own weather `is_known`."""
    return np.nan_to_num(departures).mean(axis=1, keepdims=True) * is_known

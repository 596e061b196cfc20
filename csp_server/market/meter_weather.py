"""The weather's effect on the total, learnt from the meter alone.

A forecast from recent days already reflects their weather. So the meter's relative departure from
its recent profile is regressed on the weather's departure from that of the same days. This needs
no past bids, so a year of meter history teaches the response to cold before the first winter.
"""

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.weather import PRECIPITATION, TEMPERATURE, WIND
from csp_server.market.correction_statistics import (
    EPSILON,
    average_past,
    build_kernel,
    match_labels,
    predict_online,
    smooth_profiles,
)
from csp_server.market.distribution import Array

_HEATING_BELOW_C, _COOLING_ABOVE_C, _TEMPERATURE_UNIT_C = 15, 20, 5
_WET_MM, _WIND_UNIT_MS = 0.2, 3
_DELAY_HOURS = (5, 24)  # time constants: driving in the cold is recharged later
_OTHER_DAY_TYPE_WEIGHT = 0.3
_MIN_PROFILE_DAYS = 2
_RESIDUAL_UNIT = 0.1  # a typical relative departure; larger ones are down-weighted
_MAX_EFFECT = 0.5
_RECENT_HALF_LIFE_DAYS = 4
_FIT_HALF_LIFE_DAYS = 180
_PENALTY = 1.2


def estimate_weather_effect(
    meter_kwh: Array, weather: Array, is_day_off: NDArray[np.bool_], lag_days: int
) -> Array:
    """Return the relative effect per day and hour; 0.1 is 10% more demand than on recent days.

    `meter_kwh` is (days, 24) and `weather` is (days, 24, variables). Unknown weather has no effect.
    """
    day_count = len(meter_kwh)
    kernel = build_kernel(day_count, lag_days, _RECENT_HALF_LIFE_DAYS)
    kernel *= _OTHER_DAY_TYPE_WEIGHT + match_labels(is_day_off)
    drivers = _compute_drivers(weather).reshape(day_count, -1)
    has_reference = kernel @ ~np.isnan(drivers) >= _MIN_PROFILE_DAYS
    anomalies = np.nan_to_num(drivers - average_past(kernel, drivers)) * has_reference
    angles = (np.arange(24) - 13) * np.pi / 12
    harmonics = np.stack([np.ones(24), np.cos(angles), 0.5 * np.sin(angles)], axis=1)
    features = anomalies.reshape(day_count, 24, -1, 1) * harmonics[:, None]
    features = features.reshape(day_count, 24, -1)

    profile = average_past(kernel, meter_kwh) + EPSILON
    weights = profile / profile.mean(axis=1, keepdims=True)
    weights *= kernel @ ~np.isnan(meter_kwh) >= _MIN_PROFILE_DAYS
    effects = predict_online(
        build_kernel(day_count, lag_days, _FIT_HALF_LIFE_DAYS),
        features,
        (meter_kwh / profile - 1).clip(-1, 1) / _RESIDUAL_UNIT,
        weights,
        np.full(features.shape[-1], _PENALTY),
    )
    return (_RESIDUAL_UNIT * effects).clip(-_MAX_EFFECT, _MAX_EFFECT)


def _compute_drivers(weather: Array) -> Array:
    """Return cold, heat, rain, wetness and wind: current, and delayed by each `_DELAY_HOURS`."""
    temperature, rain = weather[..., TEMPERATURE], weather[..., PRECIPITATION]
    drivers = []
    for values in (
        np.maximum(0, _HEATING_BELOW_C - temperature) / _TEMPERATURE_UNIT_C,
        np.maximum(0, temperature - _COOLING_ABOVE_C) / _TEMPERATURE_UNIT_C,
        2 * np.log1p(rain),
        np.tanh(rain / _WET_MM),
        weather[..., WIND] / _WIND_UNIT_MS,
    ):
        is_known = ~np.isnan(values)
        # Each filter is normalized by its response to the mask of known hours.
        pair = np.array([np.nan_to_num(values), is_known])
        responses = [smooth_profiles(pair, 1), *(_delay(pair, hours) for hours in _DELAY_HOURS)]
        drivers += [
            np.where(is_known, total / (mass + EPSILON), np.nan) for total, mass in responses
        ]
    return np.stack(drivers, axis=-1)


def _delay(series: Array, time_constant_hours: int) -> Array:
    """Convolve each (days, 24) entry of `series` with a causal exponential."""
    impulse_response = np.exp(-np.arange(4 * time_constant_hours) / time_constant_hours)
    filtered = [np.convolve(hours.ravel(), impulse_response)[: hours.size] for hours in series]
    return np.reshape(filtered, series.shape)

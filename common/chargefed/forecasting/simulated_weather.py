"""Simulated weather of a temperate climate, and the response that simulated sites share."""

from datetime import date, timedelta

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.day_grid import DAY_S, to_wall_clock
from chargefed.demand.weather import HOUR_S, PRECIPITATION, TEMPERATURE, Weather
from chargefed.runtime.local_time import get_local_timestamp

_DAYS_BEFORE, _DAYS_AFTER = 8, 3
_COLDEST_DAY_OF_YEAR = 20
_COLD_RESPONSE_PER_C, _HEAT_RESPONSE_PER_C = 0.03, 0.04
_RAIN_RESPONSE, _PREVIOUS_DAY_RAIN_RESPONSE = -0.6, 0.3


def simulate_weather(days: int, *, end: date, timezone: str, seed: int) -> Weather:
    """Simulate the `days` local days before `end`, with 8 more before and 3 after them."""
    first, stop = (
        get_local_timestamp(end + timedelta(days=offset), timezone) // HOUR_S * HOUR_S
        for offset in (-days - _DAYS_BEFORE, _DAYS_AFTER)
    )
    wall_clock_days = to_wall_clock(np.arange(first, stop, HOUR_S), timezone) / DAY_S
    generator = np.random.default_rng([seed, 2**31])  # distinct from every site's stream

    def sample_process(correlation_hours: int) -> NDArray[np.float64]:
        kernel = np.exp(-np.arange(4 * correlation_hours) / correlation_hours)
        noise = generator.normal(size=len(wall_clock_days) + len(kernel) - 1)
        return np.convolve(noise, kernel / np.linalg.norm(kernel), "valid")

    season = np.cos(2 * np.pi * (wall_clock_days - _COLDEST_DAY_OF_YEAR) / 365.25)
    time_of_day = np.cos(2 * np.pi * (wall_clock_days - 15 / 24))
    temperature_c = 11 - 9 * season + 3.5 * time_of_day + 4 * sample_process(48)
    storminess = sample_process(14)
    precipitation_mm = 2.5 * (storminess - 0.6).clip(min=0)
    wind_ms = 3.5 * np.exp(0.25 * storminess + 0.3 * sample_process(24))
    values = np.stack([temperature_c, precipitation_mm, wind_ms], axis=1)
    return Weather(first, values.round(1).astype(np.float32))


def compute_demand_factors(weather: Weather, starts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the factor on demand at `starts`: cold and heat raise it, and rain postpones it."""
    by_age = weather.get_values_at(starts[:, None] - HOUR_S * np.arange(36))
    temperature_c = by_age[:, :24, TEMPERATURE].mean(axis=1)
    wetness = np.tanh(by_age[..., PRECIPITATION])
    log_factors = (
        _COLD_RESPONSE_PER_C * (14 - temperature_c).clip(min=0)
        + _HEAT_RESPONSE_PER_C * (temperature_c - 21).clip(min=0)
        + _RAIN_RESPONSE * wetness[:, :2].mean(axis=1)
        + _PREVIOUS_DAY_RAIN_RESPONSE * wetness[:, 12:].mean(axis=1)
    )
    return np.exp(np.nan_to_num(log_factors), dtype=np.float64)

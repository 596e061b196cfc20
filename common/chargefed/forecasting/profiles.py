"""Feature extraction: a site's baseline demand profiles, and statistics of their reliability.

Demand is divided by a scale that depends on the site and the time of day, so one model serves
sites of any size. After any change here, retrain the first model.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.day_grid import DayGrid
from chargefed.forecasting.feature_layout import FEATURE_WIDTHS
from chargefed.forecasting.history_window import (
    EPSILON,
    Floats,
    HistoryWindow,
    Integers,
    compute_decay_weights,
    compute_log_ratio,
)
from chargefed.forecasting.weather_features import build_weather_features

_UNKNOWN_SITE_KW = 3.0
_MIN_SCALE_KW = 0.01
_POOLED_DAYS = 85  # the days of history in the profile that pools adjacent hours
_MAX_INPUT = 4.0

# Indices of the kernels that `_build_kernels` returns.
_MAIN, _RECENT, _LAST_DAYS, _LONG, _WEEKDAY, _LAST_WEEKDAYS, _ALL, _ALL_RECENT = range(8)
# Indices of the deciles.
_Q10, _Q20, _Q30, _Q40, _Q50, _Q60, _Q70, _Q80, _Q90 = range(9)


@dataclass(frozen=True)
class FeatureBatch:
    inputs: Floats  # (days, slots, features): `FEATURE_WIDTHS`, then `WEATHER_FEATURES`
    baseline_profiles: Floats  # (days, slots, 4 × (9 deciles + mean)), in units of `scale_kwh`
    scale_kwh: Floats  # (days, slots)


def build_features(
    grid: DayGrid, days: Integers, since: Integers, until: Integers, slots: Integers
) -> FeatureBatch:
    """Build features for `slots` (one row per day) of `days` from the cells in [since, until)."""
    window, slots_per_hour = HistoryWindow(grid, days, since, until), grid.slots_per_day // 24
    narrow_smoothing = _build_smoothing_matrix(grid.slots_per_day, 0.8)
    wide_smoothing = _build_smoothing_matrix(grid.slots_per_day, 2.5)

    def select_slots(profiles: Floats) -> Floats:
        return profiles.mT[np.arange(len(days))[:, None], slots]

    kernels = _build_kernels(window)
    mean_profiles = window.compute_mean_profiles(window.kwh, kernels)
    levels = mean_profiles.mean(axis=2)
    scale_kernels = kernels[:, [_MAIN, _MAIN, _RECENT, _ALL]]
    mean_squares = window.compute_mean_profiles(window.kwh**2, scale_kernels).mean(axis=1)
    site_rms = np.sqrt(mean_squares.mean(axis=1, keepdims=True))
    min_scale_kw = np.where(window.observed.any(axis=(1, 2)), _MIN_SCALE_KW, _UNKNOWN_SITE_KW)
    min_scale_kwh = (min_scale_kw[:, None] / slots_per_hour).astype(np.float32)
    scale_profile = np.sqrt(mean_squares @ narrow_smoothing) + 0.2 * site_rms + min_scale_kwh
    scale = select_slots(scale_profile[:, None])

    main, recent, weekday = window.compute_deciles(
        slots[..., None], kernels[:, [_MAIN, _RECENT, _WEEKDAY]]
    )
    adjacent_slots = (slots[..., None] + slots_per_hour * np.array([-1, 0, 1])) % grid.slots_per_day
    pooled_kernel = window.compute_day_similarity() * window.day_weights * compute_decay_weights(42)
    (pooled,) = window.compute_deciles(adjacent_slots, pooled_kernel[:, None, :_POOLED_DAYS])
    means, smoothed = select_slots(mean_profiles), select_slots(mean_profiles @ narrow_smoothing)
    main_mean, main_smoothed = means[..., [_MAIN]], smoothed[..., [_MAIN]]
    baseline_profiles = _concatenate_features(
        slots,
        *(main, main_mean),
        *(recent, means[..., [_RECENT]]),
        *(weekday, means[..., [_WEEKDAY]]),
        *(pooled, main_smoothed),
    )

    # The profiles are nearly collinear; gradient descent converges faster on their differences.
    wide = select_slots(mean_profiles[:, [_MAIN, _RECENT, _LAST_DAYS]] @ wide_smoothing)
    other_smoothed = smoothed[..., [_RECENT, _LONG, _WEEKDAY, _LAST_WEEKDAYS, _ALL_RECENT]]
    differences = _concatenate_features(
        slots,
        (recent - main)[..., [_Q20, _Q50, _Q80]],
        (weekday - main)[..., [_Q20, _Q50, _Q80]],
        (pooled - main)[..., [_Q10, _Q30, _Q50, _Q70, _Q90]],
        2 * (means[..., [_RECENT, _LAST_DAYS, _LONG, _WEEKDAY, _ALL]] - main_mean),
        3 * (main_smoothed - main_mean),
        2 * (other_smoothed - main_smoothed),
        2 * (wide - np.dstack([main_smoothed, wide[..., 0], wide[..., 0]])),
        0.5 * (select_slots(window.get_latest_profile() @ narrow_smoothing) - main_smoothed),
    )
    main_profile = np.dstack([main[..., [_Q10, _Q30, _Q50, _Q70, _Q80, _Q90]], main_mean])
    # The energy-weighted mean demand, which approximates that of one charging vehicle.
    typical_kwh = site_rms**2 / (levels[:, [_ALL]] + EPSILON)
    max_kwh = window.kwh[:, :28].max(axis=(1, 2))[:, None]
    magnitudes = _concatenate_features(slots, typical_kwh, site_rms, max_kwh)
    in_use = window.compute_mean_profiles(window.kwh > 0, kernels[:, [_MAIN, _RECENT]])
    busy = window.compute_mean_profiles(
        window.kwh > 0.3 * typical_kwh[..., None], kernels[:, [_MAIN, _WEEKDAY, _ALL]]
    )
    other_levels = levels[:, [_RECENT, _LAST_DAYS, _LONG, _WEEKDAY, _ALL]]
    weekday_flags, holiday_flags = window.compute_calendar_features()
    angles = 2 * np.pi * (slots[..., None] + 0.5) / grid.slots_per_day * np.arange(1, 4)
    site_scale_kw = scale_profile.mean(axis=1, keepdims=True) * slots_per_hour
    features: dict[str, NDArray] = {
        "main_profile": 2 * main_profile / scale - 1,
        "profile_differences": 2 * differences / scale,
        "demand_magnitudes": np.log(magnitudes / scale + 0.2),
        "last_hours": np.log1p(3 * window.compute_last_hours_features()[:, None] / scale) - 0.5,
        "occupancy": 2 * select_slots(np.hstack([in_use, busy @ narrow_smoothing])) - 1,
        "level_ratios": 2 * compute_log_ratio(other_levels, levels[:, [_MAIN]]),
        "sample_size": np.log1p(select_slots(kernels[:, [_MAIN]] @ window.observed)) - 2,
        "autocorrelation": select_slots(window.compute_autocorrelation(wide_smoothing)),
        "trend": window.compute_trend_features(),
        "weekday": weekday_flags,
        "holiday": holiday_flags,
        "time_of_day": np.dstack([np.sin(angles), np.cos(angles)]),
        "site_scale": np.log(site_scale_kw / _UNKNOWN_SITE_KW).clip(-3, 3) / 2,
        "resolution": np.full((len(days), 1), np.log2(slots_per_hour) / 2),
    }
    assert {name: values.shape[-1] for name, values in features.items()} == FEATURE_WIDTHS
    hourly_weather = build_weather_features(grid.weather, grid.timezone, days)
    weather = hourly_weather[np.arange(len(days))[:, None], slots // slots_per_hour]
    inputs = _concatenate_features(slots, *(features[name] for name in FEATURE_WIDTHS), weather)
    return FeatureBatch(
        inputs.clip(-_MAX_INPUT, _MAX_INPUT), baseline_profiles / scale, scale[..., 0]
    )


def _build_kernels(window: HistoryWindow) -> Floats:
    """Return weights of shape (days, kernels, ages): a calendar weight times a decay."""
    day_weights = window.day_weights
    similar = window.compute_day_similarity() * day_weights
    same_type = (window.same_type + 1e-3) * day_weights
    same_weekday = (window.same_weekday + 0.01 * window.same_type + 1e-4) * day_weights
    kernels = {
        _MAIN: similar * compute_decay_weights(21),
        _RECENT: similar * compute_decay_weights(6),
        _LAST_DAYS: same_type * compute_decay_weights(2),
        _LONG: same_type * compute_decay_weights(90),
        _WEEKDAY: same_weekday * compute_decay_weights(42),
        _LAST_WEEKDAYS: same_weekday * compute_decay_weights(10),
        _ALL: day_weights * compute_decay_weights(28),
        _ALL_RECENT: np.ones_like(day_weights) * compute_decay_weights(3),
    }
    return np.stack([kernels[index] for index in sorted(kernels)], axis=1, dtype=np.float32)


@cache
def _build_smoothing_matrix(slots_per_day: int, sigma_hours: float) -> Floats:
    """Return a matrix that applies a circular Gaussian filter to a daily profile."""
    distances = np.abs(np.arange(slots_per_day)[:, None] - np.arange(slots_per_day))
    z_scores = np.minimum(distances, slots_per_day - distances) * 24 / slots_per_day / sigma_hours
    weights = np.exp(-0.5 * z_scores.clip(max=6) ** 2)
    return (weights / weights.sum(axis=0)).astype(np.float32)


def _concatenate_features(slots: Integers, *parts: NDArray) -> Floats:
    """Concatenate along the last axis, broadcasting each per-day part over `slots`."""
    result = np.empty((*slots.shape, sum(part.shape[-1] for part in parts)), np.float32)
    offset = 0
    for part in parts:
        result[..., offset : offset + part.shape[-1]] = part if part.ndim == 3 else part[:, None]
        offset += part.shape[-1]
    return result

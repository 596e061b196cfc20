"""Correcting the pool's forecast from the meter, the calendar and the weather.

The pool's mean is blended with the forecast from the meter alone, then adjusted by a regression on
profiles, past errors and the weather's effect. Each coefficient has a prior, and moves from it as
far as past days support. Errors are in units of the forecast's standard deviation.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from csp_server.market.correction_statistics import (
    EPSILON,
    average_past,
    build_kernel,
    match_labels,
    predict_online,
    smooth_profiles,
)
from csp_server.market.distribution import DECILES, Q10, Q90, Array

SATURDAY, SUNDAY = 5, 6

_DECILE_RANGE_DEVIATIONS = 2.56  # q90 - q10 of a normal distribution
_MIN_SCALE_KWH = 1e-3
_MAX_RESIDUAL = 3
_FIT_HALF_LIFE_DAYS = 60
# The weights of the forecast from the meter alone: in the mean, and in the quantiles around it.
_METER_WEIGHT, _METER_SHAPE_WEIGHT = 0.5, 0.7


class Forecasts(NamedTuple):
    """Consecutive days' distributions in kWh. A day without a forecast is NaN."""

    mean: Array  # (days, slots)
    quantiles: Array  # (days, slots, LEVELS)


@dataclass(frozen=True)
class CorrectionInput:
    """Consecutive days, of which the last is the delivery day."""

    pool: Forecasts  # from the summed cumulants
    meter_alone: Forecasts
    meter_kwh: Array  # NaN where unknown
    weather_effect: Array  # relative
    weekdays: NDArray[np.int64]  # Monday is 0, and a holiday is SUNDAY
    lag_days: int

    def build_kernel(self, half_life_days: float) -> Array:
        return build_kernel(len(self.weekdays), self.lag_days, half_life_days)


class Feature(NamedTuple):
    kwh: Array
    prior: float
    penalty: float  # the days of unit-variance evidence that the prior is worth


def compute_scale(quantiles: Array) -> Array:
    """Return a smooth, positive estimate of the standard deviation per day and slot."""
    deviation = (quantiles[..., Q90] - quantiles[..., Q10]) / _DECILE_RANGE_DEVIATIONS
    deviation = smooth_profiles(deviation, 1)
    return deviation + 0.15 * deviation.mean(axis=1, keepdims=True) + _MIN_SCALE_KWH


def correct_forecasts(inputs: CorrectionInput) -> Forecasts:
    """Return each day's corrected distribution, from what was known when its bid was frozen."""
    pool, meter_alone = inputs.pool, inputs.meter_alone
    blend = _METER_WEIGHT * meter_alone.mean + (1 - _METER_WEIGHT) * pool.mean
    offsets = _METER_SHAPE_WEIGHT * (meter_alone.quantiles - meter_alone.mean[..., None])
    offsets += (1 - _METER_SHAPE_WEIGHT) * (pool.quantiles - pool.mean[..., None])
    scale = compute_scale(offsets)

    features = _build_features(inputs, blend, scale)
    prior = blend + sum(feature.prior * feature.kwh for feature in features.values())
    # The Huber loss estimates a location between the median and the mean.
    location = prior + offsets[..., DECILES].mean(axis=-1)
    kernel = inputs.build_kernel(_FIT_HALF_LIFE_DAYS)
    centre = prior + scale * predict_online(
        kernel,
        np.nan_to_num(np.stack([feature.kwh / scale for feature in features.values()], axis=-1)),
        (inputs.meter_kwh - location) / scale,
        scale / scale.mean(axis=1, keepdims=True),
        np.array([feature.penalty for feature in features.values()]),
    )
    return Forecasts(centre.clip(min=0), (centre[..., None] + offsets).clip(min=0))


def _build_features(inputs: CorrectionInput, blend: Array, scale: Array) -> dict[str, Feature]:
    same_type = match_labels(inputs.weekdays >= SATURDAY)
    same_weekday = match_labels(inputs.weekdays)
    residuals = ((inputs.meter_kwh - blend) / scale).clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)

    def distribute_total(kwh: Array, shape: Array = blend) -> Array:
        """Return each day's sum of `kwh`, distributed in proportion to `shape`."""
        return shape * kwh.sum(axis=1, keepdims=True) / (shape.sum(axis=1, keepdims=True) + EPSILON)

    def compute_profile(half_life_days: float, mask: NDArray[np.bool_]) -> Array:
        """Return the meter's mean profile, shrunk to `blend` where few days are known."""
        kernel = inputs.build_kernel(half_life_days) * mask
        coverage = average_past(kernel, inputs.meter_kwh * 0 + 1, 0.5)
        return blend + coverage * (average_past(kernel, inputs.meter_kwh) - blend)

    def compute_shape_change(half_life_days: float, mask: NDArray[np.bool_]) -> Array:
        return distribute_total(blend, compute_profile(half_life_days, mask)) - blend

    def average_residuals(half_life_days: float, mask: NDArray | bool, prior_days: float) -> Array:
        kernel = inputs.build_kernel(half_life_days) * mask
        return scale * smooth_profiles(average_past(kernel, residuals, prior_days), 1)

    # Only the stations know the morning before delivery. Privacy noise averages out over hours.
    departure = inputs.pool.mean - inputs.meter_alone.mean
    innovation = departure / scale - average_past(inputs.build_kernel(7), departure / scale)
    morning = innovation[:, : blend.shape[1] // 2].mean(axis=1, keepdims=True)
    weather_kwh = inputs.weather_effect * blend
    return {
        "bias": Feature(scale, 0, 8),
        "pool": Feature(departure, -0.1, 0.5),
        "pool_total": Feature(distribute_total(departure), 0.15, 8),
        "pool_morning": Feature(scale * morning, 0, 8),
        "recent_shape": Feature(compute_shape_change(10, same_type), 0.1, 8),
        "usual_shape": Feature(compute_shape_change(40, same_type), 0.15, 8),
        "weekday_shape": Feature(compute_shape_change(60, same_weekday), 0.2, 8),
        "usual_total": Feature(distribute_total(compute_profile(28, same_type) - blend), 0.2, 8),
        "recent_error": Feature(average_residuals(4, True, 1), 0.05, 8),
        "usual_error": Feature(average_residuals(28, same_type, 3), 0.1, 8),
        "weekday_error": Feature(average_residuals(56, same_weekday, 2), 0.1, 8),
        "weather": Feature(weather_kwh, 0.5, 0.2),
        "weather_total": Feature(distribute_total(weather_kwh), 0, 1),
    }

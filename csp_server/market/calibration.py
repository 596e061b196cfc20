"""Calibrating a distribution on the meter's history: how far to correct, and how wide to be."""

import numpy as np

from chargefed.forecasting.day_forecast import QUANTILE_LEVELS
from csp_server.market.correction import CorrectionInput, Forecasts, compute_scale
from csp_server.market.correction_statistics import EPSILON, average_past, build_smoothing_matrix
from csp_server.market.distribution import DECILES, LEVELS, MEDIAN, Q10, Q90, Array

MIN_BAND_COVERAGE, MAX_BAND_COVERAGE = 0.78, 0.82

_CORRECTION_SHARES = np.linspace(0, 1, 5)
_SHARE_LOG_PRIOR = 2 * _CORRECTION_SHARES
_WIDTH_FACTORS = np.array([0.45, 0.6, 0.8, 1, 1.2, 1.45, 1.8])
_BAND_MARGINS = np.linspace(-0.3, 0.9, 25)  # in standard deviations
_WIDTH_PRIOR_DEVIATION = 0.22
_WIDTH_SMOOTHING_HOURS = 3
_HALF_LIFE_DAYS = 28
_RAMP_DAYS = 3  # the metered days at which a correction is limited to a half
_MAX_DISAGREEMENT_RATIO = 3  # of the two forecasts' RMS difference on one day to its usual value
_MIN_DISAGREEMENT = 0.1  # in variances
_SHARE_RATE, _WIDTH_RATE = 20, 10  # inverse temperatures of the exponential weights
_BAND_PRIOR_DAYS = 3


def limit_correction(inputs: CorrectionInput, corrected: Forecasts) -> Forecasts:
    """Move from the pool's distribution towards `corrected` as far as past losses support."""
    pool, kernel = inputs.pool, inputs.build_kernel(_HALF_LIFE_DAYS)
    change = corrected.quantiles - pool.quantiles
    scale = compute_scale(corrected.quantiles).mean(axis=1, keepdims=True)
    losses = np.stack(
        [
            _compute_losses(inputs.meter_kwh, pool.quantiles + share * change).mean(axis=(1, 2))
            for share in _CORRECTION_SHARES
        ],
        axis=-1,
    )
    log_weights = -_SHARE_RATE * kernel @ np.nan_to_num(losses / scale) + _SHARE_LOG_PRIOR
    # The delivery day's share applies to all days, so that past errors calibrate this very blend.
    share = _average_by_softmax(_CORRECTION_SHARES, log_weights[-1]) * _compute_support(inputs)[-1]

    # An unusually large disagreement means that the stations know what the meter cannot: a first
    # plan, or a closure.
    disagreement = (((inputs.meter_alone.mean - pool.mean) / scale) ** 2).mean(axis=1)
    limit = _MAX_DISAGREEMENT_RATIO**2 * (average_past(kernel, disagreement) + _MIN_DISAGREEMENT)
    shares = share * np.minimum(1, limit / (disagreement + EPSILON))
    return Forecasts(
        pool.mean + shares[:, None] * (corrected.mean - pool.mean),
        pool.quantiles + shares[:, None, None] * change,
    )


def calibrate_width(inputs: CorrectionInput, quantiles: Array) -> Array:
    """Stretch each side of the median, by time of day, by the factors with the lowest past loss."""
    median = quantiles[..., [MEDIAN]]
    scale = compute_scale(quantiles).mean(axis=1)
    losses = np.stack(
        [
            _compute_losses(inputs.meter_kwh, (median + factor * (quantiles - median)).clip(min=0))
            @ np.stack([QUANTILE_LEVELS < 0.5, QUANTILE_LEVELS > 0.5], axis=1)
            for factor in _WIDTH_FACTORS
        ],
        axis=-1,
    )  # (days, slots, side, factor)
    smoothing = build_smoothing_matrix(quantiles.shape[1], _WIDTH_SMOOTHING_HOURS)
    losses = np.nan_to_num(losses / scale[:, None, None, None]) / len(QUANTILE_LEVELS)
    by_day = smoothing.T @ losses.reshape(*losses.shape[:2], -1)
    totals = np.tensordot(_build_calibration_kernel(inputs), by_day, 1).reshape(losses.shape)
    log_prior = -0.5 * (np.log(_WIDTH_FACTORS) / _WIDTH_PRIOR_DEVIATION) ** 2
    factors = _average_by_softmax(_WIDTH_FACTORS, log_prior - _WIDTH_RATE * totals)
    return (median + factors[..., (LEVELS > 0.5).astype(int)] * (quantiles - median)).clip(min=0)


def calibrate_band(inputs: CorrectionInput, quantiles: Array) -> Array:
    """Shift q10 and q90 as little as brings past coverage of intervals with demand near 80%.

    At a pool that is often idle, the lowest loss leaves rare night sessions outside the band.
    """
    kwh, scale = inputs.meter_kwh, compute_scale(quantiles)
    excess = np.maximum(quantiles[..., Q10] - kwh, kwh - quantiles[..., Q90]) / scale
    has_demand = (kwh > 0) & ~np.isnan(excess)
    covered = ((excess[..., None] <= _BAND_MARGINS) & has_demand[..., None]).sum(axis=1)
    kernel = _build_calibration_kernel(inputs)
    coverage = kernel @ covered / (kernel @ has_demand.sum(axis=1) + EPSILON)[:, None]
    limits = [
        np.interp((MIN_BAND_COVERAGE, MAX_BAND_COVERAGE), row, _BAND_MARGINS) for row in coverage
    ]
    margins = np.clip(0, *np.transpose(limits))
    demand_days = kernel @ has_demand.any(axis=1)
    margins *= demand_days / (demand_days + _BAND_PRIOR_DAYS)
    # The inner deciles move in proportion to their distance from the median.
    directions = ((LEVELS - 0.5) / (LEVELS[Q90] - 0.5)).clip(-1, 1) ** 3
    shifted = quantiles + (margins[:, None] * scale)[..., None] * directions
    return np.sort(shifted.clip(min=0), axis=-1)


def _compute_support(inputs: CorrectionInput) -> Array:
    """Return a weight per day that rises from 0 to 1 with the metered bids before that day."""
    is_paired = ~np.isnan(inputs.meter_kwh - inputs.pool.mean)
    metered_days = inputs.build_kernel(_HALF_LIFE_DAYS) @ is_paired.mean(axis=1)
    return metered_days**2 / (metered_days**2 + _RAMP_DAYS**2)


def _build_calibration_kernel(inputs: CorrectionInput) -> Array:
    """Discount the first days, whose correction had nothing to learn from."""
    return inputs.build_kernel(_HALF_LIFE_DAYS) * _compute_support(inputs)


def _compute_losses(kwh: Array, quantiles: Array) -> Array:
    """Return twice the pinball loss of each decile, and 0 where either input is unknown."""
    errors = np.nan_to_num(kwh[..., None] - quantiles[..., DECILES])
    return np.abs(errors) + (2 * QUANTILE_LEVELS - 1) * errors


def _average_by_softmax(candidates: Array, log_weights: Array) -> Array:
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return weights @ candidates / weights.sum(axis=-1)

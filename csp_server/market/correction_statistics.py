"""Statistics over past days that the correction shares.

Arrays are indexed by consecutive day, then by wall-clock slot. A kernel is a (days, days) matrix
whose row d weights the days that the meter had reported when the bid for day d was frozen. Every
fit is therefore out of sample on every day, and its past errors measure what it is worth.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from csp_server.market.distribution import Array

EPSILON = 1e-9


def build_kernel(day_count: int, lag_days: int, half_life_days: float) -> Array:
    """Return exponential weights. Day d - `lag_days` - 1 is the latest in row d, with weight 1."""
    ages = np.subtract.outer(np.arange(day_count), np.arange(day_count)) - lag_days - 1
    weights = np.maximum(0.5 ** (np.arange(day_count) / half_life_days), EPSILON)
    return np.where(ages >= 0, weights[ages.clip(min=0)], 0)


def match_labels(labels: NDArray) -> NDArray[np.bool_]:
    """Return the (days, days) mask of pairs of days with equal `labels`."""
    return labels[:, None] == labels


def average_past(kernel: Array, values: Array, prior_days: float = 0) -> Array:
    """Return the weighted mean of the known `values`, with `prior_days` of zeros added."""
    is_known = ~np.isnan(values)
    return kernel @ np.where(is_known, values, 0) / (kernel @ is_known + prior_days + EPSILON**2)


@lru_cache(maxsize=32)
def build_smoothing_matrix(slots_per_day: int, sigma_hours: float) -> Array:
    """Return the matrix that applies a Gaussian filter to daily profiles from the right."""
    hours = np.arange(slots_per_day) * 24 / slots_per_day
    z_scores = (np.abs(np.subtract.outer(hours, hours)) / sigma_hours).clip(max=8)
    weights = np.exp(-0.5 * z_scores**2)
    return weights / weights.sum(axis=0)


def smooth_profiles(values: Array, sigma_hours: float) -> Array:
    return values @ build_smoothing_matrix(values.shape[-1], sigma_hours)


def predict_online(
    kernel: Array, features: Array, targets: Array, weights: Array, penalties: Array
) -> Array:
    """Predict each day's `targets` by a ridge regression on the days in its row of `kernel`.

    `features` is (days, slots, penalties). A NaN target is not fitted. The loss is Huber's with a
    threshold of 1, by one reweighting step, and `weights` of 1 make a day count as one sample.
    """
    day_count, slot_count, feature_count = features.shape
    weights = np.where(np.isnan(targets), 0, weights) / slot_count
    targets = np.nan_to_num(targets)
    predictions = np.zeros_like(targets)
    for _ in range(2):
        weighted = features * (weights / np.maximum(1, np.abs(targets - predictions)))[..., None]
        grams = kernel @ (weighted.mT @ features).reshape(day_count, -1)
        moments = kernel @ (targets[:, None] @ weighted)[:, 0]
        systems = grams.reshape(day_count, feature_count, feature_count) + np.diag(penalties)
        predictions = (features @ np.linalg.solve(systems, moments[..., None]))[..., 0]
    return predictions

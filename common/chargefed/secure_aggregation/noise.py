"""The noise that a station adds to its cumulants before it masks them.

A forecast moves when an unusual hour enters its history, so later forecasts reveal that hour. The
other members' errors hide most of it, and noise hides the rest. `benchmarks/forecast_privacy.py`
is the attack that `NOISE_RATIOS` is sized against.

- A session lasts hours, and the noise is correlated over the same time. Independent noise would
  average out over adjacent intervals, the more so the finer the resolution.
- The variance and the third cumulant reveal the same hours as the mean, so they get noise too.
- Idle hours get a floor of noise, or a crafted model could write data into them at no loss.
"""

from functools import lru_cache
from typing import Protocol

import numpy as np

from chargefed.secure_aggregation.cumulants import Array, Cumulants

# By a station's share of its list: the standard deviation of the mean's noise over the forecast's.
NOISE_RATIOS = {0: 0.28, 1 / 8: 0.32, 1 / 4: 0.42, 1 / 2: 0.56, 1: 0.85}
CORRELATION_HOURS = 3

_VARIANCE_FLOOR = 0.03  # of the day's mean variance


class NoiseSource(Protocol):
    def sample_normal(self, count: int) -> Array: ...


def compute_noise_ratio(list_size: int, size_share: float) -> float:
    """Return the ratio for an equal share of `list_size`, or for `size_share` if that is more."""
    share = max(1 / list_size, size_share)
    return float(np.interp(share, list(NOISE_RATIOS), list(NOISE_RATIOS.values())))


def add_noise(
    cumulants: Cumulants, *, list_size: int, size_share: float, noise_source: NoiseSource
) -> Cumulants:
    """Return one day's noisy `cumulants`. Any value may be negative: clamp only after summing.

    `size_share` is the station's part of the declared weekly kWh of its participant list.
    """
    mean, variance, third_cumulant = cumulants
    ratio = compute_noise_ratio(list_size, size_share)
    draws = noise_source.sample_normal(cumulants.size).reshape(cumulants.shape)
    shift, log_deviation, log_skewness = ratio * draws @ _compute_correlation_factor(mean.shape[-1])
    # The expected variance then grows by about that of the mean's noise, as the error's does.
    log_deviation -= ratio**2 / 2
    floor = _VARIANCE_FLOOR * variance.mean(axis=-1, keepdims=True)
    return np.array(
        [
            mean + np.sqrt(variance + floor) * shift,
            variance + (variance + floor) * np.expm1(2 * log_deviation),
            third_cumulant
            + (np.abs(third_cumulant) + floor**1.5) * np.expm1(3 * log_deviation + log_skewness),
        ]
    )


@lru_cache(maxsize=16)
def _compute_correlation_factor(interval_count: int) -> Array:
    """Return the upper Cholesky factor of an exponential correlation over one day."""
    hours = np.linspace(0, 24, interval_count, endpoint=False)
    correlation = np.exp(-np.abs(np.subtract.outer(hours, hours)) / CORRELATION_HOURS)
    return np.linalg.cholesky(correlation, upper=True)

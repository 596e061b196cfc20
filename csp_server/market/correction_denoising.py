"""Removing privacy noise from a day's sum: forecasts change slowly, and the noise is new each day.

This needs no meter, and uses nothing that the attack in `benchmarks/forecast_privacy.py` lacks.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from chargefed.secure_aggregation.cumulants import Cumulants
from chargefed.secure_aggregation.noise import compute_noise_ratio
from csp_server.market.correction import SATURDAY
from csp_server.market.correction_statistics import (
    EPSILON,
    average_past,
    build_kernel,
    match_labels,
)

_HALF_LIFE_DAYS = 10
_SAME_WEEKDAY_BONUS = 3
_MAX_SHRINKAGE = 0.8


def denoise_cumulants(
    cumulants: Cumulants, weekdays: NDArray[np.int64], is_aggregated: Sequence[bool]
) -> Cumulants:
    """Denoise `cumulants`, which are indexed by row, consecutive day and slot.

    The variance and the third cumulant are averaged over each day and earlier days of its type.
    The mean moves towards earlier days' by the share of its departure that noise explains, so a
    plan or a change of weather, which departs much further, is kept.
    """
    mean, variance, third_cumulant = cumulants
    same_type = match_labels(weekdays >= SATURDAY)
    kernel = build_kernel(len(weekdays), -1, _HALF_LIFE_DAYS) * same_type
    variance = average_past(kernel, np.sqrt(variance.clip(min=0))) ** 2
    third_cumulant = average_past(kernel, np.cbrt(third_cumulant)) ** 3

    kernel = np.tril(kernel, -1) * (1 + _SAME_WEEKDAY_BONUS * match_labels(weekdays))
    departure = mean - average_past(kernel, mean)
    noise_kwh2 = _estimate_noise_share(is_aggregated) * variance.sum(axis=1)
    shrinkage = (noise_kwh2 / ((departure**2).sum(axis=1) + EPSILON)).clip(max=_MAX_SHRINKAGE)
    shrinkage *= kernel @ ~np.isnan(mean[:, 0]) > 0
    return np.array([mean - shrinkage[:, None] * departure, variance, third_cumulant])


def _estimate_noise_share(is_aggregated: Sequence[bool]) -> float:
    """Return the noise's variance over the forecast's, for stations of equal size."""
    if not (count := sum(is_aggregated)):
        return 0.0
    return compute_noise_ratio(count, 0) ** 2 * count / len(is_aggregated)

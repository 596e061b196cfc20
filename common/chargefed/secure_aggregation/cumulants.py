"""A station's forecast as a vector that adds up across stations, and the way back to quantiles.

Quantiles are not additive, but the cumulants of independent variables are. The rows, per interval:

    MEAN             the expected import in kWh: the plan's if the site has one
    VARIANCE         of demand, in kWh²
    THIRD_CUMULANT   of demand, in kWh³; it carries the skewness of small fleets

The sum of standard deviations is deliberately absent. With the sum of variances, it would
determine each member's standard deviation in a list of two.
"""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.planning.demand_distribution import compute_knot_weights, compute_knots
from chargefed.runtime.identifiers import SiteId

type Array = NDArray[np.float64]
type Cumulants = NDArray[np.float64]  # shape (CUMULANT_COUNT, intervals)

CUMULANT_COUNT = 3
MEAN, VARIANCE, THIRD_CUMULANT = range(CUMULANT_COUNT)

_QUADRATURE_POINTS = 200
_KNOT_WEIGHTS = compute_knot_weights((np.arange(_QUADRATURE_POINTS) + 0.5) / _QUADRATURE_POINTS)
_SKEWNESS_GRID = np.geomspace(0.02, 8, 128)
_MIN_VARIANCE = 1e-9


def compute_cumulants(
    forecasts: Mapping[SiteId, DayForecast], import_kwh: Mapping[SiteId, Array] | None = None
) -> Cumulants:
    """Sum the cumulants of `forecasts`, which must be non-empty and share their intervals.

    An entry of `import_kwh` replaces that site's mean: a plan shifts the distribution.
    """
    planned = import_kwh or {}
    return np.sum(
        [
            compute_site_cumulants(forecast.mean, forecast.quantiles, planned.get(site_id))
            for site_id, forecast in sorted(forecasts.items())
        ],
        axis=0,
    )


def compute_site_cumulants(
    mean: Array, deciles: Array, import_kwh: Array | None = None
) -> Cumulants:
    """Return the cumulants of one forecast, with shape (CUMULANT_COUNT, *mean.shape)."""
    values = compute_knots(mean, deciles) @ _KNOT_WEIGHTS
    values -= values.mean(axis=-1, keepdims=True)
    squares = values * values
    expected_kwh = mean if import_kwh is None else import_kwh
    return np.array([expected_kwh, squares.mean(axis=-1), (squares * values).mean(axis=-1)])


def scale_cumulants(cumulants: Cumulants, factor: float) -> Cumulants:
    """Return the cumulants of `factor` times as many independent sites of the same kind."""
    return cumulants * factor


def compute_quantiles(cumulants: Cumulants, levels: Array, variance_factor: float = 1) -> Array:
    """Return the quantiles of the shifted gamma distribution with `cumulants`, clamped at zero.

    The levels are the last axis. `variance_factor` widens the distribution at equal skewness.
    """
    variance = cumulants[VARIANCE].clip(min=_MIN_VARIANCE)
    skewness = cumulants[THIRD_CUMULANT] / variance**1.5
    table = _tabulate_gamma_scores(tuple(levels.tolist()))
    scores = np.stack([np.interp(skewness, _SKEWNESS_GRID, row) for row in table], axis=-1)
    deviation = np.sqrt(variance_factor * cumulants[VARIANCE].clip(min=0))
    return (cumulants[MEAN][..., None] + deviation[..., None] * scores).clip(min=0)


@lru_cache(maxsize=8)
def _tabulate_gamma_scores(levels: tuple[float, ...]) -> Array:
    """Return the standardized gamma quantiles, with shape (levels, _SKEWNESS_GRID)."""
    from scipy.special import gammaincinv  # Deferred: reading a frozen bid does not need SciPy.

    shape = 4 / _SKEWNESS_GRID**2
    return (gammaincinv(shape, np.array(levels)[:, None]) - shape) / np.sqrt(shape)

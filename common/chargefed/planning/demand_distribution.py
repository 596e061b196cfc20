"""Forecast demand as a distribution: nine deciles, extrapolated into both tails."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.day_forecast import QUANTILE_LEVELS, DayForecast
from chargefed.runtime.identifiers import SiteId

KNOT_COUNT = len(QUANTILE_LEVELS) + 2

type Deciles = NDArray[np.floating]


def compute_knots(mean: NDArray[np.float64], deciles: Deciles) -> NDArray[np.float64]:
    """Return the minimum, the deciles and an exponential tail's scale, along the last axis.

    At a low-utilisation site all deciles are zero while `mean` is positive. The tail therefore
    takes the part of `mean` that the deciles do not explain. Its scale is at least q90 - q80.
    """
    result = np.empty((*mean.shape, KNOT_COUNT))
    result[..., 0] = np.maximum(0, 2 * deciles[..., 0] - deciles[..., 1])
    result[..., 1:-1] = deciles
    explained = deciles @ np.array([1.0] * 8 + [1.5]) + result[..., 0] / 2
    result[..., -1] = np.maximum(10 * mean - explained, deciles[..., -1] - deciles[..., -2])
    return result


def compute_knot_weights(levels: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (knots, levels) matrix that maps knots to the quantiles at `levels`."""
    position = np.minimum(levels * 10, 9)
    body = np.maximum(0, 1 - np.abs(np.subtract.outer(np.arange(KNOT_COUNT - 1), position)))
    tail = np.maximum(0, -np.log(10 * (1 - levels)))
    return np.concatenate([body, tail[None]])


@dataclass(frozen=True)
class DemandDistribution:
    """One site's forecast over consecutive equal intervals, in kWh per interval."""

    site_id: SiteId
    starts: NDArray[np.int64]
    step_s: int
    mean: NDArray[np.float64]
    deciles: NDArray[np.float64]

    @classmethod
    def from_forecast(cls, forecast: DayForecast) -> Self:
        step_s = forecast.resolution_minutes * 60
        return cls(forecast.site_id, forecast.starts, step_s, forecast.mean, forecast.quantiles)

    @property
    def step_hours(self) -> float:
        return self.step_s / 3600

    def compute_excess(self, level: float) -> NDArray[np.float64]:
        """Return max(0, quantile at `level` - mean) per interval."""
        quantile = (
            compute_knots(self.mean, self.deciles) @ compute_knot_weights(np.array([level]))[:, 0]
        )
        return np.maximum(0, quantile - self.mean).round(9)

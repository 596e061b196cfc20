"""The distribution of a pool's total."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from csp_server.market.settings import MarketSettings

type Array = NDArray[np.float64]

# The deciles, and four levels in each tail for a bid under unequal imbalance prices.
LEVELS = np.array([0.001, 0.01, 0.025, 0.05, *np.arange(1, 10) / 10, 0.95, 0.975, 0.99, 0.999])
DECILES = slice(4, 13)
Q10, MEDIAN, Q90 = 4, 8, 12


@dataclass(frozen=True)
class TotalDistribution:
    """One day's total in kWh per interval."""

    mean: Array
    level_quantiles: Array  # shape (intervals, LEVELS), sorted along the levels
    calibration_days: int = 0  # metered days behind the calibration; 0 if uncalibrated

    @property
    def quantiles(self) -> Array:
        """The deciles, with shape (intervals, 9)."""
        return self.level_quantiles[:, DECILES]

    def get_quantile(self, level: float) -> Array:
        return np.array([np.interp(level, LEVELS, row) for row in self.level_quantiles])

    def compute_bid(self, settings: MarketSettings) -> Array:
        """Return the bid with the lowest expected cost: the mean under a single imbalance price."""
        if settings.imbalance_pricing == "single":
            return self.mean
        return self.get_quantile(settings.bid_level)

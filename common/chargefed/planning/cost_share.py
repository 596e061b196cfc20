"""The cost of imbalance, and one station's indicative share of the pool's.

Imbalance is delivered minus bought energy, so a shortage is positive. Its cost is relative to
buying exactly the delivered energy at the day-ahead price.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]
type ImbalancePricing = Literal["single", "dual"]

KWH_PER_MWH = 1000

PRICING_NOTES: dict[ImbalancePricing, str] = {
    "dual": "Dual imbalance prices hold: shortage and surplus are both penalised, so errors that "
    "cancel in the pool save money.",
    "single": "A single imbalance price holds: cost is linear in the imbalance, so pooling saves "
    "only fees on its volume.",
}


@dataclass(frozen=True)
class Spreads:
    """The cost of one MWh of shortage and of surplus, per interval. A negative cost is a gain."""

    shortage_per_mwh: Array | float
    surplus_per_mwh: Array | float

    def select_side(self, side: NDArray) -> Array:
        """Return the cost per kWh of signed imbalance, on the side of the sign of `side`."""
        per_mwh = np.where(side > 0, self.shortage_per_mwh, self.surplus_per_mwh)
        return np.sign(side) * per_mwh / KWH_PER_MWH

    def compute_costs(self, imbalance_kwh: Array) -> Array:
        """Return each interval's cost for a party that is settled by itself."""
        return imbalance_kwh * self.select_side(imbalance_kwh)


UNIT_SPREADS = Spreads(KWH_PER_MWH, KWH_PER_MWH)
"""A spread of 1 per kWh on both sides, with which a cost is an imbalance in kWh."""


@dataclass(frozen=True)
class CostShare:
    in_pool: float
    alone: float


def compute_cost_share(
    delivered_kwh: Array,
    submitted_kwh: Array,
    pool_imbalance: NDArray,
    spreads: Spreads = UNIT_SPREADS,
    *,
    alone_bid_kwh: Array | None = None,
) -> CostShare:
    """Return the sum of (delivered - submitted) x the pool's spread, and the cost of bidding alone.

    Only the sign of `pool_imbalance` is used. `alone_bid_kwh` defaults to `submitted_kwh`.
    An interval with NaN in any argument is left out of both sums.
    """
    alone_bid_kwh = submitted_kwh if alone_bid_kwh is None else alone_bid_kwh
    in_pool = (delivered_kwh - submitted_kwh) * spreads.select_side(pool_imbalance)
    alone = spreads.compute_costs(delivered_kwh - alone_bid_kwh)
    is_known = ~np.isnan(in_pool + alone)
    return CostShare(float(in_pool[is_known].sum()), float(alone[is_known].sum()))

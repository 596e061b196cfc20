"""Imbalance prices: the `[market]` table of the provider's settings."""

from pydantic import Field

from chargefed.planning.cost_share import ImbalancePricing
from chargefed.runtime.documents import StrictModel


class MarketSettings(StrictModel):
    """Prices are relative to the day-ahead price, which is unknown at the time of the bid."""

    shortage_per_mwh: float = Field(default=30, gt=0, le=1e6)  # premium on a shortage
    surplus_per_mwh: float = Field(default=30, gt=0, le=1e6)  # discount on a surplus
    correlation: float = Field(default=0.03, ge=0, le=1)  # between two sites' forecast errors
    imbalance_pricing: ImbalancePricing = "dual"  # under "single" the bid is the mean
    imbalance_fee_per_mwh: float = Field(default=0, ge=0, le=1e6)
    currency: str = Field(default="EUR", pattern="^[A-Z]{3}$")
    meter_lag_days: int = Field(default=1, ge=0, le=30)
    meter_late_days: int = Field(default=7, ge=1, le=90)

    @property
    def bid_level(self) -> float:
        """The quantile that minimises expected imbalance cost (the newsvendor fractile)."""
        return self.shortage_per_mwh / (self.shortage_per_mwh + self.surplus_per_mwh)

"""The prices at which a backtest's imbalance and awards are valued."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from chargefed.planning.cost_share import Array, Spreads
from chargefed.planning.prices import Prices
from chargefed.runtime.errors import InputError
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.market.settings import MarketSettings
from csp_server.market.settlement import ImbalancePrices

if TYPE_CHECKING:
    from csp_server.data_sources.settlement_files import ImbalancePriceFile

ASSUMED_ENERGY_PER_MWH = 100.0


@dataclass(frozen=True)
class Valuation:
    """Arrays span the scored intervals, with NaN where a price is missing."""

    spreads: Spreads
    energy_per_mwh: float  # the value of an award
    assumptions: tuple[str, ...]

    @classmethod
    def from_prices(
        cls,
        starts: NDArray[np.int64],
        calendar: MarketCalendar,
        market: MarketSettings,
        day_ahead: Prices | None = None,
        imbalance: ImbalancePriceFile | None = None,
    ) -> Self:
        """Use the files' prices at `starts` where given, and otherwise the spreads of `market`."""
        step_s = calendar.resolution_minutes * 60

        def resample_prices(prices: Prices) -> Array:
            per_mwh = prices.resample(starts, step_s)
            if np.isnan(per_mwh).all():
                end = int(starts[-1]) + step_s
                raise prices.build_range_error(int(starts[0]), end, calendar.timezone)
            return per_mwh

        day_ahead = day_ahead or (imbalance.day_ahead if imbalance else None)
        energy_per_mwh = ASSUMED_ENERGY_PER_MWH
        award_note = f"An award is valued at an assumed {energy_per_mwh:g} per MWh."
        if day_ahead:
            energy_per_mwh = float(np.nanmean(resample_prices(day_ahead)))
            award_note = (
                f"An award is valued at the mean day-ahead price, {energy_per_mwh:.2f} per MWh."
            )

        spreads = Spreads(market.shortage_per_mwh, market.surplus_per_mwh)
        spread_note = (
            f"A shortage is assumed to cost {market.shortage_per_mwh:g} per MWh above the "
            f"day-ahead price, and a surplus to sell for {market.surplus_per_mwh:g} below it."
        )
        if imbalance:
            source = imbalance.shortage.source
            if day_ahead is None:
                raise InputError(
                    f"{source} has no day-ahead price, which the cost of imbalance is relative to; "
                    "add a column day_ahead_price, or give --prices FILE"
                )
            sides = ImbalancePrices(*map(resample_prices, (imbalance.shortage, imbalance.surplus)))
            spreads = sides.to_spreads(resample_prices(day_ahead), market.imbalance_fee_per_mwh)
            is_missing = np.isnan(np.add(spreads.shortage_per_mwh, spreads.surplus_per_mwh))
            if is_missing.all():
                raise InputError(f"{source} and {day_ahead.source} share no scored interval")
            spreads = Spreads(
                np.where(is_missing, np.nan, spreads.shortage_per_mwh),
                np.where(is_missing, np.nan, spreads.surplus_per_mwh),
            )
            spread_note = "Imbalance is valued at the file's prices, against the day-ahead price."
            if is_missing.any():
                spread_note += (
                    f" Prices are missing for {is_missing.sum():,} of {len(starts):,} intervals;"
                    " money per month is extrapolated from the others."
                )
        return cls(spreads, energy_per_mwh, (spread_note, award_note))

    @property
    def priced_share(self) -> float:
        """The fraction of intervals that have prices."""
        return float(np.mean(~np.isnan(self.spreads.shortage_per_mwh)))

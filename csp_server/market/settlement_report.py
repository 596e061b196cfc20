"""A day's and a month's settlement, with the reason for every figure that is missing."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chargefed.planning.cost_share import Array, ImbalancePricing, Spreads
from chargefed.runtime.local_time import format_local_time
from csp_server.market import settlement_checks as checks
from csp_server.market.settings import MarketSettings
from csp_server.market.settlement import (
    DaySettlement,
    ImbalancePrices,
    compute_energy_costs,
    settle_day,
    sum_if_complete,
)

type DayState = Literal["settled", "frozen", "incomplete", "late", "no-bid"]
type PriceSource = Literal["published", "assumed"]

MIN_CHECKED_DAYS = 3
MIN_NOTED_ESTIMATED_SHARE = 0.2
SUMMED_KEYS = (
    "bid_kwh",
    "position_kwh",
    "meter_kwh",
    "shortage_kwh",
    "surplus_kwh",
    "imbalance_kwh",
    "cost",
    "baseline_imbalance_kwh",
    "baseline_cost",
    "energy_cost",
    "imbalance_charge",
)
_STATE_REMARKS = {
    "frozen": ["waiting for the meter total"],
    "late": ["no bid was frozen; import the traded position to settle it"],
    "no-bid": ["no bid or traded position"],
}


class MeterRevision(NamedTuple):
    revised_at: int
    previous_kwh: float


@dataclass(frozen=True)
class SettlementDay:
    """The inputs for one delivery day. Arrays are per interval, with NaN where nothing is known."""

    day: date
    timezone: str
    starts: NDArray[np.int64]
    step_s: int
    settings: MarketSettings
    bid_kwh: Array
    expected_kwh: Array
    traded_kwh: Array
    meter_kwh: Array
    baseline_kwh: Array  # the bid from the meter's recent days
    day_ahead: Array
    imbalance_prices: ImbalancePrices
    has_late_total: bool = False
    estimated_share: float = 0  # of the bid
    revisions: Sequence[MeterRevision] = ()

    @cached_property
    def position_source(self) -> Literal["traded", "bid"] | None:
        if _has_values(self.traded_kwh):
            return "traded"
        return "bid" if _has_values(self.bid_kwh) else None

    @property
    def has_meter(self) -> bool:
        return _has_values(self.meter_kwh)

    @property
    def position_kwh(self) -> Array:
        return self.traded_kwh if self.position_source == "traded" else self.bid_kwh

    @cached_property
    def state(self) -> DayState:
        if self.position_source is None:
            return "late" if self.has_late_total else "no-bid"
        if not self.has_meter:
            return "frozen"
        return "incomplete" if np.isnan(self.meter_kwh + self.position_kwh).any() else "settled"

    @cached_property
    def pricing(self) -> ImbalancePricing:
        """What the published prices show, and otherwise what the settings say."""
        difference = self.imbalance_prices.shortage - self.imbalance_prices.surplus
        if not _has_values(difference):
            return self.settings.imbalance_pricing
        return "dual" if (np.abs(difference) > 1e-6).any() else "single"

    @cached_property
    def price_source(self) -> PriceSource | None:
        """None if no cost can be stated. A single price has no expected spread to assume."""
        prices = self.imbalance_prices
        if not _has_values(prices.shortage) and not _has_values(prices.surplus):
            return "assumed" if self.pricing == "dual" else None
        is_complete = not np.isnan(prices.shortage + prices.surplus + self.day_ahead).any()
        return "published" if is_complete else None

    @cached_property
    def spreads(self) -> Spreads:
        settings, fee = self.settings, self.settings.imbalance_fee_per_mwh
        if self.price_source == "assumed":
            return Spreads(settings.shortage_per_mwh + fee, settings.surplus_per_mwh + fee)
        return self.imbalance_prices.to_spreads(self.day_ahead, fee)

    @cached_property
    def settlement(self) -> DaySettlement:
        return settle_day(self.position_kwh, self.meter_kwh, self.spreads)

    def to_dict(self) -> dict[str, Any]:
        """The keys are those of `days` in the settlement's JSON."""
        result, fee = self.settlement, self.settings.imbalance_fee_per_mwh
        baseline = settle_day(self.baseline_kwh, self.meter_kwh, self.spreads)
        totals = {
            "bid_kwh": sum_if_complete(self.bid_kwh),
            "position_kwh": sum_if_complete(self.position_kwh),
            "meter_kwh": sum_if_complete(self.meter_kwh),
            "shortage_kwh": result.shortage_kwh,
            "surplus_kwh": result.surplus_kwh,
            "imbalance_kwh": result.absolute_imbalance_kwh,
            "cost": result.cost,
            "baseline_imbalance_kwh": baseline.absolute_imbalance_kwh,
            "baseline_cost": baseline.cost,
            "energy_cost": sum_if_complete(compute_energy_costs(self.position_kwh, self.day_ahead)),
            "imbalance_charge": sum_if_complete(
                self.imbalance_prices.compute_charges(result.imbalance_kwh, fee)
            ),
        }
        warnings = self._list_warnings()
        return {
            "day": self.day.isoformat(),
            "state": self.state,
            "position": self.position_source,
            "pricing": self.pricing,
            "prices": self.price_source,
            **{key: _round_total(value) for key, value in totals.items()},
            "revisions": [revision._asdict() for revision in self.revisions],
            "warnings": warnings,
            "notes": [*warnings, *self._list_remarks()],
        }

    def _list_warnings(self) -> list[str]:
        warnings = []
        for name, values in (("meter total", self.meter_kwh), ("traded position", self.traded_kwh)):
            if _has_values(values) and (gap := self._describe_gap(values)):
                warnings.append(f"the {name} {gap}, so the day is not settled")
            ratio = checks.compute_size_ratio(values, self.expected_kwh)
            size = checks.describe_size_error(ratio, checks.MARKED_DAY_FACTOR)
            if size and not np.isnan(values).any():
                warnings.append(f"the {name} is {size} the expected energy; check its unit")
        if self.state == "settled" and self.price_source is None:
            prices = self.imbalance_prices.shortage + self.imbalance_prices.surplus
            gap = self._describe_gap(prices)
            name = "imbalance" if gap else "day-ahead"
            gap = gap or self._describe_gap(self.day_ahead)
            warnings.append(f"the {name} price {gap}, so the cost is unknown")
        return warnings

    def _list_remarks(self) -> list[str]:
        remarks = []
        if (
            self.position_source == "traded"
            and (kwh := sum_if_complete(self.traded_kwh)) is not None
        ):
            remarks.append(f"traded {kwh:,.1f} kWh")
        if self.position_source == "bid" and self.estimated_share >= MIN_NOTED_ESTIMATED_SHARE:
            remarks.append(f"{self.estimated_share:.0%} of the bid was estimated")
        if self.revisions:
            remarks.append(f"meter revised from {self.revisions[-1].previous_kwh:,.1f} kWh")
        if self.state == "settled" and self.price_source == "assumed":
            remarks.append("assumed prices")
        return [*remarks, *_STATE_REMARKS.get(self.state, ())]

    def _describe_gap(self, values: Array) -> str | None:
        missing = self.starts[np.isnan(values)]
        if len(missing) in (0, len(values)):
            return "is missing" if len(missing) else None
        first_time = format_local_time(int(missing[0]), self.timezone)[11:16]
        return f"lacks {len(missing)} of {len(values)} intervals, from {first_time}"


def summarise_days(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Sum the settled days among `rows`, which come from `SettlementDay.to_dict`.

    A sum covers the days that have its figure, and is None if none has. `compared_cost` is `cost`
    on the days that have a `baseline_cost`.
    """
    settled = [row for row in rows if row["state"] == "settled"]
    priced = [row for row in settled if row["cost"] is not None]
    compared = [row for row in priced if row["baseline_cost"] is not None]

    def sum_key(key: str, selected: Sequence[dict[str, Any]]) -> float | None:
        values = [row[key] for row in selected if row[key] is not None]
        return _round_total(sum(values)) if values else None

    return {
        "days": len(rows),
        "settled_days": len(settled),
        "priced_days": len(priced),
        "assumed_days": sum(row["prices"] == "assumed" for row in priced),
        "compared_days": len(compared),
        **{key: sum_key(key, settled) for key in SUMMED_KEYS},
        "compared_cost": sum_key("cost", compared),
    }


def list_period_warnings(days: Sequence[SettlementDay]) -> list[str]:
    """Look for a wrong unit or zone in all `days` together, which shows what one day does not."""
    days = [day for day in days if _has_values(day.meter_kwh + day.expected_kwh)]
    if len(days) < MIN_CHECKED_DAYS:
        return []
    meter = np.concatenate([day.meter_kwh for day in days])
    expected = np.concatenate([day.expected_kwh for day in days])
    warnings = []
    ratio = checks.compute_size_ratio(meter, expected)
    if size := checks.describe_size_error(ratio, checks.MARKED_FACTOR):
        warnings.append(
            f"the meter total is {size} the expected energy; check whether its files hold kW or "
            "kWh, and whether they cover the same sites as the bids"
        )
    if shift := checks.find_time_shift(meter, expected, days[0].step_s):
        warnings.append(
            f"check the meter total's time zone: {checks.describe_time_shift(shift[0])}"
        )
    return warnings


def _has_values(values: Array) -> bool:
    return not np.isnan(values).all()


def _round_total(value: float | None) -> float | None:
    return None if value is None else round(value, 6) + 0.0

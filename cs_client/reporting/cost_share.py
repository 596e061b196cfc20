"""The owner's indicative share of the pool's imbalance cost. It never leaves the station."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import QUANTILE_LEVELS
from chargefed.planning.cost_share import (
    PRICING_NOTES,
    Array,
    CostShare,
    ImbalancePricing,
    compute_cost_share,
)
from chargefed.protocol.settlement_messages import DaySpreads
from chargefed.runtime.identifiers import SiteId
from cs_client.storage.market import Submission, load_submissions
from cs_client.storage.spreads import load_spreads

DISCLAIMER = "This is an indication, not an invoice. It is computed here and is never sent."


@dataclass(frozen=True)
class MonthShare:
    """The field names are JSON keys. `cost` covers `priced_days`, and is None without any."""

    month: str
    days: int
    priced_days: int
    assumed_days: int  # priced with the provider's penalties instead of published prices
    delivered_kwh: float
    imbalance_kwh: CostShare
    cost: CostShare | None
    currency: str
    pricing: ImbalancePricing


@dataclass(frozen=True)
class CostShareReport:
    months: list[MonthShare]  # newest first
    incomplete_days: int  # settled, but left out because the station's own data has gaps

    @property
    def notes(self) -> list[str]:
        notes = [PRICING_NOTES[pricing] for pricing in sorted({m.pricing for m in self.months})]
        if assumed_count := sum(month.assumed_days for month in self.months):
            notes.append(f"Days priced with the provider's assumed penalties: {assumed_count}.")
        if self.incomplete_days:
            notes.append(f"Days left out for gaps in this station's data: {self.incomplete_days}.")
        return [*notes, DISCLAIMER]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"notes": self.notes}

    def format_lines(self) -> list[str]:
        lines = []
        for month in self.months:
            kwh, cost = month.imbalance_kwh, month.cost
            line = (
                f"{month.month}, {month.days} settled days: imbalance {kwh.in_pool:z,.1f} kWh in "
                f"the pool, {kwh.alone:,.1f} kWh alone"
            )
            if cost:
                line += (
                    f"; cost {cost.in_pool:z,.2f} {month.currency} in the pool, "
                    f"{cost.alone:z,.2f} {month.currency} alone"
                )
            lines.append(line)
        return [*lines, *self.notes]


@dataclass(frozen=True)
class _DayShare:
    spreads: DaySpreads
    delivered_kwh: float
    imbalance_kwh: CostShare
    cost: CostShare | None


def build_cost_share_report(
    directory: Path, series_by_site: Mapping[SiteId, DemandSeries]
) -> CostShareReport | None:
    """Return None if the provider has settled no day for which the station made a submission."""
    if not (spreads_by_day := load_spreads(directory)):
        return None
    shares = [
        _compute_day_share(submission, spreads_by_day[submission.day], series_by_site)
        for submission in load_submissions(directory, min(spreads_by_day), max(spreads_by_day))
        if submission.day in spreads_by_day
    ]
    complete = [share for share in shares if share]
    months = [
        _sum_month(month, list(days))
        for month, days in groupby(complete, lambda share: f"{share.spreads.day:%Y-%m}")
    ]
    return CostShareReport(months[::-1], len(shares) - len(complete)) if shares else None


def _compute_day_share(
    submission: Submission, spreads: DaySpreads, series_by_site: Mapping[SiteId, DemandSeries]
) -> _DayShare | None:
    """A plan moves energy whatever the demand is, so the import errs by the demand's error."""
    starts = submission.starts
    if not series_by_site.keys() >= set(submission.site_ids):
        return None
    site_kwh = np.array([series_by_site[site].get_kwh_at(starts) for site in submission.site_ids])
    if not len(site_kwh) or len(spreads.sides) != len(starts) or np.isnan(site_kwh).any():
        return None
    delivered, alone_bid = np.sum(site_kwh, axis=0), _compute_alone_bid(submission, spreads)
    arguments = delivered, submission.mean, spreads.pool_side
    return _DayShare(
        spreads,
        float(delivered.sum()),
        compute_cost_share(*arguments, alone_bid_kwh=alone_bid),
        compute_cost_share(*arguments, spreads.spreads, alone_bid_kwh=alone_bid)
        if spreads.spreads
        else None,
    )


def _compute_alone_bid(submission: Submission, spreads: DaySpreads) -> Array:
    """Alone, the owner would bid the pool's quantile, or the mean under a single price."""
    if spreads.bid_level is None or spreads.pricing == "single":
        return submission.mean
    level = spreads.bid_level
    return np.array([np.interp(level, QUANTILE_LEVELS, row) for row in submission.quantiles])


def _sum_month(month: str, days: Sequence[_DayShare]) -> MonthShare:
    costs = [day.cost for day in days if day.cost]
    return MonthShare(
        month=month,
        days=len(days),
        priced_days=len(costs),
        assumed_days=sum(day.spreads.prices == "assumed" for day in days),
        delivered_kwh=sum(day.delivered_kwh for day in days),
        imbalance_kwh=_sum_shares([day.imbalance_kwh for day in days]),
        cost=_sum_shares(costs) if costs else None,
        currency=days[-1].spreads.currency,
        pricing="dual" if any(day.spreads.pricing == "dual" for day in days) else "single",
    )


def _sum_shares(shares: Sequence[CostShare]) -> CostShare:
    return CostShare(sum(share.in_pool for share in shares), sum(share.alone for share in shares))

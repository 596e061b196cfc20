"""What the pool's bid cost, and what each site gains by joining.

A site's gain is the difference between three positions, plus its award:

    bidding alone with a model trained alone
      → forecast →  bidding alone with the federation's model
      → pooling  →  its share of the pool's imbalance
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.forecasting.metrics import Score, forecast_last_week, score_forecasts
from chargefed.planning.cost_share import (
    KWH_PER_MWH,
    UNIT_SPREADS,
    Array,
    CostShare,
    Spreads,
    compute_cost_share,
)
from chargefed.planning.demand_distribution import compute_knot_weights, compute_knots
from chargefed.runtime.identifiers import SiteId
from csp_server.market.settings import MarketSettings
from csp_server.market.settlement import build_baseline_bid, settle_day
from csp_server.simulation.backtest import Backtest, SiteResult
from csp_server.simulation.pool import PoolBacktest
from csp_server.simulation.valuation import Valuation

type Recommendation = Literal["join", "little gain", "no gain", "check data", "no demand"]

MONTH_DAYS = 365.25 / 12
MIN_MONTHLY_GAIN = 1  # in the prices' currency

RECOMMENDATION_TEXTS: dict[Recommendation, str] = {
    "join": f"it gains at least {MIN_MONTHLY_GAIN} a month",
    "little gain": f"it gains less than {MIN_MONTHLY_GAIN} a month",
    "no gain": "joining would have cost it money on these days",
    "check data": "it was dequeued, which forfeits its awards",
    "no demand": "it delivered nothing on these days, so there is nothing to judge",
}


class Gain(NamedTuple):
    forecast: float
    pooling: float
    award: float

    @property
    def total(self) -> float:
        return sum(self)


@dataclass(frozen=True)
class SiteBenefit:
    imbalance_kwh: CostShare  # over all scored days
    monthly_kwh: Gain  # imbalance avoided, and the award
    monthly_money: Gain
    recommendation: Recommendation


class Imbalance(NamedTuple):
    kwh: float
    cost: float


@dataclass(frozen=True)
class PoolOutcome:
    """`settled` and `baseline` cover the intervals that have a meter total."""

    pool: PoolBacktest
    valuation: Valuation
    score: Score
    band_coverage: float | None  # of the intervals with demand
    settled: Imbalance
    baseline: Imbalance | None  # of a bid from the meter's recent days; None without such days
    last_week: Imbalance  # of a bid of last week's meter total
    sites: Mapping[SiteId, SiteBenefit]

    @property
    def monthly_kwh(self) -> Gain:
        return Gain(*np.sum([site.monthly_kwh for site in self.sites.values()], axis=0).tolist())

    @property
    def monthly_money(self) -> Gain:
        return Gain(*np.sum([site.monthly_money for site in self.sites.values()], axis=0).tolist())


def evaluate_pool(result: Backtest, pool: PoolBacktest, valuation: Valuation) -> PoolOutcome:
    market, meter_kwh = pool.market, pool.meter_kwh
    level = None if market.imbalance_pricing == "single" else market.bid_level
    baseline_bid = np.concatenate(
        [
            build_baseline_bid(pool.meter, pool.calendar, day, level, market.meter_lag_days)
            for day in result.days
        ]
    )

    def settle_bid(bid_kwh: Array) -> Imbalance:
        settlement = settle_day(bid_kwh, meter_kwh, valuation.spreads)
        amounts = np.nansum([np.abs(settlement.imbalance_kwh), settlement.costs], axis=1)
        return Imbalance(*amounts.tolist())

    totals = [
        replace(forecast, mean=portfolio.mean, quantiles=portfolio.quantiles)
        for forecast, portfolio in zip(result.sites[0].forecasts, pool.portfolios, strict=True)
    ]
    is_covered = (pool.quantiles[:, 0] <= meter_kwh) & (meter_kwh <= pool.quantiles[:, -1])
    has_demand = meter_kwh > 0
    return PoolOutcome(
        pool=pool,
        valuation=valuation,
        score=score_forecasts(totals, pool.meter),
        band_coverage=float(is_covered[has_demand].mean()) if has_demand.any() else None,
        settled=settle_bid(pool.bid),
        baseline=None if np.isnan(baseline_bid).any() else settle_bid(baseline_bid),
        last_week=settle_bid(
            np.concatenate([forecast_last_week(pool.meter, day).mean for day in result.days])
        ),
        sites={site.site_id: _evaluate_site(site, pool, valuation) for site in result.sites},
    )


def _evaluate_site(site: SiteResult, pool: PoolBacktest, valuation: Valuation) -> SiteBenefit:
    submitted_kwh = np.concatenate([forecast.mean for forecast in site.forecasts])
    delivered_kwh = site.actual_demand.get_kwh_at(pool.starts)
    pool_imbalance = pool.meter_kwh - pool.bid
    months = len(site.forecasts) / MONTH_DAYS

    def compute_share(forecasts: Sequence[DayForecast], spreads: Spreads) -> CostShare:
        alone_bid_kwh = _build_alone_bid(forecasts, pool.market)
        return compute_cost_share(
            delivered_kwh, submitted_kwh, pool_imbalance, spreads, alone_bid_kwh=alone_bid_kwh
        )

    def compute_gain(spreads: Spreads, priced_months: float, per_award_kwh: float) -> Gain:
        joined = compute_share(site.forecasts, spreads)
        apart = compute_share(site.alone_forecasts or site.forecasts, spreads)
        return Gain(
            forecast=(apart.alone - joined.alone) / priced_months,
            pooling=(joined.alone - joined.in_pool) / priced_months,
            award=per_award_kwh * site.reward_kwh / months,
        )

    monthly_kwh = compute_gain(UNIT_SPREADS, months, 1)
    monthly_money = compute_gain(
        valuation.spreads, months * valuation.priced_share, valuation.energy_per_mwh / KWH_PER_MWH
    )
    imbalance_kwh = compute_share(site.forecasts, UNIT_SPREADS)
    if not site.scores["federation"].delivered_kwh:
        return SiteBenefit(imbalance_kwh, Gain(0, 0, 0), Gain(0, 0, 0), "no demand")
    return SiteBenefit(imbalance_kwh, monthly_kwh, monthly_money, _recommend(site, monthly_money))


def _build_alone_bid(forecasts: Sequence[DayForecast], market: MarketSettings) -> Array:
    mean = np.concatenate([forecast.mean for forecast in forecasts])
    if market.imbalance_pricing == "single":
        return mean
    knots = compute_knots(mean, np.concatenate([forecast.quantiles for forecast in forecasts]))
    return knots @ compute_knot_weights(np.array([market.bid_level]))[:, 0]


def _recommend(site: SiteResult, monthly_money: Gain) -> Recommendation:
    if site.dequeued_round is not None:
        return "check data"
    if monthly_money.total >= MIN_MONTHLY_GAIN:
        return "join"
    return "little gain" if monthly_money.total >= 0 else "no gain"

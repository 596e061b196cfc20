"""The bids of a backtest: the service's aggregation, noise, estimates and correction, day by day.

Each site is one station, enrolled from its first data on. The meter total is the sites' sum.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property, lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.runtime.executor import Executor
from chargefed.runtime.identifiers import SiteId, StationId
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation.cumulants import compute_cumulants
from chargefed.secure_aggregation.groups import assign_groups
from chargefed.secure_aggregation.in_memory import InMemoryPool
from chargefed.secure_aggregation.provider_state import GroupSum
from cs_client.handlers.aggregation_inputs import (
    add_weather_noise,
    compute_advertised_kwh,
    compute_weekly_kwh,
    get_data_status,
)
from cs_client.privacy.noise import SeededNoise
from csp_server.market.distribution import Array
from csp_server.market.estimation import PoolEstimate, estimate_pool
from csp_server.market.members import PoolMember
from csp_server.market.portfolio import Portfolio, build_portfolio, create_memory_loader
from csp_server.market.settings import MarketSettings
from csp_server.market.total import PastDay
from csp_server.simulation.backtest import Backtest, SiteResult

WARMUP_DAYS = 56

_NOISE_STREAM = 2**31  # distinct from every site's


@dataclass(frozen=True)
class PoolBacktest:
    """The arrays span all scored days, in kWh per interval."""

    calendar: MarketCalendar
    market: MarketSettings
    portfolios: Sequence[Portfolio]  # of the scored days
    meter: DemandSeries
    warmup_days: int
    has_weather: bool
    is_private: bool  # False for a single site, which sends its forecasts individually

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return np.concatenate([portfolio.starts for portfolio in self.portfolios])

    @cached_property
    def meter_kwh(self) -> Array:
        return self.meter.get_kwh_at(self.starts)

    @cached_property
    def mean(self) -> Array:
        return np.concatenate([portfolio.mean for portfolio in self.portfolios])

    @cached_property
    def quantiles(self) -> Array:
        return np.concatenate([portfolio.quantiles for portfolio in self.portfolios])

    @cached_property
    def bid(self) -> Array:
        return np.concatenate([portfolio.bid for portfolio in self.portfolios])


def aggregate_days(
    result: Backtest,
    on_progress: Callable[[str], None] = lambda _: None,
    executor: Executor | None = None,
) -> dict[date, PoolEstimate]:
    """Return the provider's uncorrected sum for each warm-up day and each scored day."""
    series = result.sites[0].actual_demand
    calendar = MarketCalendar(series.timezone, series.resolution_minutes)
    station_ids = tuple(StationId(site.site_id) for site in result.sites)
    groups = assign_groups(dict.fromkeys(station_ids))
    days = [*(forecast.day for forecast in result.sites[0].warmup_forecasts), *result.days]
    forecasts: dict[date, dict[StationId, DayForecast]] = {day: {} for day in days}
    members: dict[date, list[PoolMember]] = {day: [] for day in days}
    for site in result.sites:
        station_id = StationId(site.site_id)
        for forecast in (*site.warmup_forecasts, *site.forecasts):
            if forecast.status != "no-history":
                forecasts[forecast.day][station_id] = forecast
                members[forecast.day].append(_build_member(site, forecast, groups[station_id]))

    arguments = (
        (calendar, day, station_ids, members[day], forecasts[day], result.settings.seed)
        for day in days
    )
    results = (executor or Executor()).map_tasks(_aggregate_day, arguments)
    sums: dict[date, list[GroupSum]] = {}
    estimates = {}
    for day, day_sums in zip(days, results, strict=True):
        on_progress(f"Aggregating {day}")
        sums[day] = day_sums
        if len(members[day]) == 1:
            member = replace(members[day][0], mode="individual")
            loader = create_memory_loader(forecasts[day].values())
            estimates[day] = estimate_pool(day, calendar, [member], loader)
        else:
            estimates[day] = estimate_pool(
                day, calendar, members[day], load_sums=lambda day: sums.get(day, ())
            )
    return estimates


def run_pool(
    result: Backtest,
    estimates: Mapping[date, PoolEstimate],
    market: MarketSettings,
    executor: Executor | None = None,
) -> PoolBacktest:
    """Bid for each of `result.days`, with the meter known up to `market.meter_lag_days`."""
    fleet = [site.actual_demand for site in result.sites]
    calendar = MarketCalendar(fleet[0].timezone, fleet[0].resolution_minutes)
    meter, weather = sum_demand(fleet), fleet[0].weather
    history = [
        PastDay(day, pool.cumulants, pool.site_count, pool.weekly_kwh)
        for day, pool in estimates.items()
        if pool.has_usable_forecast
    ]

    def prepare_bid(day: date) -> tuple[Callable[[], Portfolio]]:
        first_unknown_day = day - timedelta(days=market.meter_lag_days)
        # Even without a lag, the meter ends when the bid is frozen.
        until = min(
            calendar.list_interval_starts(first_unknown_day)[0], calendar.get_freeze_timestamp(day)
        )
        build_bid = partial(
            build_portfolio,
            day,
            calendar,
            estimates[day],
            market,
            history=[past for past in history if past.day < day],
            meter=meter.until(until),
            weather=weather,
        )
        return (build_bid,)

    return PoolBacktest(
        calendar=calendar,
        market=market,
        portfolios=list(
            (executor or Executor()).map_tasks(operator.call, map(prepare_bid, result.days))
        ),
        meter=meter,
        warmup_days=len(estimates) - len(result.days),
        has_weather=weather is not None,
        is_private=len(fleet) > 1,
    )


def sum_demand(fleet: Sequence[DemandSeries]) -> DemandSeries:
    """Return the sum of the known demand; NaN where no site's is known. An outage is a zero."""
    first = fleet[0]
    starts = np.arange(min(s.start for s in fleet), max(s.end for s in fleet), first.step_s)
    total, is_known = np.zeros(len(starts)), np.zeros(len(starts), bool)
    for series in fleet:
        kwh = series.get_kwh_at(starts)
        total += np.nan_to_num(kwh)
        is_known |= ~np.isnan(kwh)
        for outage in series.outages:
            is_known |= (outage.start <= starts) & (starts < outage.end)
    kwh = np.where(is_known, total, np.nan)
    return DemandSeries(
        SiteId("meter"), first.timezone, first.resolution_minutes, int(starts[0]), kwh
    )


def _aggregate_day(
    calendar: MarketCalendar,
    day: date,
    station_ids: tuple[StationId, ...],
    members: Sequence[PoolMember],
    forecasts: Mapping[StationId, DayForecast],
    seed: int,
) -> list[GroupSum]:
    noise = SeededNoise((seed, _NOISE_STREAM, day.toordinal()))
    weekly_kwh, cumulants = {}, {}
    for member in members:
        if not member.is_dequeued:
            key, site_id = member.station_id, SiteId(member.station_id)
            by_site = {site_id: forecasts[key]}
            weekly_kwh[key] = compute_advertised_kwh({site_id: member.declared_kwh}, by_site)
            cumulants[key] = add_weather_noise(compute_cumulants(by_site), by_site, noise)
    return _create_pool(station_ids).aggregate(calendar, day, cumulants, weekly_kwh, noise)


@lru_cache(maxsize=1)
def _create_pool(station_ids: tuple[StationId, ...]) -> InMemoryPool:
    return InMemoryPool(station_ids, signed=False)


def _build_member(site: SiteResult, forecast: DayForecast, group_id: int) -> PoolMember:
    weekly_kwh = compute_weekly_kwh(
        {site.site_id: site.actual_demand.until(forecast.issued_at)}, {site.site_id: forecast}
    )
    return PoolMember(
        StationId(site.site_id),
        mode="aggregate",
        declared_kwh=weekly_kwh,
        accepted_kwh=weekly_kwh,
        status=get_data_status({site.site_id: forecast}),
        group_id=group_id,
        is_dequeued=site.dequeued_from is not None and forecast.day >= site.dequeued_from,
    )

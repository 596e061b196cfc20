"""A federation's total demand for one day, and the bid for it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.series import DemandSeries
from chargefed.demand.weather import Weather
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation.cumulants import MEAN
from chargefed.secure_aggregation.provider_state import GroupSum
from csp_server.market.distribution import TotalDistribution
from csp_server.market.estimation import PoolEstimate
from csp_server.market.group_sums import SumLoader
from csp_server.market.members import StationShare
from csp_server.market.plausibility import ForecastLoader
from csp_server.market.settings import MarketSettings
from csp_server.market.total import PastDay, build_total

type BidState = Literal["provisional", "frozen", "late", "settled"]
type Array = NDArray[np.float64]

MAX_READY_ESTIMATED_SHARE = 0.5


@dataclass(frozen=True)
class Portfolio:
    """Energies are kWh per interval."""

    day: date
    timezone: str
    resolution_minutes: int
    starts: NDArray[np.int64]
    total: TotalDistribution
    bid: Array
    settings: MarketSettings
    pool: PoolEstimate
    state: BidState = "provisional"
    frozen_at: int | None = None

    @property
    def mean(self) -> Array:
        return self.total.mean

    @property
    def quantiles(self) -> Array:
        return self.total.quantiles

    @property
    def bid_level(self) -> float:
        return self.settings.bid_level

    @property
    def estimated(self) -> Array:
        """The part of `mean` that comes from estimates."""
        return self.pool.estimated.clip(0, self.mean)

    @property
    def shares(self) -> tuple[StationShare, ...]:
        return self.pool.shares

    @property
    def has_usable_forecast(self) -> bool:
        return self.pool.has_usable_forecast

    @property
    def estimated_share(self) -> float:
        """The share of the day's energy that is estimated, before any correction."""
        if all(share.is_estimated for share in self.shares):
            return 1.0
        total_kwh = self.pool.cumulants[MEAN].sum()
        return float(np.clip(self.pool.estimated.sum() / total_kwh, 0, 1)) if total_kwh > 0 else 0.0

    @property
    def is_ready(self) -> bool:
        return self.has_usable_forecast and self.estimated_share <= MAX_READY_ESTIMATED_SHARE

    def to_past_day(self) -> PastDay:
        return PastDay(self.day, self.pool.cumulants, self.pool.site_count, self.pool.weekly_kwh)


def build_portfolio(
    day: date,
    calendar: MarketCalendar,
    pool: PoolEstimate,
    settings: MarketSettings,
    *,
    history: Sequence[PastDay] = (),
    meter: DemandSeries | None = None,
    weather: Weather | None = None,
) -> Portfolio:
    """`pool` is the result of `estimate_pool`. Without a usable forecast, nothing is corrected."""
    total = build_total(
        pool.cumulants,
        day=day,
        site_count=pool.site_count,
        weekly_kwh=pool.weekly_kwh,
        is_aggregated=[share.kwh is None for share in pool.shares],
        calendar=calendar,
        history=history if pool.has_usable_forecast else (),
        meter=meter if pool.has_usable_forecast else None,
        weather=weather,
        settings=settings,
    )
    return Portfolio(
        day=day,
        timezone=calendar.timezone,
        resolution_minutes=calendar.resolution_minutes,
        starts=calendar.list_interval_starts(day),
        total=total,
        bid=total.compute_bid(settings),
        settings=settings,
        pool=pool,
    )


def create_memory_loader(forecasts: Collection[DayForecast]) -> ForecastLoader:
    """Return a loader that selects from `forecasts`, whose site ids are station ids."""
    by_station_and_day = {(StationId(f.site_id), f.day): f for f in forecasts}
    return lambda station_ids, days: [
        by_station_and_day[station_id, day]
        for station_id in station_ids
        for day in days
        if (station_id, day) in by_station_and_day
    ]


def create_memory_sum_loader(sums: Iterable[GroupSum]) -> SumLoader:
    by_day = defaultdict[date, list[GroupSum]](list)
    for group_sum in sums:
        by_day[group_sum.day].append(group_sum)
    return lambda day: by_day.get(day, ())

"""A site that the station serves, and its forecast under the closures that the owner declared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property
from typing import Self

import numpy as np

from chargefed.demand.anomalies import screen_series
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.forecasting.model import STALE_AFTER_S, SiteModel, compute_issue_time
from chargefed.runtime.local_time import get_local_timestamp
from chargefed.runtime.market_calendar import MarketCalendar
from cs_client.storage.site_settings import Closure


@dataclass(frozen=True, eq=False)
class Site:
    series: DemandSeries  # NaN during `closures`, which keeps them out of profiles and training
    closures: tuple[Closure, ...] = ()
    outlier_indices: tuple[int, ...] = ()  # into `series.kwh`

    @classmethod
    def from_series(cls, series: DemandSeries, closures: Sequence[Closure] = ()) -> Self:
        for closure in closures:
            start, end = _get_time_range(closure, series.timezone)
            is_closed = (series.starts >= start) & (series.starts < end)
            series = replace(
                series,
                kwh=np.where(is_closed, np.nan, series.kwh),
                # `DemandSeries.until` restores the zeros of an outage that is not detected yet.
                outages=tuple(o for o in series.outages if o.end <= start or o.start >= end),
            )
        outlier_indices = (screen_series(series).outlier_starts - series.start) // series.step_s
        return cls(series, tuple(closures), tuple(outlier_indices.tolist()))

    @cached_property
    def plausible_series(self) -> DemandSeries:
        """`series` with NaN at outliers. Forecasts and training apply their own screening."""
        if not self.outlier_indices:
            return self.series
        kwh = self.series.kwh.copy()
        kwh[list(self.outlier_indices)] = np.nan
        return replace(self.series, kwh=kwh)

    @cached_property
    def total_kwh(self) -> float:
        return float(np.nansum(self.series.kwh))

    def is_closed(self, day: date) -> bool:
        return any(closure.includes_day(day) for closure in self.closures)

    def forecast_day(self, model: SiteModel, day: date, now: float) -> DayForecast:
        """Forecast `day` in the site's own time zone."""
        forecast = model.forecast_day(self.series, day, now)
        if self.is_closed(day):
            mean, quantiles = np.zeros_like(forecast.mean), np.zeros_like(forecast.quantiles)
            return replace(forecast, mean=mean, quantiles=quantiles, status="ok")
        if forecast.status == "stale" and forecast.data_until is not None:
            # No data is expected for the time of a closure.
            issue_time = compute_issue_time(day, self.series.timezone)
            times = np.arange(forecast.data_until, issue_time, self.series.step_s)
            for closure in self.closures:
                start, end = _get_time_range(closure, self.series.timezone)
                times = times[(times < start) | (times >= end)]
            if len(times) * self.series.step_s <= STALE_AFTER_S:
                return replace(forecast, status="ok")
        return forecast

    def list_local_days(self, calendar: MarketCalendar, day: date) -> list[date]:
        """Return the site's days that overlap `day` of `calendar`."""
        own_calendar = MarketCalendar(self.series.timezone, self.series.resolution_minutes)
        first, last = map(
            own_calendar.get_day, calendar.list_interval_starts(day)[[0, -1]].tolist()
        )
        return [first + timedelta(days=offset) for offset in range((last - first).days + 1)]

    def forecast_market_day(
        self, model: SiteModel, calendar: MarketCalendar, day: date, now: float
    ) -> DayForecast:
        """Forecast `day` of `calendar`, matching intervals by instant if its time zone differs."""
        parts = [self.forecast_day(model, d, now) for d in self.list_local_days(calendar, day)]
        starts = np.concatenate([part.starts for part in parts])
        indices = np.searchsorted(starts, calendar.list_interval_starts(day), side="right") - 1
        return replace(
            parts[-1],
            day=day,
            timezone=calendar.timezone,
            mean=np.concatenate([part.mean for part in parts])[indices],
            quantiles=np.concatenate([part.quantiles for part in parts])[indices],
            status=next((part.status for part in parts if part.status != "ok"), "ok"),
        )


def _get_time_range(closure: Closure, timezone: str) -> tuple[int, float]:
    start = get_local_timestamp(closure.first_day, timezone)
    if closure.last_day is None:
        return start, np.inf
    return start, get_local_timestamp(closure.last_day + timedelta(days=1), timezone)

"""Stations with fixed forecasts that take part in the market day through the real handler."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
from scipy.stats import norm

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import QUANTILE_LEVELS, DayForecast
from chargefed.runtime.local_time import list_interval_starts
from cs_client.handlers.aggregation import AggregationHandler
from cs_client.privacy.policy import PrivacyPolicy

DAY, ZONE = date(2026, 6, 10), "Europe/Berlin"
SCORES = norm.ppf(QUANTILE_LEVELS)


def make_forecast(name, kwh, *, day=DAY, minutes=60, spread=0.3, status="ok", zone=ZONE):
    """`spread` is the standard deviation over the mean. With 0, a station adds no noise."""
    mean = np.full(len(list_interval_starts(day, zone, minutes)), kwh, dtype=float)
    deciles = np.outer(mean, 1 + spread * SCORES).clip(min=0)
    return DayForecast(name, day, zone, minutes, mean, deciles, 1, 1, 1, status)


def get_trading_timestamp(delivery_day, hour, minute=0, zone=ZONE):
    """Return that local time on the day before `delivery_day`."""
    trading_day = delivery_day - timedelta(days=1)
    return datetime.combine(trading_day, time(hour, minute), ZoneInfo(zone)).timestamp()


class ConstantForecaster:
    """Each of `site_count` sites uses `kwh` per quarter hour, and is forecast to do so."""

    def __init__(self, kwh, site_count=1, spread=0):
        self.kwh, self.status, self.has_model = kwh, "ok", True
        self._site_ids, self._spread = [f"site-{index}" for index in range(site_count)], spread
        self._subscribers = []

    @property
    def series_by_site(self):
        series = DemandSeries("site", ZONE, 15, 0, np.full(7 * 96, float(self.kwh)))
        return dict.fromkeys(self._site_ids, series)

    def subscribe(self, callback):
        self._subscribers.append(callback)

    def update(self, **attributes):
        vars(self).update(attributes)
        for callback in self._subscribers:
            callback()

    async def get_forecasts(self, calendar, day):
        forecast = make_forecast(
            "site",
            self.kwh,
            day=day,
            minutes=calendar.resolution_minutes,
            spread=self._spread,
            status=self.status,
            zone=calendar.timezone,
        )
        return dict.fromkeys(self._site_ids if self.has_model else (), forecast)


def create_handler(connection, forecaster, *, timezone=ZONE, planner=None, **privacy):
    return AggregationHandler(connection, forecaster, planner, PrivacyPolicy(**privacy), timezone)

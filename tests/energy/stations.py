"""A station's planning, driven directly, with fixed forecasts in place of a model."""

import json
from datetime import timedelta

import numpy as np

from chargefed.demand.series import DemandSeries
from chargefed.planning.prices import Prices
from chargefed.protocol.planning_messages import PriceRelay, SiteFileRelay
from chargefed.runtime.local_time import get_local_day
from cs_client.planning.live_plans import LivePlans, PlanningInputs
from tests.energy.factories import MIDNIGHT, ZONE, make_forecast

DAY_S, HOUR_S = 86400, 3600


def write_input_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def format_site(grid_limit_kw, extra="", zone=ZONE):
    return f'timezone = "{zone}"\ngrid_limit_kw = {grid_limit_kw}\n{extra}'


def make_price_relay(hourly_prices, start=MIDNIGHT):
    per_mwh = np.array(hourly_prices, dtype=float)
    starts, priced = start + HOUR_S * np.arange(len(per_mwh)), ~np.isnan(per_mwh)
    return PriceRelay.from_prices(
        Prices("", starts[priced], starts[priced] + HOUR_S, per_mwh[priced])
    )


class FixedForecaster:
    """Forecasts `kwh` for every interval, and has that as ten days of history before `end`."""

    def __init__(self, kwh, site_ids=("site",), *, minutes=60, end=MIDNIGHT):
        self.kwh, self.minutes = kwh, minutes
        history = np.resize(np.array(kwh, dtype=float), 10 * 1440 // minutes)
        self.series_by_site = {
            site_id: DemandSeries(site_id, ZONE, minutes, end - 10 * DAY_S, history.copy())
            for site_id in site_ids
        }

    def subscribe(self, callback):
        pass

    def compute_forecasts(self, day):
        return {
            site_id: make_forecast(site_id, self.kwh, day=day, minutes=self.minutes, spread=0)
            for site_id in self.series_by_site
        }

    async def get_forecasts(self, calendar, day):
        return self.compute_forecasts(day)


class PlanningStation:
    def __init__(self, directory, kwh=5, site_ids=("site",), bid_noise=None):
        self.bid_noise = bid_noise
        self.directory, self.forecaster = directory, FixedForecaster(kwh, site_ids)
        self.prices, self.site_files = make_price_relay([50] * 48), SiteFileRelay()
        self.restart()

    def restart(self):
        self.live_plans = LivePlans(self.directory, "depot", self.bid_noise)

    def get_inputs(self, now):
        return PlanningInputs(self.forecaster.series_by_site, self.prices, self.site_files, now)

    def update_plans(self, now=MIDNIGHT):
        """Return the plans of today and of tomorrow. Set `problems`."""
        days = [get_local_day(now, ZONE) + timedelta(days=n) for n in (0, 1)]
        forecasts = {day: self.forecaster.compute_forecasts(day) for day in days}
        plans_by_day, self.problems = self.live_plans.update_plans(forecasts, self.get_inputs(now))
        return [plans_by_day[day] for day in days]

    def read_summary(self, day):
        return json.loads((self.directory / "plans" / str(day) / "summary.json").read_text())

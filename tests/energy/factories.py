"""Small sites, forecasts and price files for the energy tests."""

from datetime import date

import numpy as np

from chargefed.forecasting.day_forecast import QUANTILE_LEVELS, DayForecast
from chargefed.planning.demand_distribution import DemandDistribution
from chargefed.planning.planner import DEFAULT_STATE
from chargefed.planning.price_selection import PlanPrices
from chargefed.planning.site import Site
from chargefed.planning.site_planning import compute_plan
from chargefed.runtime.local_time import (
    format_local_time,
    get_local_timestamp,
    list_interval_starts,
)

ZONE = "Europe/Amsterdam"
DAY = date(2026, 1, 15)  # a Thursday
MIDNIGHT = get_local_timestamp(DAY, ZONE)


def make_site(**settings):
    return Site(**{"timezone": ZONE, "grid_limit_kw": 1000} | settings)


def make_deciles(mean, spread):
    """Deciles of a uniform distribution from `1 - spread` to `1 + spread` times `mean`."""
    return np.outer(mean, 1 + spread * (2 * QUANTILE_LEVELS - 1))


def make_plan(
    kwh, prices, *, minutes=60, spread=0, start=MIDNIGHT, state=DEFAULT_STATE, **settings
):
    mean = np.array(kwh, dtype=float)
    starts = start + minutes * 60 * np.arange(len(mean))
    demand = DemandDistribution("depot", starts, minutes * 60, mean, make_deciles(mean, spread))
    plan_prices = PlanPrices(np.full(len(mean), prices, dtype=float))
    return compute_plan(demand, plan_prices, make_site(**settings), state)


def make_forecast(name, kwh, *, day=DAY, minutes=60, spread=0.5, status="ok", zone=ZONE):
    mean = np.full(len(list_interval_starts(day, zone, minutes)), kwh, dtype=float)
    return DayForecast(name, day, zone, minutes, mean, make_deciles(mean, spread), 1, 1, 1, status)


def make_price_csv(day, prices, zone=ZONE):
    starts = list_interval_starts(day, zone, 60)
    rows = zip(starts, np.resize(prices, len(starts)), strict=True)
    return "start,price\n" + "".join(
        f"{format_local_time(start, zone)},{price}\n" for start, price in rows
    )

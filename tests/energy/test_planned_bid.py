"""Planning and the bid together, through real provider and station processes."""

import csv
import io
import json
from datetime import date, timedelta

import numpy as np
from pytest import approx

from chargefed.runtime.clock import SimulatedClock
from csp_server.provider import open_provider
from csp_server.storage import aggregates, bids, history
from tests.energy.factories import make_price_csv
from tests.energy.stations import format_site, write_input_file
from tests.support.market import get_trading_timestamp
from tests.support.subprocess_federation import TIMEZONE, SubprocessFederation, wait_until_blocking

DAY, NAMES = date(2026, 6, 10), ("north", "south")
SETTINGS = "[schedule]\nmin_stations = 2\n[federation]\nmax_rounds = 1\n"
# A cheap hour that only a battery can use. Its charge is far above the noise of the night.
CHEAP_HOUR, CHARGE_KWH = 3, 80
PRICES = [100] * CHEAP_HOUR + [10] + [100] * (23 - CHEAP_HOUR)
SITE = format_site(500, f"[battery]\ncapacity_kwh = 100\npower_kw = {CHARGE_KWH}\n", TIMEZONE)


def read_column(text, name):
    return np.array([float(row[name]) for row in csv.DictReader(io.StringIO(text))])


def test_frozen_bid_covers_the_plans_and_stations_replan_on_published_prices(tmp_path):
    clock = SimulatedClock(tmp_path / "clock")
    clock.set_time(get_trading_timestamp(DAY, 10))
    with (
        SubprocessFederation(
            tmp_path, NAMES, "--resolution", 60, settings=SETTINGS, days=42, clock=clock
        ) as federation,
        open_provider(federation.provider, clock) as provider,
    ):

        def query(function, *arguments):
            with provider.database.begin_read() as db:
                return function(db, *arguments)

        def publish_prices(day):
            path = federation.provider / "prices" / f"{day}.csv"
            write_input_file(path, make_price_csv(day, PRICES, TIMEZONE))

        def wait_for_plans(day):
            directories = [tmp_path / name / "plans" / str(day) for name in NAMES]
            wait_until_blocking(lambda: all((d / "summary.json").exists() for d in directories))
            return directories

        publish_prices(today := DAY - timedelta(days=1))
        for name in NAMES:
            write_input_file(federation.provider / "sites" / f"{name}.toml", SITE)
        federation.start_provider()
        for name in NAMES:
            federation.start_station(name)
        wait_until_blocking(lambda: query(history.get_delivered_campaign))
        wait_for_plans(today)
        clock.set_time(get_trading_timestamp(DAY, 11) + 1)
        wait_until_blocking(lambda: query(aggregates.load_group_sums, DAY))
        clock.set_time(get_trading_timestamp(DAY, 11, 30) + 1)
        wait_until_blocking(lambda: query(bids.get_frozen_bid, DAY))
        assert not any((tmp_path / name / "plans" / str(DAY)).exists() for name in NAMES)

        clock.set_time(get_trading_timestamp(DAY, 13))
        publish_prices(DAY)
        directories = wait_for_plans(DAY)

        bid_kwh = read_column(federation.run_server_command("portfolio").stdout, "mean")
        assert bid_kwh[CHEAP_HOUR] == approx(2 * CHARGE_KWH, rel=0.3)
        for directory in directories:
            battery_kw = read_column((directory / "plan.csv").read_text(), "battery_kw")
            assert battery_kw[CHEAP_HOUR] == approx(CHARGE_KWH)
            assert (directory / "ocpp16" / "site.json").exists()
            assert not json.loads((directory / "summary.json").read_text())["outdated"]
            assert (directory.parents[1] / "planning" / f"submitted-{DAY}.safetensors").exists()
        assert not (federation.provider / "plans").exists()

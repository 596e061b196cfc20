import json
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest
from pytest import approx

from chargefed.demand.series import DemandSeries
from chargefed.planning.prices import Prices
from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import get_local_timestamp, list_interval_starts
from csp_server.simulation.demo_fleet import format_series_csv
from csp_server.simulation.replay import ReplayInputs, build_assumed_site, run_replay
from tests.energy.factories import ZONE, make_forecast, make_price_csv, make_site
from tests.support.subprocess_federation import run_command

DAYS = [date(2026, 4, 15) + timedelta(days=n) for n in range(3)]
DAILY_KWH = np.array([10.0] * 17 + [40] + [10] * 6)
EARLIER_DAILY_KWH = np.roll(DAILY_KWH, -8)
ACTUAL_SERIES = DemandSeries(
    "depot",
    ZONE,
    60,
    get_local_timestamp(date(2026, 4, 1), ZONE),
    np.r_[np.tile(EARLIER_DAILY_KWH, 14), np.tile(DAILY_KWH, 3)],
)
FORECASTS = [make_forecast("depot", DAILY_KWH, day=day, spread=0) for day in DAYS]
BATTERY = {"capacity_kwh": 20, "power_kw": 20, "round_trip_efficiency": 1, "initial_kwh": 20}


def make_inputs(days=DAYS, **settings):
    starts = np.concatenate([list_interval_starts(day, ZONE, 60) for day in days])
    prices = Prices("prices", starts, starts + 3600, np.full(len(starts), 100.0))
    return ReplayInputs(prices, {"depot": make_site(**settings)})


def test_a_perfect_forecast_saves_what_foresight_does():
    result = run_replay(
        FORECASTS, [ACTUAL_SERIES], make_inputs(battery=BATTERY, demand_charge_per_kw=10)
    )
    unmanaged, planned = (result.fleet.outcomes[key] for key in ("unmanaged", "forecast"))
    assert unmanaged.cost == approx(3 * 27 + 40 * 10 * 3 / 30)
    assert (planned.peak_kw, planned.unserved_kwh) == approx((20, 0))
    assert result.fleet.compute_foresight_share() == approx(1)


def test_unserved_demand_is_not_counted_as_a_saving():
    inputs = make_inputs(grid_limit_kw=25, battery=BATTERY, load_manager=True)
    result = run_replay(FORECASTS, [ACTUAL_SERIES], inputs)
    assert result.fleet.outcomes["unmanaged"].unserved_kwh == approx(45)
    assert result.fleet.outcomes["forecast"].unserved_kwh == approx(0)
    # At a flat price, the time of recharging, and so this amount, is the solver's choice.
    assert (unserved_kwh := result.fleet.outcomes["last_week"].unserved_kwh) > 0
    assert result.sites[0].saving_over_last_week == approx(unserved_kwh * (0.5 - 0.1))


def test_days_without_prices_are_skipped_and_another_year_is_rejected():
    result = run_replay(FORECASTS, [ACTUAL_SERIES], make_inputs(DAYS[::2]))
    assert result.days_without_prices == (DAYS[1],)
    assert result.fleet.outcomes["unmanaged"].cost == approx(2 * 27)
    with pytest.raises(InputError, match="no prices for the days needed"):
        run_replay(FORECASTS, [ACTUAL_SERIES], make_inputs([date(2025, 4, 15)]))


def test_without_a_load_manager_the_chargers_get_no_battery_power_above_the_limit():
    result = run_replay(FORECASTS, [ACTUAL_SERIES], make_inputs(grid_limit_kw=25, battery=BATTERY))
    assert result.fleet.outcomes["forecast"].unserved_kwh == approx(45)


def test_the_assumed_battery_is_sized_without_looking_ahead():
    with_future_peak = replace(
        ACTUAL_SERIES, kwh=np.r_[ACTUAL_SERIES.kwh[:-72], np.full(72, 900.0)]
    )
    assert build_assumed_site(with_future_peak, DAYS[0]).battery.power_kw == 10


def test_backtest_reports_what_each_site_saved(tmp_path):
    (tmp_path / "depot.csv").write_text(format_series_csv(ACTUAL_SERIES))
    (tmp_path / "prices.csv").write_text(make_price_csv(DAYS[-1], [30, 90]))
    flags = "--timezone", ZONE, "--days", 2, "--resolution", 60, "--federated-only"
    paths = "--prices", tmp_path / "prices.csv", "--out", tmp_path
    result = run_command("csp_server", "backtest", tmp_path / "depot.csv", *flags, *paths)
    energy = json.loads((tmp_path / "report.json").read_text())["energy"]
    (site_report,) = energy["sites"]
    assert site_report["saving"] == approx(
        site_report["unmanaged"]["cost"] - site_report["forecast"]["cost"]
    )
    assert site_report["foresight"]["cost"] <= site_report["forecast"]["cost"] + 0.01
    assert energy["days_without_prices"] == [str(DAYS[1])]
    assert "Plans from the forecast" in result.stdout
    assert "Perfect foresight" in (tmp_path / "report.html").read_text()

"""A station's plans: their state, their inputs, and the schedule for the bid."""

import os
import tarfile
from datetime import time, timedelta
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from chargefed.planning.files import RETAINED_DAY_COUNT, delete_expired_plans
from chargefed.protocol.market_messages import MarketInfo
from chargefed.protocol.plan_store import load_day_plans
from chargefed.protocol.planning_messages import SiteFileRelay
from chargefed.runtime.local_time import format_local_time
from cs_client.storage.market import save_market
from cs_client.storage.planning import save_submitted_import
from tests.energy.factories import DAY, MIDNIGHT, ZONE, make_site
from tests.energy.stations import (
    DAY_S,
    HOUR_S,
    PlanningStation,
    format_site,
    make_price_relay,
    write_input_file,
)

TOMORROW = DAY + timedelta(days=1)
BATTERY = "[battery]\ncapacity_kwh = 100\npower_kw = 2\nround_trip_efficiency = 1\n"


@pytest.fixture
def station(tmp_path):
    return PlanningStation(tmp_path)


def write_site(station, text, name="depot"):
    write_input_file(station.directory / "sites" / f"{name}.toml", text)


def write_reading(station, timestamp, text):
    reading = f"time = {format_local_time(timestamp, ZONE)}\n{text}"
    write_input_file(station.directory / "state" / "depot.toml", reading)


def test_own_site_file_wins_over_the_providers_even_while_it_is_invalid(station):
    station.site_files = SiteFileRelay(sites={"depot": make_site(grid_limit_kw=40)})
    assert station.update_plans()[1][0].schedule.grid_limit_kw[0] == 40
    write_site(station, format_site(20))
    assert station.update_plans()[1][0].schedule.grid_limit_kw[0] == 20
    write_site(station, "grid_limit_kw = ")
    (plan,) = station.update_plans()[1]
    assert plan.schedule.grid_limit_kw[0] == 20
    assert "not valid TOML" in plan.outdated_reason
    assert station.read_summary(TOMORROW)["outdated"]
    write_site(station, format_site(20))
    station.update_plans()
    assert not station.read_summary(TOMORROW)["outdated"]


def test_removing_the_site_file_withdraws_its_plans_even_across_a_restart(station, tmp_path):
    write_site(station, format_site(20))
    station.update_plans()
    (tmp_path / "sites" / "depot.toml").unlink()
    station.restart()
    assert station.update_plans() == [[], []]
    for day in (DAY, TOMORROW):
        directory = tmp_path / "plans" / str(day)
        files = {path.relative_to(directory).as_posix() for path in directory.rglob("*.*")}
        assert files == {"clear/ocpp16/site.json", "clear/ocpp201/site.json"}
    assert not (tmp_path / "plan.html").exists()


def test_one_sites_invalid_file_does_not_affect_another(tmp_path):
    station = PlanningStation(tmp_path, site_ids=("north", "south"))
    for name, limit_kw in [("north", 20), ("south", 0.02), ("depot", 20)]:
        write_site(station, format_site(limit_kw), name)
    assert [plan.site_id for plan in station.update_plans()[1]] == ["north"]
    assert station.read_summary(TOMORROW)["profiles"][0] == "ocpp16/north/site.json"
    assert "for depot is not used" in station.problems[0]
    assert "kW, not MW" in station.problems[1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [(format_site(0.1), "kW, not MW"), (format_site(20, zone="Europe/London"), "time zone")],
)
def test_implausible_site_file_gives_no_plan_and_does_not_change_the_bid(station, text, cause):
    write_site(station, text)
    assert station.update_plans() == [[], []]
    assert cause in station.problems[0]
    forecasts = station.forecaster.compute_forecasts(TOMORROW)
    assert station.live_plans.compute_bid_import(forecasts, station.get_inputs(MIDNIGHT)) == {}


def test_unpublished_prices_are_no_problem_but_a_gap_outdates_the_plan(station):
    write_site(station, format_site(20))
    station.prices = make_price_relay([50] * 24)
    assert [len(plans) for plans in station.update_plans()] == [1, 0]
    assert not station.problems
    station.prices = make_price_relay([50] * 12 + [np.nan] + [50] * 11)
    assert "2026-01-15T12:00" in station.update_plans()[0][0].outdated_reason
    assert "price is missing" in station.problems[0]


def test_month_peak_comes_from_this_months_readings_or_from_the_controller(station):
    write_site(station, format_site(500, "demand_charge_per_kw = 10\nmonth_peak_kw = 400"))
    station.forecaster.series_by_site["site"].kwh[[3, 5]] = 80, np.nan
    assert station.update_plans()[1][0].schedule.grid_cap_kw == approx(80)
    write_reading(station, MIDNIGHT, "month_peak_kw = 60")
    assert station.update_plans()[1][0].schedule.grid_cap_kw == approx(60)

    january_31 = MIDNIGHT + 16 * DAY_S
    write_reading(station, january_31, "month_peak_kw = 60")
    station.prices = make_price_relay([50] * 48, january_31)
    caps = [plans[0].schedule.grid_cap_kw[0] for plans in station.update_plans(january_31)]
    assert caps == approx([60, 5])


def test_battery_starts_where_the_previous_plan_ended(station):
    write_site(station, format_site(20, BATTERY))
    station.prices = make_price_relay([50] * 21 + [-10] * 3 + [50] * 24)
    (today,), (tomorrow,) = station.update_plans()
    assert today.schedule.battery_kwh[-1] == approx(6)
    assert tomorrow.schedule.battery_kw.sum() == approx(-6)
    station.restart()
    assert station.update_plans(MIDNIGHT + DAY_S)[0][0].schedule.battery_kw.sum() == approx(-6)


def test_reading_replans_the_rest_of_the_day_only_if_it_deviates(station):
    write_site(station, format_site(20, BATTERY))
    (original,) = station.update_plans()[0]
    noon = MIDNIGHT + 12 * HOUR_S
    write_reading(station, noon, "battery_kwh = 3")
    assert station.update_plans(noon)[0][0] is original
    write_reading(station, noon, "battery_kwh = 30.0")
    (today,), (tomorrow,) = station.update_plans(noon)
    assert today.schedule.battery_kw == approx([0] * 12 + [-2] * 12)
    assert tomorrow.schedule.battery_kw.sum() == approx(-6)
    assert station.update_plans(noon + 5 * HOUR_S)[0][0] is today


@pytest.mark.parametrize(
    ("age_s", "text", "cause"),
    [
        (0, "battery_kwh = 30000", "not Wh"),
        (2 * DAY_S, "battery_kwh = 30", "over a day old"),
        (-DAY_S, "battery_kwh = 30", "lies ahead"),
        (0, "battery_kwh = ", "not valid TOML"),
    ],
)
def test_invalid_reading_is_reported_and_not_used(station, age_s, text, cause):
    write_site(station, format_site(20, BATTERY))
    write_reading(station, MIDNIGHT - age_s, text)
    assert not station.update_plans()[0][0].schedule.battery_kwh.any()
    assert cause in station.problems[0]


@pytest.mark.parametrize(("published_price", "expected_hour"), [(10, 1), (-40, 2)])
def test_bid_uses_the_latest_prices_and_the_replan_pays_for_leaving_it(
    tmp_path, published_price, expected_hour
):
    station, now = PlanningStation(tmp_path, [10] + [0] * 23), MIDNIGHT + 11 * HOUR_S
    write_site(station, format_site(20, "flexible_share = 1"))
    todays_prices = [100, 30] + [100] * 22
    station.prices = make_price_relay(todays_prices)
    forecasts = station.forecaster.compute_forecasts(TOMORROW)
    import_kwh = station.live_plans.compute_bid_import(forecasts, station.get_inputs(now))
    assert import_kwh["site"] == approx([0, 10] + [0] * 22)

    market = MarketInfo(
        timezone=ZONE,
        resolution_minutes=60,
        gate=time(12),
        collect_lead_minutes=60,
        freeze_lead_minutes=30,
        shortage_per_mwh=30,
        surplus_per_mwh=30,
    )
    save_market(tmp_path, market)
    save_submitted_import(tmp_path, TOMORROW, forecasts["site"].starts, import_kwh)
    station.prices = make_price_relay([*todays_prices, 100, 30, published_price] + [100] * 21)
    (plan,) = station.update_plans(now + 2 * HOUR_S)[1]
    assert plan.schedule.grid_kw[expected_hour] == approx(10)


def test_retention_counts_directories_so_that_a_clock_jump_deletes_no_more(tmp_path):
    names = ["2090-01-01", *(str(DAY + timedelta(days=n)) for n in range(RETAINED_DAY_COUNT))]
    for index, name in enumerate(names):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (MIDNIGHT + index, MIDNIGHT + index))
    delete_expired_plans(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == names[1:]


def test_providers_plan_in_format_version_1_is_migrated(tmp_path):
    fixtures = Path(__file__).parents[1] / "compatibility" / "fixtures" / "0.1.0"
    with tarfile.open(fixtures / "provider.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    path = next(tmp_path.rglob("plan.v1.pb"))
    (plan,) = load_day_plans(path.parent)
    assert plan.site_id == path.parent.name
    assert len(plan.starts) == len((path.parent / "plan.csv").read_text().splitlines()) - 1

"""Relays and plans between a real provider and real station streams."""

import asyncio
import json
from datetime import timedelta

import pytest

from chargefed.protocol.market_messages import Declaration
from chargefed.protocol.planning_messages import SiteFileRelay
from chargefed.runtime.clock import SYSTEM_CLOCK
from chargefed.runtime.local_time import get_local_day, get_local_timestamp
from cs_client.handlers import planning as station_planning
from cs_client.handlers.planning import StationPlanner
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.storage.planning import load_planning_report
from csp_server.admin.planning import (
    collect_plans,
    list_planning_problems,
    load_current_plans,
    load_station_plans,
)
from csp_server.handlers import planning
from csp_server.storage.declarations import add_declarations
from csp_server.storage.forecasts import ReceivedForecast, add_forecasts
from tests.energy.factories import ZONE, make_forecast, make_price_csv, make_site
from tests.energy.stations import FixedForecaster, format_site, write_input_file
from tests.support.in_process_federation import (
    cancel_task,
    create_in_process_federation,
    wait_until,
)
from tests.support.subprocess_federation import run_command

TODAY = get_local_day(SYSTEM_CLOCK.now(), ZONE)
TOMORROW = TODAY + timedelta(days=1)


@pytest.fixture
async def federation(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "POLL_INTERVAL_S", 0.1)
    monkeypatch.setattr(station_planning, "POLL_INTERVAL_S", 0.2)
    monkeypatch.setenv("CHARGEFED_TIMEZONE", ZONE)
    async with create_in_process_federation(tmp_path, schedule={"min_stations": 9}) as federation:
        for day in (TODAY, TOMORROW):
            write_provider_file(federation, f"prices/{day}.csv", make_price_csv(day, [50, -10]))
        federation.start_provider()
        yield federation


def write_provider_file(federation, name, text):
    write_input_file(federation.provider.directory / name, text)


def start_planner(federation, connection, send_forecasts, site_ids=("site",)):
    forecaster = FixedForecaster(5, site_ids, minutes=15, end=get_local_timestamp(TODAY, ZONE))
    planner = StationPlanner(connection, forecaster, PrivacyPolicy(send_forecasts=send_forecasts))
    return planner, federation.start_task(connection.run([planner]))


def read_summary(directory, name=""):
    path = directory / "plans" / str(TOMORROW) / name / "summary.json"
    return json.loads(path.read_text()) if path.exists() else {}


def list_problems(federation):
    return " ".join(
        federation.run_query(lambda db: list_planning_problems(federation.provider, db))
    )


@pytest.mark.anyio
async def test_station_that_sends_forecasts_keeps_the_providers_copy_current(federation, tmp_path):
    provider, station_directory = federation.provider, tmp_path / "depot"
    connection = await federation.enrol_station("depot")
    await federation.enrol_station("silent")
    _, task = start_planner(federation, connection, send_forecasts=True)
    write_provider_file(federation, "sites/depot.toml", format_site(15))
    await wait_until(lambda: read_summary(provider.directory, "depot").get("peak_kw") == 15)
    for file in ("plan.csv", "summary.json", "ocpp16/site.json", "clear/ocpp201/site.json"):
        provider_copy = provider.directory / "plans" / str(TOMORROW) / "depot" / file
        station_copy = station_directory / "plans" / str(TOMORROW) / file
        assert provider_copy.read_text() == station_copy.read_text()
    current_plans = federation.run_query(lambda db: load_current_plans(provider, db, "depot"))
    assert [get_local_day(plan.start, ZONE) for plan in current_plans] == [TODAY, TOMORROW]
    arguments = "plan", "--federation", provider.directory, "--out", tmp_path / "all"
    result = await asyncio.to_thread(run_command, "csp_server", *arguments)
    assert "peak 15.0 kW" in result.stdout
    assert "silent: not planned: no forecast" in result.stderr

    # While the station is offline, `plan --federation` plans from its last forecast.
    await cancel_task(task)
    write_provider_file(federation, "sites/depot.toml", format_site(12.5))
    with provider.database.begin_admin_write() as db:
        forecast = make_forecast("depot", 5, day=TOMORROW, minutes=15)
        add_forecasts(db, [ReceivedForecast(forecast, 1, late=False)])
    (plan,), _ = federation.run_query(lambda db: collect_plans(provider, db, TOMORROW))
    assert plan.summary.peak_kw == 12.5
    start_planner(federation, connection, send_forecasts=True)
    await wait_until(lambda: read_summary(provider.directory, "depot").get("peak_kw") == 12.5)

    write_provider_file(federation, "sites/depot.toml", format_site(0.015))
    await wait_until(lambda: "kW, not MW" in list_problems(federation))
    assert read_summary(provider.directory, "depot")["outdated"]

    (provider.directory / "sites" / "depot.toml").unlink()
    await wait_until(lambda: not load_station_plans(provider, "depot", TOMORROW))
    await wait_until(lambda: not list_problems(federation))
    assert not read_summary(station_directory)


@pytest.mark.anyio
@pytest.mark.parametrize("send_forecasts", ["aggregate", False])
async def test_private_station_plans_but_sends_nothing(federation, tmp_path, send_forecasts):
    connection, station_directory = await federation.enrol_station("mall"), tmp_path / "mall"
    planner, _ = start_planner(federation, connection, send_forecasts, ("north", "south"))
    write_provider_file(federation, "sites/mall/north.toml", format_site(15))
    write_provider_file(federation, "sites/mall/south.toml", format_site(0.015))
    await wait_until(lambda: read_summary(station_directory).get("peak_kw") == 15)
    await wait_until(lambda: "kW, not MW" in str(load_planning_report(station_directory).problems))
    forecasts = FixedForecaster(5, ("north", "south"), minutes=15).compute_forecasts(TOMORROW)
    planned = await planner.plan_for_bid(TOMORROW, forecasts)
    assert {name: kwh.max() for name, kwh in planned.import_kwh.items()} == pytest.approx(
        {"north": 3.75}
    )

    truncated = "".join(make_price_csv(TOMORROW, 50).splitlines(keepends=True)[:20])
    write_provider_file(federation, f"prices/{TOMORROW}.csv", truncated)
    await wait_until(lambda: read_summary(station_directory)["outdated"])
    await wait_until(lambda: f"{TOMORROW}.csv" in str(load_planning_report(station_directory)))
    assert "price is missing" in list_problems(federation)
    assert (await planner.plan_for_bid(TOMORROW, forecasts)).prices_digest != planned.prices_digest

    assert not [r for r in connection.store.open_sent_log().read_records() if "plan" in r.kind]
    assert not (federation.provider.directory / "plans").exists()


@pytest.mark.anyio
async def test_provider_checks_a_private_stations_site_file_against_its_declaration(federation):
    await federation.enrol_station("mall")
    declaration = Declaration(mode="aggregate", timezone=ZONE, site_count=1, weekly_kwh=3400)
    with federation.provider.database.begin_admin_write() as db:
        add_declarations(db, {"mall": declaration}, 1)
    for text, cause in [(format_site(0.1), "not MW"), (format_site(99, zone="UTC"), "time zone")]:
        write_provider_file(federation, "sites/mall.toml", text)
        assert cause in list_problems(federation)


def test_site_survives_the_relay_with_its_windows_and_inherited_settings():
    site = make_site(
        profiles={"preset": ["amperes", "level-1"]},
        chargers=[{"id": "a", "max_kw": 11, "profiles": {"base_id": 5}}],
        limits=[
            {"start": "17:00", "end": "24:00", "days": ["Mon"], "grid_limit_kw": 5},
            {"start": "2026-01-15T05:00", "end": "2026-01-15T07:00Z", "grid_limit_kw": 0},
        ],
    )
    payload = SiteFileRelay(sites={"depot": site}).to_message().payload
    received = SiteFileRelay.from_payload(payload).sites["depot"]
    assert received == site
    assert received.configured_chargers[0].settings.unit == "A"

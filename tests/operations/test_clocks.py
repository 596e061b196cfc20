"""Wrong clocks and their correction. libfaketime also shifts the time that TLS checks."""

import asyncio
import os
import time
from pathlib import Path

import numpy as np
import pytest

from chargefed.runtime.clock import SimulatedClock
from chargefed.security import tls
from cs_client.storage.station_store import StationStore
from csp_server.storage import aggregates, bids, forecasts, history
from csp_server.storage.forecasts import ReceivedForecast
from tests.support.in_process_federation import create_in_process_federation, wait_until
from tests.support.market import (
    DAY,
    ZONE,
    ConstantForecaster,
    create_handler,
    get_trading_timestamp,
    make_forecast,
)
from tests.support.subprocess_federation import SubprocessFederation, wait_until_blocking

pytestmark = pytest.mark.anyio

DAY_S = 86_400
SHORT_CAMPAIGNS = {"min_rounds": 1, "max_rounds": 1}


@pytest.fixture
def set_system_offset(tmp_path, monkeypatch):
    """Return a function that shifts, within a second, the clock of processes started later."""
    if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)):
        pytest.skip("libfaketime is not installed; on Debian, `apt-get install faketime`")

    def set_offset(days):
        (tmp_path / "offset.tmp").write_text(f"{days:+}d\n")
        (tmp_path / "offset.tmp").replace(tmp_path / "offset")

    set_offset(0)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("FAKETIME_TIMESTAMP_FILE", str(tmp_path / "offset"))
    monkeypatch.setenv("FAKETIME_CACHE_DURATION", "1")
    monkeypatch.setenv("FAKETIME_DONT_FAKE_MONOTONIC", "1")
    return set_offset


@pytest.fixture
def clock(tmp_path):
    (clock := SimulatedClock(tmp_path / "clock")).set_time(time.time())
    return clock


def test_both_sides_recover_after_renewing_forty_days_ahead(tmp_path, set_system_offset):
    settings = "[schedule]\nmin_stations = 1\n[federation]\nmin_rounds = 1\nmax_rounds = 1\n"
    with SubprocessFederation(tmp_path, ["depot"], settings=settings) as federation:
        store = StationStore(tmp_path / "depot")

        def get_remaining_days():
            return (tls.get_expiry_time(store.load_credentials().certificate) - time.time()) / DAY_S

        def wait_for_campaigns(count):
            wait_until_blocking(
                lambda: len(federation.read_log_events("provider", "settle")) >= count
            )

        federation.start_provider()
        federation.start_station("depot")
        wait_for_campaigns(1)
        set_system_offset(40)
        wait_for_campaigns(2)
        assert get_remaining_days() > 69

        set_system_offset(0)

        wait_for_campaigns(3)
        wait_until_blocking(lambda: get_remaining_days() < 31)
        waits = federation.read_log_events("provider", "next campaign")
        assert max(entry["in_hours"] for entry in waits) <= 7 * 24


def test_federation_created_and_started_ahead_serves_after_the_correction(
    tmp_path, set_system_offset
):
    set_system_offset(5)
    with SubprocessFederation(tmp_path, ["depot"]) as federation:
        federation.start_provider()
        wait_until_blocking(lambda: federation.read_log_events("provider", "serving"))

        set_system_offset(0)
        del os.environ["LD_PRELOAD"]
        federation.start_station("depot")

        wait_until_blocking(lambda: federation.read_log_events("depot", "connected"))


@pytest.mark.parametrize(("offset_days", "wait_days"), [(40, 0), (5, 7)])
async def test_next_campaign_is_at_most_one_interval_after_a_correction(
    tmp_path, clock, offset_days, wait_days
):
    clock.advance(offset_days * DAY_S)
    async with create_in_process_federation(
        tmp_path, clock=clock, schedule={"min_stations": 1}, federation=SHORT_CAMPAIGNS
    ) as federation:
        federation.start_provider()
        depot = await federation.start_station("depot")
        await wait_until(lambda: federation.run_query(history.get_delivered_campaign))

        clock.advance(-offset_days * DAY_S)
        await wait_until(lambda: depot.session_count > 1)  # The session would last for days.
        if wait_days:
            assert federation.get_status().campaign == 1
            clock.advance(wait_days * DAY_S)

        await wait_until(lambda: federation.run_query(history.get_delivered_campaign) == 2)


async def test_forecast_from_402_days_ahead_prunes_nothing(tmp_path, clock):
    clock.set_time(get_trading_timestamp(DAY, 9) + 402 * DAY_S)
    async with create_in_process_federation(tmp_path, clock=clock, timezone=ZONE) as federation:
        federation.start_provider()
        connection = await federation.enrol_station("depot")
        with federation.provider.database.begin_write() as db:
            forecasts.add_forecasts(
                db, [ReceivedForecast(make_forecast("depot", 1, minutes=15), 0, False)]
            )
        handler = create_handler(connection, ConstantForecaster(1), send_forecasts=True)
        federation.start_task(connection.run([handler]))

        await wait_until(
            lambda: federation.run_query(forecasts.get_latest_forecasts)["depot"].forecast.day > DAY
        )

        assert federation.run_query(forecasts.get_day_forecasts, DAY).keys() == {"depot"}


@pytest.mark.parametrize("status", ["stale", "ok"])
async def test_bid_frozen_with_all_clocks_ahead_is_void_only_if_its_data_was_stale(
    tmp_path, clock, status
):
    clock.set_time(get_trading_timestamp(DAY, 11, 10))
    async with create_in_process_federation(
        tmp_path, clock=clock, timezone=ZONE, schedule={"min_stations": 9}
    ) as federation:
        federation.start_provider()
        connections = [await federation.enrol_station(name) for name in ("depot", "mall")]
        for connection in connections:
            (forecaster := ConstantForecaster(1)).update(status=status)
            federation.start_task(connection.run([create_handler(connection, forecaster)]))
        await wait_until(lambda: federation.run_query(aggregates.load_group_sums, DAY))
        clock.set_time(get_trading_timestamp(DAY, 11, 40))
        frozen = await wait_until(lambda: federation.run_query(bids.get_frozen_bid, DAY))

        clock.advance(-40 * DAY_S)
        await asyncio.sleep(3)
        clock.set_time(get_trading_timestamp(DAY, 9))

        if status == "stale":
            await wait_until(lambda: not federation.run_query(bids.get_frozen_bid, DAY))
            assert not federation.run_query(aggregates.load_group_sums, DAY)
        else:
            await asyncio.sleep(4)
            assert np.array_equal(federation.run_query(bids.get_frozen_bid, DAY).bid, frozen.bid)

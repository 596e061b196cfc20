"""A real station with several sites, connected to a real provider."""

import asyncio
import csv
import json
import os
import subprocess
import sys
import threading
from datetime import timedelta

import pytest

from chargefed.runtime.clock import SimulatedClock
from chargefed.runtime.local_time import get_local_day
from cs_client import station
from cs_client.sites.demand_watcher import DemandWatcher
from cs_client.storage.settings import RunOptions
from cs_client.storage.station_store import StationStore
from cs_client.training.learner_factory import open_learner
from csp_server.service import load_evaluator, serve_provider
from tests.station.fleets import HOSTILE_NAME, NOW, TIMEZONE, TODAY, simulate_sites, write_export
from tests.support.in_process_federation import (
    cancel_task,
    create_in_process_federation,
    wait_until,
)
from tests.support.subprocess_federation import SubprocessFederation, wait_until_blocking

SCHEDULE = {"min_stations": 1, "gather_s": 0.1}


def read_forecast_rows(path):
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def list_forecast_sites(path):
    return {row["site"] for row in read_forecast_rows(path)}


@pytest.fixture
def clock(tmp_path):
    clock = SimulatedClock(tmp_path / "clock")
    clock.set_time(NOW)
    return clock


def start_station(federation):
    store = StationStore(federation.root / "owner")
    store.path.mkdir(exist_ok=True)
    options = RunOptions(
        data=(federation.root / "data",),
        timezone=TIMEZONE,
        invitation=federation.root / "owner.invitation",
    )
    coroutine = station._run_station(store, options, federation.clock, open_learner)
    return store, federation.start_task(coroutine)


def start_provider(federation, rounds=None):
    provider = federation.provider
    return federation.start_task(serve_provider(provider, load_evaluator(provider), rounds))


@pytest.mark.anyio
async def test_station_serves_later_sites_and_rewrites_deleted_files(tmp_path, clock):
    names = ["Depot", HOSTILE_NAME]
    write_export(tmp_path / "data" / "first.csv", simulate_sites(names))
    async with create_in_process_federation(
        tmp_path, forecaster=True, clock=clock, schedule=SCHEDULE
    ) as federation:
        federation.invite_station("owner")
        store, station_task = start_station(federation)
        await asyncio.wait_for(asyncio.shield(start_provider(federation, rounds=2)), 120)

        assert [s.name for s in federation.get_status().stations] == ["owner"]
        rows = read_forecast_rows(store.forecast_file)
        assert (len(rows), {row["model_version"] for row in rows}) == (2 * 96, {"1"})
        site_ids = list_forecast_sites(store.forecast_file)
        assert len(store.load_adapted_models(site_ids)) == 2
        assert len(list(store.path.glob("privacy/*/*.safetensors"))) == 2

        (tmp_path / "data" / "broken.csv").write_text("site,colour\nPark,green\n")
        write_export(tmp_path / "data" / "later.csv", simulate_sites(["Mall"], seed=2))
        clock.advance(86_400)
        await wait_until(
            lambda: list_forecast_sites(store.forecast_file) == site_ids | {"Mall"}, 60
        )
        days = {row["start"][:10] for row in read_forecast_rows(store.forecast_file)}
        assert days == {str(TODAY + timedelta(days=2))}

        paths = store.forecast_file, store.model_file, store.shared_model_file
        for path in paths:
            path.unlink()
        clock.advance(60)
        await wait_until(lambda: all(path.exists() for path in paths))
        assert store.load_shared_model().version == 1
        assert site_ids <= store.load_adapted_models(site_ids).keys()
        assert not station_task.done()


@pytest.mark.anyio
async def test_blocked_read_delays_neither_training_nor_forecasts(tmp_path, clock, monkeypatch):
    write_export(tmp_path / "data" / "first.csv", simulate_sites(["Depot"], 14))
    is_blocked, may_continue, refresh = threading.Event(), threading.Event(), DemandWatcher.refresh

    def block_after_first_read(watcher):
        if watcher.series_by_site:
            is_blocked.set()
            may_continue.wait(120)
        return refresh(watcher)

    monkeypatch.setattr(DemandWatcher, "refresh", block_after_first_read)
    async with create_in_process_federation(
        tmp_path, forecaster=True, clock=clock, schedule=SCHEDULE
    ) as federation:
        federation.invite_station("owner")
        store, station_task = start_station(federation)
        try:
            await asyncio.wait_for(asyncio.shield(start_provider(federation, rounds=2)), 100)
            assert is_blocked.is_set()
            assert read_forecast_rows(store.forecast_file)[0]["model_version"] == "1"
            await cancel_task(station_task)
        finally:
            may_continue.set()


@pytest.mark.anyio
async def test_leave_is_completed_once_the_provider_is_reachable(tmp_path, clock):
    async def run_leave(timeout_s):
        """In a child process, because gRPC supports only one event loop per process."""
        script = (
            "from cs_client.cli.main import main; from cs_client.handlers import leaving; "
            f"leaving.CONFIRMATION_TIMEOUT_S = {timeout_s}; main()"
        )
        command = [sys.executable, "-c", script, "leave", store.path]
        environment = os.environ | clock.environment
        return await asyncio.to_thread(
            subprocess.run, command, env=environment, capture_output=True, text=True, timeout=120
        )

    async with create_in_process_federation(tmp_path, clock=clock) as federation:
        provider_task = federation.start_provider()
        store = (await federation.enrol_station("owner")).store
        RunOptions(timezone=TIMEZONE).save(store.options_file)
        await cancel_task(provider_task)

        assert "has not confirmed" in (await run_leave(0.3)).stderr
        assert not store.load_departure().is_confirmed
        assert federation.get_status("owner").state == "active"

        federation.start_provider()
        for _ in range(2):  # The second request stands for one whose confirmation was lost.
            store.departure_file.unlink()
            assert (await run_leave(60)).returncode == 0
            assert store.load_departure().is_confirmed
            assert federation.get_status("owner").state == "revoked"


def test_leave_stops_the_running_station_until_a_new_invitation(tmp_path):
    with SubprocessFederation(tmp_path, ["owner"], days=7) as federation:
        forecast_file = tmp_path / "owner" / "forecast.csv"
        federation.start_provider("--min-stations", 9)
        federation.start_station("owner")
        wait_until_blocking(forecast_file.exists)

        assert "has left" in federation.run_client_command("leave", "owner").stdout

        assert federation.processes["owner"].wait(30) == 0
        (status,) = federation.get_status()["stations"]
        assert (status["state"], status["reason"]) == ("revoked", "left the federation")
        refusal = federation.run_client_command("run", "owner", expected_status=2)
        assert "has left its federation" in refusal.stderr
        statement = json.loads(federation.run_client_command("statement", "owner", "--json").stdout)
        assert statement["left"]["is_confirmed"]
        tomorrow = get_local_day(federation.clock.now(), TIMEZONE) + timedelta(days=1)
        assert statement["forecast"]["day"] == str(tomorrow)

        federation.run_server_command("invite", "owner", "--out", tmp_path)
        federation.processes["owner"].communicate()
        federation.start_station("owner")
        wait_until_blocking(lambda: federation.get_status()["stations"][0]["connected"])
        assert not (tmp_path / "owner" / "left.json").exists()

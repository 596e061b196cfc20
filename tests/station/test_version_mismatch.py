"""A real station and a real provider that have no protocol version in common."""

import time
from datetime import timedelta

import numpy as np
import pytest
from structlog.testing import capture_logs

from chargefed.forecasting.model import SiteModel
from chargefed.forecasting.network import LAYOUT
from chargefed.protocol.versions import SUPPORTED_VERSIONS, VersionRange
from chargefed.runtime.clock import SimulatedClock
from chargefed.runtime.local_time import get_local_day
from cs_client import station
from cs_client.storage.settings import RunOptions
from cs_client.training.learner_factory import open_learner
from cs_client.transport import connection
from tests.support.in_process_federation import create_in_process_federation, wait_until

pytestmark = pytest.mark.anyio

NO_ROUNDS = {"min_stations": 99}
OLDER_VERSIONS = VersionRange(1, SUPPORTED_VERSIONS.minimum - 1)
NEWER_VERSIONS = VersionRange(SUPPORTED_VERSIONS.maximum + 1, SUPPORTED_VERSIONS.maximum + 2)


def list_failures(logs):
    return [entry for entry in logs if entry["event"].startswith("not connected")]


@pytest.mark.parametrize(
    ("station_versions", "outdated_role"),
    [(OLDER_VERSIONS, "station"), (NEWER_VERSIONS, "provider")],
)
async def test_station_reports_the_mismatch_and_forecasts_from_its_stored_model(
    tmp_path, monkeypatch, station_versions, outdated_role
):
    monkeypatch.setattr(connection, "SUPPORTED_VERSIONS", station_versions)
    clock = SimulatedClock(tmp_path / "clock")
    clock.set_time(time.time() // 86_400 * 86_400 + 12 * 3600)
    today = get_local_day(clock.now(), "UTC")
    export_file = tmp_path / "depot.csv"
    days = [today - timedelta(days=offset) for offset in range(1, 15)]
    rows = [f"{day} 10:00,{day} 12:00,20\n" for day in days]
    export_file.write_text("start,end,kwh\n" + "".join(rows))
    options = RunOptions(data=(export_file,), timezone="UTC")
    expected_message = f"upgrade Chargefed on the {outdated_role}"

    async with create_in_process_federation(tmp_path, schedule=NO_ROUNDS) as federation:
        federation.start_provider()
        store = (await federation.enrol_station("depot")).store
        model = SiteModel.from_shared_weights(np.zeros(LAYOUT.size, np.float32), 7)
        store.shared_model_file.write_bytes(model.to_bytes())

        def has_forecast(days_ahead):
            path, day = store.forecast_file, today + timedelta(days=days_ahead)
            return path.exists() and f"{day}T12:00" in path.read_text()

        with capture_logs() as logs:
            federation.start_task(station._run_station(store, options, clock, open_learner))
            await wait_until(lambda: list_failures(logs) and has_forecast(1), 120)
            clock.advance(86_400)
            await wait_until(lambda: has_forecast(2), 120)
            await wait_until(lambda: expected_message in federation.get_status("depot").reason)

    (failure,) = list_failures(logs)
    assert failure["cause"].startswith(f"the {outdated_role} is outdated")
    assert expected_message in failure["cause"]
    assert 150 <= failure["retry_in_s"] <= 301
    assert store.load_shared_model().version == 7


async def test_station_connects_once_the_versions_overlap(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "SUPPORTED_VERSIONS", NEWER_VERSIONS)
    monkeypatch.setattr(connection, "VERSION_RETRY_DELAY_S", (0, 0))
    async with create_in_process_federation(tmp_path, schedule=NO_ROUNDS) as federation:
        federation.start_provider()
        trainer = await federation.start_station("depot")
        await wait_until(lambda: "outdated" in federation.get_status("depot").reason)
        assert trainer.session_count == 0

        monkeypatch.setattr(connection, "SUPPORTED_VERSIONS", SUPPORTED_VERSIONS)

        await wait_until(lambda: trainer.session_count == 1)

"""Database outages, full disks and corrupt files, at the provider and the station."""

import random
import shutil
import time
from datetime import timedelta

import psycopg
import pytest
from structlog.testing import capture_logs

from chargefed.forecasting.network import LAYOUT
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.clock import SYSTEM_CLOCK
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.local_time import get_local_day
from cs_client import station
from cs_client.storage.settings import RunOptions
from cs_client.storage.station_store import StationStore
from cs_client.training.learner_factory import open_learner
from csp_server import service
from csp_server.admin import operations
from csp_server.paths import DATABASE_FILE
from csp_server.provider import open_provider
from csp_server.simulation.demo_fleet import format_series_csv
from csp_server.storage import history
from csp_server.storage.database import StoreError
from tests.operations.helpers import (
    FAST_SCHEDULE,
    assert_rounds_are_contiguous,
    create_trained_federation,
    wait_for_next_round,
)
from tests.support.in_process_federation import (
    cancel_task,
    create_in_process_federation,
    wait_until,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def has_logged_cause(monkeypatch):
    """Return a predicate for whether any captured log entry's `cause` contains a substring."""
    monkeypatch.setattr(service, "DATABASE_RETRY_DELAY_S", 0.1)
    with capture_logs() as entries:
        yield lambda substring: any(substring in entry.get("cause", "") for entry in entries)


async def start_training(federation):
    provider_task = federation.start_provider(rounds=100_000)
    for name in ("depot", "mall"):
        await federation.start_station(name)
    await wait_for_next_round(federation)
    return provider_task


async def test_training_resumes_after_database_crash(
    tmp_path, cluster, create_database, has_logged_cause
):
    async with create_in_process_federation(
        tmp_path, database_url=create_database(cluster.url), schedule=FAST_SCHEDULE
    ) as federation:
        await start_training(federation)
        last_round = federation.get_status().round

        cluster.crash()
        try:
            await wait_until(lambda: has_logged_cause("Connection refused"))
            with pytest.raises(StoreError, match="Connection refused"):
                federation.get_status()
        finally:
            cluster.start()

        assert federation.get_status().round >= last_round
        await wait_for_next_round(federation)
        assert_rounds_are_contiguous(federation.provider.database)


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
async def test_provider_resumes_after_full_disk(
    request, tmp_path, small_disk, create_database, has_logged_cause, backend
):
    root, url, cause = small_disk.path, None, "disk is full"
    if backend == "postgresql":
        server, tablespace = request.getfixturevalue("cluster").url, small_disk.path.name
        with psycopg.connect(server, autocommit=True) as db:
            db.execute(f"CREATE TABLESPACE \"{tablespace}\" LOCATION '{small_disk.path}'")
        root, url, cause = (
            tmp_path,
            create_database(server, f'TABLESPACE "{tablespace}"'),
            "No space left",
        )
    async with create_in_process_federation(
        root, database_url=url, schedule=FAST_SCHEDULE
    ) as federation:
        provider_task = await start_training(federation)
        last_round = federation.get_status().round

        small_disk.fill()
        await wait_until(lambda: has_logged_cause(cause))
        assert federation.get_status().round >= last_round
        small_disk.delete_filler()

        await wait_for_next_round(federation)
        assert not provider_task.done()
        assert_rounds_are_contiguous(federation.provider.database)


async def test_corrupt_state_or_model_is_rejected(tmp_path, database_url):
    async with create_trained_federation(tmp_path, database_url) as federation:
        version = federation.get_status().model_version
        with federation.provider.database.begin_write() as db:
            db.exec_driver_sql("UPDATE models SET content = substr(content, 2) WHERE version = 0")
        with pytest.raises(ChargefedError, match="model 0 is damaged"):
            operations.roll_back_model(federation.provider, 0)
        assert federation.get_status().model_version == version

        with federation.provider.database.begin_write() as db:
            db.exec_driver_sql("UPDATE blobs SET content = substr(content, 2) WHERE name = 'state'")
        with pytest.raises(ChargefedError, match="state is damaged; restore a backup"):
            await federation.run_provider()


async def test_corrupt_database_file_gives_clear_error_or_correct_result(tmp_path):
    def read_summary(directory):
        with open_provider(directory) as provider, provider.database.begin_read() as db:
            return operations.get_status(db), provider.audit.verify(db), history.list_awards(db)

    async with create_trained_federation(tmp_path) as federation:
        directory = federation.provider.directory
    original, expected, rng = (
        (directory / DATABASE_FILE).read_bytes(),
        read_summary(directory),
        random.Random(0),
    )
    page_size, errors = 16384, []
    corrupt_contents = [b"", b"not a database" * 99, original[: len(original) // 2]]
    corrupt_contents += [
        original[:start] + rng.randbytes(page_size) + original[start + page_size :]
        for start in range(0, len(original), page_size)
    ]
    for index, content in enumerate(corrupt_contents):
        copy = shutil.copytree(directory, tmp_path / str(index))
        (copy / DATABASE_FILE).write_bytes(content)
        try:
            assert read_summary(copy) == expected
        except ChargefedError as error:
            errors.append(str(error))
    assert len(errors) > 8
    assert [error for error in errors if not error.endswith("restore a backup")] == []


@pytest.fixture
def start_full_station(tmp_path, monkeypatch):
    """Return a function that starts a full station in this event loop, with the real `LAYOUT`."""
    monkeypatch.setattr("tests.support.in_process_federation.TOY_LAYOUT", LAYOUT)
    end = get_local_day(time.time(), "UTC") + timedelta(days=1)
    (series,) = simulate_fleet(1, 30, end=end, timezone="UTC", resolution_minutes=60, seed=1)
    (tmp_path / "data.csv").write_text(format_series_csv(series))
    invitation = tmp_path / "depot.invitation"
    options = RunOptions(data=(tmp_path / "data.csv",), timezone="UTC", invitation=invitation)
    return lambda federation, store: federation.start_task(
        station._run_station(store, options, SYSTEM_CLOCK, open_learner)
    )


async def test_station_refetches_corrupt_model(tmp_path, start_full_station):
    async with create_in_process_federation(tmp_path) as federation:
        federation.start_provider()
        federation.invite_station("depot")
        store = StationStore(tmp_path / "depot")
        store.path.mkdir()
        station_task = start_full_station(federation, store)
        await wait_until(store.forecast_file.exists)
        await cancel_task(station_task)
        model_bytes = store.shared_model_file.read_bytes()

        for content in (
            model_bytes[: len(model_bytes) // 2],
            model_bytes[:-5000] + b"\x3c" * 64 + model_bytes[-4936:],
        ):
            store.shared_model_file.write_bytes(content)
            store.model_file.write_bytes(content)
            store.forecast_file.unlink()
            with pytest.raises(ChargefedError, match=r"model\.safetensors.*damaged"):
                store.load_shared_model()

            station_task = start_full_station(federation, store)
            await wait_until(store.forecast_file.exists)
            await cancel_task(station_task)
            assert store.shared_model_file.read_bytes() == model_bytes
            assert store.load_shared_model().version == 0


async def test_station_keeps_model_on_full_disk(
    tmp_path, small_disk, start_full_station, has_logged_cause
):
    async with create_in_process_federation(tmp_path) as federation:
        federation.start_provider()
        federation.invite_station("depot")
        store = StationStore(small_disk.path)
        station_task = start_full_station(federation, store)
        await wait_until(store.forecast_file.exists)
        forecast = store.forecast_file.read_text()

        small_disk.fill()
        new_version = operations.roll_back_model(federation.provider, 0)
        await wait_until(lambda: has_logged_cause("No space left") or station_task.done())
        assert (store.load_shared_model().version, store.forecast_file.read_text()) == (0, forecast)
        small_disk.delete_filler()

        await wait_until(
            lambda: store.load_shared_model().version == new_version or station_task.done()
        )
        assert not station_task.done()

import asyncio
import json
import subprocess
import sys
from datetime import UTC, date, datetime
from typing import Annotated, ClassVar

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

from chargefed.runtime.batching import BatchWorker
from chargefed.runtime.clock import SimulatedClock
from chargefed.runtime.documents import Document
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.runtime.quorum import QuorumRequest
from chargefed.runtime.serialization import dump_arrays, load_arrays


class Meter(Document):
    migrations: ClassVar = {
        1: lambda fields: {"energy": fields["wh"] / 1000},
        2: lambda fields: {"kwh": fields["energy"]},
    }

    format: int = 3
    energy_kwh: Annotated[float, Field(alias="kwh")]


def test_document_is_migrated_through_every_version_and_saved_with_its_external_keys(tmp_path):
    path = tmp_path / "meter.json"
    path.write_text('{"format": 1, "wh": 2500}')

    Meter.load(path).save(path)

    assert json.loads(path.read_text()) == {"format": 3, "kwh": 2.5}


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ('{"format": 4, "kwh": 1}', "version 4.*upgrade Chargefed"),
        ('{"format": 0, "kwh": 1}', "version 0, which no release has written"),
        ('{"format": 3}', "kwh: Field required"),
        ('{"format": 1}', "damaged"),
        ("[", "damaged"),
    ],
)
def test_document_refuses_unknown_versions_and_missing_keys(tmp_path, text, expected_error):
    (tmp_path / "meter.json").write_text(text)

    with pytest.raises(ChargefedError, match=expected_error):
        Meter.load(tmp_path / "meter.json")


def test_arrays_are_migrated_before_their_shapes_are_checked():
    migrations = {1: lambda arrays: {"weights": np.append(arrays["weights"], 0)}}

    arrays = load_arrays(
        dump_arrays({"weights": np.ones(2)}, 1), "x", 2, {"weights": (3,)}, migrations
    )

    assert arrays["weights"].tolist() == [1, 1, 0]


@given(st.lists(st.integers(0, 20), max_size=40), st.integers(1, 8))
def test_batch_worker_keeps_the_last_item_per_key_in_order_of_first_submission(keys, batch_size):
    batches = []

    async def record_batch(batch):
        batches.append(batch)

    worker = BatchWorker(record_batch, max_batch_size=batch_size)
    for index, key in enumerate(keys):
        worker.submit(index, key)
    asyncio.run(worker.flush())

    assert all(1 <= len(batch) <= batch_size for batch in batches)
    expected = list({key: index for index, key in enumerate(keys)}.values())
    assert [item for batch in batches for item in batch] == expected


@pytest.mark.anyio
@pytest.mark.parametrize(("response_count", "has_quorum"), [(0, False), (1, False), (2, True)])
async def test_quorum_request_closes_on_the_timeout_with_silent_peers(response_count, has_quorum):
    request = QuorumRequest(timeout_s=0.05, quorum=0.5)
    for peer in range(4):
        request.add_recipient(peer)
    for peer in range(response_count):
        request.record_response(peer, "ok")

    assert await request.wait() == has_quorum


@pytest.mark.anyio
@pytest.mark.parametrize("grace_s", [None, 0.01])
async def test_quorum_request_closes_early_after_a_disconnect_or_the_grace_period(grace_s):
    request = QuorumRequest(timeout_s=3600, quorum=0.5, grace_s=grace_s)
    request.add_recipient("depot")
    request.add_recipient("mall")
    task = asyncio.create_task(request.wait())
    await asyncio.sleep(0)

    request.record_response("depot", "ok")
    if grace_s is None:
        request.record_disconnect("mall")

    assert await asyncio.wait_for(task, 60)


@pytest.mark.anyio
async def test_simulated_clock_wakes_sleepers_and_reaches_child_processes(tmp_path):
    clock = SimulatedClock(tmp_path / "clock")
    clock.set_time(1_000_000)
    sleeper = asyncio.create_task(clock.sleep_until(1_086_400))
    await asyncio.sleep(0.1)
    assert not sleeper.done()

    clock.advance(86_400)

    await asyncio.wait_for(sleeper, 60)
    script = "from chargefed.runtime.clock import load_clock; print(load_clock().now())"
    output = await asyncio.to_thread(
        subprocess.check_output, [sys.executable, "-c", script], env=clock.environment
    )
    assert 1_086_400 <= float(output) <= clock.now()


def test_market_calendar_follows_a_daylight_saving_change():
    calendar = MarketCalendar("Europe/Amsterdam", 15)
    gate = datetime(2026, 3, 29, 10, tzinfo=UTC).timestamp()

    assert calendar.get_gate_timestamp(date(2026, 3, 30)) == gate
    assert calendar.get_delivery_day(gate + 12 * 3600) == date(2026, 3, 31)
    assert len(calendar.list_interval_starts(date(2026, 3, 29))) == 92

"""Failover on PostgreSQL, with the leader in a subprocess."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import psycopg
import pytest

from csp_server.storage import database, history, leadership
from csp_server.storage.leadership import Leadership
from tests.operations.helpers import (
    FAST_SCHEDULE,
    assert_rounds_are_contiguous,
    wait_for_next_round,
)
from tests.support.in_process_federation import (
    cancel_task,
    create_in_process_federation,
    wait_until,
)

pytestmark = pytest.mark.anyio

# Acquires leadership with a 1 s idle timeout, and attempts a write when stdin becomes readable.
LEADER_SCRIPT = """
import select, sys
from csp_server.storage import database
database.IDLE_TIMEOUT_MS = 1000
from csp_server.storage.leadership import Leadership

store = database.Database(sys.argv[1])
leadership = Leadership(store)
assert leadership.acquire()
print("leading", flush=True)
while not select.select([sys.stdin], [], [], 0.05)[0]:
    try:
        leadership.renew_lock()
    except database.StoreError:
        pass
try:
    with store.begin_leader_write(leadership.epoch) as (db, _):
        db.exec_driver_sql("UPDATE control SET delivered_campaign = 99")
except database.LeadershipLostError as error:
    print(error)
"""


@contextmanager
def start_leader_process(url):
    command = [sys.executable, "-c", LEADER_SCRIPT, url]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "leading\n"
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_standby_takes_over_and_former_leader_cannot_write(tmp_path, create_database, fault):
    async with create_in_process_federation(
        tmp_path, database_url=(url := create_database())
    ) as federation:
        standby = Leadership(federation.provider.database)
        with start_leader_process(url) as leader:
            assert not standby.acquire()

            leader.send_signal(fault)

            await wait_until(standby.acquire)
            if fault == signal.SIGSTOP:
                leader.send_signal(signal.SIGCONT)
                assert "has taken over" in leader.communicate("write\n")[0]
        with federation.provider.database.begin_leader_write(standby.epoch) as (db, _):
            assert db.exec_driver_sql("SELECT delivered_campaign FROM control").scalar() == 0
        standby.release()


async def test_leader_stalled_in_a_statement_does_not_block_successor(
    tmp_path, create_database, monkeypatch
):
    monkeypatch.setattr(leadership, "IDLE_TIMEOUT_MS", 0)
    async with create_in_process_federation(
        tmp_path, database_url=(url := create_database())
    ) as federation:
        stalled, successor = psycopg.connect(url).pgconn, Leadership(federation.provider.database)
        stalled.enter_pipeline_mode()
        stalled.send_query_params(b"UPDATE control SET revision = 99", [])
        stalled.send_flush_request()  # No Sync message follows, so the statement stays open.
        stalled.flush()
        assert stalled.get_result().command_tuples == 1
        time.sleep(0.1)  # noqa: ASYNC251

        assert successor.acquire()

        assert successor.renew_lock() == 0
        successor.release()
        stalled.finish()


async def test_training_continues_after_failover(tmp_path, create_database):
    async with create_in_process_federation(
        tmp_path, database_url=create_database(), schedule=FAST_SCHEDULE
    ) as federation:
        leader = federation.start_provider(rounds=10_000)
        depot, _ = await federation.start_station("depot"), await federation.start_station("mall")
        standby_settings = federation.provider.settings.model_copy(
            update={"dashboard_listen": "127.0.0.2"}
        )
        federation.provider = replace(federation.provider, settings=standby_settings)
        federation.start_provider(rounds=10_000)
        await wait_for_next_round(federation)
        assert depot.session_count == 1

        await cancel_task(leader)

        await wait_for_next_round(federation)
        assert depot.session_count == 2
        assert_rounds_are_contiguous(federation.provider.database)


async def test_job_longer_than_the_lock_timeout_keeps_the_leadership(
    tmp_path, create_database, monkeypatch
):
    monkeypatch.setattr(leadership, "IDLE_TIMEOUT_MS", 2000)
    monkeypatch.setattr(database, "IDLE_TIMEOUT_MS", 2000)
    add_round = history.add_round

    def add_round_slowly(*arguments):
        time.sleep(4)
        add_round(*arguments)

    monkeypatch.setattr(history, "add_round", add_round_slowly)
    async with create_in_process_federation(
        tmp_path, database_url=create_database(), schedule={"min_stations": 1}
    ) as federation:
        federation.start_provider(rounds=100)
        depot = await federation.start_station("depot")

        await wait_until(lambda: federation.get_status().round == 2)

        assert depot.session_count == 1

"""Helpers shared by the storage tests."""

from contextlib import asynccontextmanager

import sqlalchemy as sa

from csp_server.storage import history
from csp_server.storage.backup import create_backup
from tests.support.in_process_federation import (
    cancel_task,
    create_in_process_federation,
    wait_until,
)

FAST_SCHEDULE = {"min_stations": 2, "gather_s": 0.2}


@asynccontextmanager
async def create_trained_federation(root, database_url=None, **settings_tables):
    """Yield a federation whose provider has settled a three-round campaign and stopped."""
    async with create_in_process_federation(
        root, database_url=database_url, schedule=FAST_SCHEDULE, **settings_tables
    ) as federation:
        provider_task = federation.start_provider(rounds=3)
        for station in [await federation.start_station(name) for name in ("depot", "mall")]:
            provider_task.add_done_callback(lambda _, task=station.task: task.cancel())
        await wait_until(provider_task.done)
        await cancel_task(provider_task)
        yield federation


async def wait_for_next_round(federation):
    last_round = federation.get_status().round
    await wait_until(lambda: federation.get_status().round > last_round)


def write_backup(federation, output_path=None):
    output_path = output_path or federation.root / "backup.zip"
    create_backup(
        federation.provider.directory,
        federation.provider.database,
        output_path,
        now=federation.provider.clock.now(),
    )
    return output_path


def dump_tables(database):
    """Return the sorted rows of every table, by table name."""
    with database.begin_read() as db:
        metadata = sa.MetaData()
        metadata.reflect(db)
        return {
            name: sorted((tuple(row) for row in db.execute(sa.select(table))), key=repr)
            for name, table in metadata.tables.items()
        }


def assert_rounds_are_contiguous(database):
    with database.begin_read() as db:
        round_numbers = [report.round for report in history.list_round_reports(db)]
        assert round_numbers == list(range(1, history.read_state(db).round + 1))

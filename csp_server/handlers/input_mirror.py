"""Continuous synchronisation of the input files, on the leader and on each standby."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog

from csp_server.data_sources.input_mirror import sync_input_files
from csp_server.provider import Provider
from csp_server.storage.database import StoreError

POLL_INTERVAL_S = 3

log = structlog.get_logger()


@asynccontextmanager
async def mirror_inputs(provider: Provider) -> AsyncIterator[None]:
    """Synchronise once before entering, so that no handler starts on outdated files."""
    logged_problems: set[str] = set()

    async def sync_once() -> None:
        try:
            result = await asyncio.to_thread(
                sync_input_files, provider.directory, provider.database
            )
            problems = set(result.problems.values())
        except (StoreError, OSError) as error:
            problems = {str(error)}
        for problem in sorted(problems - logged_problems):
            log.warning("input files are not synchronised with the database", cause=problem)
        logged_problems.clear()
        logged_problems.update(problems)

    async def sync_forever() -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            await sync_once()

    await sync_once()
    task = asyncio.create_task(sync_forever())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])

"""Database access for the event loop, and the in-memory copy of the federation's state."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor

from sqlalchemy import Connection

from chargefed.runtime.identifiers import StationId
from chargefed.runtime.tasks import wait_for_event
from csp_server.federation.state import FederationState
from csp_server.storage import history, recovery, registry
from csp_server.storage.database import Database
from csp_server.storage.leadership import Leadership
from csp_server.storage.registry import Registration

POLL_INTERVAL_S = 0.25


class StateStore:
    """`executor` must have one thread, so that the copies change in the same order as the rows.

    `state` is unset until the first `reload`. `revision` counts the operator's changes.
    """

    state: FederationState

    def __init__(self, database: Database, leadership: Leadership, executor: Executor) -> None:
        self.registrations: dict[StationId, Registration] = {}
        self.revision = -1
        self.is_recovering = False  # After a restore, no round or aggregation may start yet.
        self._revision_event = asyncio.Event()
        self.reload_listeners: list[Callable[[], None]] = []
        self.change_listeners: list[Callable[[], None]] = []  # after a commit or a reload
        self._database, self._leadership, self._executor = database, leadership, executor

    def is_dequeued(self, station_id: StationId) -> bool:
        member = self.state.members.get(station_id)
        return member is not None and member.dequeued

    async def read[Result](self, query: Callable[[Connection], Result]) -> Result:
        def run_transaction() -> Result:
            with self._database.begin_read() as db:
                return query(db)

        return await self._run_in_executor(run_transaction)

    async def write[Result](self, operation: Callable[[Connection], Result]) -> Result:
        """Run one durable transaction. Raise LeadershipLostError if another provider leads."""

        def run_transaction() -> Result:
            with self._database.begin_leader_write(self._leadership.epoch) as (db, _):
                return operation(db)

        return await self._run_in_executor(run_transaction)

    async def commit_state(
        self,
        state: FederationState,
        expected_revision: int,
        extra_writes: Callable[[Connection], None] | None = None,
    ) -> bool:
        """Store `state` and `extra_writes` in one transaction, and return True.

        If the stored revision is not `expected_revision`, write nothing, reload and return False.
        """

        def run_transaction() -> bool:
            with self._database.begin_leader_write(self._leadership.epoch) as (db, revision):
                if revision != expected_revision:
                    return False
                history.write_state(db, state)
                if extra_writes:
                    extra_writes(db)
                return True

        if not await self._run_in_executor(run_transaction):
            await self.reload()
            return False
        self.state = state
        for listener in self.change_listeners:
            listener()
        return True

    async def reload(self) -> None:
        self.revision, self.state, self.registrations, self.is_recovering = await self.read(
            lambda db: (
                history.get_revision(db),
                history.read_state(db),
                registry.list_registrations(db),
                recovery.is_recovering(db),
            )
        )
        for listener in (*self.reload_listeners, *self.change_listeners):
            listener()

    async def run(self) -> None:
        """Reload whenever `run_heartbeat` has seen that the operator changed the revision."""
        while True:
            await wait_for_event(self._revision_event, None)
            if await self.read(history.get_revision) != self.revision:
                await self.reload()

    async def run_heartbeat(self, executor: Executor) -> None:
        """Renew the leadership lock in `executor`, where no query or write can delay it."""
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            if await loop.run_in_executor(executor, self._leadership.renew_lock) != self.revision:
                self._revision_event.set()

    async def _run_in_executor[Result](self, function: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function)

"""Scheduling of the market day: when each group is aggregated, and when the bid is frozen."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from datetime import date
from functools import partial
from typing import Literal

import structlog

from chargefed.protocol.handler import MessageHandler
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.runtime.tasks import run_until_first_completed, wait_for_event
from chargefed.secure_aggregation.participants import AggregationScope
from chargefed.secure_aggregation.provider_state import MAX_ATTEMPTS, Candidate
from csp_server.admin.portfolio_freezing import void_premature_bid
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.handlers.aggregation import Aggregator
from csp_server.handlers.market_declarations import DeclarationReceiver
from csp_server.handlers.market_freezer import BidFreezer
from csp_server.storage import aggregates, bids, history

ABSENT_WAIT_LEAD_S = 300  # before the freeze; it leaves time for three attempts
RECONNECT_WAIT_S = 5  # after a member's connection, for the rest of its group
MIN_SESSION_LIFETIME_S = 90
MIN_STEP_INTERVAL_S = 0.2
MAX_STEP_INTERVAL_S = 10

type Collection = Literal["closed", "scheduled", "immediate"]

log = structlog.get_logger()


class MarketDay(MessageHandler[StationConnection]):
    """Register and run all of `handlers`, after `load`.

    A station is asked for a day when its group is ready, and again only after it has reconnected
    or changed its declaration, so a group that cannot be summed causes no traffic.
    """

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._declarations = DeclarationReceiver(context, self._record_change)
        self._aggregator = Aggregator(context)
        self._freezer = BidFreezer(context)
        self.handlers = [self._declarations, self._aggregator, self]
        self._wakeup_event, self._step_lock = asyncio.Event(), asyncio.Lock()
        self._has_trained_model = False
        self._started_at = time.monotonic()
        self._connected_at: dict[StationId, float] = {}  # monotonic
        # The attributes below belong to `_day`.
        self._day: date | None = None
        self._is_first_day = self._is_premature_checked = False
        self._asked_ids: set[StationId] = set()
        self._busy_ids: set[StationId] = set()
        self._attempt_counts = Counter[int]()  # by group
        self._sessions: set[asyncio.Task[None]] = set()

    async def load(self) -> None:
        """Freeze the days that were missed, before any station can change their inputs."""
        await self._declarations.load()
        self._has_trained_model = await self._context.store.read(history.get_delivered_campaign) > 0
        if calendar := self._declarations.calendar:
            await self._freezer.freeze_due_days(calendar)

    def on_connect(self, connection: StationConnection) -> None:
        self._connected_at[connection.station_id] = time.monotonic()
        self._record_change(connection.station_id)

    def on_state_change(self) -> None:
        self._wakeup_event.set()

    def record_delivered_campaign(self) -> None:
        """The stations have a trained model, so a first or late aggregate may be taken."""
        self._has_trained_model = True
        self._wakeup_event.set()

    async def collect_now(self, wait_until_delivered: Callable[[], Awaitable[None]]) -> None:
        """Collect tomorrow's forecasts unless its bid is frozen, and wait until they are stored."""
        if self._declarations.request_individual_forecasts():
            await wait_until_delivered()
        for _ in range(MAX_ATTEMPTS):  # A station that keeps reconnecting must not delay the exit.
            await self._step(is_forced=True)
            if self._sessions:
                await asyncio.wait(self._sessions)
        await self.flush()

    async def flush(self) -> None:
        await self._declarations.flush()
        await self._aggregator.flush()

    async def run(self) -> None:
        try:
            while True:
                next_step_at = await self._step(is_forced=False)
                await asyncio.sleep(MIN_STEP_INTERVAL_S)
                await run_until_first_completed(
                    self._context.clock.sleep_until(next_step_at),
                    wait_for_event(self._wakeup_event, MAX_STEP_INTERVAL_S),
                )
        finally:
            await self._cancel_sessions()

    def _record_change(self, station_id: StationId) -> None:
        self._asked_ids.discard(station_id)
        self._wakeup_event.set()

    async def _step(self, *, is_forced: bool) -> float:
        """Do what is due, and return the timestamp at which more can become due."""
        async with self._step_lock:
            for task in [task for task in self._sessions if task.done()]:
                self._sessions.remove(task)
                task.result()
            now, calendar = self._context.clock.now(), self._declarations.calendar
            if calendar is None:
                return now + MAX_STEP_INTERVAL_S
            day = calendar.get_delivery_day(now)
            if self._freezer.is_due(calendar):
                await self.flush()
                await self._freezer.freeze_due_days(calendar)
            if day != self._day:
                await self._open_day(calendar, day)

            collect_at, freeze_at = (
                calendar.get_collect_timestamp(day),
                calendar.get_freeze_timestamp(day),
            )
            wait_until = freeze_at - ABSENT_WAIT_LEAD_S
            if now < freeze_at and self._context.connections and not self._is_premature_checked:
                self._is_premature_checked = True
                await self._void_premature_bid(day)
            midnight, _ = calendar.get_day_bounds(day)
            timestamps: list[float] = [collect_at, wait_until, freeze_at, midnight]
            collection = await self._get_collection(day, now, collect_at, freeze_at, is_forced)
            if collection != "closed" and not self._context.store.is_recovering:
                waits_for_absent = collection == "scheduled" and now < wait_until
                if await self._start_sessions(waits_for_absent, is_forced):
                    timestamps.append(now + 1)
            return min(timestamp for timestamp in timestamps if timestamp > now)

    async def _get_collection(
        self, day: date, now: float, collect_at: float, freeze_at: float, is_forced: bool
    ) -> Collection:
        if now >= freeze_at:
            is_stored = await self._context.store.read(
                lambda db: bids.list_stored_days(db, day, day)
            )
            return "immediate" if self._has_trained_model and not is_stored else "closed"
        if is_forced or (self._is_first_day and self._has_trained_model):
            return "immediate"
        return "scheduled" if now >= collect_at else "closed"

    async def _open_day(self, calendar: MarketCalendar, day: date) -> None:
        await self._cancel_sessions()
        store, provider = self._context.store, self._context.provider
        secrets, day_count = provider.secrets, provider.settings.schedule.keep_forecast_days
        scope = AggregationScope.from_calendar(secrets.federation, secrets.public, calendar, day)
        await self._aggregator.open_day(scope, calendar.timezone)
        await store.write(partial(aggregates.prune_group_sums, day_count=day_count))
        self._is_first_day = (await store.read(aggregates.get_first_sum_day) or day) >= day
        self._day, self._is_premature_checked = day, False
        self._asked_ids.clear()
        self._attempt_counts.clear()

    async def _void_premature_bid(self, day: date) -> None:
        store, provider = self._context.store, self._context.provider
        if await store.write(partial(void_premature_bid, provider, day=day)):
            log.warning("a bid that was frozen while the clock ran ahead is void", day=str(day))
            self._aggregator.listed_ids.clear()

    async def _start_sessions(self, waits_for_absent: bool, is_forced: bool) -> bool:
        """Start each group that is ready. Return whether one waits for reconnecting members."""
        is_waiting = False
        for group_id, group in (await self._declarations.update_groups()).items():
            member_ids = [
                station_id
                for station_id in group
                if station_id not in self._aggregator.listed_ids
                and not self._context.store.is_dequeued(station_id)
            ]
            if self._asked_ids.issuperset(member_ids) or not self._busy_ids.isdisjoint(group):
                continue
            if not is_forced and not all(map(self._is_present, member_ids)):
                if waits_for_absent:
                    continue
                changed_at = max(
                    self._connected_at.get(key, self._started_at) for key in member_ids
                )
                if time.monotonic() < changed_at + RECONNECT_WAIT_S:
                    is_waiting = True
                    continue
            self._asked_ids.update(member_ids)
            self._busy_ids.update(member_ids)
            task = asyncio.create_task(self._run_session(group_id, member_ids))
            task.add_done_callback(lambda _: self._wakeup_event.set())
            self._sessions.add(task)
        return is_waiting

    def _is_present(self, station_id: StationId) -> bool:
        """A session that is about to expire would drop its station in the middle of an attempt."""
        connection = self._context.connections.get(station_id)
        min_expiry = self._context.clock.now() + MIN_SESSION_LIFETIME_S
        return connection is not None and connection.expires_at > min_expiry

    async def _run_session(self, group_id: int, member_ids: Sequence[StationId]) -> None:
        connections, declarations = self._context.connections, self._declarations.declarations
        candidates = {
            station_id: Candidate(
                connection.identity.encoded, declarations[station_id].min_list_size
            )
            for station_id in member_ids
            if (connection := connections.get(station_id)) and station_id in declarations
        }
        offline_ids = [station_id for station_id in member_ids if station_id not in candidates]
        try:
            self._attempt_counts[group_id] = await self._aggregator.aggregate_group(
                candidates, offline_ids, self._attempt_counts[group_id]
            )
        finally:
            self._busy_ids.difference_update(member_ids)

    async def _cancel_sessions(self) -> None:
        sessions, self._sessions = self._sessions, set()
        for task in sessions:
            task.cancel()
        await asyncio.gather(*sessions, return_exceptions=True)
        self._busy_ids.clear()

"""Relaying prices and site files to the stations, and keeping the plans that some send back.

Nothing here is in the database. Both sides send their current state again in every session.
"""

import asyncio
from dataclasses import dataclass, field
from datetime import date

import structlog

from chargefed.planning.files import delete_expired_plans
from chargefed.planning.plan import Plan
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.plan_codec import decode_plan
from chargefed.protocol.plan_store import PLANS_DIRECTORY, load_day_plans, save_day_plans
from chargefed.protocol.planning_messages import PlanningStatus, PriceRelay, SiteFileRelay
from chargefed.protocol.service_pb2 import PLAN, PLANNING_STATUS
from chargefed.runtime.errors import ChargefedError, PeerError
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.local_time import get_local_day
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.runtime.tasks import iterate_in_batches, run_until_first_completed
from csp_server.admin.planning import PROBLEMS_FILE, StationProblems, get_plan_directory
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.data_sources.input_files import InputFileCache
from csp_server.data_sources.planning_relays import build_price_relay, build_site_relays
from csp_server.data_sources.price_feed import PriceFeed
from csp_server.data_sources.price_feed_status import load_feed_error

POLL_INTERVAL_S = 2
FEED_INTERVAL_S = 600
MAX_DAY_OFFSET = 3  # from the UTC date; plans for other days come from a wrong clock
MAX_PENDING_BYTES = 64 << 20  # of one station's plans before its status
NO_SITE_FILES = SiteFileRelay()

log = structlog.get_logger()


class PlanningRelay(MessageHandler[StationConnection]):
    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._input_files = InputFileCache(context.provider.directory)
        # None until the files have been read. An empty relay would withdraw the stations' plans.
        self._prices: PriceRelay | None = None
        self._site_files: dict[StationId, SiteFileRelay] = {}
        self._price_message = PriceRelay().to_message()
        self._logged_problems: set[str] = set()

    def on_connect(self, connection: StationConnection) -> None:
        if self._prices is not None:
            connection.send(self._site_files.get(connection.station_id, NO_SITE_FILES).to_message())
            connection.send(self._price_message)

    async def run(self) -> None:
        await run_until_first_completed(self._poll_files(), self._poll_feed())

    async def _poll_files(self) -> None:
        context = self._context
        while True:
            next_poll_at = context.clock.now() + POLL_INTERVAL_S
            calendar = await context.store.read(context.provider.get_market_calendar)
            prices, site_files = await asyncio.to_thread(self._build_relays, calendar)
            await self._send_changes(prices, site_files)
            errors = (error for relay in site_files.values() for error in relay.errors.values())
            problems = {*prices.problems, *errors}
            for problem in sorted(problems - self._logged_problems):
                log.warning("planning", problem=problem)
            self._logged_problems = problems
            await self._wait_for_poll(next_poll_at, POLL_INTERVAL_S)

    async def _send_changes(
        self, prices: PriceRelay, site_files: dict[StationId, SiteFileRelay]
    ) -> None:
        previous_prices, previous_site_files = self._prices, self._site_files
        self._prices, self._site_files = prices, site_files
        if has_new_prices := prices != previous_prices:
            self._price_message = prices.to_message()
        async for station_id, connection in iterate_in_batches(self._context.connections.items()):
            relay = site_files.get(station_id, NO_SITE_FILES)
            previous_relay = previous_site_files.get(station_id, NO_SITE_FILES)
            if previous_prices is None or relay != previous_relay:
                connection.send(relay.to_message())
            if has_new_prices:
                connection.send(self._price_message)

    def _build_relays(
        self, calendar: MarketCalendar
    ) -> tuple[PriceRelay, dict[StationId, SiteFileRelay]]:
        input_files, settings = self._input_files, self._context.settings.prices
        price_files = input_files.load_prices(calendar.timezone, settings.area)
        feed_error = load_feed_error(input_files.prices_directory, settings)
        prices = build_price_relay(price_files, calendar, self._context.clock.now(), feed_error)
        return prices, build_site_relays(input_files)

    async def _poll_feed(self) -> None:
        settings, clock = self._context.settings.prices, self._context.clock
        if not settings.feed:
            await asyncio.Event().wait()
        feed = PriceFeed(settings, self._input_files.prices_directory)
        while True:
            try:
                await feed.fetch_missing_days(clock.now())
            except OSError as error:
                log.error("the price feed's status was not stored", cause=str(error))
            await self._wait_for_poll(clock.now() + FEED_INTERVAL_S, FEED_INTERVAL_S)

    async def _wait_for_poll(self, timestamp: float, timeout_s: float) -> None:
        # The timeout ends the wait if the clock is set back.
        await run_until_first_completed(
            self._context.clock.sleep_until(timestamp), asyncio.sleep(timeout_s)
        )


@dataclass
class _PendingPlans:
    plans: dict[tuple[date, str], Plan] = field(default_factory=dict)
    byte_count: int = 0


class PlanReceiver(MessageHandler[StationConnection]):
    """Writes a station's plans to `plans/DAY/NAME/` when the status that lists them arrives."""

    message_types = (PLAN, PLANNING_STATUS)

    def __init__(self, context: ServerContext) -> None:
        self._provider = context.provider
        self._pending: dict[StationConnection, _PendingPlans] = {}
        self._write_lock = asyncio.Lock()

    def on_disconnect(self, connection: StationConnection) -> None:
        self._pending.pop(connection, None)

    async def handle_message(self, connection: StationConnection, message: Message) -> None:
        if message.kind == PLAN:
            plan = decode_plan(message.payload)
            pending = self._pending.setdefault(connection, _PendingPlans())
            pending.byte_count += len(message.payload)
            if pending.byte_count > MAX_PENDING_BYTES:
                raise PeerError(f"over {MAX_PENDING_BYTES >> 20} MiB of plans without a status")
            pending.plans[get_local_day(plan.start, plan.timezone), plan.site_id] = plan
            return
        status = PlanningStatus.from_payload(message.payload)
        received = self._pending.pop(connection, _PendingPlans()).plans
        try:
            async with self._write_lock:
                await asyncio.to_thread(self._store_plans, connection.station_id, status, received)
        except (OSError, ChargefedError) as error:
            log.error("the provider's copy of a plan was not written", cause=str(error))

    def _store_plans(
        self, station_id: StationId, status: PlanningStatus, received: dict[tuple[date, str], Plan]
    ) -> None:
        today = get_local_day(self._provider.clock.now(), "UTC")
        for day, site_ids in status.site_ids_by_day.items():
            if abs((day - today).days) > MAX_DAY_OFFSET:
                continue
            directory = get_plan_directory(self._provider, station_id, day)
            stored = {str(plan.site_id): plan for plan in load_day_plans(directory)}
            candidates = (received.get((day, k)) or stored.get(k) for k in dict.fromkeys(site_ids))
            plans = [plan for plan in candidates if plan]
            if len(plans) != len(stored) or any(p is not stored.get(p.site_id) for p in plans):
                save_day_plans(directory, plans, by_site=status.has_several_sites)
                delete_expired_plans(self._provider.directory / PLANS_DIRECTORY)
            if status.problems and day == max(status.site_ids_by_day):
                report = StationProblems(station=station_id, problems=status.problems)
                report.save(directory / PROBLEMS_FILE)
            else:
                (directory / PROBLEMS_FILE).unlink(missing_ok=True)

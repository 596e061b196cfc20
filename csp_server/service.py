"""The provider's entry point: leader election, and the wiring of handlers and servicers."""

import asyncio
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import structlog

from chargefed.protocol.network import format_address
from chargefed.runtime.clock import load_clock
from chargefed.runtime.files import lock_directory
from chargefed.runtime.tasks import restart_on_failure, run_until_first_completed, run_until_stopped
from csp_server.connections.context import ServerContext
from csp_server.connections.metrics import Metrics
from csp_server.dashboard.server import serve_dashboard
from csp_server.federation.evaluator import Evaluator
from csp_server.federation.reference import Reference
from csp_server.federation.update_scoring import ReferenceEvaluator
from csp_server.handlers.enrolment import EnrolmentHandler
from csp_server.handlers.forecast_receiver import ForecastReceiver
from csp_server.handlers.guard_relay import GuardRelay
from csp_server.handlers.input_mirror import mirror_inputs
from csp_server.handlers.leaving import LeaveHandler
from csp_server.handlers.market_day import MarketDay
from csp_server.handlers.planning import PlanningRelay, PlanReceiver
from csp_server.handlers.recovery import RecoveryHandler
from csp_server.handlers.result_publisher import ResultPublisher
from csp_server.handlers.settlement import SettlementPublisher
from csp_server.handlers.training import CampaignRunner
from csp_server.handlers.update_collector import UpdateCollector
from csp_server.handlers.weather_relay import WeatherRelay
from csp_server.process_limits import raise_open_file_limit
from csp_server.provider import Provider, open_provider
from csp_server.rpc.enrolment import EnrolmentServicer
from csp_server.rpc.ports import open_ports
from csp_server.rpc.streams import FederationServicer
from csp_server.storage import history
from csp_server.storage.database import StoreError
from csp_server.storage.leadership import Leadership

STANDBY_POLL_INTERVAL_S = 0.5
DATABASE_RETRY_DELAY_S = 2
DIRECTORY_LOCK_TIMEOUT_S = 0.5  # `status` holds the lock for an instant.
RESERVED_FILE_DESCRIPTORS = 50

log = structlog.get_logger()


def run_provider(directory: Path, *, min_stations: int | None, rounds: int | None) -> None:
    with (
        open_provider(directory, load_clock()) as provider,
        lock_directory(directory, "provider", timeout_s=DIRECTORY_LOCK_TIMEOUT_S),
    ):
        if min_stations is not None:
            schedule = provider.settings.schedule.model_copy(update={"min_stations": min_stations})
            settings = provider.settings.model_copy(update={"schedule": schedule})
            provider = replace(provider, settings=settings)
        run_until_stopped(serve_provider(provider, load_evaluator(provider), rounds))


def load_evaluator(provider: Provider) -> Evaluator:
    with provider.database.begin_read() as db:
        return ReferenceEvaluator(Reference.from_bytes(history.read_blob(db, "reference")))


async def serve_provider(
    provider: Provider, evaluator: Evaluator, rounds: int | None = None
) -> None:
    """Serve until cancelled or, with `rounds`, for one campaign of that many rounds.

    On a StoreError, close all connections, release the leadership and restart from the stored
    state, as after a crash.
    """
    loop, leadership, metrics = asyncio.get_running_loop(), Leadership(provider.database), Metrics()
    async with serve_dashboard(provider, metrics), mirror_inputs(provider):
        with (
            ThreadPoolExecutor(1, "store") as executor,
            ThreadPoolExecutor(1, "lock") as lock_executor,
        ):
            while True:
                try:
                    await _acquire_leadership(leadership, lock_executor)
                    context = ServerContext.from_provider(provider, leadership, executor, metrics)
                    with metrics.leading.track_inprogress():
                        return await run_until_first_completed(
                            _serve_as_leader(context, evaluator, rounds),
                            context.store.run_heartbeat(lock_executor),
                        )
                except StoreError as error:
                    metrics.store_failures.inc()
                    log.error(
                        "cannot use the database; the last stored state stands", cause=str(error)
                    )
                finally:
                    await loop.run_in_executor(lock_executor, leadership.release)
                await asyncio.sleep(DATABASE_RETRY_DELAY_S)


async def _acquire_leadership(leadership: Leadership, executor: Executor) -> None:
    loop, is_logged = asyncio.get_running_loop(), False
    while not await loop.run_in_executor(executor, leadership.acquire):
        if not is_logged:
            log.info("standing by: another provider leads this federation")
            is_logged = True
        await asyncio.sleep(STANDBY_POLL_INTERVAL_S)


async def _serve_as_leader(
    context: ServerContext, evaluator: Evaluator, rounds: int | None
) -> None:
    await context.store.reload()
    required_files = len(context.store.registrations) + RESERVED_FILE_DESCRIPTORS
    if (file_limit := raise_open_file_limit()) < required_files:
        log.error(
            "too few open files for all stations; raise `ulimit -Hn`",
            limit=file_limit,
            needed=required_files,
        )
    enrolment, recovery = EnrolmentHandler(context), RecoveryHandler(context)
    await recovery.load()
    forecast_receiver = ForecastReceiver(context)
    publisher, collector = ResultPublisher(context), UpdateCollector(context)
    market_day = MarketDay(context)
    await market_day.load()
    campaigns = CampaignRunner(context, collector, publisher, market_day, evaluator, rounds)
    # The publisher precedes the collector, so that a new connection gets its model before a task.
    core_handlers = [enrolment, recovery, forecast_receiver, publisher, *market_day.handlers]
    core_handlers += [collector, campaigns]
    restartable_handlers = [
        PlanningRelay(context),
        PlanReceiver(context),
        GuardRelay(context),
        LeaveHandler(context),
    ]
    restartable_handlers += [WeatherRelay(context), SettlementPublisher(context)]
    # Prices and weather precede the market day's requests, whose answers depend on them.
    context.dispatcher.register_handlers([*restartable_handlers, *core_handlers])
    federation = FederationServicer(context, enrolment, recovery)
    try:
        async with open_ports(context, federation, EnrolmentServicer(context, enrolment)):
            address = format_address(context.settings.listen_host, context.settings.port)
            log.info("serving", address=address, round=context.store.state.round)
            await run_until_first_completed(
                context.store.run(),
                context.connections.run(),
                federation.verifier.run(),
                *(handler.run() for handler in core_handlers),
                *(
                    restart_on_failure(handler.run, fatal_errors=(StoreError,))
                    for handler in restartable_handlers
                ),
            )
    finally:
        for connection in list(context.connections.values()):
            context.connections.remove_connection(connection, "the provider is stopping")
        # The next start recovers both, and a failure here must not mask the original exception.
        with suppress(StoreError):
            await forecast_receiver.flush()
            await market_day.flush()
            await context.connections.flush()

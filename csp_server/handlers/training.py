"""Scheduling of campaigns, and each round's collection, aggregation and commit."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import structlog
from sqlalchemy import Connection

from chargefed.protocol.handler import MessageHandler
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.tasks import run_until_first_completed, wait_for_event
from csp_server.admin.settlement_bids import estimate_pool_energy
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.federation.evaluator import Evaluator
from csp_server.federation.round import RoundReport, begin_campaign, close_round
from csp_server.federation.state import FederationState
from csp_server.handlers.market_day import MarketDay
from csp_server.handlers.result_publisher import ResultPublisher
from csp_server.handlers.update_collector import RoundResponses, UpdateCollector
from csp_server.storage import history
from csp_server.storage.audit import AuditEvent

RECONNECT_WAIT_S = 3  # a station's maximum retry delay
ROUND_RETRY_DELAY_S = 5
IDLE_RETRY_DELAY_S = 900
WAITING_LOG_INTERVAL_S = 10
MAX_QUIET_PERIODS = 6  # Without this limit, a flapping station would delay a campaign forever.
MAX_LOGGED_REASONS = 5

log = structlog.get_logger()


class CampaignRunner(MessageHandler[StationConnection]):
    """Run campaigns on schedule or, with `round_count`, one campaign of that many rounds."""

    def __init__(
        self,
        context: ServerContext,
        collector: UpdateCollector,
        publisher: ResultPublisher,
        market_day: MarketDay,
        evaluator: Evaluator,
        round_count: int | None,
    ) -> None:
        self._context, self._store = context, context.store
        self._collector, self._publisher, self._evaluator = collector, publisher, evaluator
        self._round_count, self._market_day = round_count, market_day
        self._wakeup_event = asyncio.Event()
        self._last_connected_at = time.monotonic()

    def on_connect(self, connection: StationConnection) -> None:
        self._last_connected_at = time.monotonic()
        self._wakeup_event.set()

    def on_state_change(self) -> None:
        self._wakeup_event.set()

    async def run(self) -> None:
        store, schedule = self._store, self._context.settings.schedule
        while store.is_recovering:
            await wait_for_event(self._wakeup_event, None)
        while True:
            if store.state.campaign > await store.read(history.get_delivered_campaign):
                quiet_period_s = min(RECONNECT_WAIT_S, schedule.gather_s)
                await self._wait_for_stations(0, quiet_period_s)
                await self._apply_round_count()
            else:
                await self._wait_until_campaign_due()
                await self._wait_for_stations(schedule.min_stations, schedule.gather_s)
                await self._begin_campaign()
            while store.state.training:
                await self._wait_for_stations(schedule.min_stations, quiet_period_s=0)
                if store.state.training:  # A station's evidence may have closed the campaign.
                    await self._run_round()
            await self._publisher.wait_until_delivered()
            self._market_day.record_delivered_campaign()
            if self._round_count is not None:
                await self._market_day.collect_now(self._publisher.wait_until_delivered)
            await store.write(
                partial(history.set_delivered_campaign, campaign=store.state.campaign)
            )
            if self._round_count is not None:
                return

    async def _wait_until_campaign_due(self) -> None:
        """Wait `schedule.retrain_days` from the last round, or until the fleet has doubled.

        Without the second condition, the first few stations would determine the model.
        """
        store, clock = self._store, self._context.clock
        ended_at = await store.read(history.get_last_campaign_end)
        if ended_at is None or self._round_count is not None:
            return
        last_round = await store.read(history.get_last_round)
        station_count = last_round.stations if last_round else len(store.registrations)
        interval_s = self._context.settings.schedule.retrain_days * 86_400

        async def wait_for_interval() -> None:
            """After the clock was set back, the interval starts again from the corrected time."""
            due_at, logged_due_at = ended_at + interval_s, None
            while True:
                now = clock.now()
                due_at = min(due_at, now + interval_s if now > ended_at - interval_s else now)
                if due_at != logged_due_at:
                    log.info("next campaign", in_hours=round(max(0, due_at - now) / 3600, 1))
                    logged_due_at = due_at
                if now >= due_at:
                    return
                await asyncio.sleep(min(due_at - now, clock.poll_interval_s))

        async def wait_until_fleet_doubles() -> None:
            while len(self._context.connections) < 2 * max(1, station_count):
                await wait_for_event(self._wakeup_event, None)

        await run_until_first_completed(wait_for_interval(), wait_until_fleet_doubles())

    async def _wait_for_stations(self, min_stations: int, quiet_period_s: float) -> None:
        """Wait for `min_stations`, then until all connect or none has for `quiet_period_s`."""
        connections, logged_at, deadline = self._context.connections, None, None
        expected_ids = self._list_absent_enrolled_stations() if quiet_period_s else set()
        while True:
            # Dequeued stations count, because otherwise one attacker could halt a small federation.
            connected_count, now = len(connections), time.monotonic()
            are_all_dequeued = all(map(self._store.is_dequeued, connections))
            if connected_count < min_stations or (min_stations and are_all_dequeued):
                if logged_at is None or now - logged_at > WAITING_LOG_INTERVAL_S:
                    log.info("waiting for stations", connected=connected_count, needed=min_stations)
                    logged_at = now
                await wait_for_event(self._wakeup_event, None)
                continue
            deadline = deadline or now + MAX_QUIET_PERIODS * quiet_period_s
            remaining_s = min(self._last_connected_at + quiet_period_s, deadline) - now
            if remaining_s <= 0 and now < deadline:
                # On a slow link, a station connects several seconds after it has enrolled.
                absent_ids = self._list_absent_enrolled_stations()
                if absent_ids - expected_ids:
                    expected_ids, self._last_connected_at = expected_ids | absent_ids, now
                    continue
            if remaining_s <= 0 or all(
                registration.revoked or station_id in connections
                for station_id, registration in self._store.registrations.items()
            ):
                return
            await wait_for_event(self._wakeup_event, remaining_s)

    def _list_absent_enrolled_stations(self) -> set[StationId]:
        return {
            station_id
            for station_id, registration in self._store.registrations.items()
            if registration.identity and station_id not in self._context.connections
        }

    async def _begin_campaign(self) -> None:
        store, policy = self._store, self._context.settings.federation
        while not store.state.training:
            state = begin_campaign(store.state, policy, rounds=self._round_count)
            await store.commit_state(state, store.revision)
        station_count = len(self._context.connections)
        log.info("campaign started", campaign=store.state.campaign, stations=station_count)

    async def _apply_round_count(self) -> None:
        """Set an interrupted campaign's planned rounds to `round_count`, if that was given."""
        store, round_count = self._store, self._round_count
        while (
            round_count
            and store.state.training
            and (progress := store.state.progress).planned_rounds != round_count
        ):
            if progress.rounds >= round_count:
                raise InputError(
                    f"the interrupted campaign has already had {progress.rounds} rounds; "
                    f"--rounds must be larger than that, got {round_count}"
                )
            state = replace(store.state, progress=replace(progress, planned_rounds=round_count))
            await store.commit_state(state, store.revision)

    async def _run_round(self) -> None:
        store = self._store
        started_at, model_version = time.monotonic(), store.state.published.version
        responses = await self._collector.collect_updates()
        if responses is None:
            await asyncio.sleep(ROUND_RETRY_DELAY_S)
            return
        if not (responses.updates or store.state.progress.steps or self._round_count):
            reasons = sorted(set(responses.decline_reasons.values()))
            log.warning("no station can train yet", reasons=reasons[:MAX_LOGGED_REASONS])
            self._wakeup_event.clear()
            await wait_for_event(self._wakeup_event, IDLE_RETRY_DELAY_S)
            return
        # A rollback changes the model version. The updates are then stale, and the round repeats.
        while store.state.training and store.state.published.version == model_version:
            previous, revision = store.state, store.revision
            enrolled = {
                station_id
                for station_id, registration in store.registrations.items()
                if registration.identity and not registration.revoked
            }
            pool_kwh = await store.read(partial(estimate_pool_energy, self._context.provider))
            state, report = await asyncio.to_thread(
                self._close_round, previous, responses, enrolled, pool_kwh
            )
            write_round = partial(self._write_round, previous=previous, state=state, report=report)
            if await store.commit_state(state, revision, write_round):
                self._log_round(previous, report, time.monotonic() - started_at)
                return

    def _close_round(
        self,
        state: FederationState,
        responses: RoundResponses,
        enrolled: set[StationId],
        pool_kwh: float | None,
    ) -> tuple[FederationState, RoundReport]:
        """Drop the updates of stations that are no longer in `enrolled`, and close the round."""
        absent, policy = enrolled - responses.updates.keys(), self._context.settings.federation
        updates = [
            update for station_id, update in responses.updates.items() if station_id in enrolled
        ]
        revoked = state.members.keys() - enrolled
        state, report = close_round(
            state, updates, absent, self._evaluator, policy, pool_kwh=pool_kwh, revoked=revoked
        )
        declined = {
            station_id: replace(report.stations[station_id], reason=f"sat the round out: {reason}")
            for station_id, reason in responses.decline_reasons.items()
            if station_id in report.stations
        }
        return state, replace(report, stations={**report.stations, **declined})

    def _write_round(
        self, db: Connection, previous: FederationState, state: FederationState, report: RoundReport
    ) -> None:
        now, max_models = self._context.clock.now(), self._context.settings.schedule.keep_models
        history.add_round(db, report, now)
        if report.finished:
            history.prune_round_results(
                db, report.round, self._context.settings.schedule.keep_rounds
            )
        if report.promoted:
            history.add_model(db, state.published, f"campaign {report.campaign}", now, max_models)
        self._context.provider.audit.append(db, *_build_audit_events(previous, report))

    def _log_round(self, previous: FederationState, report: RoundReport, duration_s: float) -> None:
        accepted_count = sum(result.accepted for result in report.stations.values())
        self._context.metrics.round_seconds.observe(duration_s)
        self._context.metrics.unused_updates.inc(len(report.stations) - accepted_count)
        log.info(
            "round stored",
            round=report.round,
            accepted=accepted_count,
            stations=len(report.stations),
            held_out_loss=report.loss and round(report.loss, 4),
            seconds=round(duration_s, 3),
        )
        for event in _build_audit_events(previous, report):
            log.info(event.action, subject=event.subject, detail=event.detail)


def _build_audit_events(previous: FederationState, report: RoundReport) -> Iterator[AuditEvent]:
    for station_id, result in report.stations.items():
        member = previous.members.get(station_id)
        if result.dequeued and not (member and member.dequeued):
            detail = f"round {report.round}: {result.reason}"
            yield AuditEvent("provider", "dequeue", station_id, detail)
    if report.finished:
        detail = f"{sum(report.awards.values()):.1f} kWh to {len(report.awards)} stations"
        yield AuditEvent("provider", "settle", f"campaign {report.campaign}", detail)
        action = "publish" if report.promoted else "withhold"
        yield AuditEvent("provider", action, f"campaign {report.campaign}", report.outcome)

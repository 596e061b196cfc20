"""The station's part in the market day: its declaration, and its forecast in a sum or alone."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Protocol

import structlog

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.protocol import codec
from chargefed.protocol import service_pb2 as pb
from chargefed.protocol.aggregation_messages import (
    AggregationKey,
    AggregationRefusal,
    AggregationRequest,
    ParticipantList,
    UnmaskRequest,
)
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.market_messages import Declaration, MarketInfo, PlannedShift
from chargefed.runtime.errors import ChargefedError, PeerError
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.tasks import run_until_first_completed, wait_for_event
from chargefed.secure_aggregation import station_state
from chargefed.secure_aggregation.cumulants import MEAN
from chargefed.secure_aggregation.participants import AggregationScope
from chargefed.secure_aggregation.station_state import AggregationRefusedError, OpenAttempt
from cs_client.handlers.aggregation_inputs import (
    StationTotal,
    add_weather_noise,
    compute_advertised_kwh,
    compute_site_sizes,
    compute_station_total,
    compute_weekly_kwh,
    get_data_status,
)
from cs_client.handlers.planning import ForecastSource, PlannedImport
from cs_client.privacy.noise import SecureNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.storage import market as market_storage
from cs_client.storage.aggregation import load_unmask_ledger, save_unmask_ledger
from cs_client.transport.connection import ProviderConnection

POLL_INTERVAL_S = 60

type Reply = tuple[Message, str]  # with its summary for the sent log

log = structlog.get_logger()


class Planner(Protocol):
    async def plan_for_bid(
        self, day: date, forecasts: Mapping[SiteId, DayForecast]
    ) -> PlannedImport: ...

    def record_submission(self, day: date, planned_import: PlannedImport) -> None: ...


@dataclass(frozen=True)
class _Contribution:
    total: StationTotal
    planned: PlannedImport | None


class AggregationHandler(MessageHandler[ProviderConnection]):
    """`timezone` is the sites' zone. It fixes the market's if the provider has none yet."""

    message_types = (pb.MARKET, pb.AGGREGATION_REQUEST, pb.PARTICIPANT_LIST, pb.UNMASK_REQUEST)

    def __init__(
        self,
        connection: ProviderConnection,
        forecaster: ForecastSource,
        planner: Planner | None,
        privacy: PrivacyPolicy,
        timezone: str,
    ) -> None:
        self._connection, self._directory = connection, connection.store.path
        self._forecaster, self._planner = forecaster, planner
        self._privacy, self._timezone = privacy, timezone
        self._wakeup_event, self._publish_lock = asyncio.Event(), asyncio.Lock()
        self._is_connected = False
        self._market: MarketInfo | None = None
        with suppress(ChargefedError, OSError):  # The provider repeats it in every session.
            self._market = market_storage.load_market(self._directory)
        self._sent_declaration: Declaration | None = None
        self._sent_total: bytes | None = None
        self._attempt: tuple[OpenAttempt, _Contribution] | None = None
        self._staged: _Contribution | None = None
        forecaster.subscribe(self._wakeup_event.set)

    def on_connect(self, connection: ProviderConnection) -> None:
        self._sent_declaration = self._sent_total = self._attempt = None
        self._is_connected = True
        self._wakeup_event.set()

    def on_disconnect(self, connection: ProviderConnection) -> None:
        self._is_connected = False

    async def handle_message(self, connection: ProviderConnection, message: Message) -> None:
        if message.kind == pb.MARKET:
            await self._store_market(MarketInfo.from_payload(message.payload))
            await self._publish_changes()
            return
        request_id = None
        try:
            if message.kind == pb.AGGREGATION_REQUEST:
                request = AggregationRequest.from_payload(message.payload)
                request_id = request.request_id
                reply = await self._advertise(request)
            elif message.kind == pb.PARTICIPANT_LIST:
                participants = ParticipantList.from_payload(message.payload)
                request_id = participants.request_id
                reply = await asyncio.to_thread(self._mask, participants)
            else:
                unmask_request = UnmaskRequest.from_payload(message.payload)
                reply = await asyncio.to_thread(self._unmask, unmask_request)
        except PeerError:
            raise
        except (ChargefedError, OSError) as error:
            reason = error.reason if isinstance(error, AggregationRefusedError) else "no-forecast"
            log.warning("aggregation refused", reason=reason, cause=str(error))
            refusal = AggregationRefusal(request_id=request_id, reason=reason)
            reply = refusal.to_message(), f"a refusal to aggregate: {reason}"
        await connection.send_message(*reply)

    async def run(self) -> None:
        clock = self._connection.clock
        while True:
            next_change_at = self._get_next_change(clock.now())
            if self._is_connected:
                await self._publish_changes()
            await run_until_first_completed(
                clock.sleep_until(next_change_at),
                wait_for_event(self._wakeup_event, POLL_INTERVAL_S),
            )

    def _get_next_change(self, now: float) -> float:
        """Return the next collection time or midnight."""
        if self._market is None:
            return now + POLL_INTERVAL_S
        calendar = self._market.calendar
        day = calendar.get_delivery_day(now)
        collect_at = calendar.get_collect_timestamp(day)
        return collect_at if now < collect_at else calendar.get_day_bounds(day)[0]

    async def _store_market(self, market: MarketInfo) -> None:
        expected_minutes = self._connection.credentials.federation_info.resolution_minutes
        if market.resolution_minutes != expected_minutes:
            raise PeerError(
                f"the market has a resolution of {market.resolution_minutes} minutes, "
                f"expected {expected_minutes}"
            )
        self._market = market
        self._wakeup_event.set()
        try:
            await asyncio.to_thread(market_storage.save_market, self._directory, market)
        except OSError as error:
            log.error("the market's settings were not stored", cause=str(error))

    async def _publish_changes(self) -> None:
        """Send the declaration, and an individual station's forecast, if they have changed."""
        mode, forecasts, shift = self._privacy.sharing_mode, None, None
        async with self._publish_lock:
            if self._market and mode != "none":
                calendar = self._market.calendar
                day = calendar.get_delivery_day(self._connection.clock.now())
                try:
                    forecasts = await self._forecaster.get_forecasts(calendar, day)
                    if forecasts and mode == "individual":
                        shift = await self._send_forecast(day, forecasts)
                except (ChargefedError, OSError) as error:
                    log.error("no forecast for the market", day=str(day), cause=str(error))
            await self._send_declaration(forecasts or {}, shift)

    async def _send_declaration(
        self, forecasts: Mapping[SiteId, DayForecast], shift: PlannedShift | None = None
    ) -> None:
        declaration = Declaration(mode=self._privacy.sharing_mode, timezone=self._timezone)
        summary = "that the station is not in the bid, and its time zone"
        if declaration.mode != "none":
            series_by_site = self._forecaster.series_by_site
            declaration = Declaration(
                mode=declaration.mode,
                timezone=self._timezone,
                site_count=len(series_by_site),
                weekly_kwh=compute_weekly_kwh(series_by_site, forecasts),
                status=get_data_status(forecasts),
                min_list_size=self._privacy.min_group_size,
                planned_shift=shift,
            )
            summary = (
                f"the time zone, a site count of {declaration.site_count}, "
                f"{declaration.weekly_kwh:,.0f} kWh a week, the data status {declaration.status}"
            ) + (f", and the planned import of {shift.day}" if shift else "")
        if declaration != self._sent_declaration and await self._connection.send_message(
            declaration.to_message(), summary
        ):
            self._sent_declaration = declaration

    async def _send_forecast(
        self, day: date, forecasts: Mapping[SiteId, DayForecast]
    ) -> PlannedShift | None:
        contribution = await self._compute_contribution(day, forecasts)
        forecast, import_kwh = contribution.total.forecast, contribution.total.cumulants[MEAN]
        content = codec.encode_forecast(replace(forecast, issued_at=0)) + import_kwh.tobytes()
        message = Message(pb.FORECAST, codec.encode_forecast(forecast))
        summary = f"the mean and nine quantiles of each interval of {day}"
        if content != self._sent_total and await self._connection.send_message(message, summary):
            self._sent_total = content
            if self._is_before_freeze(day):
                await asyncio.to_thread(self._stage_submission, contribution)
                await asyncio.to_thread(self._commit_submission, day)
        shift_kwh = (import_kwh - forecast.mean).round(4)
        return PlannedShift(day=day, kwh=shift_kwh.tolist()) if shift_kwh.any() else None

    async def _compute_contribution(
        self, day: date, forecasts: Mapping[SiteId, DayForecast]
    ) -> _Contribution:
        planned = await self._planner.plan_for_bid(day, forecasts) if self._planner else None
        import_kwh = planned.import_kwh if planned else {}
        total = await asyncio.to_thread(compute_station_total, forecasts, import_kwh)
        return _Contribution(total, planned)

    def _is_before_freeze(self, day: date) -> bool:
        """A later contribution is not in the bid, so no plan or cost share may refer to it."""
        now = self._connection.clock.now()
        return self._market is not None and now < self._market.calendar.get_freeze_timestamp(day)

    def _stage_submission(self, contribution: _Contribution) -> None:
        market_storage.stage_submission(self._directory, contribution.total.to_submission())
        self._staged = contribution

    def _commit_submission(self, day: date) -> None:
        market_storage.commit_submission(self._directory, day)
        staged, self._staged = self._staged, None
        if self._planner and staged and staged.planned and staged.total.forecast.day == day:
            self._planner.record_submission(day, staged.planned)

    async def _advertise(self, request: AggregationRequest) -> Reply:
        self._attempt, credentials, day = None, self._connection.credentials, request.day
        if self._privacy.sharing_mode != "aggregate" or self._market is None:
            raise AggregationRefusedError(
                "not-aggregating",
                'privacy.send_forecasts is not "aggregate", or no market is known',
            )
        # Forecasts of many days from the same data would let the provider average the noise away.
        calendar = self._market.calendar
        if day != (expected_day := calendar.get_delivery_day(self._connection.clock.now())):
            raise AggregationRefusedError("wrong-day", f"expected {expected_day}, got {day}")
        ledger, info = load_unmask_ledger(self._directory), credentials.federation_info
        scope = AggregationScope.from_calendar(info.federation, info.public, calendar, day)
        station_state.require_not_unmasked(ledger, scope.start, scope.end)
        async with self._publish_lock:
            forecasts = await self._forecaster.get_forecasts(calendar, day)
            await self._send_declaration(forecasts)
        if not forecasts:
            raise AggregationRefusedError("no-forecast", f"there is no forecast for {day} yet")
        contribution = await self._compute_contribution(day, forecasts)
        site_sizes = compute_site_sizes(self._forecaster.series_by_site, forecasts)
        weekly_kwh = compute_advertised_kwh(site_sizes, forecasts)
        attempt = station_state.advertise(
            ledger,
            credentials.signer,
            scope,
            add_weather_noise(contribution.total.cumulants, forecasts, SecureNoise()),
            weekly_kwh=weekly_kwh,
            prices_digest=contribution.planned.prices_digest if contribution.planned else b"",
        )
        self._attempt = attempt, contribution
        reply = AggregationKey(request_id=request.request_id, advertisement=attempt.advertisement)
        summary = (
            f"for its group on {day}: a fresh public key, {weekly_kwh:,.0f} kWh a week "
            "and a hash of the prices"
        )
        return reply.to_message(), summary

    def _mask(self, participants: ParticipantList) -> Reply:
        (attempt, contribution), self._attempt = self._attempt or (None, None), None
        ledger, vector = station_state.mask_contribution(
            load_unmask_ledger(self._directory),
            attempt,
            participants,
            min_list_size=self._privacy.min_group_size,
            noise_source=SecureNoise(),
        )
        if contribution:
            self._stage_submission(contribution)
        save_unmask_ledger(self._directory, ledger)
        peers = ", ".join(ledger.pending.peers if ledger.pending else ())
        summary = f"the noisy, masked forecast for {participants.day}, to be summed with {peers}"
        return vector.to_message(), summary

    def _unmask(self, request: UnmaskRequest) -> Reply:
        previous = load_unmask_ledger(self._directory)
        ledger, seed = station_state.reveal_seed(previous, request)
        participation = next(p for p in ledger.unmasked if p.list_digest == request.list_digest)
        if ledger is not previous:
            save_unmask_ledger(self._directory, ledger)
            log.info("forecast aggregated", day=str(request.day), peers=len(participation.peers))
        if self._is_before_freeze(participation.day):
            self._commit_submission(participation.day)
        peers = ", ".join(participation.peers)
        return (
            seed.to_message(),
            f"the seed that opens the sum for {participation.day} with {peers}",
        )

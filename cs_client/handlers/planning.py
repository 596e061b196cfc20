"""Plans the station's sites from its own forecasts and the prices that the provider relays.

Only a station that sends its forecasts sends anything from here. Otherwise even the presence of a
problem would reveal its demand, since the provider can choose the site file that causes it.
"""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Protocol

import numpy as np
import structlog
from numpy.typing import NDArray

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.planning.files import list_plan_warnings
from chargefed.planning.plan import Plan
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.network import MAX_RECORD_BYTES
from chargefed.protocol.plan_codec import encode_plan
from chargefed.protocol.planning_messages import (
    MAX_PLANNED_SITES,
    MAX_PROBLEMS,
    PlanningStatus,
    PriceRelay,
    SiteFileRelay,
)
from chargefed.protocol.service_pb2 import PLAN, PRICES, SITE_FILES
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.runtime.tasks import run_until_first_completed, wait_for_event
from cs_client.planning.live_plans import LivePlans, PlanningInputs
from cs_client.privacy.noise import SecureNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.storage.planning import (
    PlanningReport,
    load_relay,
    save_planning_report,
    save_relay,
    save_submitted_import,
)
from cs_client.transport.connection import ProviderConnection

POLL_INTERVAL_S = 5
MAX_REPORTED_WARNINGS = 200

log = structlog.get_logger()


class ForecastSource(Protocol):
    @property
    def series_by_site(self) -> Mapping[SiteId, DemandSeries]: ...

    def subscribe(self, callback: Callable[[], object]) -> None: ...

    async def get_forecasts(
        self, calendar: MarketCalendar, day: date
    ) -> Mapping[SiteId, DayForecast]: ...


@dataclass(frozen=True)
class PlannedImport:
    starts: NDArray[np.int64]
    import_kwh: Mapping[SiteId, NDArray[np.float64]]  # only of the sites that have a plan
    prices_digest: bytes


class StationPlanner(MessageHandler[ProviderConnection]):
    message_types = (PRICES, SITE_FILES)

    def __init__(
        self, connection: ProviderConnection, forecaster: ForecastSource, privacy: PrivacyPolicy
    ) -> None:
        self._connection, self._forecaster = connection, forecaster
        self._directory, self._sends_plans = connection.store.path, privacy.sends_forecasts
        self._prices = load_relay(self._directory, PriceRelay) or PriceRelay()
        self._site_files = load_relay(self._directory, SiteFileRelay) or SiteFileRelay()
        self._update_requested = asyncio.Event()
        self._report = PlanningReport()
        self._is_report_stored = False
        self._sent_plans: dict[tuple[date, SiteId], Plan] = {}
        self._sent_status: PlanningStatus | None = None
        # Only this executor's thread uses `_plans`.
        self._executor = ThreadPoolExecutor(1, "planning")
        bid_noise = None if privacy.sends_forecasts else SecureNoise()
        self._plans = LivePlans(self._directory, connection.credentials.station_id, bid_noise)
        forecaster.subscribe(self._update_requested.set)

    async def plan_for_bid(
        self, day: date, forecasts: Mapping[SiteId, DayForecast]
    ) -> PlannedImport:
        """Plan `forecasts`, which are for the market's `day`, against the latest known prices."""
        inputs, starts = self._get_inputs(), np.empty(0, np.int64)
        if forecasts:
            starts = next(iter(forecasts.values())).starts
        import_kwh = await self._run_in_executor(
            lambda: self._plans.compute_bid_import(forecasts, inputs)
        )
        log.debug("planned for the bid", day=str(day), sites=len(import_kwh))
        return PlannedImport(starts, import_kwh, inputs.prices.compute_digest())

    def record_submission(self, day: date, planned_import: PlannedImport) -> None:
        """Store the schedule that went into the bid. Any thread may call this.

        The next poll plans again, with the imbalance penalty for leaving that schedule.
        """
        try:
            save_submitted_import(
                self._directory, day, planned_import.starts, planned_import.import_kwh
            )
        except OSError as error:
            log.error("the submitted schedule was not stored", day=str(day), cause=str(error))

    def on_connect(self, connection: ProviderConnection) -> None:
        self._sent_plans, self._sent_status = {}, None
        self._update_requested.set()

    async def handle_message(self, connection: ProviderConnection, message: Message) -> None:
        previous: PriceRelay | SiteFileRelay
        relay: PriceRelay | SiteFileRelay
        if message.kind == PRICES:
            previous, self._prices = self._prices, PriceRelay.from_payload(message.payload)
            relay = self._prices
        else:
            previous, self._site_files = (
                self._site_files,
                SiteFileRelay.from_payload(message.payload),
            )
            relay = self._site_files
        if relay != previous:
            self._update_requested.set()
            try:
                await asyncio.to_thread(save_relay, self._directory, relay)
            except OSError as error:
                log.error("relayed planning inputs were not stored", cause=str(error))

    async def run(self) -> None:
        clock = self._connection.clock
        while True:
            next_poll_at = clock.now() + POLL_INTERVAL_S
            try:
                await self.update_plans()
            except (ChargefedError, OSError) as error:
                log.error("cannot update the plans; the last ones stand", cause=str(error))
            await run_until_first_completed(
                wait_for_event(self._update_requested, POLL_INTERVAL_S),
                clock.sleep_until(max(next_poll_at, clock.now() + 1)),
            )

    async def update_plans(self) -> None:
        """Bring the plans of today and tomorrow, the status and the provider's copy up to date."""
        inputs = self._get_inputs()
        if (series := next(iter(inputs.series_by_site.values()), None)) is None:
            return
        calendar = MarketCalendar(series.timezone, series.resolution_minutes)
        today = calendar.get_day(inputs.now)
        days = [today, today + timedelta(days=1)]
        has_work = await self._run_in_executor(
            lambda: self._plans.has_work(days, inputs.site_files)
        )
        forecasts = {
            day: await self._forecaster.get_forecasts(calendar, day) if has_work else {}
            for day in days
        }
        plans_by_day, problems = await self._run_in_executor(
            lambda: self._plans.update_plans(forecasts, inputs)
        )
        await self._store_report(plans_by_day, problems)
        if self._sends_plans:
            await self._send_plans(plans_by_day, problems, len(inputs.series_by_site))

    async def _store_report(
        self, plans_by_day: Mapping[date, list[Plan]], problems: list[str]
    ) -> None:
        warnings = [
            f"{plan.site_id}, {day}: {warning}"
            for day, plans in plans_by_day.items()
            for plan in plans
            for warning in list_plan_warnings(plan)
        ]
        report = PlanningReport(
            site_count_by_day={day: len(plans) for day, plans in plans_by_day.items() if plans},
            problems=tuple(problems[:MAX_REPORTED_WARNINGS]),
            warnings=tuple(warnings[:MAX_REPORTED_WARNINGS]),
        )
        if report == self._report and self._is_report_stored:
            return
        logged = {*self._report.problems, *self._report.warnings}
        for problem in (*report.problems, *report.warnings):
            if problem not in logged:
                log.warning("planning", problem=problem)
        for day, site_count in report.site_count_by_day.items():
            if self._report.site_count_by_day.get(day) != site_count:
                log.info("plan written", day=str(day), sites=site_count)
        await asyncio.to_thread(save_planning_report, self._directory, report)
        self._report, self._is_report_stored = report, True

    async def _send_plans(
        self, plans_by_day: Mapping[date, list[Plan]], problems: list[str], site_count: int
    ) -> None:
        """Send the changed plans, and then the status with which the provider commits them."""
        # A new session replaces `_sent_plans`, so that everything is sent again.
        sent_plans, has_sent = self._sent_plans, False
        for key in [key for key in sent_plans if key[0] not in plans_by_day]:
            del sent_plans[key]
        plans_by_day = {day: plans[:MAX_PLANNED_SITES] for day, plans in plans_by_day.items()}
        for day, plans in plans_by_day.items():
            for plan in plans:
                if sent_plans.get((day, plan.site_id)) is plan:
                    continue
                message = Message(PLAN, encode_plan(plan))
                if len(message.payload) > MAX_RECORD_BYTES:
                    log.warning("a plan is too large to send", site=plan.site_id, day=str(day))
                elif not await self._connection.send_message(message, f"a site's plan for {day}"):
                    return
                sent_plans[day, plan.site_id], has_sent = plan, True
        status = PlanningStatus(
            site_ids_by_day={
                day: [p.site_id for p in plans] for day, plans in plans_by_day.items()
            },
            has_several_sites=site_count > 1,
            problems=tuple(problems[:MAX_PROBLEMS]),
        )
        summary = "the names of the planned sites, and problems with their inputs"
        if has_sent or status != self._sent_status:
            is_sent = await self._connection.send_message(status.to_message(), summary)
            if is_sent and sent_plans is self._sent_plans:
                self._sent_status = status

    def _get_inputs(self) -> PlanningInputs:
        now = self._connection.clock.now()
        return PlanningInputs(self._forecaster.series_by_site, self._prices, self._site_files, now)

    async def _run_in_executor[Result](self, function: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function)

"""Run the intrusion detector in a station. Imported only if a traffic log is configured."""

import asyncio
from datetime import tzinfo
from pathlib import Path

import structlog

from chargefed.protocol.guard_messages import LogProblem, Notice, Report
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import GUARD_NOTICE, GUARD_REPORT
from chargefed.runtime.errors import ChargefedError, InputError, PeerError
from chargefed.runtime.tasks import wait_for_event
from cs_client.guard.detection.alerts import append_alerts
from cs_client.guard.detector import DetectorSettings, IntrusionDetector
from cs_client.guard.flows import Flows
from cs_client.guard.parsers.feed import FlowReader
from cs_client.guard.parsers.reading import format_unparseable_error
from cs_client.guard.storage import GuardStore
from cs_client.transport.connection import ProviderConnection

POLL_INTERVAL_S = 0.5
SAVE_INTERVAL_S = 30
REPORT_INTERVAL_S = 2
COUNT_REPORT_INTERVAL_S = 60  # if only the flow counts and times of open cases have changed
WARNING_INTERVAL_S = 600
ERROR_DELAY_S = 5

log = structlog.get_logger()


class GuardHandler(MessageHandler[ProviderConnection]):
    """Only one thread at a time accesses the detector. `run` logs errors and continues."""

    message_types = (GUARD_NOTICE,)

    def __init__(
        self,
        connection: ProviderConnection,
        traffic_path: Path,
        zone: tzinfo,
        learning_hours: float,
    ) -> None:
        credentials = connection.credentials
        self._connection, self._clock = connection, connection.clock
        self._store = GuardStore(connection.store.path)
        self._detector = IntrusionDetector(
            self._store,
            credentials.signer,
            credentials.federation_info.public,
            DetectorSettings(learning_period_s=learning_hours * 3600),
        )
        state = self._detector.state
        self._reader = FlowReader(traffic_path, state.position, zone, state.checkpoint)
        self._problem: LogProblem | None = None
        self._wakeup_event = asyncio.Event()
        self._pending_notice: Notice | None = None
        self._last_sent: Report | None = None
        self._sent_at = self._saved_at = 0.0
        self._has_unsaved_state = False
        self._warned_at: dict[str, float] = {}

    def on_connect(self, connection: ProviderConnection) -> None:
        self._last_sent, self._sent_at = None, 0.0
        self._wakeup_event.set()

    async def handle_message(self, connection: ProviderConnection, message: Message) -> None:
        try:
            self._pending_notice = Notice.from_bytes(message.payload)
        except PeerError as error:
            # Raising would end the session, which training and forecasts also use.
            self._log_warning("notice", str(error))
        self._wakeup_event.set()

    async def run(self) -> None:
        while True:
            notice, self._pending_notice = self._pending_notice, None
            try:
                has_advanced, report = await asyncio.to_thread(
                    self._run_step, notice, self._clock.now()
                )
                await self._send_report(report)
            except (ChargefedError, OSError) as error:
                self._log_warning("error", str(error))
                has_advanced = False
            except Exception:
                # The traffic log is untrusted input, and must not be able to stop the station.
                log.exception("the guard skipped a step")
                await asyncio.sleep(ERROR_DELAY_S)
                has_advanced = False
            if not has_advanced:
                await wait_for_event(self._wakeup_event, POLL_INTERVAL_S)

    def _run_step(self, notice: Notice | None, now: float) -> tuple[bool, Report]:
        """Process one log chunk. Return whether the log position advanced, and the report."""
        detector, follower = self._detector, self._reader.follower
        was_learning = detector.model is None
        for offer_error in detector.apply_notice(notice, now) if notice else ():
            self._log_warning("offer", str(offer_error))
        append_alerts(self._store.alerts_path, detector.run_due_tasks(now))
        start_position, flows = follower.position, self._read_flows(now)
        events = detector.process_flows(flows, now) if flows else []
        append_alerts(self._store.alerts_path, events)
        if events:
            log.warning("guard alerts", count=len(events), file=str(self._store.alerts_path))
        if was_learning and detector.model:
            log.info("the guard knows this site's traffic", log=detector.model.schema)

        has_advanced = follower.position != start_position
        self._has_unsaved_state |= has_advanced or bool(flows)
        is_save_due = self._has_unsaved_state and abs(now - self._saved_at) > SAVE_INTERVAL_S
        if events or notice or is_save_due:
            # Stored together, so that a restart neither loses nor repeats a message.
            detector.state.position = follower.position
            detector.state.checkpoint = self._reader.create_checkpoint()
            detector.save_state()
            self._saved_at, self._has_unsaved_state = now, False
        return has_advanced, detector.build_report(self._problem)

    def _read_flows(self, now: float) -> Flows | None:
        """Read one log chunk, and update the problem that is reported to the provider."""
        path = self._reader.follower.path
        try:
            flows = self._reader.read_flows(self._detector.known_schemas, now)
        except (InputError, OSError) as error:
            self._problem = "unrecognised" if isinstance(error, InputError) else "unreadable"
            self._log_warning("log", str(error))
            return None
        if flows is None and not path.exists():
            self._problem = "missing"
            self._log_warning("missing", f"{path} does not exist")
        elif flows is None:
            self._problem = None if self._problem in ("missing", "unreadable") else self._problem
        elif flows.is_unparseable:
            self._problem = "unparseable"
            self._log_warning("log", format_unparseable_error(path, flows))
        else:
            self._problem = None
            if flows.notes:
                self._log_warning("lines", "; ".join(flows.notes))
        return flows

    async def _send_report(self, report: Report) -> None:
        if report == self._last_sent:
            return
        interval_s = REPORT_INTERVAL_S
        if self._last_sent and _clear_flow_counts(report) == _clear_flow_counts(self._last_sent):
            interval_s = COUNT_REPORT_INTERVAL_S
        if abs(self._clock.now() - self._sent_at) < interval_s:
            return
        features = sorted({name for case in report.cases for name in case.unusual_features})
        summary = (
            f"{len(report.cases)} guard cases (on {', '.join(features) or 'no features'}), "
            f"{len(report.offer.signatures) if report.offer else 0} signatures, "
            f"audits of {len(report.peer_audits)} neighbours"
        )
        if await self._connection.send_message(Message(GUARD_REPORT, report.to_bytes()), summary):
            self._last_sent, self._sent_at = report, self._clock.now()
            self._has_unsaved_state = True

    def _log_warning(self, topic: str, problem: str) -> None:
        """Log `problem`, unless `topic` was logged within WARNING_INTERVAL_S."""
        now = self._clock.now()
        if abs(now - self._warned_at.get(topic, 0)) > WARNING_INTERVAL_S:
            self._warned_at[topic] = now
            log.warning("guard", problem=problem)


def _clear_flow_counts(report: Report) -> Report:
    cases = tuple(
        case.model_copy(update={"flow_count": 0, "last_seen_at": None}) for case in report.cases
    )
    return report.model_copy(update={"cases": cases})

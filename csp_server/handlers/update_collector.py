"""Distribution of a round's tasks, and collection of the updates under a quorum and a timeout."""

from dataclasses import dataclass, field

import structlog

from chargefed.forecasting.round_types import Update, Weights
from chargefed.protocol import codec
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.rounds_pb2 import Decline
from chargefed.protocol.service_pb2 import DECLINE, TASK, UPDATE
from chargefed.runtime.errors import PeerError
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.quorum import QuorumRequest
from chargefed.runtime.tasks import iterate_in_batches
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.federation.round import build_task

log = structlog.get_logger()


@dataclass(frozen=True)
class RoundResponses:
    updates: dict[StationId, Update]
    decline_reasons: dict[StationId, str]


@dataclass(frozen=True)
class _OpenRound:
    number: int
    model_version: int  # of the published model when the round opened
    request: QuorumRequest[StationId, Update | Decline]
    # Keyed by `id(weights)`, so each cluster's task is encoded once. The value keeps the id valid.
    encoded_tasks: dict[int, tuple[Weights, Message]] = field(default_factory=dict)


class UpdateCollector(MessageHandler[StationConnection]):
    message_types = (UPDATE, DECLINE)

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._open_round: _OpenRound | None = None
        self._task_model_versions: dict[StationId, int] = {}  # when each last task was sent

    async def collect_updates(self) -> RoundResponses | None:
        """Request the next round from all connected stations. Return None without a quorum."""
        schedule, round_number = (
            self._context.settings.schedule,
            self._context.store.state.round + 1,
        )
        request = QuorumRequest[StationId, Update | Decline](
            timeout_s=schedule.deadline_s, quorum=schedule.quorum, grace_s=schedule.grace_s
        )
        model_version = self._context.store.state.published.version
        self._open_round = _OpenRound(round_number, model_version, request)
        try:
            async for connection in iterate_in_batches(self._context.connections.values()):
                self._send_task(connection)
            has_quorum = await request.wait()
        finally:
            self._open_round = None
        if not has_quorum:
            log.warning(
                "too few stations answered; the round will be tried again",
                round=round_number,
                asked=len(request.recipients),
                answered=len(request.responses),
            )
            return None
        responses = RoundResponses({}, {})
        for station_id, result in request.responses.items():
            if isinstance(result, Update):
                responses.updates[station_id] = result
            else:
                responses.decline_reasons[station_id] = result.reason
        return responses

    def on_connect(self, connection: StationConnection) -> None:
        self._send_task(connection)

    def on_disconnect(self, connection: StationConnection) -> None:
        if self._open_round:
            self._open_round.request.record_disconnect(connection.station_id)

    async def handle_message(self, connection: StationConnection, message: Message) -> None:
        if connection.pending_round is None:
            raise PeerError(f"unsolicited update for round {message.round}: no task is pending")
        open_round, station_id = self._open_round, connection.station_id
        is_current = self._has_current_task(connection)
        round_number, connection.pending_round = connection.pending_round, None
        if open_round is None or not is_current:
            log.info(
                "an update came after its round had closed", station=station_id, round=round_number
            )
            self._send_task(connection)
            return
        result: Update | Decline
        if message.kind == UPDATE:
            result = codec.decode_update(message.payload, station_id, message.round)
        else:
            reason = codec.parse_protobuf(Decline, message.payload).reason
            result = Decline(reason=codec.sanitize_text(reason))
        open_round.request.record_response(station_id, result)

    def _send_task(self, connection: StationConnection) -> None:
        """Send the open round's task, unless the station has yet to answer an earlier one."""
        open_round, store, station_id = self._open_round, self._context.store, connection.station_id
        if open_round is None or not store.state.training or store.is_dequeued(station_id):
            return
        if connection.close_reason or station_id in open_round.request.responses:
            return
        if connection.pending_round is None:
            task = build_task(store.state, station_id, self._context.settings.federation)
            if id(task.weights) not in open_round.encoded_tasks:
                message = Message(TASK, codec.encode_task(task), task.round)
                open_round.encoded_tasks[id(task.weights)] = task.weights, message
            connection.send(open_round.encoded_tasks[id(task.weights)][1])
            connection.pending_round = open_round.number
            self._task_model_versions[station_id] = store.state.published.version
        if self._has_current_task(connection):
            open_round.request.add_recipient(station_id, is_slow=connection.is_slow)

    def _has_current_task(self, connection: StationConnection) -> bool:
        """Return whether the station's pending task belongs to the open round.

        A round that is repeated after a rollback has the same number but a higher model version.
        """
        return (
            (open_round := self._open_round) is not None
            and connection.pending_round == open_round.number
            and self._task_model_versions[connection.station_id] >= open_round.model_version
        )

"""Publication of each connected station's trust status, model and reward statement."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from chargefed.protocol import codec
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.rounds_pb2 import Standing
from chargefed.protocol.service_pb2 import MODEL, STANDING, STATEMENT, SYNC
from chargefed.runtime.batching import BatchWorker
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.quorum import QuorumRequest
from chargefed.runtime.tasks import iterate_in_batches
from chargefed.security.statement import Awards, sign_statement
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.federation.round import get_published_model
from csp_server.federation.state import Member
from csp_server.storage import ledger
from csp_server.storage.ledger_statements import build_statements

STATION_BATCH_SIZE = 64
BATCH_INTERVAL_S = 0.25


@dataclass
class _LastSent:
    trust_status: tuple[float, bool, str] | None = None
    model_version: int | None = None
    statement_version: tuple[int, int] = (0, 0)  # the last settled campaign, and redemption count


class ResultPublisher(MessageHandler[StationConnection]):
    message_types = (SYNC,)

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._worker = BatchWorker(
            self._publish_results, max_batch_size=STATION_BATCH_SIZE, interval_s=BATCH_INTERVAL_S
        )
        self._last_sent: dict[StationConnection, _LastSent] = {}
        self._encoded_version: int | None = None
        self._encoded_models: dict[int, Message] = {}  # by cluster
        self._redemption_counts: Mapping[StationId, int] = {}
        self._counted_revision: int | None = None
        self._unacknowledged: set[StationConnection] = set()
        self._sync_request: QuorumRequest[StationConnection, None] | None = None

    def on_connect(self, connection: StationConnection) -> None:
        self._last_sent[connection] = _LastSent()
        self._send_status_and_model(connection)  # Not batched: the model must precede any task.
        self._worker.submit(connection, key=connection)

    def on_disconnect(self, connection: StationConnection) -> None:
        del self._last_sent[connection]
        self._acknowledge_sync(connection)

    def on_state_change(self) -> None:
        for connection in self._last_sent:
            self._worker.submit(connection, key=connection)

    async def handle_message(self, connection: StationConnection, message: Message) -> None:
        self._acknowledge_sync(connection)

    async def run(self) -> None:
        await self._worker.run()

    async def wait_until_delivered(self) -> None:
        """Wait until the stations have stored a campaign's results and sent their forecasts.

        Stations without a pending task get `schedule.deadline_s`. The others acknowledge only
        after their update, and get a further `schedule.grace_s`.
        """
        await self._worker.flush()
        schedule, self._unacknowledged = self._context.settings.schedule, set(self._last_sent)
        idle = {connection for connection in self._last_sent if connection.pending_round is None}
        async for connection in iterate_in_batches(self._unacknowledged):
            connection.send(Message(SYNC))
        await self._wait_for_acknowledgements(idle & self._unacknowledged, schedule.deadline_s)
        await self._wait_for_acknowledgements(self._unacknowledged, schedule.grace_s)

    async def _wait_for_acknowledgements(
        self, connections: set[StationConnection], timeout_s: float
    ) -> None:
        if connections:
            self._sync_request = QuorumRequest(timeout_s=timeout_s, quorum=1)
            for connection in connections:
                self._sync_request.add_recipient(connection)
            await self._sync_request.wait()
            self._sync_request = None

    def _acknowledge_sync(self, connection: StationConnection) -> None:
        self._unacknowledged.discard(connection)
        if self._sync_request and connection in self._sync_request.pending:
            self._sync_request.record_response(connection, None)

    def _send_status_and_model(self, connection: StationConnection) -> None:
        state, last_sent = self._context.store.state, self._last_sent[connection]
        member = state.members.get(connection.station_id) or Member()
        trust = round(member.trust, 3)
        if (trust_status := (trust, member.dequeued, member.reason)) != last_sent.trust_status:
            last_sent.trust_status = trust_status
            content = Standing(trust=trust, dequeued=member.dequeued, reason=member.reason)
            connection.send(Message(STANDING, content.SerializeToString(), state.round))
        if (version := state.published.version) != last_sent.model_version:
            last_sent.model_version = version
            if version != self._encoded_version:
                self._encoded_version, self._encoded_models = version, {}
            if member.cluster not in self._encoded_models:
                weights = get_published_model(state, connection.station_id)
                payload = codec.encode_model(version, weights)
                self._encoded_models[member.cluster] = Message(MODEL, payload)
            connection.send(self._encoded_models[member.cluster])

    async def _publish_results(self, batch: list[StationConnection]) -> None:
        store, outdated = self._context.store, {}
        if (revision := store.revision) != self._counted_revision:
            self._redemption_counts = await store.read(ledger.count_redemptions)
            self._counted_revision = revision
        settled_campaign = store.state.campaign - store.state.training
        for connection in batch:
            if last_sent := self._last_sent.get(connection):
                self._send_status_and_model(connection)
                version = settled_campaign, self._redemption_counts.get(connection.station_id, 0)
                if last_sent.statement_version != version:
                    outdated[connection] = version
        if outdated:
            await self._send_statements(outdated)

    async def _send_statements(self, versions: dict[StationConnection, tuple[int, int]]) -> None:
        station_ids = [connection.station_id for connection in versions]
        federation = self._context.provider.secrets.federation
        statements = await self._context.store.read(
            lambda db: build_statements(db, federation, station_ids)
        )
        messages = await asyncio.to_thread(
            lambda: [self._sign_statement(statements[station_id]) for station_id in station_ids]
        )
        for (connection, version), message in zip(versions.items(), messages, strict=True):
            if last_sent := self._last_sent.get(connection):
                last_sent.statement_version = version
                connection.send(message)

    def _sign_statement(self, content: Awards) -> Message:
        statement = sign_statement(self._context.provider.signer, content)
        return Message(STATEMENT, statement.SerializeToString())

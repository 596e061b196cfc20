"""The provider's I/O around the secure aggregation state machine."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import structlog
from sqlalchemy import Connection

from chargefed.protocol import service_pb2 as pb
from chargefed.protocol.aggregation_messages import (
    AggregationKey,
    AggregationRefusal,
    MaskedVector,
    MaskSeed,
)
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.runtime.batching import BatchWorker
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.quorum import QuorumRequest
from chargefed.secure_aggregation.participants import AggregationScope
from chargefed.secure_aggregation.provider_state import (
    Absence,
    Advertising,
    Candidate,
    GroupState,
    GroupSum,
    MaskedSum,
    Masking,
    Reply,
    close_phase,
    start_attempt,
    unmask_sum,
)
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.storage import aggregates, declarations

PHASE_TIMEOUT_S = 30
BATCH_INTERVAL_S = 0.05

_REPLY_TYPES: dict[int, type[Reply]] = {
    pb.AGGREGATION_KEY: AggregationKey,
    pb.MASKED_VECTOR: MaskedVector,
    pb.AGGREGATION_REFUSAL: AggregationRefusal,
}

log = structlog.get_logger()


@dataclass(frozen=True)
class _OpenPhase:
    request_id: int | None  # None while the seeds are requested
    quorum: QuorumRequest[StationId, Reply | None]


@dataclass(frozen=True)
class _Unmasking:
    masked: MaskedSum
    seeds: dict[StationId, bytes] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class _Write:
    """Rows for the next transaction. `done` is set after its commit."""

    absences: Mapping[StationId, Absence]
    item: MaskedSum | GroupSum | None
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Aggregator(MessageHandler[StationConnection]):
    """Aggregates groups for one delivery day at a time. Call `open_day` first."""

    message_types = (*_REPLY_TYPES, pb.MASK_SEED)

    _scope: AggregationScope
    _timezone: str

    def __init__(self, context: ServerContext) -> None:
        self.listed_ids: set[StationId] = set()  # the members of the day's stored sums
        self._context = context
        self._phases: dict[StationId, _OpenPhase] = {}
        self._unmaskings: dict[StationId, _Unmasking] = {}  # whose seed is outstanding
        self._worker = BatchWorker(self._write_rows, interval_s=BATCH_INTERVAL_S)

    async def open_day(self, scope: AggregationScope, timezone: str) -> None:
        """Load the day's sums, and request the seeds that an earlier process did not get."""
        store, day = self._context.store, scope.day
        await self._worker.flush()
        self._scope, self._timezone, self._unmaskings = scope, timezone, {}
        self.listed_ids = await store.read(partial(aggregates.list_listed_stations, day=day))
        for masked in await store.read(partial(aggregates.load_masked_sums, day=day)):
            self._unmaskings |= dict.fromkeys(masked.weekly_kwh, _Unmasking(masked))
        for connection in self._context.connections.values():
            self.on_connect(connection)

    def on_connect(self, connection: StationConnection) -> None:
        if unmasking := self._unmaskings.get(connection.station_id):
            connection.send(unmasking.masked.request.to_message())

    def on_disconnect(self, connection: StationConnection) -> None:
        # This also discards a reply: a new attempt is cheaper than a list that cannot be unmasked.
        if phase := self._phases.get(connection.station_id):
            phase.quorum.record_response(connection.station_id, None)

    async def handle_message(self, connection: StationConnection, message: Message) -> None:
        station_id, request_id, reply = connection.station_id, None, None
        if message.kind == pb.MASK_SEED:
            if not self._record_seed(station_id, MaskSeed.from_payload(message.payload)):
                return
        else:
            reply = _REPLY_TYPES[message.kind].from_payload(message.payload)
            request_id = reply.request_id
        phase = self._phases.get(station_id)
        if phase and phase.request_id == request_id and station_id in phase.quorum.pending:
            phase.quorum.record_response(station_id, reply)

    async def run(self) -> None:
        await self._worker.run()

    async def flush(self) -> None:
        await self._worker.flush()

    async def aggregate_group(
        self,
        candidates: Mapping[StationId, Candidate],
        offline_ids: Sequence[StationId],
        attempt_count: int,
    ) -> int:
        """Run attempts until a list is summed or none is left. Return the new `attempt_count`."""
        day = self._scope.day
        absences: dict[StationId, Absence] = dict.fromkeys(offline_ids, "offline")
        state: GroupState = start_attempt(self._scope, candidates, attempt_count, absences)
        while isinstance(state, Advertising | Masking):
            attempt_count = state.attempt_count
            replies = await self._send_request(
                list(state.members), state.request.to_message(), state.request.request_id
            )
            state = close_phase(state, replies)
        if state.absences:
            log.info("stations left out of a sum", day=str(day), causes=dict(state.absences))
        if not isinstance(state, MaskedSum):
            self._worker.submit(_Write(state.absences, None))
            return attempt_count

        # Until the seeds arrive, each member is absent because of another.
        write = _Write({**state.absences, **dict.fromkeys(state.weekly_kwh, "group-failed")}, state)
        self.listed_ids.update(state.weekly_kwh)
        self._worker.submit(write)
        await write.done.wait()
        self._unmaskings |= dict.fromkeys(state.weekly_kwh, _Unmasking(state))
        await self._send_request(list(state.weekly_kwh), state.request.to_message(), None)
        if silent_ids := [key for key in state.weekly_kwh if key in self._unmaskings]:
            log.warning("a sum waits for seeds", day=str(day), stations=silent_ids)
            self._worker.submit(_Write(dict.fromkeys(silent_ids, "no-reply"), None))
        return attempt_count

    async def _send_request(
        self, station_ids: Sequence[StationId], message: Message, request_id: int | None
    ) -> Mapping[StationId, Reply | None]:
        """Wait until each station has answered or disconnected, or for PHASE_TIMEOUT_S."""
        phase = _OpenPhase(request_id, QuorumRequest(timeout_s=PHASE_TIMEOUT_S, quorum=1))
        for station_id in station_ids:
            phase.quorum.add_recipient(station_id)
            self._phases[station_id] = phase
            if connection := self._context.connections.get(station_id):
                connection.send(message)
            else:
                phase.quorum.record_response(station_id, None)
        try:
            await phase.quorum.wait()
        finally:
            for station_id in station_ids:
                del self._phases[station_id]
        return phase.quorum.responses

    def _record_seed(self, station_id: StationId, message: MaskSeed) -> bool:
        """Return whether the seed was outstanding. The last one completes its sum."""
        unmasking = self._unmaskings.get(station_id)
        if unmasking is None or unmasking.masked.list_digest != message.list_digest:
            return False
        del self._unmaskings[station_id]
        unmasking.seeds[station_id] = message.seed
        if len(unmasking.seeds) == len(unmasking.masked.weekly_kwh):
            group_sum = unmask_sum(unmasking.masked, unmasking.seeds, self._timezone)
            self._worker.submit(_Write({}, group_sum))
        return True

    async def _write_rows(self, writes: list[_Write]) -> None:
        day, timezone, now = self._scope.day, self._timezone, int(self._context.clock.now())
        masked_sums = [write.item for write in writes if isinstance(write.item, MaskedSum)]
        group_sums = [write.item for write in writes if isinstance(write.item, GroupSum)]
        absences = {key: cause for write in writes for key, cause in write.absences.items()}

        def write_batch(db: Connection) -> None:
            aggregates.add_masked_sums(db, masked_sums, timezone)
            aggregates.add_group_sums(db, group_sums, now)
            declarations.set_absences(db, day, absences)

        await self._context.store.write(write_batch)
        for write in writes:
            write.done.set()
        if group_sums:
            station_count = sum(len(item.weekly_kwh) for item in group_sums)
            log.info("sums stored", day=str(day), sums=len(group_sums), stations=station_count)

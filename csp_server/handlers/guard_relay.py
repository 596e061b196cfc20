"""Storage of the guards' reports, and distribution of decisions and signatures to the guards."""

import asyncio
import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import TTLCache
from sqlalchemy import Connection

from chargefed.protocol.guard_messages import MAX_NEIGHBOURS, Notice, Report
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import GUARD_NOTICE, GUARD_REPORT
from chargefed.runtime.batching import BatchWorker
from chargefed.runtime.errors import PeerError
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.tasks import iterate_in_batches, run_until_first_completed, wait_for_event
from chargefed.security.guard_offers import verify_offer
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.storage import guard

BATCH_INTERVAL_S = 0.5
REPORT_BATCH_SIZE = 32
MIN_OFFER_INTERVAL_S = 60  # between two relayed changes of one station's offer


def select_neighbours(station_id: StationId, ring: Sequence[StationId]) -> list[StationId]:
    """Return up to MAX_NEIGHBOURS successors of `station_id` in the sorted, circular `ring`."""
    start_index = bisect.bisect(ring, station_id)
    offsets = range(min(len(ring), MAX_NEIGHBOURS))
    successors = [ring[(start_index + offset) % len(ring)] for offset in offsets]
    return [successor for successor in successors if successor != station_id]


class _SerializedOffer(NamedTuple):
    """Serialized once for all notices. Parsed, a large fleet's offers are a million objects."""

    identity: bytes
    json: str


def _serialize_offer(report: Report) -> _SerializedOffer | None:
    offer = report.offer
    return _SerializedOffer(offer.identity, offer.model_dump_json()) if offer else None


class GuardRelay(MessageHandler[StationConnection]):
    """A connection receives notices only after it has sent a report."""

    message_types = (GUARD_REPORT,)

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._report_worker = BatchWorker(
            self._store_reports, max_batch_size=REPORT_BATCH_SIZE, interval_s=BATCH_INTERVAL_S
        )
        self._last_notice_parts: dict[StationConnection, object] = {}
        self._stored_offers: dict[StationId, _SerializedOffer | None] = {}
        self._relayed_offers: dict[StationId, _SerializedOffer | None] = {}
        self._recently_relayed: TTLCache[StationId, None] = TTLCache(math.inf, MIN_OFFER_INTERVAL_S)
        self._endorsed_json: list[str] = []
        self._first_report_event = asyncio.Event()
        self._wakeup_event = asyncio.Event()

    async def handle_message(self, connection: StationConnection, message: Message) -> None:
        report = Report.from_bytes(message.payload)
        if report.offer and report.offer.identity != connection.identity.encoded:
            raise PeerError("a station may offer only signatures that it has signed itself")
        # The queue holds the payload, which needs a fraction of the parsed report's memory.
        station_id = connection.station_id
        self._report_worker.submit((station_id, message.payload), key=station_id)
        self._last_notice_parts.setdefault(connection, None)
        self._first_report_event.set()

    def on_disconnect(self, connection: StationConnection) -> None:
        self._last_notice_parts.pop(connection, None)

    def on_state_change(self) -> None:
        if self._last_notice_parts:
            self._wakeup_event.set()

    async def run(self) -> None:
        await self._first_report_event.wait()
        self._stored_offers = await self._context.store.read(
            lambda db: {
                station_id: _serialize_offer(report)
                for station_id, report in guard.iterate_reports(db)
            }
        )
        await run_until_first_completed(self._report_worker.run(), self._distribute_notices())

    async def _store_reports(self, batch: list[tuple[StationId, bytes]]) -> None:
        verified = await asyncio.to_thread(
            lambda: {
                station_id: self._verify_report(station_id, data) for station_id, data in batch
            }
        )
        reports = {station_id: report for station_id, (report, _) in verified.items()}
        now = int(self._context.clock.now())
        await self._context.store.write(lambda db: guard.add_reports(db, reports, now))
        self._stored_offers |= {station_id: offer for station_id, (_, offer) in verified.items()}
        self._wakeup_event.set()

    def _verify_report(
        self, station_id: StationId, payload: bytes
    ) -> tuple[Report, _SerializedOffer | None]:
        """Parse `payload`, and remove its offer if that has changed and fails verification."""
        report, secrets = Report.from_bytes(payload), self._context.provider.secrets
        offer = _serialize_offer(report)
        if report.offer and offer != self._stored_offers.get(station_id):
            now = self._context.clock.now()
            try:
                verify_offer(report.offer, secrets.public, secrets.federation, now)
            except PeerError:
                return report.model_copy(update={"offer": None}), None
        return report, offer

    async def _distribute_notices(self) -> None:
        has_deferred_offers = False
        while True:
            timeout_s = MIN_OFFER_INTERVAL_S if has_deferred_offers else None
            await wait_for_event(self._wakeup_event, timeout_s)
            has_deferred_offers = self._update_relayed_offers()
            await self._send_notices()
            await asyncio.sleep(BATCH_INTERVAL_S)

    def _update_relayed_offers(self) -> bool:
        """Apply changed offers, and return whether MIN_OFFER_INTERVAL_S has deferred any."""
        has_deferred_offers = False
        for station_id, offer in self._stored_offers.items():
            if offer == self._relayed_offers.get(station_id):
                continue
            if station_id in self._recently_relayed:
                has_deferred_offers = True
            else:
                self._relayed_offers[station_id], self._recently_relayed[station_id] = offer, None
        return has_deferred_offers

    async def _send_notices(self) -> None:
        """Send a notice to each connection whose notice differs from the last one it was sent."""

        def load_reviews(
            db: Connection,
        ) -> tuple[list[str], guard.Decisions, guard.MuteRequests, tuple[str, ...]]:
            entries = guard.list_endorsed_signatures(db).values()
            return (
                [e.signature.model_dump_json() for e in entries],
                guard.list_decisions(db),
                guard.list_mute_requests(db),
                guard.list_withdrawn_attacks(db),
            )

        endorsed_json, decisions, mutes, withdrawn = await self._context.store.read(load_reviews)
        # An unchanged list keeps its identity, so comparing it per connection takes constant time.
        if endorsed_json != self._endorsed_json:
            self._endorsed_json = endorsed_json
        offer_json = {
            station_id: offer.json
            for station_id, offer in self._relayed_offers.items()
            if offer and self._has_enrolled_author(station_id, offer)
        }
        ring = sorted(offer_json)
        async for connection in iterate_in_batches(self._last_notice_parts):
            station_id = connection.station_id
            offers = [offer_json[neighbour] for neighbour in select_neighbours(station_id, ring)]
            fields = {
                "decisions": decisions.get(station_id, {}),
                "mutes": mutes.get(station_id, {}),
                "withdrawn": withdrawn,
            }
            parts = self._endorsed_json, offers, fields
            # The connection may have closed since the iteration began.
            if parts != self._last_notice_parts.get(connection, parts):
                self._last_notice_parts[connection] = parts
                payload = Notice.encode_parts(self._endorsed_json, offers, **fields)
                connection.send(Message(GUARD_NOTICE, payload))
                await asyncio.sleep(0)

    def _has_enrolled_author(self, station_id: StationId, offer: _SerializedOffer) -> bool:
        registration = self._context.store.registrations.get(station_id)
        return (
            registration is not None
            and not registration.revoked
            and registration.identity == offer.identity
        )

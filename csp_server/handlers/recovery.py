"""Distribution of signed revocations, and recovery of lost data from what stations present.

Invariant: a station's evidence is stored before its session starts. So a statement or a list that
the provider sends always includes the one that it replaces at the station.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import structlog
from cachetools import LRUCache
from sqlalchemy import Connection

from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.recovery import decompress_statement
from chargefed.protocol.service_pb2 import REVOCATIONS, Evidence, Revocations
from chargefed.runtime.batching import BatchWorker
from chargefed.runtime.errors import PeerError
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.tasks import run_until_first_completed, wait_for_event
from chargefed.security.revocations import (
    RevocationSet,
    find_new_revocations,
    sign_revocations,
    verify_revocations,
)
from chargefed.security.statement import Awards, verify_statement
from csp_server.admin.recovery import RECOVERY_ACTOR, recover_revocations, recover_statement
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.storage import recovery, revocations
from csp_server.storage.audit import AuditEvent
from csp_server.storage.database import INCREMENT_REVISION
from csp_server.storage.ledger_statements import build_statements

# Without all stations, the recovery ends this long after the provider has started to serve.
MAJORITY_WAIT_S = 100  # exceeds the time in which a station detects that its provider is gone
MINORITY_WAIT_S = 600
MIN_MINORITY_SIZE = 2  # A single station could be the revoked one.
MAX_BATCH_SIZE = 128
POLL_INTERVAL_S = 1

log = structlog.get_logger()


@dataclass(frozen=True)
class _Presentation:
    connection: StationConnection
    evidence: Evidence
    stored_event: asyncio.Event = field(default_factory=asyncio.Event)


def is_recovery_complete(presented_count: int, awaited_count: int, elapsed_s: float) -> bool:
    if not awaited_count:
        return True
    if presented_count < MIN_MINORITY_SIZE:
        return False
    return elapsed_s >= (MAJORITY_WAIT_S if presented_count > awaited_count else MINORITY_WAIT_S)


class RecoveryHandler(MessageHandler[StationConnection]):
    """Call `load` before the first connection."""

    def __init__(self, context: ServerContext) -> None:
        self._context, self._store = context, context.store
        self._cipher = revocations.RevocationCipher(context.provider.secrets.audit_key)
        self._worker = BatchWorker(self._store_presentations, max_batch_size=MAX_BATCH_SIZE)
        self._wakeup_event = asyncio.Event()
        self._revocations: RevocationSet = {}  # by identifier
        self._signed = Revocations()
        self._loaded_revision: int | None = None
        self._verified_lists: LRUCache[bytes, RevocationSet] = LRUCache(8)
        self._awaited_ids: set[StationId] = set()
        self._last_redemption_number = 0  # the highest that a verified statement has shown

    async def load(self) -> None:
        """Read the revocations, and send them to every station if they have changed."""
        self._loaded_revision = self._store.revision
        keys, self._awaited_ids = await self._store.read(
            lambda db: (
                revocations.list_latest_revocations(db),
                recovery.list_recovery_stations(db, presented=False),
            )
        )
        if (entries := self._cipher.encrypt_keys(keys)) != self._revocations:
            self._revocations = entries
            self._signed = sign_revocations(self._context.provider.signer, entries)
            for connection in self._context.connections.values():
                self.on_connect(connection)

    async def store_evidence(self, connection: StationConnection, evidence: Evidence) -> None:
        """Return once everything that is new in `evidence`, and validly signed, is committed."""
        connection.revocation_digest = hash(evidence.revocations.entries)
        has_other_list = evidence.revocations.entries not in (b"", self._signed.entries)
        if has_other_list or evidence.statement or connection.station_id in self._awaited_ids:
            self._worker.submit(presentation := _Presentation(connection, evidence))
            await presentation.stored_event.wait()

    def on_connect(self, connection: StationConnection) -> None:
        if self._revocations and connection.revocation_digest != hash(self._signed.entries):
            connection.revocation_digest = hash(self._signed.entries)
            connection.send(Message(REVOCATIONS, self._signed.SerializeToString()))

    def on_state_change(self) -> None:
        self._wakeup_event.set()

    async def run(self) -> None:
        await run_until_first_completed(self._worker.run(), self._follow_changes())

    async def _follow_changes(self) -> None:
        store, started_at = self._store, time.monotonic()
        if store.is_recovering:
            log.warning("restored from a backup; rounds and sums wait for the stations' records")
        while True:
            if store.revision != self._loaded_revision:
                await self.load()
            if store.is_recovering:
                await self._end_recovery_if_complete(time.monotonic() - started_at)
            await wait_for_event(
                self._wakeup_event, POLL_INTERVAL_S if store.is_recovering else None
            )

    async def _end_recovery_if_complete(self, elapsed_s: float) -> None:
        def end_recovery(db: Connection) -> str | None:
            presented = recovery.list_recovery_stations(db, presented=True)
            awaited = recovery.list_recovery_stations(db, presented=False)
            if not is_recovery_complete(len(presented), len(awaited), elapsed_s):
                return None
            detail = f"{len(presented)} of {len(presented | awaited)} stations presented records"
            recovery.end_recovery(db)
            self._context.provider.audit.append(
                db, AuditEvent(RECOVERY_ACTOR, "resume", "", detail)
            )
            return detail

        if detail := await self._store.write(end_recovery):
            log.info("recovery complete", detail=detail)
            await self._store.reload()

    async def _store_presentations(self, batch: list[_Presentation]) -> None:
        station_ids = {presentation.connection.station_id for presentation in batch}
        federation = self._context.provider.secrets.federation
        stored = await self._store.read(lambda db: build_statements(db, federation, station_ids))
        entries, statements = await asyncio.to_thread(self._find_lost_data, batch, stored)

        def write_lost_data(db: Connection) -> list[AuditEvent]:
            events = recover_revocations(db, entries) if entries else []
            for statement in statements:
                events += recover_statement(db, statement)
            self._context.provider.audit.append(db, *events)
            recovery.record_presentations(db, station_ids)
            recovery.record_redemption_number(db, self._last_redemption_number)
            if entries or statements:
                db.execute(INCREMENT_REVISION)  # Fails a concurrent commit of the former state.
            return events

        if entries or statements or station_ids & self._awaited_ids:
            for event in await self._store.write(write_lost_data):
                log.info("recovered", action=event.action, station=event.subject, what=event.detail)
            self._awaited_ids -= station_ids
            if entries or statements:
                await self._store.reload()
                await self.load()
            self._wakeup_event.set()
        for presentation in batch:
            presentation.stored_event.set()

    def _find_lost_data(
        self, batch: Sequence[_Presentation], stored: Mapping[StationId, Awards]
    ) -> tuple[RevocationSet, list[Awards]]:
        """Invalid evidence is ignored, so that a damaged file does not lock its station out."""
        entries: dict[bytes, bool] = {}
        statements = []
        for presentation in batch:
            connection, evidence = presentation.connection, presentation.evidence
            try:
                if evidence.revocations.entries not in (b"", self._signed.entries):
                    presented = self._verify_list(evidence.revocations)
                    entries |= find_new_revocations(entries, presented)
            except PeerError as error:
                log.warning("evidence ignored", station=connection.station_id, cause=str(error))
            try:
                known = stored[connection.station_id]
                if statement := self._verify_new_statement(presentation, known):
                    statements.append(statement)
            except PeerError as error:
                log.warning("evidence ignored", station=connection.station_id, cause=str(error))
        new_entries = find_new_revocations(self._revocations, entries)
        return self._cipher.decrypt_identifiers(new_entries), statements

    def _verify_list(self, message: Revocations) -> RevocationSet:
        if (key := message.SerializeToString()) not in self._verified_lists:
            public = self._context.provider.secrets.public
            self._verified_lists[key] = verify_revocations(message, public)
        return self._verified_lists[key]

    def _verify_new_statement(self, presentation: _Presentation, known: Awards) -> Awards | None:
        """Return the presented statement if it has an entry that `known` lacks."""
        if not presentation.evidence.statement:
            return None
        message = decompress_statement(presentation.evidence)
        if message.text == known.model_dump_json():
            return None  # The usual case, which needs no pairing.
        public, identity = self._context.provider.secrets.public, presentation.connection.identity
        statement = verify_statement(message, public, identity)
        self._last_redemption_number = max(
            self._last_redemption_number, statement.last_redemption_number
        )
        return None if known.includes(statement) else statement

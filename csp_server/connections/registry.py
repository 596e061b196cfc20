"""The connected stations, and the stored record of their connections and rejections."""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping

import structlog
from cachetools import TTLCache
from sqlalchemy import Connection

from chargefed.protocol.codec import sanitize_text
from chargefed.protocol.handler import Message
from chargefed.runtime.errors import PeerError
from chargefed.runtime.identifiers import StationId
from chargefed.security.handshake import MAX_CLOCK_SKEW_S
from csp_server.certificates import StationCertificate
from csp_server.connections.authorization import authorize_certificate
from csp_server.connections.dispatcher import MessageDispatcher
from csp_server.connections.metrics import Metrics
from csp_server.connections.state_store import StateStore
from csp_server.connections.station_connection import MAX_SESSION_S, StationConnection
from csp_server.provider import Provider
from csp_server.storage import registry
from csp_server.storage.audit import AuditEvent
from csp_server.storage.registry import Registration

MAINTENANCE_INTERVAL_S = 1
REJECTION_LOG_INTERVAL_S = 1
REPEATED_REJECTION_LOG_INTERVAL_S = 60
DUPLICATE_EXPIRY_S = 30  # A second process that no longer retries for this long has been stopped.
MAX_REPLACED_INSTANCES = 4  # per station

log = structlog.get_logger()


class ConnectionRegistry(Mapping[StationId, StationConnection]):
    """Holds at most one connection per station, and only while the station is authorized."""

    def __init__(
        self, provider: Provider, store: StateStore, dispatcher: MessageDispatcher, metrics: Metrics
    ) -> None:
        self._provider, self._store = provider, store
        self._dispatcher, self._metrics = dispatcher, metrics
        self._connections: dict[StationId, StationConnection] = {}
        self._next_expiry = math.inf
        self._replaced_instances = defaultdict[StationId, deque[bytes]](
            lambda: deque(maxlen=MAX_REPLACED_INSTANCES)
        )
        self._duplicates: TTLCache[StationId, None] = TTLCache(math.inf, DUPLICATE_EXPIRY_S)
        self._pending_presence: dict[StationId, bool] = {}
        self._pending_rejections: dict[StationId, str] = {}
        # The keys are registered stations and None, which bounds the size of both caches.
        self._recent_rejections: TTLCache[StationId | None, str]
        self._recent_rejections = TTLCache(math.inf, REJECTION_LOG_INTERVAL_S)
        self._last_logged_reasons: TTLCache[StationId | None, str]
        self._last_logged_reasons = TTLCache(math.inf, REPEATED_REJECTION_LOG_INTERVAL_S)

    def __getitem__(self, station_id: StationId) -> StationConnection:
        return self._connections[station_id]

    def __iter__(self) -> Iterator[StationId]:
        return iter(self._connections)

    def __len__(self) -> int:
        return len(self._connections)

    def add_connection(self, connection: StationConnection) -> None:
        """Replace the station's previous connection. Raise PeerError if it is not authorized."""
        station_id = connection.station_id
        self.authorize_certificate(connection.certificate)
        if previous := self.get(station_id):
            self._reject_duplicate(connection, previous)
            self.remove_connection(previous, "replaced by a newer connection of this station")
        self._connections[station_id] = connection
        self._next_expiry = min(self._next_expiry, connection.expires_at)
        self._pending_presence[station_id] = True
        self._pending_rejections.pop(station_id, None)
        self._metrics.connected.set(len(self))
        log.info("station connected", station=station_id)
        self._dispatcher.notify_connect(connection)

    def remove_connection(self, connection: StationConnection, reason: str) -> None:
        station_id = connection.station_id
        connection.close(reason)
        if self.get(station_id) is connection:
            del self._connections[station_id]
            self._pending_presence[station_id] = False
            self._metrics.connected.set(len(self))
            log.info("station disconnected", station=station_id, reason=connection.close_reason)
            self._dispatcher.notify_disconnect(connection)

    def send_message(self, station_id: StationId, message: Message) -> None:
        """Queue `message`, or drop it if the station is not connected."""
        if connection := self.get(station_id):
            connection.send(message)

    def authorize_certificate(self, certificate: StationCertificate) -> None:
        authorize_certificate(self._store.registrations.get(certificate.station_id), certificate)

    def is_authorized(self, certificate: StationCertificate) -> bool:
        try:
            self.authorize_certificate(certificate)
        except PeerError:
            return False
        return True

    def update_registration(self, registration: Registration) -> None:
        """Apply a committed `registration`, and end a session whose certificate it replaces."""
        self._store.registrations[registration.station_id] = registration
        if connection := self.get(registration.station_id):
            self._disconnect_if_unauthorized(connection)

    def disconnect_unauthorized_stations(self) -> None:
        """End the sessions that have expired, or whose certificate is revoked or replaced."""
        for connection in list(self.values()):
            self._disconnect_if_unauthorized(connection)
        self._next_expiry = min((c.expires_at for c in self.values()), default=math.inf)

    def record_rejection(self, station_id: StationId | None, reason: str) -> None:
        """Log `reason` and queue it for the station's status, rate-limited per station."""
        self._metrics.refusals.inc()
        if station_id not in self._store.registrations:
            station_id = None
        reason = sanitize_text(reason)
        is_repeated = self._last_logged_reasons.get(station_id) == reason
        if is_repeated or station_id in self._recent_rejections:
            return
        self._recent_rejections[station_id] = self._last_logged_reasons[station_id] = reason
        if station_id:
            self._pending_rejections[station_id] = reason
        log.warning("refused", station=station_id or "unknown", reason=reason)

    async def flush(self) -> None:
        """Store the connections, disconnections and rejections since the last flush."""
        presence, self._pending_presence = self._pending_presence, {}
        rejections, self._pending_rejections = self._pending_rejections, {}

        def write_changes(db: Connection) -> None:
            registry.record_presence(db, presence, int(self._provider.clock.now()))
            for station_id, reason in rejections.items():
                if registration := registry.get_registration(db, station_id):
                    registry.update_registration(db, station_id, refusal=reason)
                    if registration.refusal is None:
                        event = AuditEvent("provider", "refuse", station_id, reason)
                        self._provider.audit.append(db, event)

        if presence or rejections:
            await self._store.write(write_changes)

    async def run(self) -> None:
        now = self._provider.clock.now()
        while True:
            await asyncio.sleep(MAINTENANCE_INTERVAL_S)
            previous, now = now, self._provider.clock.now()
            if not previous <= now <= self._next_expiry:
                self.disconnect_unauthorized_stations()
            for station_id, _ in self._duplicates.expire():
                if station_id in self:
                    self._pending_presence[station_id] = True  # This clears the stored rejection.
                    self._last_logged_reasons.pop(station_id, None)
            await self.flush()

    def _reject_duplicate(self, connection: StationConnection, current: StationConnection) -> None:
        """Reject a process that returns after another has replaced it, since both are running."""
        station_id = connection.station_id
        if connection.instance_id == current.instance_id:
            return
        if connection.instance_id in self._replaced_instances[station_id]:
            self._duplicates[station_id] = None
            raise PeerError(
                f"the directory of {station_id} runs in two places; stop one of them, "
                "or revoke the station if its owner has made no copy"
            )
        self._replaced_instances[station_id].append(current.instance_id)

    def _disconnect_if_unauthorized(self, connection: StationConnection) -> None:
        try:
            self.authorize_certificate(connection.certificate)
        except PeerError as error:
            self.remove_connection(connection, str(error))
        else:
            # More than MAX_SESSION_S remain if the clock was set back.
            remaining_s = connection.expires_at - self._provider.clock.now()
            if not 0 <= remaining_s <= MAX_SESSION_S + MAX_CLOCK_SKEW_S:
                self.remove_connection(connection, "the session has expired")

"""An authenticated station's identity and its queue of outgoing messages."""

import asyncio
from collections import deque

from chargefed.protocol.handler import Message
from chargefed.runtime.identifiers import StationId
from chargefed.security.identity import Identity
from csp_server.certificates import StationCertificate

MAX_SESSION_S = 86_400
MAX_QUEUED_MESSAGES = 256
TARGET_FRAME_BYTES = 1 << 20


class StationConnection:
    def __init__(
        self, identity: Identity, certificate: StationCertificate, expires_at: float
    ) -> None:
        self.identity = identity
        self.station_id = StationId(identity.name)
        self.certificate = certificate
        self.expires_at = expires_at
        self.instance_id = b""  # of the station's process
        self.revocation_digest: int | None = None  # of the list that the station holds
        self.is_slow = False  # whether its link needs more than `schedule.grace_s` for a round
        self.close_reason: str | None = None
        self.closed_event = asyncio.Event()
        self.pending_round: int | None = None  # whose task was sent and is not yet answered
        self._queue: deque[Message] = deque()
        self._queued_event = asyncio.Event()

    def send(self, message: Message) -> None:
        """Queue `message`. A full queue closes the connection."""
        if len(self._queue) >= MAX_QUEUED_MESSAGES:
            self.close(f"send queue overflow: the station has not read {len(self._queue)} messages")
        elif not self.close_reason:
            self._queue.append(message)
            self._queued_event.set()

    def close(self, reason: str) -> None:
        self.close_reason = self.close_reason or reason
        self._queue.clear()
        self.closed_event.set()

    async def wait_for_messages(self) -> None:
        while not self._queue:
            self._queued_event.clear()
            await self._queued_event.wait()

    def pop_messages(self) -> list[Message]:
        """Remove messages for one frame, until their payloads reach TARGET_FRAME_BYTES."""
        messages, byte_count = [], 0
        while self._queue and byte_count < TARGET_FRAME_BYTES:
            messages.append(self._queue.popleft())
            byte_count += len(messages[-1].payload)
        return messages

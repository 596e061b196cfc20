"""One request to many peers, which closes on a quorum or a timeout."""

import asyncio
import math
import time

from chargefed.runtime.tasks import wait_for_event


class QuorumRequest[Peer, Response]:
    """Collect one response per peer. The caller sends the messages and reports what happens.

    The quorum is the share `quorum` of all peers that were asked, and at least one. The request
    closes `timeout_s` after its creation, or earlier when it has a quorum and no peer is pending.
    With `grace_s`, a quorum also limits the remaining wait to the longer of `grace_s` and the time
    that the quorum took, unless a peer that was added with `is_slow` is pending.
    """

    def __init__(self, *, timeout_s: float, quorum: float, grace_s: float | None = None) -> None:
        self.recipients: set[Peer] = set()
        self.pending: set[Peer] = set()
        self.responses: dict[Peer, Response] = {}
        self._slow_pending: set[Peer] = set()
        self._quorum, self._grace_s = quorum, grace_s
        self._started_at = time.monotonic()
        self._deadline = self._started_at + timeout_s
        self._wakeup_event = asyncio.Event()

    @property
    def has_quorum(self) -> bool:
        return len(self.responses) >= max(1, math.ceil(self._quorum * len(self.recipients)))

    def add_recipient(self, peer: Peer, *, is_slow: bool = False) -> None:
        self.recipients.add(peer)
        if peer not in self.responses:
            self.pending.add(peer)
            if is_slow:
                self._slow_pending.add(peer)

    def record_disconnect(self, peer: Peer) -> None:
        """Stop waiting for `peer`. It still counts among the recipients."""
        self.pending.discard(peer)
        self._slow_pending.discard(peer)
        self._wakeup_event.set()

    def record_response(self, peer: Peer, response: Response) -> None:
        had_quorum, was_slow = self.has_quorum, peer in self._slow_pending
        self._slow_pending.discard(peer)
        self.responses[peer] = response
        self.pending.discard(peer)
        if not self.pending or was_slow or self.has_quorum != had_quorum:
            self._wakeup_event.set()

    async def wait(self) -> bool:
        """Wait until the request closes, and return whether it has a quorum."""
        while (now := time.monotonic()) < self._deadline:
            if self.has_quorum:
                if not self.pending:
                    break
                if self._grace_s is not None and not self._slow_pending:
                    grace_s = max(self._grace_s, now - self._started_at)
                    self._deadline = min(self._deadline, now + grace_s)
            await wait_for_event(self._wakeup_event, self._deadline - now)
        return self.has_quorum

"""Limits on request rate, on concurrency and on work per event loop iteration."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class TokenBucket:
    """A token bucket whose balance can be negative, so a request can be charged after it ran."""

    def __init__(self, tokens_per_s: float, capacity: float) -> None:
        self._tokens_per_s, self._capacity = tokens_per_s, capacity
        self._tokens, self._updated_at = capacity, time.monotonic()

    def get_available_tokens(self) -> float:
        now = time.monotonic()
        refill = (now - self._updated_at) * self._tokens_per_s
        self._tokens, self._updated_at = min(self._capacity, self._tokens + refill), now
        return self._tokens

    def consume_token(self) -> float:
        """Subtract one token, and return the seconds until the balance is no longer negative."""
        self._tokens = self.get_available_tokens() - 1
        return max(0, -self._tokens / self._tokens_per_s)


class ConcurrencyLimiter:
    """Allow `max_concurrent` handshakes. Release a slot after `slot_timeout_s` at the latest.

    Without the limit, thousands of concurrent handshakes would all time out and be retried.
    Without the slot timeout, stalled peers would block all others.
    """

    def __init__(self, max_concurrent: int, slot_timeout_s: float) -> None:
        self._slots, self._slot_timeout_s = asyncio.Semaphore(max_concurrent), slot_timeout_s

    @asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[None]:
        await self._slots.acquire()
        is_held = True

        def release_slot() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                self._slots.release()

        timer = asyncio.get_running_loop().call_later(self._slot_timeout_s, release_slot)
        try:
            yield
        finally:
            timer.cancel()
            release_slot()


class EventLoopThrottle:
    """Let `max_per_iteration` tasks proceed per event loop iteration, in FIFO order."""

    def __init__(self, max_per_iteration: int) -> None:
        self._max_per_iteration, self._acquired_count = max_per_iteration, 0
        self._permits = asyncio.Semaphore(max_per_iteration)

    async def acquire(self) -> None:
        await self._permits.acquire()
        self._acquired_count += 1
        if self._acquired_count % self._max_per_iteration == 0:
            asyncio.get_running_loop().call_soon(self._release_permits)

    def _release_permits(self) -> None:
        for _ in range(self._max_per_iteration):
            self._permits.release()

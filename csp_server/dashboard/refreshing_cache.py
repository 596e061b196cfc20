"""A stale-while-revalidate cache for results that are too slow to compute per request."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from cachetools import LRUCache

WAIT_TIMEOUT_S = 0.03
MAX_AGE_S = 60
REFRESH_COST_RATIO = 10  # an entry is refreshed at this multiple of its computation time
MAX_ENTRIES = 4


@dataclass(frozen=True)
class _Entry[Value]:
    value: Value
    started_at: float
    duration_s: float

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.started_at


class RefreshingCache[Value]:
    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, "cache-refresh")
        self._lock = threading.Lock()
        self._entries = LRUCache[Hashable, _Entry[Value]](MAX_ENTRIES)
        self._pending: Future[Value] | None = None

    def get(self, key: Hashable, compute: Callable[[], Value], *, blocking: bool) -> Value | None:
        """Without an entry newer than `MAX_AGE_S`, compute it if `blocking`, else return None."""
        with self._lock:
            entry = self._entries.get(key)
        if blocking and (entry is None or entry.age_s > MAX_AGE_S):
            return self._compute_entry(key, compute)
        with self._lock:
            needs_refresh = entry is None or entry.age_s > min(
                REFRESH_COST_RATIO * entry.duration_s, MAX_AGE_S / 2
            )
            if needs_refresh and self._pending is None:
                self._pending = self._worker.submit(self._compute_in_background, key, compute)
            pending = self._pending
        if pending and (entry is None or entry.duration_s < WAIT_TIMEOUT_S):
            wait([pending], WAIT_TIMEOUT_S)
        with self._lock:
            if pending and pending is self._pending and pending.done():
                self._pending = None
                pending.result()  # Only a failure stays pending, until a page has shown it.
            entry = self._entries.get(key)
        return entry.value if entry and entry.age_s < MAX_AGE_S else None

    def _compute_in_background(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        value = self._compute_entry(key, compute)
        with self._lock:
            self._pending = None
        return value

    def _compute_entry(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        started_at = time.monotonic()
        value = compute()
        with self._lock:
            self._entries[key] = _Entry(value, started_at, time.monotonic() - started_at)
        return value

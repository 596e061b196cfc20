"""A background worker that processes submitted items in batches."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from itertools import islice


class BatchWorker[Item]:
    """Pass items to `process` in order of submission, at most `max_batch_size` at a time.

    An idle worker processes an item immediately. Once no item is pending, it sleeps for
    `interval_s`, so that items that arrive under load share a batch. A batch is not retried: an
    exception from `process` propagates to the caller of `run` or `flush`.
    """

    def __init__(
        self,
        process: Callable[[list[Item]], Awaitable[None]],
        *,
        max_batch_size: int | None = None,
        interval_s: float = 0,
    ) -> None:
        self._process = process
        self._max_batch_size, self._interval_s = max_batch_size, interval_s
        self._pending: dict[Hashable, Item] = {}
        self._submitted_event = asyncio.Event()
        self._flush_lock = asyncio.Lock()

    def submit(self, item: Item, key: Hashable | None = None) -> None:
        """Queue `item`. It replaces a pending item that was submitted with the same `key`."""
        self._pending[object() if key is None else key] = item
        self._submitted_event.set()

    async def run(self) -> None:
        while True:
            await self._submitted_event.wait()
            await self.flush()
            await asyncio.sleep(self._interval_s)

    async def flush(self) -> None:
        """Wait for the batch in progress, and then process the items that are pending."""
        async with self._flush_lock:
            self._submitted_event.clear()
            remaining_count = len(self._pending)
            while remaining_count > 0:
                keys = list(islice(self._pending, self._max_batch_size))
                remaining_count -= len(keys)
                await self._process([self._pending.pop(key) for key in keys])
                await asyncio.sleep(0)

"""Supervision of asyncio tasks: signals, cancellation and restarts."""

import asyncio
import gc
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any

import structlog

RESTART_DELAY_S = 60
ITEMS_PER_LOOP_ITERATION = 128

type Work = Coroutine[Any, Any, Any]


def run_until_stopped(work: Work) -> None:
    """SIGTERM and Ctrl-C cancel `work`, let it clean up, and count as success."""

    async def main() -> None:
        task = asyncio.ensure_future(work)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(
                signal_number, lambda: task.cancelling() or task.cancel()
            )
        try:
            await task
        except asyncio.CancelledError:
            if not task.cancelling():
                raise
            structlog.get_logger().info("stopped")
        # A repeated SIGTERM must not interrupt the clean-up.
        asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    gc.freeze()  # Excludes the loaded libraries' objects from later collections.
    asyncio.run(main())


async def run_until_first_completed(*coroutines: Work) -> None:
    """Run `coroutines` until one returns or raises, then cancel the others and wait for them."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        done = (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    try:
        for task in tasks:
            if task in done:
                task.result()
    finally:
        del tasks, done, task  # Breaks the reference cycle between a traceback and its task.


async def restart_on_failure(
    job: Callable[[], Work], fatal_errors: tuple[type[Exception], ...] = ()
) -> None:
    """Run `job`, and restart it `RESTART_DELAY_S` after any exception not in `fatal_errors`."""
    while True:
        try:
            return await job()
        except fatal_errors:
            raise
        except Exception:
            structlog.get_logger().exception("a job failed, and will be started again")
        await asyncio.sleep(RESTART_DELAY_S)


async def wait_for_event(event: asyncio.Event, timeout_s: float | None) -> None:
    """Wait until `event` is set or `timeout_s` has passed, and clear it."""
    try:
        async with asyncio.timeout(timeout_s):
            await event.wait()
    except TimeoutError:
        return
    event.clear()


async def iterate_in_batches[Item](items: Iterable[Item]) -> AsyncIterator[Item]:
    """Iterate over a copy of `items`, yielding to the event loop after each batch."""
    for count, item in enumerate(list(items), 1):
        yield item
        if count % ITEMS_PER_LOOP_ITERATION == 0:
            await asyncio.sleep(0)

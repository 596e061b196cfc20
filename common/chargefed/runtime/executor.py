"""One interface for running tasks in this process, on local cores or on a Dask cluster.

A task's worker depends only on its index and the number of tasks. Large mutable state, such as a
site's training rows, therefore stays in one worker, and only arguments and results are transferred.
"""

import itertools
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from chargefed.runtime.errors import ChargefedError

type Store = dict[Handle, Any]  # a worker's objects
type Batch = Callable[[Store], list[Any]]

_MAX_BATCH_SIZE = 8  # tasks per message
_MIN_BATCHES_PER_WORKER = 4  # balances the workers' loads

_process_store: Store = {}


@dataclass(frozen=True)
class Handle:
    """A reference to an object in a worker. As a task's argument, it is replaced by that object."""

    group: int
    index: int


class Worker(Protocol):
    def submit_batch(self, batch: Batch) -> Callable[[], list[Any]]:
        """Schedule `batch`, and return a function that waits for its results."""


class Executor:
    def __init__(self, workers: Sequence[Worker] = ()) -> None:
        """Without `workers`, tasks run in the calling thread."""
        self._workers = workers or [_InlineWorker()]
        self._groups = itertools.count()

    def map_tasks[Result](
        self, function: Callable[..., Result], arguments: Iterable[tuple[Any, ...]]
    ) -> Iterator[Result]:
        """Schedule a call of `function` for each tuple of `arguments`, and iterate in their order.

        The caller must exhaust the iterator before it schedules tasks that depend on these.
        """
        return self._schedule_batches(partial(_call_function, function), list(arguments))

    @contextmanager
    def create_objects(
        self, factory: Callable[..., object], arguments: Sequence[tuple[Any, ...]]
    ) -> Generator[list[Handle]]:
        """Keep an object in the workers for each tuple of `arguments`, until the block ends.

        A call of `map_tasks` that uses the handles must have one task per handle, in their order.
        """
        group = next(self._groups)
        handles = [Handle(group, index) for index in range(len(arguments))]
        tasks = list(zip(handles, arguments, strict=True))
        list(self._schedule_batches(partial(_create_object, factory), tasks))
        yield handles
        list(self._schedule_batches(_delete_object, handles))

    def _schedule_batches(self, run_task: Callable[[Store, Any], Any], tasks: list) -> Iterator:
        size = len(tasks) // (_MIN_BATCHES_PER_WORKER * len(self._workers))
        batches = itertools.batched(tasks, min(max(size, 1), _MAX_BATCH_SIZE), strict=False)
        pending = [
            worker.submit_batch(partial(_run_batch, run_task, batch))
            for worker, batch in zip(itertools.cycle(self._workers), batches)
        ]
        return (result for wait_for_results in pending for result in wait_for_results())


@contextmanager
def open_local_executor(
    worker_count: int | None = None, preloaded_modules: Sequence[str] = ()
) -> Generator[Executor]:
    """Use `worker_count` processes, by default one per core. Each starts with its first task.

    The fork server imports `preloaded_modules` once for all workers, while the caller continues.
    """
    worker_count = worker_count or os.process_cpu_count() or 1
    if worker_count == 1:
        yield Executor()
        return
    multiprocessing.set_forkserver_preload(list(preloaded_modules))
    # The fork server inherits the blocked signal, so Ctrl-C interrupts only this process.
    signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    multiprocessing.forkserver.ensure_running()
    signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
    workers = [_ProcessWorker() for _ in range(worker_count)]
    try:
        yield Executor(workers)
    except BrokenProcessPool as error:
        raise ChargefedError("a worker process was killed, possibly for lack of memory") from error
    finally:
        for worker in workers:
            worker.pool.kill_workers()


class _InlineWorker:
    def __init__(self) -> None:
        self._store: Store = {}

    def submit_batch(self, batch: Batch) -> Callable[[], list[Any]]:
        return partial(batch, self._store)


class _ProcessWorker:
    def __init__(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), _watch_parent)

    def submit_batch(self, batch: Batch) -> Callable[[], list[Any]]:
        return self.pool.submit(_run_with_process_store, batch).result


def _watch_parent() -> None:
    """Exit with the parent process, which cannot stop its workers if it is killed."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_with_process_store(batch: Batch) -> list[Any]:
    return batch(_process_store)


def _run_batch(run_task: Callable[[Store, Any], Any], tasks: Sequence[Any], store: Store) -> list:
    return [run_task(store, task) for task in tasks]


def _call_function(function: Callable[..., Any], store: Store, arguments: tuple[Any, ...]) -> Any:
    return function(*(store[value] if isinstance(value, Handle) else value for value in arguments))


def _create_object(factory: Callable[..., object], store: Store, task: tuple[Handle, Any]) -> None:
    store[task[0]] = factory(*task[1])


def _delete_object(store: Store, handle: Handle) -> None:
    del store[handle]

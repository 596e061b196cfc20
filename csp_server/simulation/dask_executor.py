"""The executor for an existing Dask cluster: one actor in each worker process holds its objects."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.runtime.executor import Batch, Executor, Store

CONNECT_TIMEOUT_S = 10


@contextmanager
def open_dask_executor(address: str) -> Generator[Executor]:
    """Use the workers that the scheduler at `address` has now."""
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--scheduler needs Dask: pip install 'chargefed[cluster]'") from error

    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_S)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot connect to the Dask scheduler at {address}: {error}") from error
    with client:
        # A nested function is sent by value, so it also runs in a worker without Chargefed.
        def get_release() -> str:
            try:
                return version("chargefed")
            except PackageNotFoundError:
                return "none"

        if not (releases := client.run(get_release)):
            raise InputError(f"the Dask scheduler at {address} has no workers")
        for worker_address, release in releases.items():
            if release != get_release():
                raise InputError(
                    f"the Dask worker at {worker_address} needs Chargefed {get_release()}, "
                    f"but has {release}"
                )
        actors = {
            worker_address: client.submit(_Actor, actor=True, workers=[worker_address], pure=False)
            for worker_address in sorted(releases)
        }
        yield Executor([_DaskWorker(key, actor.result()) for key, actor in actors.items()])


@dataclass(frozen=True)
class _Message:
    """Dask serializes this whole, where it would traverse and convert a list or tuple."""

    content: Any


class _Actor:
    def __init__(self) -> None:
        self._store: Store = {}

    def run_batch(self, batch: _Message) -> _Message:
        return _Message(batch.content(self._store))


class _DaskWorker:
    def __init__(self, address: str, actor: Any) -> None:
        self._address, self._actor = address, actor

    def submit_batch(self, batch: Batch) -> Callable[[], list[Any]]:
        with self._report_failure():
            future = self._actor.run_batch(_Message(batch))

        def wait_for_results() -> list[Any]:
            with self._report_failure():
                return future.result().content

        return wait_for_results

    @contextmanager
    def _report_failure(self) -> Generator[None]:
        try:
            yield
        except ChargefedError:
            raise
        except Exception as error:
            raise ChargefedError(
                f"the Dask worker at {self._address} failed or left the cluster: {error!r}"
            ) from error

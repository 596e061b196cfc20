"""The real provider and real station streams in one event loop, with a toy model and no torch."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np

from chargefed.forecasting.round_types import Layout, Update, quantize_delta
from chargefed.protocol import codec
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import TASK, UPDATE
from chargefed.runtime.clock import SYSTEM_CLOCK
from chargefed.security.invitation import Invitation
from cs_client.storage.station_store import StationStore
from cs_client.transport.channel import ProviderEndpoint
from cs_client.transport.connection import ProviderConnection
from cs_client.transport.enrolment import enrol_station
from csp_server.admin import operations, provision
from csp_server.federation.evaluator import AcceptAllEvaluator
from csp_server.federation.state import create_initial_state
from csp_server.provider import open_provider
from csp_server.service import serve_provider
from csp_server.settings import Settings
from csp_server.simulation.processes import find_free_ports
from tests.support.settings_file import merge_settings

TOY_LAYOUT = Layout(((8, 16), (4, 9)))


async def wait_until(condition, timeout_s=30):
    """Poll `condition` until its result is truthy, and return that result."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        await asyncio.sleep(0.02)
    return result


async def cancel_task(task):
    """Cancel `task` and wait for it. Raise its exception if it had failed."""
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


class ToyTrainer(MessageHandler):
    """Answer each task with `transform_update` of a small random update, unless that is None."""

    message_types = (TASK,)

    def __init__(self, connection, transform_update=lambda update: update):
        self.connection, self.transform_update, self.session_count = connection, transform_update, 0
        self._random = np.random.default_rng(list(connection.credentials.station_id.encode()))

    def on_connect(self, connection):
        self.session_count += 1

    async def handle_message(self, connection, message):
        shared = np.random.default_rng(message.round).normal(size=TOY_LAYOUT.size)
        delta = (1e-3 * (shared + self._random.normal(size=TOY_LAYOUT.size))).astype(np.float32)
        quantized = quantize_delta(delta, TOY_LAYOUT)
        update = Update(connection.credentials.station_id, message.round, *quantized, 500, 1.0)
        if update := self.transform_update(update):
            reply = Message(UPDATE, codec.encode_update(update), update.round)
            await connection.send_message(reply, "toy")


class InProcessFederation:
    """The provider and the stations share `clock`. Tasks are cancelled when `stack` exits."""

    def __init__(self, root, provider, stack):
        self.root, self.provider, self.clock, self._stack = root, provider, provider.clock, stack

    def start_task(self, coroutine):
        task = asyncio.ensure_future(coroutine)
        self._stack.push_async_callback(cancel_task, task)
        return task

    def start_provider(self, rounds=None):
        return self.start_task(self.run_provider(rounds))

    def run_provider(self, rounds=None):
        return serve_provider(self.provider, AcceptAllEvaluator(), rounds)

    def invite_station(self, name):
        authority_directory = self.root / "authority"
        (path,) = provision.invite_stations(self.provider, authority_directory, [name], self.root)
        return Invitation.load(path)

    async def enrol_station(self, name, invitation=None, directory=None):
        """Wait until the provider enrols `name`. Return a connection that is not yet running."""
        invitation = invitation or self.invite_station(name)
        store = StationStore(self.root / (directory or name))
        store.path.mkdir(exist_ok=True)
        endpoint = ProviderEndpoint.from_federation_info(invitation.federation_info)
        credentials = await enrol_station(store, invitation, endpoint, self.clock)
        return ProviderConnection(store, credentials, endpoint, self.clock)

    async def start_station(self, name, **options):
        trainer = ToyTrainer(await self.enrol_station(name), **options)
        trainer.task = self.start_task(trainer.connection.run([trainer]))
        return trainer

    def run_query(self, query, *arguments):
        with self.provider.database.begin_read() as db:
            return query(db, *arguments)

    def get_status(self, name=None):
        """Return the status of the station `name`, or of the federation."""
        status = self.run_query(operations.get_status)
        return next(s for s in status.stations if s.name == name) if name else status


@asynccontextmanager
async def create_in_process_federation(
    root, *, database_url=None, forecaster=False, clock=SYSTEM_CLOCK, **tables
):
    """`tables` are merged into the settings file, for example schedule={"min_stations": 3}."""
    settings = Settings(host="127.0.0.1", port=find_free_ports(), database_url=database_url)
    directories = root / "provider", root / "authority"
    if forecaster:
        provision.create_federation_from_history(*directories, settings, 15, [], clock)
    else:
        state = create_initial_state(np.zeros(TOY_LAYOUT.size, np.float32), TOY_LAYOUT)
        provision.create_federation(*directories, settings, 15, state, b"", clock)
    merge_settings(root / "provider" / "settings.toml", tables)
    with open_provider(root / "provider", clock) as provider:
        async with AsyncExitStack() as stack:
            yield InProcessFederation(root, provider, stack)

"""The processes that rounds.py starts: the provider, the stations, and a byte-counting proxy."""

import asyncio
import signal
import sys
import time
from contextlib import suppress
from datetime import timedelta

import numpy as np
import structlog
from resource_usage import read_peak_rss_mib

from chargefed.forecasting.round_types import Layout, Update, quantize_delta
from chargefed.runtime.clock import SYSTEM_CLOCK
from chargefed.runtime.local_time import get_local_day
from chargefed.runtime.logs import configure_logs
from chargefed.runtime.tasks import run_until_stopped
from csp_server.process_limits import raise_open_file_limit

PARAMETERS_PER_NEURON = 250
LAYER_COUNT = 10
HEARTBEAT_INTERVAL_S = 0.005


def build_synthetic_layout(parameter_count):
    neuron_count = max(LAYER_COUNT, round(parameter_count / PARAMETERS_PER_NEURON)) // LAYER_COUNT
    input_count = max(2, parameter_count // (LAYER_COUNT * neuron_count))
    return Layout(((neuron_count, input_count),) * LAYER_COUNT)


def initialize_process(log_path):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent terminates its children.
    sys.stderr = log_path.open("a")
    configure_logs()
    raise_open_file_limit()


def run_provider_process(root, args, milestones, max_stall_s):
    """Put the log entry of each milestone on the queue `milestones`, with time, CPU and RSS."""
    from csp_server.federation.evaluator import AcceptAllEvaluator
    from csp_server.provider import open_provider
    from csp_server.service import load_evaluator, serve_provider

    initialize_process(root / "provider.log")
    connected = set()

    def record_milestone(entry):
        usage = {"cpu": time.process_time(), "peak": read_peak_rss_mib("self")}
        milestones.put({**entry, "time": time.monotonic(), **usage})

    def process_log_entry(_, __, entry):
        if entry["event"] == "station connected" and entry["station"] not in connected:
            connected.add(entry["station"])
            if len(connected) == args.stations:
                record_milestone({"event": "all connected"})
        elif entry["event"] in ("round stored", "next campaign"):
            record_milestone(entry)
        return entry

    def record_heartbeat(loop, previous_time):
        """The interval between two heartbeats is an upper bound on any stall between them."""
        now = time.monotonic()
        max_stall_s.value = max(max_stall_s.value, now - previous_time)
        loop.call_later(HEARTBEAT_INTERVAL_S, record_heartbeat, loop, now)

    async def run(provider, evaluator):
        if args.stalls:
            record_heartbeat(asyncio.get_running_loop(), time.monotonic())
        await serve_provider(provider, evaluator)

    structlog.get_config()["processors"].insert(0, process_log_entry)
    with open_provider(root / "provider", SYSTEM_CLOCK) as provider:
        evaluator = load_evaluator(provider) if args.real else AcceptAllEvaluator()
        run_until_stopped(run(provider, evaluator))


class SyntheticLearner:
    """Return a random update per round: a component that all stations share, plus its own."""

    forecast = None

    def __init__(self, station_id, seed, layout, noise):
        self.station_id, self._layout, self._noise = station_id, layout, noise
        self._random = np.random.default_rng(seed)

    def train(self, task):
        size = self._layout.size
        shared_offset = task.round * 7919 % size
        station_offset = self._random.integers(size, 2 * size)
        delta = self._noise[shared_offset:][:size] + self._noise[station_offset:][:size]
        delta *= 0.2 * task.settings.neuron_bound / PARAMETERS_PER_NEURON**0.5
        return Update(self.station_id, task.round, *quantize_delta(delta, self._layout), 1000, 1.0)


def create_real_learners(station_ids):
    """Yield learners with their features and tomorrow's forecast computed, as in a station."""
    from chargefed.forecasting.model import SiteModel
    from chargefed.forecasting.simulated import simulate_fleet
    from cs_client.privacy.noise import SecureNoise
    from cs_client.privacy.policy import PrivacyPolicy
    from cs_client.training.learner import Learner
    from csp_server.federation.first_model import load_shipped_weights

    now, model = int(SYSTEM_CLOCK.now()), SiteModel.from_shared_weights(load_shipped_weights(), 0)
    today, seed = get_local_day(now, "UTC"), min(station_ids)
    fleet = simulate_fleet(
        len(station_ids), 56, end=today, timezone="UTC", resolution_minutes=60, seed=seed
    )
    for station_id, series in zip(station_ids.values(), fleet, strict=True):
        learner = Learner(station_id, noise=SecureNoise(), policy=PrivacyPolicy())
        learner.set_series(series)
        assert len(learner.examples)
        learner.forecast = model.forecast_day(series, today + timedelta(days=1), now)
        yield learner


def run_stations_process(root, args, station_ids, port):
    """Run the stations in `station_ids`, which maps each one's index in the fleet to its name."""
    from concurrent.futures import ThreadPoolExecutor

    from chargefed.protocol import codec
    from chargefed.protocol.handler import Message, MessageHandler
    from chargefed.protocol.service_pb2 import FORECAST, MODEL, TASK, UPDATE
    from chargefed.security.invitation import Invitation
    from cs_client.handlers.rewards import RewardsHandler
    from cs_client.storage.station_store import StationStore
    from cs_client.transport.channel import ProviderEndpoint
    from cs_client.transport.connection import ProviderConnection
    from cs_client.transport.enrolment import enrol_station

    initialize_process(root / "stations.log")
    executor, enrolment_slots = ThreadPoolExecutor(1), asyncio.Semaphore(32)
    upload_barrier = asyncio.Barrier(len(station_ids))

    class BenchmarkHandler(MessageHandler):
        """Answer each task with an update, and each model with the precomputed forecast."""

        message_types = (TASK, MODEL)

        def __init__(self, learner):
            self._learner = learner

        async def handle_message(self, connection, message):
            if message.kind == TASK:
                update = await self._train_round(codec.decode_task(message.payload, message.round))
                reply = Message(UPDATE, codec.encode_update(update), message.round)
                await connection.send_message(reply, "")
            elif forecast := self._learner.forecast:
                reply = Message(FORECAST, codec.encode_forecast(forecast))
                await connection.send_message(reply, "")

        async def _train_round(self, task):
            if args.real:
                update = await asyncio.wrap_future(executor.submit(self._learner.train, task))
            else:
                update = self._learner.train(task)
            if args.together:
                await upload_barrier.wait()
            return update

    async def run_station(learner):
        store = StationStore(root / "stations" / learner.station_id)
        store.path.mkdir(parents=True)
        invitation = Invitation.load(root / "invitations" / f"{learner.station_id}.invitation")
        endpoint = ProviderEndpoint.from_federation_info(invitation.federation_info)
        async with enrolment_slots:
            credentials = await enrol_station(store, invitation, endpoint, SYSTEM_CLOCK)
        endpoint = ProviderEndpoint(invitation.federation_info, "127.0.0.1", port)
        connection = ProviderConnection(store, credentials, endpoint, SYSTEM_CLOCK)
        await connection.run([BenchmarkHandler(learner), RewardsHandler()])

    async def run_stations(learners):
        await asyncio.gather(*map(run_station, learners))

    if args.real:
        learners = list(create_real_learners(station_ids))
    else:
        layout = build_synthetic_layout(args.params)
        noise = np.random.default_rng(0).standard_normal(3 * layout.size, np.float32)
        learners = [
            SyntheticLearner(station_id, index, layout, noise)
            for index, station_id in station_ids.items()
        ]
    run_until_stopped(run_stations(learners))


def run_proxy_process(root, listen_port, target_port, byte_count):
    """Forward TCP connections, and add the bytes of both directions to `byte_count`."""

    async def forward_bytes(reader, writer):
        with suppress(OSError):
            while chunk := await reader.read(1 << 18):
                byte_count.value += len(chunk)
                writer.write(chunk)
                await writer.drain()
        writer.close()

    async def handle_connection(client_reader, client_writer):
        with suppress(OSError):
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", target_port)
            await asyncio.gather(
                forward_bytes(client_reader, server_writer),
                forward_bytes(server_reader, client_writer),
            )
        client_writer.close()

    async def run():
        server = await asyncio.start_server(handle_connection, "127.0.0.1", listen_port)
        await server.serve_forever()

    initialize_process(root / "proxy.log")
    asyncio.run(run())

"""A protocol violation or an exceeded limit affects only the offending station's stream."""

import asyncio
import gc
import time
from contextlib import asynccontextmanager
from datetime import timedelta

import grpc
import numpy as np
import pytest

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.protocol import codec
from chargefed.protocol import service_pb2 as pb
from chargefed.protocol.handler import Message
from chargefed.runtime.errors import PeerError
from chargefed.runtime.local_time import get_local_day
from chargefed.security.identity import Identity
from cs_client.transport.channel import ProviderEndpoint
from cs_client.transport.connection import perform_handshake, read_frame
from csp_server.connections.station_connection import MAX_QUEUED_MESSAGES, StationConnection
from csp_server.rpc import streams
from csp_server.rpc.throttle import ConcurrencyLimiter, EventLoopThrottle
from csp_server.storage import forecasts
from tests.support.in_process_federation import create_in_process_federation, wait_until

pytestmark = pytest.mark.anyio

IDLE_SCHEDULE = {"min_stations": 99}


@asynccontextmanager
async def open_raw_stream(credentials):
    """Open a stream whose `write` accepts a Frame or arbitrary bytes."""
    endpoint = ProviderEndpoint.from_federation_info(credentials.federation_info)
    async with endpoint.open_channel(0, credentials.tls_key, credentials.certificate) as channel:
        yield channel.stream_stream(
            "/chargefed.v1.Federation/Join",
            lambda frame: frame if isinstance(frame, bytes) else frame.SerializeToString(),
            pb.Frame.FromString,
        )()


async def read_until_error(call):
    with pytest.raises((grpc.aio.AioRpcError, PeerError)) as exception_info:
        async with asyncio.timeout(20):
            while True:
                await read_frame(call)
    return str(exception_info.value)


def build_forecast_message(kwh, days_ahead=1):
    day = get_local_day(time.time(), "UTC") + timedelta(days=days_ahead)
    forecast = DayForecast(
        "", day, "UTC", 15, np.full(96, kwh), np.zeros((96, 9)), 0, None, 0, "ok"
    )
    return day, Message(pb.FORECAST, codec.encode_forecast(forecast))


def corrupt_frame(frame):
    frame.records[0].sealed = b"x" + frame.records[0].sealed
    return [frame]


SYNC = Message(pb.SYNC)
INVALID_FRAMES = {
    "malformed frame": lambda cipher: [b"\xff\xff\xff"],
    "expected an encrypted record": lambda cipher: [b""],
    "was altered": lambda cipher: corrupt_frame(cipher.encrypt_messages(SYNC)),
    "replayed": lambda cipher: [cipher.encrypt_messages(SYNC)] * 2,
    "one record per frame": lambda cipher: [cipher.encrypt_messages(SYNC, SYNC)],
    "may not send": lambda cipher: [cipher.encrypt_messages(Message(pb.TASK))],
    "unsolicited update": lambda cipher: [cipher.encrypt_messages(Message(pb.UPDATE))],
    "malformed Forecast": lambda cipher: [cipher.encrypt_messages(Message(pb.FORECAST, b"\xff"))],
    "malformed certificate request": lambda cipher: [
        cipher.encrypt_messages(Message(pb.CERTIFICATE_REQUEST))
    ],
    "record is larger": lambda cipher: [
        cipher.encrypt_messages(Message(pb.FORECAST, bytes(300_000)))
    ],
    "message larger than max": lambda cipher: [
        cipher.encrypt_messages(Message(pb.UPDATE, bytes(2_000_000)))
    ],
}


async def test_each_invalid_frame_closes_only_its_own_stream(tmp_path):
    async with create_in_process_federation(tmp_path, schedule=IDLE_SCHEDULE) as federation:
        provider_task = federation.start_provider()
        healthy = await federation.start_station("healthy")
        for index, (cause, build_frames) in enumerate(INVALID_FRAMES.items()):
            credentials = (await federation.enrol_station(f"bad-{index}")).credentials
            async with open_raw_stream(credentials) as call:
                for frame in build_frames(
                    (await perform_handshake(call, credentials, federation.clock)).upstream
                ):
                    await call.write(frame)
                assert cause in await read_until_error(call)
        for cause, hello in [("malformed frame", b"\xff\xff"), ("malformed hello", b"")]:
            async with open_raw_stream(credentials) as call:
                await read_frame(call)
                await call.write(hello)
                assert cause in await read_until_error(call)
        await wait_until(lambda: "was altered" in federation.get_status("bad-2").reason)
        assert healthy.session_count == 1
        assert not provider_task.done()


@pytest.mark.parametrize("cause", ["closed", "rejected", "expired"])
async def test_closed_stream_leaves_no_reference_cycle(tmp_path, monkeypatch, request, cause):
    def list_live_connections():
        return [
            o for o in gc.get_objects() if type(o) is StationConnection and o.station_id == cause
        ]

    monkeypatch.setattr(streams, "MAX_SESSION_S", 2 if cause == "expired" else 100)
    async with create_in_process_federation(tmp_path, schedule=IDLE_SCHEDULE) as federation:
        federation.start_provider()
        credentials = (await federation.enrol_station(cause)).credentials
        async with open_raw_stream(credentials) as call:
            await perform_handshake(call, credentials, federation.clock)
            await wait_until(lambda: bool(list_live_connections()))
            gc.disable()
            request.addfinalizer(gc.enable)
            if cause == "rejected":
                await call.write(b"\xff\xff\xff")
            if cause != "closed":
                await read_until_error(call)
        await wait_until(lambda: not list_live_connections(), 5)


async def test_stalled_handshakes_are_limited_and_time_out(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "HANDSHAKE_TIMEOUT_S", 2)
    async with create_in_process_federation(tmp_path, schedule=IDLE_SCHEDULE) as federation:
        federation.start_provider()
        credentials = (await federation.enrol_station("staller")).credentials

        async def stall_handshake():
            async with open_raw_stream(credentials) as call:
                return await read_until_error(call)

        stalled = asyncio.gather(*(stall_handshake() for _ in range(12)))
        depot = await federation.start_station("depot")
        await wait_until(lambda: depot.session_count)
        errors = await stalled
        assert sum("timed out" in error for error in errors) == streams.MAX_STREAMS_PER_STATION
        assert sum("too many" in error for error in errors) == 12 - streams.MAX_STREAMS_PER_STATION


async def test_records_are_rate_limited_per_station(tmp_path):
    async with create_in_process_federation(
        tmp_path, schedule=IDLE_SCHEDULE, limits={"records_per_s": 1}
    ) as federation:
        federation.start_provider()
        flooder, depot = (
            await federation.start_station("flooder"),
            await federation.start_station("depot"),
        )
        await wait_until(lambda: flooder.session_count and depot.session_count)
        for kwh in range(300):
            await flooder.connection.send_message(build_forecast_message(kwh)[1], "a forecast")
        day, message = build_forecast_message(7)
        await depot.connection.send_message(message, "a forecast")
        await wait_until(lambda: len(federation.run_query(forecasts.get_day_forecasts, day)) == 2)
        assert (
            federation.run_query(forecasts.get_day_forecasts, day)["flooder"].forecast.mean[0] < 60
        )


async def test_forecasts_after_the_gate_are_marked_late(tmp_path):
    async with create_in_process_federation(
        tmp_path, schedule=IDLE_SCHEDULE | {"gate": "00:00"}
    ) as federation:
        federation.start_provider()
        depot = await federation.start_station("depot")
        await wait_until(lambda: depot.session_count)
        days = {}
        for days_ahead in (30, 1, 2):
            days[days_ahead], message = build_forecast_message(1, days_ahead)
            await depot.connection.send_message(message, "a forecast")
        stored = await wait_until(
            lambda: federation.run_query(forecasts.get_day_forecasts, days[2])
        )
        assert not stored["depot"].late
        assert federation.run_query(forecasts.get_day_forecasts, days[1])["depot"].late
        assert not federation.run_query(forecasts.get_day_forecasts, days[30])

        on_time = federation.run_query(forecasts.get_latest_forecasts)["depot"]
        with federation.provider.database.begin_write() as db:
            forecasts.add_forecasts(
                db, [forecasts.ReceivedForecast(on_time.forecast, 1, late=True)]
            )
        assert (
            federation.run_query(forecasts.get_latest_forecasts)["depot"].received_at
            == on_time.received_at
        )


async def test_send_queue_overflow_closes_the_connection():
    connection = StationConnection(Identity.generate("fed", "station", "depot", 1), None, 1)
    for _ in range(MAX_QUEUED_MESSAGES):
        connection.send(SYNC)
    assert not connection.close_reason
    connection.send(SYNC)
    assert "send queue overflow" in connection.close_reason


async def test_concurrency_limiter_releases_stalled_slots_after_the_timeout():
    limiter, admitted = ConcurrencyLimiter(2, slot_timeout_s=0.2), []

    async def stall_handshake(index):
        async with limiter.acquire_slot():
            admitted.append(index)
            await asyncio.Event().wait()

    tasks = asyncio.gather(*map(stall_handshake, range(5)))
    await asyncio.sleep(0)
    assert admitted == [0, 1]
    await wait_until(lambda: len(admitted) == 5)
    tasks.cancel()
    with pytest.raises(asyncio.CancelledError):
        await tasks


async def test_event_loop_throttle_is_fifo_and_cancellation_consumes_no_permit():
    throttle, completed, counts_per_iteration = EventLoopThrottle(3), [], []

    async def run_step(index):
        await throttle.acquire()
        completed.append(index)

    tasks = [asyncio.ensure_future(run_step(index)) for index in range(11)]
    for _ in range(20):
        previous_count = len(completed)
        await asyncio.sleep(0)
        tasks[4].cancel()
        counts_per_iteration.append(len(completed) - previous_count)
    assert completed == [index for index in range(11) if index != 4]
    assert max(counts_per_iteration) == 3

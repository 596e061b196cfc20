"""Stations behind an outbound proxy, and on a link of 16 kbit/s."""

import asyncio
import base64
import os
import signal

import pytest

from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import DECLINE, STANDING, TASK
from chargefed.runtime.clock import SYSTEM_CLOCK
from chargefed.runtime.errors import InputError
from chargefed.security.invitation import Invitation
from cs_client.storage.station_store import StationStore
from cs_client.transport import channel
from cs_client.transport.channel import ProviderEndpoint, build_proxy_options
from cs_client.transport.connection import ProviderConnection
from cs_client.transport.enrolment import enrol_station
from csp_server.storage import history
from tests.operations.tunnel import serve_tunnel
from tests.support.in_process_federation import (
    ToyTrainer,
    cancel_task,
    create_in_process_federation,
    wait_until,
)
from tests.support.subprocess_federation import SubprocessFederation

pytestmark = pytest.mark.anyio

HOST = "provider.invalid"  # Only the proxy can reach it.
SLOW_LINK = {"bytes_per_s": 2000, "delay_s": 0.3}


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


async def enrol_behind_proxy(federation, name):
    direct = await federation.enrol_station(name)
    info = direct.credentials.federation_info
    endpoint = ProviderEndpoint(info, HOST, info.port)
    return ProviderConnection(direct.store, direct.credentials, endpoint, direct.clock)


async def test_station_on_a_slow_link_is_in_every_round(tmp_path, monkeypatch):
    schedule = {"min_stations": 3, "grace_s": 0}
    async with (
        create_in_process_federation(tmp_path, schedule=schedule) as federation,
        serve_tunnel(port := federation.provider.settings.port, **SLOW_LINK) as (proxy, requests),
    ):
        monkeypatch.setenv("HTTPS_PROXY", f"http://user:p%40ss@127.0.0.1:{proxy}")
        provider_task = federation.start_provider(rounds=3)
        slow = ToyTrainer(await enrol_behind_proxy(federation, "quay"))
        federation.start_task(slow.connection.run([slow]))
        for name in ("depot", "mall"):
            await federation.start_station(name)
        await wait_until(provider_task.done, 60)

        reports = federation.run_query(history.list_round_reports)
    assert [report.stations["quay"].accepted for report in reports] == [True] * 3
    assert requests[0].startswith(f"CONNECT {HOST}:{port} ")
    assert base64.b64encode(b"user:p@ss").decode() in requests[0]


async def test_session_survives_a_model_and_a_task_that_take_twenty_seconds(tmp_path, monkeypatch):
    class DecliningHandler(MessageHandler):
        message_types, session_count = (TASK,), 0

        def on_connect(self, connection):
            self.session_count += 1

        async def handle_message(self, connection, message):
            await connection.send_message(Message(DECLINE, b"", message.round), "a refusal")

    async with (
        create_in_process_federation(
            tmp_path, forecaster=True, schedule={"min_stations": 1}
        ) as federation,
        serve_tunnel(federation.provider.settings.port, **SLOW_LINK) as (proxy, _),
    ):
        monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{proxy}")
        federation.start_provider(rounds=9)
        connection, handler = await enrol_behind_proxy(federation, "quay"), DecliningHandler()
        federation.start_task(connection.run([handler]))

        await wait_until(lambda: federation.get_status().round, 90)

        assert handler.session_count == 1


async def test_silent_provider_is_detected_by_the_ping_timeout(tmp_path, monkeypatch):
    short_timers = {"grpc.keepalive_time_ms": 6000, "grpc.http2.ping_timeout_ms": 2000}
    options = list((dict(channel.CONNECTION_OPTIONS) | short_timers).items())
    monkeypatch.setattr(channel, "CONNECTION_OPTIONS", options)

    class FreezingHandler(MessageHandler):
        message_types, is_frozen, is_disconnected = (STANDING,), False, False

        async def handle_message(self, connection, message):
            if not self.is_frozen:
                self.is_frozen = True
                federation.processes["provider"].send_signal(signal.SIGSTOP)

        def on_disconnect(self, connection):
            self.is_disconnected = True

    with SubprocessFederation(tmp_path, ["depot"], days=3) as federation:
        federation.start_provider()
        invitation, store = Invitation.load(tmp_path / "depot.invitation"), StationStore(tmp_path)
        info, handler = invitation.federation_info, FreezingHandler()
        direct = ProviderEndpoint.from_federation_info(info)
        credentials = await enrol_station(store, invitation, direct, SYSTEM_CLOCK)
        async with serve_tunnel(info.port, delay_s=0.3) as (proxy, _):
            monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{proxy}")
            endpoint = ProviderEndpoint(info, HOST, info.port)
            connection = ProviderConnection(store, credentials, endpoint, SYSTEM_CLOCK)
            task = asyncio.create_task(connection.run([handler]))
            try:
                await wait_until(lambda: handler.is_disconnected, 40)
                assert handler.is_frozen
            finally:
                await cancel_task(task)
                federation.processes["provider"].send_signal(signal.SIGCONT)


def test_proxy_is_skipped_for_no_proxy_and_loopback_and_must_be_http(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "https://user:secret@proxy.invalid")
    monkeypatch.setenv("NO_PROXY", "other.invalid,.example.invalid")
    for host in ("csp.example.invalid", "127.0.0.1"):
        assert build_proxy_options(host) == [("grpc.enable_http_proxy", False)]
    with pytest.raises(InputError, match="must be an http:// URL") as error:
        build_proxy_options(HOST)
    assert "secret" not in str(error.value)

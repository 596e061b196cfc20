import asyncio
import socket

import pytest

from chargefed.runtime.errors import ChargefedError
from csp_server.rpc.health import check_health
from tests.support.in_process_federation import create_in_process_federation

pytestmark = pytest.mark.anyio


async def test_probe_connects_locally_and_verifies_federation_certificate(tmp_path, monkeypatch):
    async with (
        create_in_process_federation(tmp_path / "a") as federation,
        create_in_process_federation(tmp_path / "b") as other_federation,
    ):
        federation.start_provider()
        await federation.enrol_station("depot")
        directory, port = federation.provider.directory, federation.provider.settings.port
        with (directory / "settings.toml").open("a") as file:
            file.write("mistyped = 1\n")
        assert await asyncio.to_thread(check_health, directory, 10) == f"127.0.0.1:{port + 1}"

        monkeypatch.setenv("CHARGEFED_PORT", str(port))
        with pytest.raises(ChargefedError, match=r"(?i)certificate"):
            await asyncio.to_thread(check_health, other_federation.provider.directory, 10)


async def test_probe_times_out_on_unresponsive_port(tmp_path):
    async with create_in_process_federation(tmp_path) as federation:
        with (
            socket.create_server(("127.0.0.1", federation.provider.settings.port + 1)),
            pytest.raises(ChargefedError, match=r"no answer within 0\.2 s"),
        ):
            check_health(federation.provider.directory, 0.2)

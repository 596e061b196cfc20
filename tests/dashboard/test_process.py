import asyncio
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from chargefed.protocol.network import DASHBOARD_PORT_OFFSET
from chargefed.runtime.errors import ChargefedError
from csp_server.connections.metrics import Metrics
from csp_server.dashboard import server
from csp_server.provider import open_provider
from tests.dashboard import seeding
from tests.support.subprocess_federation import wait_until_blocking

PARENT = """
import asyncio, pathlib, sys
from csp_server.connections.metrics import Metrics
from csp_server.provider import open_provider
from csp_server.dashboard.server import serve_dashboard

async def main():
    metrics = Metrics()
    metrics.round.set(7)
    with open_provider(pathlib.Path(sys.argv[1])) as provider:
        async with serve_dashboard(provider, metrics):
            print(flush=True)
            await asyncio.sleep(300)

asyncio.run(main())
"""


def list_child_pids(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def test_a_port_in_use_is_one_clear_error(tmp_path):
    async def serve(provider):
        async with server.serve_dashboard(provider, Metrics()):
            pass

    with (
        open_provider(seeding.create_provider(tmp_path)) as provider,
        socket.create_server(("127.0.0.1", provider.settings.port + DASHBOARD_PORT_OFFSET)),
        pytest.raises(ChargefedError, match=r"cannot listen on 127.0.0.1:\d+: the port is in use"),
    ):
        asyncio.run(serve(provider))


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the child through /proc")
def test_the_child_starts_on_demand_comes_back_and_dies_with_a_killed_provider(tmp_path):
    with open_provider(seeding.create_provider(tmp_path)) as provider:
        token, url = seeding.read_token(provider), seeding.get_origin(provider)
    command = [sys.executable, "-c", PARENT, provider.directory]
    parent = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def get(path):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx2.get(url + path, headers=headers, timeout=120, trust_env=False)

    try:
        wait_until_blocking(lambda: parent.stdout.readline() == "\n")
        assert list_child_pids(parent.pid) == []
        assert "chargefed_round 7.0" in get("/metrics").text
        (child,) = list_child_pids(parent.pid)
        assert os.getpriority(os.PRIO_PROCESS, child) >= 10

        os.kill(child, signal.SIGKILL)
        wait_until_blocking(lambda: not list_child_pids(parent.pid))
        (provider.directory / "federation.db").write_bytes(b"damaged" * 1000)
        assert "chargefed_round 7.0" in get("/metrics").text
        assert "the database" in get("/api/stations").json()["error"]
    finally:
        parent.kill()
        output, _ = parent.communicate(timeout=30)  # The child holds this pipe too.
    wait_until_blocking(lambda: is_free(provider.settings.port + DASHBOARD_PORT_OFFSET), 10)
    assert token not in output

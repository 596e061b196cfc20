"""The provider's side of the dashboard: it holds the port, and a child process does the work.

In a process of its own, at low priority, a page can neither hold the provider's interpreter lock
nor take a core that a round needs. The child starts with the first connection, so a dashboard
that nobody opens costs nothing. It is sent JSON lines: the settings, and then the metrics.
"""

import asyncio
import json
import socket
import sys
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress

import structlog
from prometheus_client import generate_latest

from chargefed.protocol.network import DASHBOARD_PORT_OFFSET, format_address, is_loopback
from chargefed.runtime.errors import ChargefedError
from csp_server.connections.metrics import Metrics
from csp_server.paths import TOKEN_FILE
from csp_server.provider import Provider

METRICS_INTERVAL_S = 1
RESTART_DELAY_S = 2

log = structlog.get_logger()


@asynccontextmanager
async def serve_dashboard(provider: Provider, metrics: Metrics) -> AsyncGenerator[None]:
    host, port = provider.settings.dashboard_listen, provider.settings.port + DASHBOARD_PORT_OFFSET
    with _open_listener(host, port) as listener:
        token_file = str(provider.directory / TOKEN_FILE)
        log.info("dashboard", url=f"http://{format_address(host, port)}/", token_file=token_file)
        if not is_loopback(host):
            log.warning("the dashboard speaks plain HTTP; reach it only through a TLS proxy")
        supervisor = asyncio.ensure_future(_supervise_child(provider, metrics, listener))
        try:
            yield
        finally:
            supervisor.cancel()
            await asyncio.wait([supervisor])


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        raise ChargefedError(
            f"the dashboard cannot listen on {format_address(host, port)}: the port is in use, "
            "or the address is not this machine's"
        ) from error


async def _supervise_child(provider: Provider, metrics: Metrics, listener: socket.socket) -> None:
    while True:
        await _wait_for_connection(listener)
        try:
            await _run_child(provider, metrics, listener)
        except OSError as error:
            log.error("the dashboard stopped; the next request starts it again", cause=str(error))
        await asyncio.sleep(RESTART_DELAY_S)


async def _wait_for_connection(listener: socket.socket) -> None:
    loop, readable_event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, readable_event.set)
    try:
        await readable_event.wait()
    finally:
        loop.remove_reader(listener)


async def _run_child(provider: Provider, metrics: Metrics, listener: socket.socket) -> None:
    # -P keeps packages in the working directory from shadowing the installed ones.
    command = [sys.executable, "-P", "-m", "csp_server.dashboard.child"]
    child = await asyncio.create_subprocess_exec(
        *command,
        provider.directory,
        str(listener.fileno()),
        stdin=asyncio.subprocess.PIPE,
        pass_fds=[listener.fileno()],
        # Ctrl-C reaches only the provider. A new session would also get its own share of the CPU.
        process_group=0,
    )
    assert child.stdin
    try:
        line = provider.settings.model_dump_json(exclude_unset=True)
        child.stdin.write(f"{line}\n".encode())
        while child.returncode is None:
            line = json.dumps(generate_latest(metrics.registry).decode())
            child.stdin.write(f"{line}\n".encode())
            await child.stdin.drain()
            await asyncio.sleep(METRICS_INTERVAL_S)
        raise ChildProcessError(f"exit status {child.returncode}")
    finally:
        child.stdin.close()  # It exits on this by itself, as it does when the provider is killed.
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()

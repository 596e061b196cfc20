"""Manage local child processes, and find free ports for them."""

import os
import random
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from chargefed.protocol.network import DASHBOARD_PORT_OFFSET
from chargefed.runtime.errors import ChargefedError

STOP_TIMEOUT_S = 10


def find_free_ports() -> int:
    """Return the first of three consecutive free ports below the ephemeral range."""
    for base_port in random.SystemRandom().sample(
        range(12_000, 32_000, DASHBOARD_PORT_OFFSET + 1), 100
    ):
        with suppress(OSError), ExitStack() as stack:
            for port in range(base_port, base_port + DASHBOARD_PORT_OFFSET + 1):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return base_port
    raise ChargefedError("found no three consecutive free ports on 127.0.0.1 in 100 attempts")


class ChildProcesses:
    def __init__(
        self, log_directory: Path, extra_environment: Mapping[str, str] | None = None
    ) -> None:
        self._extra_environment = dict(extra_environment or {})
        self._log_directory = log_directory
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self._log_directory.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            try:
                process.communicate(timeout=STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def start(self, name: str, role: str, *arguments: object) -> None:
        """Start `role`: csp_server, cs_client or poisoner. Any earlier `name` must have exited."""
        # -P keeps modules in the working directory from shadowing installed packages.
        command = [sys.executable, "-P", "-m", "csp_server.simulation.child", role]
        with self.get_log_path(name).open("ab" if name in self.processes else "wb") as log:
            self.processes[name] = subprocess.Popen(
                [*command, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | self._extra_environment,
                # SIGINT goes only to the parent, which terminates its children.
                start_new_session=True,
            )

    def get_log_path(self, name: str) -> Path:
        return self._log_directory / f"{name}.log"

    def require_running(self) -> None:
        for name, process in self.processes.items():
            if process.poll() is not None:
                last_line = (
                    self.get_log_path(name).read_text(errors="replace").strip().rpartition("\n")[2]
                )
                raise ChargefedError(
                    f"{name} stopped early ({last_line}); see {self.get_log_path(name)}"
                )

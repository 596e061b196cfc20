"""Two providers, PostgreSQL and stations as real processes, each in its own network namespace."""

import json
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from benchmarks.hosts import Network
from chargefed.demand.series import DemandSeries
from chargefed.runtime.clock import SimulatedClock
from chargefed.runtime.files import write_atomically
from csp_server.admin import provision
from csp_server.provider import open_provider
from csp_server.settings import Settings
from csp_server.simulation.demo_fleet import format_series_csv
from tests.operations.postgres import PostgresCluster

PROVIDERS = ("provider-a", "provider-b")
DATABASE, OPERATOR = "database", "operator"
TIMEOUT_S = 180

type LogEntry = dict[str, Any]  # a parsed log line, plus "host" and the timestamp "at"


class Fleet:
    """Stations connect to one host name, which resolves to both providers' addresses."""

    def __init__(self, root: Path, sites: Sequence[DemandSeries], settings: str) -> None:
        self.root, self.stations = root, [series.site_id for series in sites]
        self._sites, self._settings = sites, settings
        self.clocks = {
            host: SimulatedClock(root / f"{host}.clock")
            for host in (OPERATOR, *PROVIDERS, *self.stations)
        }
        self.set_time(time.time())
        self.network = Network([DATABASE, *PROVIDERS, *self.stations], root)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.entries: list[LogEntry] = []
        self._log_offsets: dict[str, int] = {}
        self._log_lock = threading.Lock()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.network)
            self._hosts_file = self.network.write_hosts_file(provider=PROVIDERS)
            cluster = PostgresCluster(
                self.network.addresses[DATABASE], self.network.get_command_prefix(DATABASE)
            )
            self.cluster = stack.enter_context(cluster)
            self._create_federation()
            self.provider = stack.enter_context(
                open_provider(self.root / OPERATOR, self.clocks[OPERATOR])
            )
            provision.invite_stations(
                self.provider, self.root / "authority", self.stations, self.root
            )
            stack.callback(lambda: [self.kill_host(host) for host in list(self.processes)])
            for host in (*self.stations, *PROVIDERS):
                self.start_host(host)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def start_host(self, host: str) -> None:
        directory, environment = self.root / host, {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        if host in PROVIDERS:
            command = ["csp_server", "run", directory]
            environment["CHARGEFED_DATABASE_URL"] = self.cluster.url
        else:
            command = ["cs_client", "run", directory, f"--data={directory}.csv"]
            command += [
                f"--timezone={self._sites[0].timezone}",
                f"--invitation={directory}.invitation",
            ]
        wrapper = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', self._hosts_file]
        with (self.root / f"{host}.log").open("ab") as log:
            self.processes[host] = subprocess.Popen(
                [*self.network.get_command_prefix(host), *wrapper, sys.executable, "-m", *command],
                cwd=Path(__file__).parents[1],
                env=environment | self.clocks[host].environment,
                stdout=log,
                stderr=log,
            )

    def set_time(self, timestamp: float) -> None:
        for clock in self.clocks.values():
            clock.set_time(timestamp)

    def shift_clocks(self, hosts: Sequence[str], offset_s: float) -> None:
        for host in hosts:
            self.clocks[host].advance(offset_s)

    def write_demand_files(self, until: float) -> None:
        for series in self._sites:
            path = self.root / f"{series.site_id}.csv"
            write_atomically(path, format_series_csv(series.until(until)))

    def kill_host(self, host: str) -> None:
        process = self.processes.pop(host)
        process.kill()
        process.wait()

    def read_log_events(self, event: str, since: float = 0) -> list[LogEntry]:
        """Return all hosts' entries of `event` after the timestamp `since`, oldest first."""
        with self._log_lock:
            for host in (*PROVIDERS, *self.stations):
                self._read_new_entries(host)
            entries = [e for e in self.entries if e["event"] == event and e["at"] > since]
        return sorted(entries, key=lambda entry: entry["at"])

    def get_leader(self) -> str:
        return self.read_log_events("serving")[-1]["host"]

    def wait_until[Result](self, condition: Callable[[], Result], description: str) -> Result:
        deadline = time.monotonic() + TIMEOUT_S
        while not (result := condition()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out after {TIMEOUT_S} s waiting for {description}")
            self._restart_exited_providers()
            time.sleep(0.05)
        return result

    def _restart_exited_providers(self) -> None:
        """Restart a provider that exited without its database, as systemd would."""
        for host, process in list(self.processes.items()):
            if process.poll() is not None:
                last_line = (self.root / f"{host}.log").read_text().splitlines()[-1]
                if not last_line.startswith("error: the database"):
                    raise RuntimeError(f"{host} exited unexpectedly: {last_line}")
                self.start_host(host)

    def _read_new_entries(self, host: str) -> None:
        with (self.root / f"{host}.log").open("rb") as log:
            log.seek(self._log_offsets.get(host, 0))
            complete_lines, separator, _ = log.read().rpartition(b"\n")
        self._log_offsets[host] = self._log_offsets.get(host, 0) + len(complete_lines + separator)
        for line in complete_lines.splitlines():
            if line.startswith(b"{"):
                entry = json.loads(line)
                timestamp = datetime.fromisoformat(entry["timestamp"]).timestamp()
                self.entries.append(entry | {"host": host, "at": timestamp})

    def _create_federation(self) -> None:
        """The operator connects through the Unix socket, which network partitions do not affect."""
        directory, resolution = self.root / OPERATOR, self._sites[0].resolution_minutes
        settings = Settings(
            host="provider", timezone=self._sites[0].timezone, database_url=self.cluster.local_url
        )
        provision.create_federation_from_history(
            directory, self.root / "authority", settings, resolution, [], self.clocks[OPERATOR]
        )
        with (directory / "settings.toml").open("a") as file:
            file.write(self._settings)
        for host in PROVIDERS:
            shutil.copytree(directory, self.root / host)
        self.write_demand_files(time.time())

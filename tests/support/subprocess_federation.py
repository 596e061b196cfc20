"""A federation of real processes, driven only by the documented commands."""

import json
import os
import subprocess
import sys
import time
import tomllib
from datetime import timedelta

from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.clock import SYSTEM_CLOCK, SimulatedClock
from chargefed.runtime.local_time import get_local_day
from csp_server.simulation.demo_fleet import format_series_csv
from csp_server.simulation.processes import ChildProcesses, find_free_ports
from tests.support.settings_file import merge_settings

TIMEZONE = "Europe/Berlin"


def run_command(package, *arguments, expected_status=0, env=None):
    result = subprocess.run(
        [sys.executable, "-m", package, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=240,
        env=env,
        check=False,
    )
    assert result.returncode == expected_status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def wait_until_blocking(condition, timeout_s=120):
    """Poll `condition` until its result is truthy, and return that result."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(0.1)
    return result


class SubprocessFederation(ChildProcesses):
    """A context manager that terminates its processes on exit. All of them use `clock`.

    Each station has `days` of simulated demand, which end `age_days` before today on `clock`.
    """

    def __init__(
        self, root, names, *init_flags, settings="", days=70, age_days=0, clock=SYSTEM_CLOCK
    ):
        self._clock_variables = clock.environment if isinstance(clock, SimulatedClock) else {}
        super().__init__(root / "logs", self._clock_variables)
        self.root, self.provider, self.port = root, root / "provider", find_free_ports()
        self.clock = clock
        self.run_server_command("init", "--host", "127.0.0.1", "--port", self.port, *init_flags)
        merge_settings(self.provider / "settings.toml", tomllib.loads(settings))
        self.run_server_command("invite", *names, "--out", root)
        end = get_local_day(clock.now(), TIMEZONE) - timedelta(days=age_days)
        fleet = simulate_fleet(
            len(names), days, end=end, timezone=TIMEZONE, resolution_minutes=60, seed=1
        )
        for name, series in zip(names, fleet, strict=True):
            (root / f"{name}.csv").write_text(format_series_csv(series))

    def run_server_command(self, verb, *arguments, expected_status=0):
        return self._run_command(expected_status, "csp_server", verb, self.provider, *arguments)

    def run_client_command(self, verb, name, *arguments, expected_status=0):
        return self._run_command(expected_status, "cs_client", verb, self.root / name, *arguments)

    def get_status(self):
        return json.loads(self.run_server_command("status", "--json").stdout)

    def start_provider(self, *flags):
        self.start("provider", "csp_server", "run", self.provider, *flags)

    def start_station(self, name, *flags):
        data_path, invitation_path = self.root / f"{name}.csv", self.root / f"{name}.invitation"
        defaults = "--data", data_path, "--timezone", TIMEZONE, "--invitation", invitation_path
        self.start(name, "cs_client", "run", self.root / name, *defaults, *flags)

    def read_log_events(self, name, event):
        complete_lines = self.get_log_path(name).read_text().split("\n")[:-1]
        entries = (json.loads(line) for line in complete_lines if line.startswith("{"))
        return [entry for entry in entries if entry["event"] == event]

    def kill_process(self, name):
        self.processes[name].kill()
        self.processes[name].communicate()

    def _run_command(self, expected_status, *arguments):
        env = os.environ | self._clock_variables
        return run_command(*arguments, expected_status=expected_status, env=env)

"""Run deploy/compose.yaml without a Docker engine. Needs root, iproute2 and bubblewrap.

    python -m benchmarks.compose

Each service gets the file's own command, environment and volumes in its own network namespace,
with a read-only root, no capabilities and the image's user id. This Python replaces the image.
The last station is on a slow link, which needs vde-switch and vde-wirefilter.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from benchmarks.hosts import Network, wait_until

REPOSITORY = Path(__file__).resolve().parents[1]
SERVICES = yaml.safe_load((REPOSITORY / "deploy/compose.yaml").read_text())["services"]
STATIONS = [name for name in SERVICES if name.startswith("station")]
SECRET_FILES = {"master-key.json", "secrets.json", "credentials.json", "station.invitation"}
SLOW_STATION, SLOW_RATE_KBIT, SLOW_DELAY_MS = STATIONS[-1], 16, 600
TIMEOUT_S = 1800
POLL_INTERVAL_S = 2


class ComposeProject:
    def __init__(self, root: Path, network: Network) -> None:
        self.root, self._network, self._hosts_file = root, network, network.write_hosts_file()

    def run_command(self, service: str, *command: str, check: bool = True) -> str | None:
        """Run `command` in the sandbox of `service`. Return stdout, or None on failure."""
        result = subprocess.run(
            self._build_sandbox_command(service, command), capture_output=True, text=True
        )
        require_condition(not (check and result.returncode), f"{service}: {result.stderr}")
        return None if result.returncode else result.stdout

    @contextmanager
    def start_services(self) -> Iterator[None]:
        self.run_command("provision", *SERVICES["provision"]["command"])
        with ExitStack() as running:
            for service in ("provider", *STATIONS):
                running.enter_context(self._start_service(service))
            probe = SERVICES["provider"]["healthcheck"]["test"][1:]
            wait_until(
                lambda: self.run_command("provider", *probe, check=False),
                TIMEOUT_S,
                POLL_INTERVAL_S,
            )
            yield

    def get_status(self) -> dict:
        return json.loads(
            self.run_command("provider", "csp-server", "status", "/srv/provider", "--json")
        )

    def list_readable_secrets(self, service: str) -> set[str]:
        file_names = self.run_command(
            service, "find", "/srv", "/tmp", "-type", "f", "-printf", "%f\\n"
        )
        return SECRET_FILES.intersection(file_names.split())

    @contextmanager
    def _start_service(self, service: str) -> Iterator[None]:
        command = self._build_sandbox_command(service, SERVICES[service]["command"])
        with (
            (self.root / f"{service}.log").open("ab") as log,
            subprocess.Popen(command, stdout=log, stderr=log) as sandbox,
        ):
            try:
                yield
                children = Path(f"/proc/{sandbox.pid}/task/{sandbox.pid}/children")
                os.kill(int(children.read_text()), signal.SIGTERM)
                started_at = time.monotonic()
                require_condition(sandbox.wait(60) == 0, f"{service} did not stop cleanly")
                print(f"{service} stopped in {time.monotonic() - started_at:.1f} s")
            finally:
                sandbox.kill()

    def _build_sandbox_command(self, name: str, command: Sequence[str]) -> list[str]:
        service = SERVICES[name]
        isolated = service.get("network_mode") == "none"
        sandbox = (
            ["bwrap", "--unshare-net"]
            if isolated
            else [*self._network.get_command_prefix(name), "bwrap"]
        )
        sandbox += ["--die-with-parent", "--unshare-user", "--uid", "10001", "--gid", "10001"]
        sandbox += ["--cap-drop", "ALL", "--ro-bind", "/", "/", "--dev", "/dev", "--tmpfs", "/srv"]
        for path in service["tmpfs"]:
            sandbox += ["--tmpfs", path]
        for source, target in (
            (self._hosts_file, "/etc/hosts"),
            # The sandbox's own /tmp would hide a checkout or an environment below it.
            *((path, path) for path in (*sys.path, REPOSITORY) if path and Path(path).is_dir()),
            (REPOSITORY / "deploy/provision.py", "/srv/provision.py"),
        ):
            sandbox += ["--ro-bind", str(source), str(target)]
        for volume, target in (mount.split(":") for mount in service["volumes"]):
            (self.root / volume).mkdir(mode=0o700, exist_ok=True)
            sandbox += ["--bind", str(self.root / volume), target]
        sandbox += ["--remount-ro", "/srv", "--chdir", "/", "--clearenv"]
        image = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HOME": "/tmp"}
        image["PYTHONPATH"] = str(REPOSITORY)
        for variable in (image | service.get("environment", {})).items():
            sandbox += ["--setenv", *variable]
        return [*sandbox, *command]


def require_condition(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {message}")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    root = Path(tempfile.mkdtemp(prefix="chargefed-compose-", dir="/tmp"))
    print(f"Logs and volumes are kept in {root}")

    def count_log_events(service: str, event: str) -> int:
        return (root / f"{service}.log").read_text().count(f'"event": "{event}"')

    with (
        Network(["provider", *STATIONS], root) as network,
        network.throttle_link(SLOW_STATION, SLOW_RATE_KBIT, SLOW_DELAY_MS),
    ):
        project, started_at = ComposeProject(root, network), time.monotonic()
        with project.start_services():
            wait_until(
                lambda: count_log_events("provider", "next campaign"), TIMEOUT_S, POLL_INTERVAL_S
            )
            initial_status = project.get_status()
            elapsed_s = time.monotonic() - started_at
            print(f"First up: {initial_status['round']} rounds within {elapsed_s:.0f} s")
            require_condition(
                project.list_readable_secrets("provider") == {"secrets.json"},
                "the provider can read unexpected secrets",
            )
            for station in initial_status["stations"]:
                name, expected_secrets = station["name"], {"credentials.json", "station.invitation"}
                print(f"{name}: {station['state']}, {station['reward_kwh']:.0f} kWh")
                require_condition(
                    station["state"] == "active" and station["reward_kwh"],
                    f"{name} is inactive or has no award",
                )
                require_condition(
                    (root / name / "forecast.csv").exists(), f"{name} has no forecast.csv"
                )
                require_condition(
                    project.list_readable_secrets(name) == expected_secrets,
                    f"{name} can read unexpected secrets",
                )
            wait_until(
                lambda: count_log_events(SLOW_STATION, "forecast aggregated"), 180, POLL_INTERVAL_S
            )
            require_condition(
                count_log_events(SLOW_STATION, "connected") == 1, f"{SLOW_STATION} reconnected"
            )
            print(f"{SLOW_STATION} trained and aggregated in one session on the slow link")
            backup = "backup", "/srv/provider", "--out", "/srv/backups/first.zip"
            project.run_command("provider", "csp-server", *backup)
        session_counts = {name: count_log_events(name, "connected") for name in STATIONS}
        with project.start_services():
            wait_until(
                lambda: all(count_log_events(n, "connected") > session_counts[n] for n in STATIONS),
                TIMEOUT_S,
                POLL_INTERVAL_S,
            )
            require_condition(
                project.get_status()["round"] == initial_status["round"],
                "the round changed after a restart",
            )
            require_condition(
                all(count_log_events(name, "enrolled") == 1 for name in STATIONS),
                "a station did not enrol exactly once",
            )
    print(
        "Each service could read only its own secrets, exited with status 0, and resumed its state."
    )


if __name__ == "__main__":
    main()

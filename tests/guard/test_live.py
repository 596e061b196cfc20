"""Real processes: a provider, and two stations that follow their flow logs."""

import json
import shutil
import subprocess
import sys

from csp_server.admin import alert_listings
from csp_server.provider import open_provider
from csp_server.storage.guard import list_reports
from tests.guard.traffic import generate_flows
from tests.support.subprocess_federation import (
    SubprocessFederation,
    run_command,
    wait_until_blocking,
)


def test_signature_accepted_from_one_station_alerts_at_another(trained_directory, tmp_path):
    def run_guard_command(subcommand, *arguments):
        return run_command(
            "csp_server", "guard", subcommand, federation.provider, *arguments
        ).stdout

    def append_flows(name, rows):
        path = tmp_path / f"{name}-flows.csv"
        header = not path.exists()
        with path.open("a") as file:
            file.write(rows.write_csv(include_header=header))

    def read_guard_file(name, file_name):
        path = tmp_path / name / "guard" / file_name
        return path.read_text() if path.exists() else ""

    def list_pending_cases():
        with open_provider(federation.provider) as provider, provider.database.begin_read() as db:
            return alert_listings.list_pending_cases(db, list_reports(db))

    with SubprocessFederation(tmp_path, ["north", "south"], days=8) as federation:
        federation.start_provider("--min-stations", 3)
        for name in ("north", "south"):
            shutil.copytree(trained_directory / "guard", tmp_path / name / "guard")
            append_flows(name, generate_flows(count=5))
            federation.start_station(name, "--traffic-log", tmp_path / f"{name}-flows.csv")

        append_flows("north", generate_flows("overload", 10))
        wait_until_blocking(list_pending_cases)
        case = json.loads(run_guard_command("queue", "--json"))[0]
        assert (case["station"], case["unusual"]["limit"]) == ("north", 90)
        assert "for overload: limit=" in run_guard_command(
            "accept", case["case"], "--attack", "overload"
        )

        wait_until_blocking(lambda: "overload" in read_guard_file("south", "state.json"))
        (tmp_path / "south-flows.csv").rename(tmp_path / "south-flows.csv.1")
        append_flows("south", generate_flows("overload", 10, seed=1))
        wait_until_blocking(lambda: "overload" in read_guard_file("south", "alerts.json"))
        alert = json.loads(read_guard_file("south", "alerts.json").splitlines()[0])["guard"]
        assert (alert["verdict"], alert["detector"]) == ("overload", "signature")

        # South also received and verified north's offer.
        assert "north" in json.loads(read_guard_file("south", "state.json"))["neighbours"]["known"]
    assert {process.returncode for process in federation.processes.values()} == {0}


def test_station_without_traffic_log_does_not_import_the_guard():
    script = (
        "import sys, cs_client.cli.main, cs_client.station\n"
        "sys.exit(any(name.startswith('cs_client.guard') for name in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0

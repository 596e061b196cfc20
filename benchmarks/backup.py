"""Time and memory of `backup`, `restore` and `health`, on a database filled with random rows.

python -m benchmarks.backup [--stations 1000] [--days 60] [--rounds 200]
"""

import argparse
import random
import tempfile
from datetime import date, timedelta
from pathlib import Path

from benchmarks.resource_usage import measure_process
from csp_server.provider import open_provider
from csp_server.simulation.processes import ChildProcesses, find_free_ports
from csp_server.storage import tables
from tests.operations.postgres import PostgresCluster
from tests.support.subprocess_federation import wait_until_blocking

FORECAST_BYTES = 96 * 10 * 4


def measure_command(label: str, *arguments: object) -> None:
    print(f"{label}: {measure_process('-m', 'csp_server', *arguments)}")


def insert_random_rows(
    directory: Path, station_count: int, day_count: int, round_count: int
) -> None:
    rng, station_ids = random.Random(0), [f"station-{index}" for index in range(station_count)]
    with open_provider(directory) as provider, provider.database.begin_write() as db:
        for index in range(day_count):
            row = {"day": date(2026, 1, 1) + timedelta(index), "received_at": 0, "late": False}
            rows = [
                row | {"station": name, "content": rng.randbytes(FORECAST_BYTES)}
                for name in station_ids
            ]
            db.execute(tables.forecasts.insert(), rows)
        for index in range(round_count):
            row = {
                "round": index,
                "accepted": True,
                "dequeued": False,
                "cluster": 0,
                "reason": "fine",
            }
            rows = [row | {"station": name, "trust": rng.random()} for name in station_ids]
            db.execute(tables.verdicts.insert(), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, default in (("--stations", 1000), ("--days", 60), ("--rounds", 200)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, PostgresCluster() as cluster:
        root = Path(name)
        measure_command(
            "init", "init", root / "a", "--host=127.0.0.1", f"--port={find_free_ports()}"
        )
        with ChildProcesses(root / "logs") as children:
            children.start("provider", "csp_server", "run", root / "a")
            wait_until_blocking(
                lambda: (
                    children.require_running()
                    or '"serving"' in children.get_log_path("provider").read_text()
                )
            )
            measure_command("health", "health", root / "a")
        measure_command(
            "backup of a new federation", "backup", root / "a", "--out", root / "new.zip"
        )
        insert_random_rows(root / "a", options.stations, options.days, options.rounds)
        measure_command("backup of SQLite", "backup", root / "a", "--out", root / "a.zip")
        print(f"The file has {(root / 'a.zip').stat().st_size >> 20} MiB.")
        measure_command("restore to SQLite", "restore", root / "a.zip", root / "b")
        measure_command(
            "restore to PostgreSQL",
            "restore",
            root / "a.zip",
            root / "c",
            "--database",
            cluster.url,
        )
        measure_command("backup of PostgreSQL", "backup", root / "c", "--out", root / "c.zip")


if __name__ == "__main__":
    main()

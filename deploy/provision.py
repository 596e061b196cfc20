"""Prepare the compose file's volumes: a federation, invitations and simulated charging data.

Runs on every `docker compose up`. It is idempotent, except that it extends the data to the present.
"""

import argparse
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.clock import load_clock
from chargefed.runtime.files import write_atomically
from chargefed.runtime.local_time import get_local_day
from cs_client.storage.station_store import StationStore
from csp_server.paths import SECRETS_FILE
from csp_server.simulation.demo_fleet import format_series_csv


def run_server_command(*arguments: object) -> None:
    if exit_status := subprocess.call([sys.executable, "-m", "csp_server", *map(str, arguments)]):
        sys.exit(exit_status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--host", "--timezone", "--provider", "--authority"):
        parser.add_argument(flag, required=True)
    parser.add_argument("stations", nargs="+", type=Path, help="directories named after stations")
    options = parser.parse_args()
    directory_arguments = options.provider, f"--authority={options.authority}"

    if not Path(options.provider, SECRETS_FILE).exists():
        run_server_command(
            "init", *directory_arguments, f"--host={options.host}", f"--timezone={options.timezone}"
        )
    if unenrolled := [
        path for path in options.stations if not StationStore(path).credentials_file.exists()
    ]:
        run_server_command(
            "invite",
            *directory_arguments,
            *(path.name for path in unenrolled),
            f"--out={options.authority}",
        )
        for path in unenrolled:
            invitation = Path(options.authority, f"{path.name}.invitation")
            write_atomically(path / "station.invitation", invitation.read_bytes(), secret=True)
            invitation.unlink()

    now, timezone = load_clock().now(), options.timezone
    end = get_local_day(now, timezone) + timedelta(days=1)
    fleet = simulate_fleet(
        len(options.stations), 180, end=end, timezone=timezone, resolution_minutes=15, seed=0
    )
    for path, series in zip(options.stations, fleet, strict=True):
        write_atomically(path / "simulated.csv", format_series_csv(series.until(now)))


if __name__ == "__main__":
    main()

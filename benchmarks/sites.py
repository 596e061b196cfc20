"""Time and memory of a station with many sites, and a federation of three real owners.

python benchmarks/sites.py scale [--sites 500] [--layout sessions|meters]   (simulated data)
python benchmarks/sites.py forecast DIR --timezone ZONE
python benchmarks/sites.py owners EXPORTS   (holds dundee/, boulder/2021.csv and sap/)
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from resource_usage import ResourceUsage, create_integer_parser, measure_process, run_interruptible

from chargefed.forecasting.first_model import load_first_model
from chargefed.forecasting.round_types import Task, TrainingSettings
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.local_time import get_local_day, get_local_timestamp
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.storage.privacy_directories import locate_ledgers
from cs_client.storage.station_store import StationStore
from cs_client.training.learner_factory import open_learner
from cs_client.training.station_learner import StationLearner
from csp_server.simulation.processes import ChildProcesses, find_free_ports

TIMEZONE = "Europe/Berlin"
HISTORY_DAYS = 365
SESSIONS_PER_SITE_DAY = 8
SAMPLE_INTERVAL_S = 0.05
TIMEOUT_S = 900
OWNERS = {
    "dundee": ("dundee", "Europe/London"),
    "boulder": ("boulder/2021.csv", "America/Denver"),
    "sap": ("sap", "Europe/Paris"),
}


def run_command(package, *arguments):
    command = [sys.executable, "-m", package, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def create_federation(root, names):
    address = "--host", "127.0.0.1", "--port", find_free_ports()
    run_command("csp_server", "init", root / "provider", *address)
    run_command("csp_server", "invite", root / "provider", *names, "--out", root)


def start_station(children, root, name, data, timezone):
    flags = "--data", data, "--timezone", timezone, "--invitation", root / f"{name}.invitation"
    children.start(name, "cs_client", "run", root / name, *flags)


def simulate_series(site_count):
    today = get_local_day(time.time(), TIMEZONE)
    return simulate_fleet(
        site_count, HISTORY_DAYS, end=today, timezone=TIMEZONE, resolution_minutes=15, seed=0
    )


def format_times(timestamps):
    return pl.from_epoch(pl.Series(timestamps), "s").dt.to_string("%FT%TZ")


def write_meter_exports(directory, site_count):
    """One file of quarter-hour readings per site."""
    for series in simulate_series(site_count):
        columns = {"site": series.site_id, "start": format_times(series.starts), "kwh": series.kwh}
        pl.DataFrame(columns).write_csv(directory / f"{series.site_id}.csv", float_precision=3)


def write_session_exports(directory, site_count):
    """One file of all sites' sessions per 30 days."""
    generator, count = np.random.default_rng(0), site_count * HISTORY_DAYS * SESSIONS_PER_SITE_DAY
    first_day = get_local_day(time.time(), TIMEZONE) - timedelta(days=HISTORY_DAYS)
    days, hours = generator.integers(HISTORY_DAYS, size=count), generator.normal(12, 3, count)
    offsets_s = (days * 86_400 + hours.clip(0, 19) * 3600).astype(np.int64)
    starts = get_local_timestamp(first_day, TIMEZONE) + offsets_s
    durations_s = generator.integers(1800, 14_400, count)
    frame = pl.DataFrame(
        {
            "site": "Site " + pl.Series(generator.integers(site_count, size=count)).cast(pl.String),
            "start": format_times(starts),
            "end": format_times(starts + durations_s),
            "kwh": durations_s / 3600 * generator.uniform(3, 11, count),
        }
    )
    for month in np.unique(days // 30):
        rows = frame.filter(days // 30 == month).sort("start")
        rows.write_csv(directory / f"{month:02}.csv", float_precision=3)


def read_tree_rss_mib(pid):
    """Return the summed RSS of `pid` and its descendants, which include the reader."""
    try:
        page_count = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return 0  # The process has exited.
    return page_count / 256 + sum(map(read_tree_rss_mib, " ".join(lists).split()))


def read_tree_cpu_s(pid):
    """Return the CPU time of `pid` and of its exited children."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def measure_station(root, site_count, write_exports):
    """Print the time and memory up to two stages, and return the peak MiB."""
    (root / "data").mkdir(parents=True)
    write_exports(root / "data", site_count)
    create_federation(root, ["owner"])
    store, peak_mib = StationStore(root / "owner"), 0

    def measure_until(stage, condition):
        nonlocal peak_mib
        while not condition():
            children.require_running()
            if time.monotonic() - started_at > TIMEOUT_S:
                sys.exit(f"the station did not finish within {TIMEOUT_S} s")
            peak_mib = max(peak_mib, read_tree_rss_mib(children.processes["owner"].pid))
            time.sleep(SAMPLE_INTERVAL_S)
        wall_s, cpu_s = (
            time.monotonic() - started_at,
            read_tree_cpu_s(children.processes["owner"].pid),
        )
        usage = ResourceUsage(wall_s, cpu_s, peak_mib)
        print(f"{site_count} site(s), until {stage}: {usage}", flush=True)

    checked_mtime_ns = None

    def are_all_sites_adapted():
        nonlocal checked_mtime_ns
        if checked_mtime_ns == (checked_mtime_ns := store.forecast_file.stat().st_mtime_ns):
            return False
        return pl.read_csv(store.forecast_file)["model_version"].min() > 0

    with ChildProcesses(root / "logs") as children:
        children.start("provider", "csp_server", "run", root / "provider", "--min-stations", 1)
        started_at = time.monotonic()
        start_station(children, root, "owner", root / "data", TIMEZONE)
        measure_until("the first forecasts", store.forecast_file.exists)
        assert pl.read_csv(store.forecast_file)["site"].n_unique() == site_count
        measure_until("a campaign and every adaptation", are_all_sites_adapted)
    return peak_mib


def measure_rounds(root, site_counts):
    all_series = simulate_series(max(site_counts))
    for site_count in site_counts:
        fleet = {series.site_id: series for series in all_series[:site_count]}
        learner = StationLearner(partial(open_learner, "owner", PrivacyPolicy()))
        durations_s = []
        for number in range(8):
            started_at = time.process_time()
            task = Task(1, number, load_first_model().weights, TrainingSettings())
            learner.train(task, fleet, locate_ledgers(root / str(site_count), fleet, {}))
            durations_s.append(time.process_time() - started_at)
        print(
            f"{site_count} site(s): a campaign's first round {durations_s[0]:.2f} s CPU, "
            f"later rounds {statistics.median(durations_s[1:]):.3f} s"
        )


def run_scale(root, arguments):
    writer = write_meter_exports if arguments.layout == "meters" else write_session_exports
    one_mib = measure_station(root / "one", 1, writer)
    many_mib = measure_station(root / "many", arguments.sites, writer)
    print(f"peak above one site: {many_mib - one_mib:.0f} MiB")
    measure_rounds(root / "ledgers", (1, 16, arguments.sites))


def run_forecast(root, arguments):
    flags = "--data", arguments.data, "--timezone", arguments.timezone, "--out", root / "out.csv"
    runs = sorted(measure_process("-m", "cs_client", "forecast", *flags) for _ in range(5))
    print(f"{pl.read_csv(root / 'out.csv')['site'].n_unique()} sites, median of 5: {runs[2]}")


def run_owners(root, arguments):
    """The six commands of docs/station.md."""
    started_at = time.monotonic()
    create_federation(root, OWNERS)
    with ChildProcesses(root / "logs") as children:
        limits = "--min-stations", len(OWNERS), "--rounds", 10
        children.start("provider", "csp_server", "run", root / "provider", *limits)
        for name, (data, timezone) in OWNERS.items():
            start_station(children, root, name, arguments.exports / data, timezone)
        if children.processes["provider"].wait(TIMEOUT_S):
            sys.exit(children.get_log_path("provider").read_text())
    print(f"10 rounds in {time.monotonic() - started_at:.0f} s, from `init`")
    status = json.loads(run_command("csp_server", "status", root / "provider", "--json"))
    for station in status["stations"]:
        site_count = pl.read_csv(root / station["name"] / "forecast.csv")["site"].n_unique()
        print(
            f"{station['name']}: {site_count} site(s), {station['state']}, "
            f"trust {station['trust']:.2f}, {station['reward_kwh']:.0f} kWh"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    scale, forecast, owners = map(commands.add_parser, ("scale", "forecast", "owners"))
    scale.add_argument("--sites", type=create_integer_parser(2), default=500)
    scale.add_argument("--layout", choices=("sessions", "meters"), default="sessions")
    scale.set_defaults(run=run_scale)
    forecast.add_argument("data", type=Path)
    forecast.add_argument("--timezone", required=True)
    forecast.set_defaults(run=run_forecast)
    owners.add_argument("exports", type=Path)
    owners.set_defaults(run=run_owners)
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        arguments.run(Path(directory), arguments)


if __name__ == "__main__":
    run_interruptible(main)

"""Time of a station's refresh by number of files, and of a large history. All data is simulated.

    python -m benchmarks.history [--files 100,300,900] [--sites 500] [--sessions-per-day 5]

Each time is one `DemandWatcher.refresh`, including the start of its subprocess.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from cs_client.sites.demand_watcher import DemandWatcher

FIRST_START, DAY = 1_672_531_200, 86400


def simulate_sessions(site_count, day_count, sessions_per_day):
    random, count = np.random.default_rng(0), site_count * day_count * sessions_per_day
    start = np.sort(FIRST_START + random.integers(0, day_count * DAY, count))
    return pl.DataFrame(
        {
            "session_id": np.arange(count),
            "site": random.integers(0, site_count, count),
            "start": start,
            "end": start + random.integers(600, 30_000, count),
            "kwh": random.gamma(2, 7, count).round(3),
            "day": (start - FIRST_START) // DAY,
        }
    ).with_columns(
        pl.format("Site {}", "site").alias("site"),
        *(pl.from_epoch(name, "s").dt.replace_time_zone("UTC") for name in ("start", "end")),
    )


def create_watcher(root):
    (root / "data").mkdir(exist_ok=True)
    return DemandWatcher([root / "data"], station_directory=root / "station", timezone="UTC")


def measure_refresh(name, watcher, sessions):
    """Print the time of a refresh, after which the series must hold the energy of `sessions`."""
    started_at = time.perf_counter()
    watcher.refresh()
    elapsed_s = time.perf_counter() - started_at
    kwh = sum(np.nansum(series.kwh) for series in watcher.series_by_site.values())
    assert not watcher.problems, watcher.problems
    assert abs(kwh / sessions["kwh"].sum() - 1) < 1e-6, (kwh, sessions["kwh"].sum())
    print(f"  {name:32}{elapsed_s:6.2f} s", flush=True)


def measure_daily_files(root, file_count):
    print(f"{file_count} daily files of 5 sites")
    sessions, watcher = simulate_sessions(5, file_count + 1, 4), create_watcher(root)
    *days, last_day = sessions.partition_by("day", include_key=False)
    for index, rows in enumerate(days):
        rows.write_csv(root / "data" / f"{index}.csv")
    measure_refresh("first read", watcher, pl.concat(days))
    last_day.write_csv(root / "data" / "last.csv")
    measure_refresh("one file added", watcher, sessions)
    for index in range(file_count):
        (root / "data" / f"{index}.csv").unlink()
    measure_refresh("all but one deleted", watcher, sessions)
    measure_refresh("cold start", create_watcher(root), sessions)


def measure_many_sites(root, site_count, sessions_per_day):
    sessions, watcher = simulate_sessions(site_count, 366, sessions_per_day), create_watcher(root)
    print(f"{site_count} sites, one year, {sessions.height:,} sessions")
    for name, first_day, last_day in [
        ("first read", 0, 363),
        ("overwritten with 30 days", 335, 364),
        ("window moved by a day", 336, 365),
    ]:
        window = sessions.filter(pl.col("day").is_between(first_day, last_day))
        window.drop("day").write_csv(root / "data" / "latest.csv")
        measure_refresh(name, watcher, sessions.filter(pl.col("day") <= last_day))
    measure_refresh("cold start", create_watcher(root), sessions)
    size = sum(path.stat().st_size for path in (root / "station").rglob("*"))
    peak_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"  {size / 2**20:.0f} MiB on disk; the subprocess peaked at {peak_kib / 1024:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", default="100,300,900")
    parser.add_argument("--sites", type=int, default=500)
    parser.add_argument("--sessions-per-day", type=int, default=5)
    arguments = parser.parse_args()
    for file_count in filter(None, arguments.files.split(",")):
        with tempfile.TemporaryDirectory() as root:
            measure_daily_files(Path(root), int(file_count))
    with tempfile.TemporaryDirectory() as root:
        measure_many_sites(Path(root), arguments.sites, arguments.sessions_per_day)


if __name__ == "__main__":
    main()

"""Time and memory of reading simulated sessions, and of `inspect` on the Dundee exports.

    python -m benchmarks.reading [--sessions N] [--forms csv,local-csv,parquet,jsonl]

Each figure is the minimum of several fresh processes, start-up included.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.resource_usage import ResourceUsage, measure_process

DUNDEE = Path(__file__).resolve().parents[2] / "shared/data/exports/dundee"
ZONE = "Europe/London"
SITES, DAYS = 100, 730

READ_SCRIPT = f"""
import sys, pathlib, numpy
from chargefed.demand.reading import read_demand
dataset = read_demand([pathlib.Path(sys.argv[1])], timezone={ZONE!r})
kwh = sum(numpy.nansum(series.kwh) for series in dataset.series.values())
assert dataset.accepted.row_count == dataset.row_count
assert abs(kwh / dataset.accepted.kwh - 1) < 1e-6
"""


def write_simulated_sessions(session_count: int, file_format: str, path: Path) -> None:
    random = np.random.default_rng(0)
    start = 1_640_995_200 + random.integers(0, DAYS * 86400, session_count)
    site = random.integers(0, SITES, session_count)
    frame = pl.DataFrame(
        {
            "session_id": np.arange(session_count),
            "site": site,
            "charger": site * 10 + random.integers(0, 10, session_count),
            "start": start,
            "end": start + random.integers(600, 30_000, session_count),
            "kwh": random.gamma(2, 7, session_count).round(3),
        }
    ).with_columns(
        pl.format("Site {}", "site").alias("site"),
        *(pl.from_epoch(name, "s").dt.replace_time_zone("UTC") for name in ("start", "end")),
    )
    if file_format == "local-csv":
        frame = frame.with_columns(pl.col("start", "end").dt.convert_time_zone(ZONE))
        frame.write_csv(path, separator=";", decimal_comma=True, datetime_format="%d/%m/%Y %H:%M")
    else:
        {"csv": frame.write_csv, "parquet": frame.write_parquet, "jsonl": frame.write_ndjson}[
            file_format
        ](path)


def measure_command(name: str, arguments: list[str], repeats: int) -> None:
    best = ResourceUsage(
        *map(min, zip(*(measure_process(*arguments) for _ in range(repeats)), strict=True))
    )
    print(f"{name}: {best}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1_000_000)
    parser.add_argument("--forms", default="csv,local-csv,parquet,jsonl")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()

    if DUNDEE.is_dir():
        inspect = ["-m", "cs_client", "inspect", str(DUNDEE), "--timezone", ZONE]
        measure_command("inspect, Dundee", inspect, options.repeats)
    for form in options.forms.split(","):
        with tempfile.TemporaryDirectory() as directory:
            path = f"{directory}/sessions"
            write_simulated_sessions(options.sessions, form, Path(path))
            measure_command(
                f"{options.sessions:,} sessions, {form}",
                ["-c", READ_SCRIPT, path],
                options.repeats,
            )


if __name__ == "__main__":
    main()

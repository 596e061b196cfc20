"""Time the whole `csp-server backtest` command on simulated sites. Needs Linux.

    python -m benchmarks.backtest --lightgbm --workers 1 2
    python -m benchmarks.backtest --sites 500 --history 120 --days 7 --resolution 15

`--lightgbm` then times a pooled LightGBM on one thread, for the same days: 80 trees for each decile
on 40 features, refitted every 28 days. Only its fitting and predicting count.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import argparse
import tempfile
import time
from datetime import date
from pathlib import Path

import numpy as np

from benchmarks.resource_usage import create_integer_parser, measure_process, run_interruptible
from chargefed.demand.day_grid import to_day_number
from chargefed.forecasting.day_forecast import QUANTILE_LEVELS
from chargefed.forecasting.features import Examples, build_examples
from chargefed.forecasting.network import DEMAND_COLUMN
from chargefed.forecasting.simulated import simulate_fleet
from csp_server.simulation.demo_fleet import format_series_csv

ZONE, END = "Europe/Vienna", date(2025, 9, 15)
FEATURE_COUNT, TREE_COUNT, REFIT_DAYS = 40, 80, 28


def measure_lightgbm_s(fleet, day_count):
    import lightgbm

    rows = Examples.concatenate([build_examples(series) for series in fleet])
    inputs, demand = rows.inputs[:, :FEATURE_COUNT], rows.targets[:, DEMAND_COLUMN]
    end, elapsed_s = to_day_number(END), 0.0
    for first_day in range(end - day_count, end, REFIT_DAYS):
        is_known = rows.days < first_day - 1
        scored_inputs = inputs[(rows.days >= first_day) & (rows.days < first_day + REFIT_DAYS)]
        dataset = lightgbm.Dataset(np.ascontiguousarray(inputs[is_known]), demand[is_known])
        started_at = time.perf_counter()
        for level in QUANTILE_LEVELS:
            parameters = {"objective": "quantile", "alpha": level, "num_threads": 1, "verbose": -1}
            lightgbm.train(parameters, dataset, TREE_COUNT).predict(scored_inputs, num_threads=1)
        elapsed_s += time.perf_counter() - started_at
    return elapsed_s


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add, positive = parser.add_argument, create_integer_parser(1)
    add("--sites", type=positive, default=12)
    add("--history", type=positive, default=365, help="days of data, including the scored ones")
    add("--days", type=positive, default=56)
    add("--resolution", type=int, choices=(15, 30, 60), default=60)
    add("--workers", type=positive, nargs="+", default=[os.process_cpu_count()])
    add("--lightgbm", action="store_true", help="needs the `bench` extra")
    args = parser.parse_args()
    fleet = simulate_fleet(
        args.sites, args.history, end=END, timezone=ZONE, resolution_minutes=args.resolution, seed=7
    )
    with tempfile.TemporaryDirectory() as root:
        paths = [Path(root, f"{series.site_id}.csv") for series in fleet]
        for path, series in zip(paths, fleet, strict=True):
            path.write_text(format_series_csv(series))
        flags = f"--timezone={ZONE}", f"--days={args.days}", f"--resolution={args.resolution}"
        command = "-m", "csp_server", "backtest", *paths, *flags, "--out", Path(root, "out")
        for worker_count in args.workers:
            load = os.getloadavg()[0]
            usage = measure_process(*command, "--workers", worker_count, whole_tree=True)
            print(f"--workers {worker_count}: {usage}; load before {load:.1f}", flush=True)
    if args.lightgbm:
        elapsed_s = measure_lightgbm_s(fleet, args.days)
        print(f"LightGBM: {elapsed_s:.1f} s, {elapsed_s / usage.wall_s:.2f} times the last run")


if __name__ == "__main__":
    run_interruptible(main)

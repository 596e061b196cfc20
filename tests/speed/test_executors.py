"""The backtest on local processes and on a real Dask scheduler with workers, on loopback."""

import os
import signal
import subprocess
import sys
import time
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from distributed import LocalCluster

from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.runtime.executor import Executor, open_local_executor
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation.in_memory import InMemoryPool
from cs_client.privacy.noise import SeededNoise
from csp_server.simulation import dask_executor
from csp_server.simulation.dask_executor import open_dask_executor
from csp_server.simulation.demo_fleet import format_series_csv

ZONE = "Europe/Berlin"
OUTPUT_FILES = ("forecasts.csv", "bids.csv", "report.json")


def start_cluster(worker_count):
    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(2) as running:
        yield running


@pytest.fixture(params=["inline", "local", "dask"])
def executor(request):
    if request.param == "dask":
        manager = open_dask_executor(request.getfixturevalue("cluster").scheduler_address)
    else:
        manager = open_local_executor(1 if request.param == "inline" else 3)
    with manager as opened:
        yield opened


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet")
    for series in simulate_fleet(
        4, 34, end=date(2025, 4, 1), timezone=ZONE, resolution_minutes=60, seed=3
    ):
        (directory / f"{series.site_id}.csv").write_text(format_series_csv(series))
    options = f"--timezone {ZONE} --days 3 --resolution 60 --seed 5 --attack label".split()
    return [sys.executable, "-m", "csp_server", "backtest", *directory.iterdir(), *options]


@pytest.mark.parametrize("count", [0, 1, 5, 131])
def test_objects_keep_their_state_and_results_their_order(executor: Executor, count):
    with executor.create_objects(list, [([index],) for index in range(count)]) as handles:
        for value in ("a", "b"):
            list(executor.map_tasks(list.append, [(handle, value) for handle in handles]))
        contents = list(executor.map_tasks(tuple, [(handle,) for handle in handles]))
    assert contents == [(index, "a", "b") for index in range(count)]


def test_the_command_writes_the_same_files_on_every_executor(command, cluster, tmp_path):
    outputs = []
    for flags in ("--workers", "1"), ("--workers", "3"), ("--scheduler", cluster.scheduler_address):
        output_directory = tmp_path / str(len(outputs))
        process = subprocess.run(
            [*command, *flags, "--out", output_directory], capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        assert "Warning" not in process.stderr and "Traceback" not in process.stderr
        outputs.append([(output_directory / name).read_bytes() for name in OUTPUT_FILES])
    assert outputs[0] == outputs[1] == outputs[2]


def test_a_killed_local_worker_is_reported():
    with (
        pytest.raises(ChargefedError, match="worker process was killed"),
        open_local_executor(2) as executor,
    ):
        list(executor.map_tasks(os._exit, [(1,)]))


def test_a_lost_dask_worker_is_reported():
    with (
        start_cluster(1) as cluster,
        open_dask_executor(cluster.scheduler_address) as executor,
        pytest.raises(ChargefedError, match="failed or left the cluster"),
    ):
        list(executor.map_tasks(os._exit, [(1,)]))


def test_an_empty_cluster_and_a_stopped_scheduler_are_refused(monkeypatch):
    with start_cluster(0) as cluster:
        address = cluster.scheduler_address
        with pytest.raises(InputError, match="has no workers"), open_dask_executor(address):
            pass
    monkeypatch.setattr(dask_executor, "CONNECT_TIMEOUT_S", 0.2)
    with pytest.raises(InputError, match="cannot connect"), open_dask_executor(address):
        pass


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_busy_workers_exit_with_their_parent(signal_number):
    script = """
import os, signal, time
from chargefed.runtime.executor import open_local_executor
signal.signal(signal.SIGINT, signal.default_int_handler)
with open_local_executor(2) as executor:
    pids = list(executor.map_tasks(os.getpid, [(), ()]))
    results = executor.map_tasks(time.sleep, [(300,), (300,)])
    print(*pids, flush=True)
    list(results)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        assert len(set(pids)) == 2 and all(map(is_running, pids))
        parent.send_signal(signal_number)
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))


def test_signatures_do_not_change_a_pools_sums():
    station_ids = [StationId(f"s{index}") for index in range(19)]
    cumulants = dict(zip(station_ids, np.random.default_rng(0).random((19, 3, 24)), strict=True))
    arguments = MarketCalendar(ZONE, 60), date(2025, 5, 1), cumulants, dict.fromkeys(cumulants, 9.0)
    signed, unsigned = (
        [
            group.cumulants.tolist()
            for group in InMemoryPool(station_ids, signed=flag).aggregate(
                *arguments, SeededNoise(1)
            )
        ]
        for flag in (True, False)
    )
    assert len(signed) > 1 and signed == unsigned

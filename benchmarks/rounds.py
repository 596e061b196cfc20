"""Time rounds of the real provider with real station streams, on loopback. Needs Linux.

The provider runs in its own process, with mTLS, the handshake, AES-GCM, screening, aggregation
and the durable commit. Each station has its own connection. By default, stations return a random
update instead of training and updates are not evaluated; `--real` trains the forecaster on
simulated sites and evaluates every update. The last line of output is JSON.

    python benchmarks/rounds.py --stations 100 --params 50000 --rounds 30
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GRPC_VERBOSITY="NONE")
os.environ.update(GRPC_DNS_RESOLVER="native")

import argparse
import json
import multiprocessing
import queue
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
from resource_usage import create_integer_parser, read_cpu_s, read_peak_rss_mib, run_interruptible
from round_processes import (
    build_synthetic_layout,
    run_provider_process,
    run_proxy_process,
    run_stations_process,
)

from chargefed.forecasting.network import LAYOUT
from chargefed.runtime.clock import SYSTEM_CLOCK
from csp_server.process_limits import raise_open_file_limit

SPAWN = multiprocessing.get_context("spawn")
MIN_REAL_ACCEPTED_FRACTION = 0.95  # An idle simulated site may legitimately skip a round.
MAX_IDLE_CORES = 0.2
WIRE_KEY = "wire_bytes_per_station_round"
COMPARED_SETTINGS = "stations", "station_processes", "params", "rounds"


def create_federation(root, args, station_ids):
    """Return the provider's port, and a free one for the proxy."""
    from csp_server.admin import provision
    from csp_server.federation.state import create_initial_state
    from csp_server.provider import open_provider
    from csp_server.settings import Settings
    from csp_server.simulation.processes import find_free_ports

    settings = Settings(host="127.0.0.1", port=find_free_ports())
    directory, authority_directory = root / "provider", root / "authority"
    if args.real:
        provision.create_federation_from_history(directory, authority_directory, settings, 60, [])
    else:
        layout = build_synthetic_layout(args.params)
        weights = np.random.default_rng(0).normal(0, 0.01, layout.size).astype(np.float32)
        state = create_initial_state(weights, layout)
        provision.create_federation(directory, authority_directory, settings, 60, state, b"")
    # Require every station in every round, although all share the provider's CPUs.
    with (directory / "settings.toml").open("a") as file:
        file.write(f"[schedule]\nmin_stations = {args.stations}\nquorum = 1\ndeadline_s = 600\n")
        round_count = args.warmup + args.rounds
        file.write(f"[federation]\nmin_rounds = {round_count}\nmax_rounds = {round_count}\n")
    with open_provider(directory, SYSTEM_CLOCK) as provider:
        provision.invite_stations(provider, authority_directory, station_ids, root / "invitations")
    return settings.port, find_free_ports()


class BenchmarkRun:
    """The processes of one measurement. They are killed when `stack` exits."""

    def __init__(self, args, stack):
        self.args, self._stack, self._children = args, stack, []
        self.root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.wire_bytes, self.max_stall_s = SPAWN.RawValue("q"), SPAWN.RawValue("d")
        self.provider = None

    def start_process(self, target, *arguments):
        process = SPAWN.Process(target=target, args=(self.root, *arguments))
        process.start()
        self._stack.callback(process.join)
        self._stack.callback(process.kill)
        self._children.append(process)
        return process

    def start_provider(self):
        """Kill the running provider, if there is one, and start a new one."""
        if self.provider:
            self.provider.kill()
            self.provider.join()
            self._children.remove(self.provider)
        self._milestones, self.started_at = SPAWN.Queue(), time.monotonic()
        self.provider = self.start_process(
            run_provider_process, self.args, self._milestones, self.max_stall_s
        )

    def wait_for_milestone(self, event):
        deadline = time.monotonic() + self.args.timeout
        while time.monotonic() < deadline and all(child.is_alive() for child in self._children):
            with suppress(queue.Empty):
                if (milestone := self._milestones.get(timeout=1))["event"] == event:
                    return milestone | {"wire": self.wire_bytes.value}
        timed_out = time.monotonic() >= deadline
        cause = f"{self.args.timeout:g} s passed" if timed_out else "a process exited"
        log_tails = (f"{log.name}: {log.read_text()[-400:]}" for log in self.root.glob("*.log"))
        sys.exit("\n".join([f"error: {cause} before {event!r}", *log_tails]))

    def measure_cpu_load(self, duration_s):
        """Return the provider's mean load over the next `duration_s`, in cores."""
        initial_cpu_s = read_cpu_s(self.provider.pid)
        time.sleep(duration_s)
        return (read_cpu_s(self.provider.pid) - initial_cpu_s) / duration_s

    def wait_until_idle(self):
        """Return the start time of the first second with a load of at most MAX_IDLE_CORES."""
        deadline = time.monotonic() + self.args.timeout
        while self.measure_cpu_load(1) > MAX_IDLE_CORES:
            if time.monotonic() > deadline:
                sys.exit(f"error: the provider was still busy after {self.args.timeout} s")
        return time.monotonic() - 1


def count_station_processes(args):
    return args.stations if args.stations <= 16 else 2


def measure_campaign(args, run):
    station_ids = [f"station-{index}" for index in range(args.stations)]
    port, proxy_port = create_federation(run.root, args, station_ids)
    run.start_provider()
    if args.wire:
        run.start_process(run_proxy_process, proxy_port, port, run.wire_bytes)
    process_count = count_station_processes(args)
    for process_index in range(process_count):
        shard = dict(list(enumerate(station_ids))[process_index::process_count])
        run.start_process(run_stations_process, args, shard, proxy_port if args.wire else port)

    milestones = [run.wait_for_milestone("all connected")]
    milestones += [run.wait_for_milestone("round stored") for _ in range(args.warmup + args.rounds)]
    result = summarize_rounds(milestones, args)
    delivered_at = run.wait_for_milestone("next campaign")["time"]
    result["model_and_awards_delivered_s"] = round(delivered_at - milestones[-1]["time"], 2)
    result["server_peak_rss_mb"] = round(read_peak_rss_mib(run.provider.pid), 1)
    if args.idle:
        run.wait_until_idle()
        result["server_idle_cores"] = round(run.measure_cpu_load(args.idle), 3)
    if args.restart:
        run.start_provider()
        reconnected_at = run.wait_for_milestone("all connected")["time"]
        result["all_authenticated_after_restart_s"] = round(reconnected_at - run.started_at, 2)
        result["at_rest_after_restart_s"] = round(run.wait_until_idle() - run.started_at, 2)
        result["server_cpu_s_for_restart"] = read_cpu_s(run.provider.pid)
    if args.stalls:
        result["loop_stalls_at_most_s"] = round(run.max_stall_s.value, 3)
    return result


def summarize_rounds(milestones, args):
    """`milestones` are the start of the campaign, followed by the end of each round."""
    min_accepted = min(milestone["accepted"] for milestone in milestones[1:])
    if min_accepted < args.stations * (MIN_REAL_ACCEPTED_FRACTION if args.real else 1):
        sys.exit(f"error: a round used only {min_accepted} of {args.stations} updates")
    cpu_s, wall_s, wire_bytes = (
        [after[counter] - before[counter] for before, after in pairwise(milestones)]
        for counter in ("cpu", "time", "wire")
    )
    result = {
        "stations": args.stations,
        "station_processes": count_station_processes(args),
        "params": (LAYOUT if args.real else build_synthetic_layout(args.params)).size,
        "rounds": args.rounds,
        "warmup": args.warmup,
        "trains_and_evaluates": args.real,
        "fewest_accepted": min_accepted,
        "median_s_per_round": round(statistics.median(wall_s[args.warmup :]), 5),
        "server_cpu_s_per_round": round(statistics.mean(cpu_s[args.warmup :]), 5),
        "server_cpu_s_dearest_round": round(max(cpu_s), 5),
        "server_peak_rss_mb_after_a_tenth": round(milestones[1 + len(cpu_s) // 10]["peak"], 1),
    }
    if args.wire:
        bytes_per_station = statistics.median(wire_bytes[args.warmup :]) / args.stations
        result[WIRE_KEY] = round(bytes_per_station)
    return result


def list_setting_differences(result, baseline):
    """A setting that `baseline` omits is a difference, except for the unmeasured warm-up."""
    names = [*COMPARED_SETTINGS, *baseline.keys() & {"warmup"}]
    differences = [
        f"{name} is {baseline.get(name, 'not reported')}, expected {result[name]}"
        for name in names
        if baseline.get(name) != result[name]
    ]
    if (WIRE_KEY in baseline) != (WIRE_KEY in result):
        differences.append("only one of the runs went through the byte-counting proxy of --wire")
    return differences


def compare_with_baseline(result, command):
    """Run `command`, and return its figures and their ratios to those in `result`."""
    last_line = subprocess.check_output(shlex.split(command), text=True).splitlines()[-1]
    baseline = {key.replace("client", "station"): v for key, v in json.loads(last_line).items()}
    if differences := list_setting_differences(result, baseline):
        raise ValueError(f"its settings differ: {'; '.join(differences)}")
    # The proxy slows rounds down, so a run that counts bytes does not compare times.
    keys = [WIRE_KEY] if WIRE_KEY in result else ["median_s_per_round", "server_cpu_s_per_round"]
    ratios = {f"rival_over_ours_{key}": round(baseline[key] / result[key], 2) for key in keys}
    return {"rival": baseline, **ratios}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, model = parser.add_argument, parser.add_mutually_exclusive_group()
    positive, non_negative = create_integer_parser(1), create_integer_parser(0)
    add("--stations", type=positive, default=8)
    model.add_argument(
        "--params", type=create_integer_parser(20), default=50_000, help="of a synthetic model"
    )
    model.add_argument("--real", action="store_true", help="train and evaluate the forecaster")
    add("--rounds", type=positive, default=30, help="measured, after the warm-up")
    add("--warmup", type=non_negative, default=3, help="rounds excluded from the median and mean")
    add("--together", action="store_true", help="upload at once, as if all trained in parallel")
    add("--wire", action="store_true", help="count bytes through a proxy (slower)")
    add("--stalls", action="store_true", help="measure event loop stalls (costs the provider CPU)")
    add("--idle", type=non_negative, metavar="SECONDS", help="then measure the idle provider")
    add("--restart", action="store_true", help="then kill and restart the provider")
    add("--rival", metavar="COMMAND", help="also run this baseline, which prints the same JSON")
    add("--timeout", type=positive, default=600, help="seconds to wait for each step")
    args = parser.parse_args()
    required_files = (1 + args.wire) * args.stations + 100
    if (file_limit := raise_open_file_limit()) < required_files:
        parser.error(f"this needs {required_files} open files; `ulimit -Hn` allows {file_limit}")
    return args


def main():
    args = parse_arguments()
    with ExitStack() as stack:
        result = measure_campaign(args, BenchmarkRun(args, stack))
    try:
        if args.rival:
            result |= compare_with_baseline(result, args.rival)
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, AttributeError) as error:
        result["rival_failed"] = f"{type(error).__name__}: {error}"
        sys.exit(f"error: cannot compare with the baseline: {result['rival_failed']}")
    finally:
        print(json.dumps(result))


if __name__ == "__main__":
    run_interruptible(main)

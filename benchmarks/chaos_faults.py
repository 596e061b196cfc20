"""The seeded schedule of faults for `chaos.py`, and their injection."""

import random
import signal
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks.fleet import DATABASE, PROVIDERS, Fleet

CLOCK_OFFSETS_S = [86_400 * days for days in (-40, -3, 5, 40, 402)]
LONG_FAULT_SHARE = 1 / 20
FAULT_WEIGHTS = {
    ("kill", "leader"): 4,
    ("kill", "standby"): 1,
    ("kill", "station"): 2,
    ("kill", DATABASE): 2,
    ("freeze", "leader"): 2,
    ("freeze", "station"): 2,
    ("partition", "leader"): 1,
    ("partition", "station"): 2,
    ("partition", DATABASE): 1,
    ("split", "leader"): 1,  # a partition from the database only
    ("delay", "leader"): 1,
    ("delay", "station"): 2,
    ("delay", DATABASE): 1,
    ("clock", "leader"): 1,
    ("clock", "station"): 1,
    ("clock", "all"): 1,
    ("restore", "backup"): 1,
}


@dataclass(frozen=True)
class Fault:
    kind: str
    role: str
    start_delay_s: float  # measured from when a round is stored
    duration_s: float
    selector: int  # selects the station, the packet delay and the clock offset


def generate_bursts(fault_count: int, seed: int) -> Iterator[list[Fault]]:
    """Yield groups of overlapping faults. A long fault exceeds `IDLE_TIMEOUT_MS`."""
    rng = random.Random(seed)
    while fault_count:
        burst: dict[str, Fault] = {}
        # At most one clock jump, and one other fault for each of the five roles.
        size = min(fault_count, rng.randint(4, 6))
        while len(burst) < size:
            ((kind, role),) = rng.choices(list(FAULT_WEIGHTS), list(FAULT_WEIGHTS.values()))
            duration_s = (
                rng.uniform(9, 14) if rng.random() < LONG_FAULT_SHARE else rng.uniform(0.2, 3)
            )
            fault = Fault(kind, role, rng.uniform(0, 0.6), duration_s, rng.randrange(10**6))
            burst.setdefault("all" if kind == "clock" else role, fault)
        fault_count -= size
        yield list(burst.values())


@contextmanager
def inject_fault(fleet: Fleet, kind: str, host: str, selector: int = 0) -> Iterator[None]:
    network = fleet.network
    with ExitStack() as recovery:
        if kind == "kill" and host == DATABASE:
            fleet.cluster.crash()
            recovery.callback(fleet.cluster.start)
        elif kind == "kill":
            fleet.kill_host(host)
            recovery.callback(fleet.start_host, host)
        elif kind == "freeze":
            fleet.processes[host].send_signal(signal.SIGSTOP)
            recovery.callback(fleet.processes[host].send_signal, signal.SIGCONT)
        elif kind == "clock":
            hosts = list(fleet.clocks) if host == "all" else [host]
            fleet.shift_clocks(hosts, offset_s := CLOCK_OFFSETS_S[selector % len(CLOCK_OFFSETS_S)])
            recovery.callback(fleet.shift_clocks, hosts, -offset_s)
        elif kind == "delay":
            recovery.enter_context(
                network.delay_packets(host, delay_ms := 20 + selector % 280, delay_ms // 4)
            )
        else:
            others = [DATABASE] if kind == "split" else network.addresses.keys() - {host}
            recovery.enter_context(network.partition_host(host, others))
        yield


def inject_burst(fleet: Fleet, burst: Sequence[Fault]) -> None:
    leader = fleet.get_leader()
    hosts = {"leader": leader, "standby": get_other_provider(leader), DATABASE: DATABASE}
    hosts["all"] = "all"

    def run_fault(fault: Fault) -> None:
        host = hosts.get(fault.role) or fleet.stations[fault.selector % len(fleet.stations)]
        time.sleep(fault.start_delay_s)
        with inject_fault(fleet, fault.kind, host, fault.selector):
            time.sleep(fault.duration_s)

    with ThreadPoolExecutor(len(FAULT_WEIGHTS)) as pool:
        list(pool.map(run_fault, (fault for fault in burst if fault.kind != "restore")))


def get_other_provider(provider: str) -> str:
    return PROVIDERS[provider == PROVIDERS[0]]

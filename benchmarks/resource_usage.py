"""Measurement of a process's time and memory, and command-line helpers for the benchmarks."""

import argparse
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SAMPLING_INTERVAL_S = 0.25

# A child inherits its parent's peak RSS, so a minimal interpreter starts the measured process.
_WRAPPER_SCRIPT = """
import resource, subprocess, sys, time
started_at = time.perf_counter()
status = subprocess.call([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - started_at, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(status)
"""


class ResourceUsage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float  # RSS of the largest process in the tree, or with `whole_tree` of all

    def __str__(self):
        return f"{self.wall_s:.2f} s wall, {self.cpu_s:.2f} s CPU, {self.peak_mib:.0f} MiB"


def measure_process(*arguments, whole_tree=False):
    """Run Python with `arguments` and return its ResourceUsage. Exit if it fails.

    `whole_tree` samples all descendants, including workers that nobody waits for, and sums them.
    """
    cpu_s_by_pid, peak_mib = {}, 0
    arguments = list(map(str, arguments))
    command = [sys.executable, "-c", _WRAPPER_SCRIPT, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, process_group=0, **pipes) as process:
        try:
            while whole_tree and process.poll() is None:
                peak_mib = max(peak_mib, sample_descendants(process.pid, cpu_s_by_pid))
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=SAMPLING_INTERVAL_S)
            stdout, stderr = process.communicate()
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    if process.returncode:
        sys.exit(f"{' '.join(arguments[:6])} exited with status {process.returncode}:\n{stderr}")
    wall_s, cpu_s, largest_mib = map(float, stdout.split())
    return ResourceUsage(wall_s, max(cpu_s, sum(cpu_s_by_pid.values())), max(largest_mib, peak_mib))


def sample_descendants(pid, cpu_s_by_pid):
    """Store the CPU time of each descendant of `pid`, and return their summed RSS in MiB."""
    total_mib = 0
    with suppress(OSError):  # A process can exit at any time.
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in path.read_text().split():
                cpu_s_by_pid[child] = read_cpu_s(child)
                page_count = int(Path(f"/proc/{child}/statm").read_text().split()[1])
                total_mib += page_count * os.sysconf("SC_PAGE_SIZE") / 2**20
                total_mib += sample_descendants(child, cpu_s_by_pid)
    return total_mib


def read_cpu_s(pid):
    """Return the user and system CPU time of the running process `pid`."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read_peak_rss_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def create_integer_parser(minimum):
    """Return an argparse type for integers of at least `minimum`."""

    def parse_integer(text):
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    parse_integer.__name__ = "integer"  # argparse shows it in "invalid integer value"
    return parse_integer


def run_interruptible(main):
    """Run `main` so that SIGINT and SIGTERM unwind it, which removes its processes and files."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("stopped")

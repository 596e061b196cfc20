"""How fast the dashboard answers for a large simulated fleet, and whether browsing slows a round.

Run it from the checkout, on Linux: python -m benchmarks.dashboard
"""

import argparse
import asyncio
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from datetime import timedelta
from pathlib import Path

import httpx2
import numpy as np
import structlog

from benchmarks.inputs import populate_provider, populate_settlement
from benchmarks.resource_usage import read_cpu_s
from csp_server.connections.metrics import Metrics
from csp_server.dashboard.server import serve_dashboard
from csp_server.provider import open_provider
from csp_server.storage import history, views
from tests.dashboard import seeding
from tests.support.in_process_federation import InProcessFederation, wait_until

TARGET_MS = 300
PAGES = [
    "/",
    "/portfolio",
    "/stations",
    "/stations?q=site-01&sort=trust",
    "/stations/site-0007",
    "/settlement",
    "/rewards",
    "/guard",
    "/audit",
    "/audit?q=nothing-has-this",
]
DOWNLOADS = ["/api/overview", "/api/stations?rows=10000", "/portfolio.csv", "/rewards.csv"]

BROWSER = """
import itertools, sys, httpx2
from concurrent.futures import ThreadPoolExecutor
origin, *pages = sys.argv[1:]
headers = {"Authorization": "Bearer " + input()}
def browse(_):
    with httpx2.Client(base_url=origin, headers=headers, timeout=600, trust_env=False) as client:
        for page in itertools.islice(itertools.cycle(pages), 10_000):
            client.get(page).raise_for_status()
            sys.stdout.write(".")
            sys.stdout.flush()
list(ThreadPoolExecutor(4).map(browse, range(4)))
"""


def read_dashboard_cpu_s():
    lists = Path("/proc/self/task").glob("*/children")
    (child,) = (pid for path in lists for pid in path.read_text().split())
    return read_cpu_s(child)


async def time_pages(provider, repeats):
    headers = {"Authorization": f"Bearer {seeding.read_token(provider)}"}
    options = {"base_url": seeding.get_origin(provider), "timeout": 600, "trust_env": False}
    async with (
        serve_dashboard(provider, Metrics()),
        httpx2.AsyncClient(headers=headers, **options) as client,
    ):

        async def get(path):
            started_at = time.perf_counter()
            response = (await client.get(path)).raise_for_status()
            return 1000 * (time.perf_counter() - started_at), "aria-busy" in response.text

        wall, _ = await get("/login")
        print(f"First request, with start-up: {wall:.0f} ms, {read_dashboard_cpu_s():.2f} s CPU")
        print(f"{'ms':<34}{'first':>7}{'complete':>10}{'median':>8}{'worst':>7}{'CPU':>6}")
        for path in PAGES + DOWNLOADS:
            started_at = time.perf_counter()
            first, loading = await get(path)
            while loading and time.perf_counter() - started_at < 120:
                await asyncio.sleep(0.4)  # as the page's script does
                _, loading = await get(path)
            complete, before = 1000 * (time.perf_counter() - started_at), read_dashboard_cpu_s()
            wall_times_ms = [(await get(path))[0] for _ in range(repeats if path in PAGES else 3)]
            cpu = 1000 * (read_dashboard_cpu_s() - before) / len(wall_times_ms)
            mark = (
                "  over the target"
                if path in PAGES and max(first, *wall_times_ms) > TARGET_MS
                else ""
            )
            print(
                f"{path:<34}{first:>7.0f}{complete:>10.0f}{statistics.median(wall_times_ms):>8.0f}"
                f"{max(wall_times_ms):>7.0f}{cpu:>6.0f}{mark}"
            )


def time_commands(provider, repeats):
    """Time whole processes. `--help` shows how much of that is the interpreter's start."""
    directory, month = (
        str(provider.directory),
        f"{seeding.get_tomorrow() - timedelta(days=31):%Y-%m}",
    )
    for arguments in (
        ["--help"],
        ["rewards", directory],
        ["rewards", directory, "--json"],
        ["settlement", directory, "--month", month, "--json"],
    ):
        wall_times_s, cpu_before_s = [], sum(os.times()[2:4])
        for _ in range(repeats):
            started_at = time.perf_counter()
            command = [sys.executable, "-m", "csp_server", *arguments]
            subprocess.run(command, check=True, capture_output=True)
            wall_times_s.append(time.perf_counter() - started_at)
        cpu_s = (sum(os.times()[2:4]) - cpu_before_s) / repeats
        label = " ".join(arguments).replace(directory, "DIR")
        print(f"{label:<42}{statistics.median(wall_times_s):.2f} s, {cpu_s:.2f} s CPU")


async def time_rounds(root, provider, stations, period_count):
    """Rounds follow each other without pause, while browsing is switched on and off alternately."""
    async with AsyncExitStack() as stack:
        federation = InProcessFederation(root, provider, stack)
        federation.start_provider(rounds=100_000)
        browser = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", BROWSER, seeding.get_origin(provider), *PAGES),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        stack.push_async_callback(browser.wait)
        stack.callback(browser.kill)
        start = federation.run_query(history.get_last_round).round
        for number in range(stations):
            await federation.start_station(f"live-{time.time_ns()}-{number}")
        browser.stdin.write(f"{seeding.read_token(provider)}\n".encode())
        await browser.stdout.readexactly(len(PAGES))
        await wait_until(
            lambda: federation.run_query(history.get_last_round).round > start + 2, 300
        )

        wall_times_ms, cpu_times_ms = {True: [], False: []}, {True: [], False: []}
        for browsing in [False, True] * period_count:
            browser.send_signal(signal.SIGCONT if browsing else signal.SIGSTOP)
            await asyncio.sleep(0.7)  # for requests under way
            first, cpu = federation.run_query(history.get_last_round), time.process_time()
            await asyncio.sleep(2)
            last = federation.run_query(history.get_last_round)
            if count := last.round - first.round:
                rounds = federation.run_query(views.list_campaign_rounds, 1000)
                closed = [r.closed_at for r in rounds if first.round <= r.round <= last.round]
                wall_times_ms[browsing].extend(1000 * np.diff(closed))
                cpu_times_ms[browsing].append(1000 * (time.process_time() - cpu) / count)
        print(f"Pages fetched by four concurrent clients: {len(await browser.stdout.read(10**6))}")
        for kind, times in (("wall", wall_times_ms), ("CPU", cpu_times_ms)):
            idle_ms, browsing_ms = (
                statistics.median(times[browsing]) for browsing in (False, True)
            )
            print(
                f"Round, {kind}: {idle_ms:.0f} ms, browsing {browsing_ms:.0f} ms; "
                f"ratio {browsing_ms / idle_ms:.2f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stations", type=int, default=3000)
    parser.add_argument(
        "--days", type=int, default=365, help="of history; a year takes 4.5 GB of disk"
    )
    parser.add_argument("--live", type=int, default=20, help="stations that really train")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument(
        "--spells",
        dest="period_count",
        type=int,
        default=8,
        help="periods of browsing; 0 times no rounds",
    )
    parser.add_argument("--keep", type=Path, help="keep the store here, and use it again")
    options = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    os.environ["CHARGEFED_SCHEDULE__GATHER_S"] = "1"
    os.environ["CHARGEFED_SCHEDULE__MIN_STATIONS"] = str(options.live)
    with tempfile.TemporaryDirectory() as scratch:
        root, names = (
            options.keep or Path(scratch),
            [f"site-{n:04}" for n in range(options.stations)],
        )
        is_new = not (root / "provider").exists()
        with open_provider(
            seeding.create_provider(root, names) if is_new else root / "provider"
        ) as provider:
            if is_new:
                populate_provider(provider, names, options.days)
                populate_settlement(provider, options.days)
            print(
                f"Simulated fleet; load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"
            )
            asyncio.run(time_pages(provider, options.repeats))
            time_commands(provider, min(options.repeats, 5))
            if options.period_count:
                asyncio.run(time_rounds(root, provider, options.live, options.period_count))


if __name__ == "__main__":
    main()

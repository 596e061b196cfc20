"""Time one day's secure aggregation and freeze for many stations over TLS on the loopback.

    python -m benchmarks.aggregation --stations 2000 --sites 1
    python -m benchmarks.aggregation --stations 2000 --sites 50

The provider is the real service. The stations run their real handler, connection and storage in
`--processes` processes, with constant simulated forecasts in place of a model. The targets are 30 s
and 3 s of the provider's CPU, from the collection time to the last stored sum. The phase timeout is
raised, because all stations' work queues for this machine's cores and is part of the elapsed time.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import sqlalchemy as sa

from chargefed.runtime.clock import SimulatedClock
from chargefed.runtime.logs import configure_logs
from chargefed.runtime.tasks import run_until_stopped
from chargefed.security.invitation import Invitation
from cs_client.storage.station_store import StationStore
from cs_client.transport.channel import ProviderEndpoint
from cs_client.transport.connection import ProviderConnection
from cs_client.transport.enrolment import enrol_station
from csp_server.admin import provision
from csp_server.admin.portfolio_service import load_portfolio
from csp_server.handlers import aggregation
from csp_server.process_limits import raise_open_file_limit
from csp_server.provider import open_provider
from csp_server.service import run_provider
from csp_server.settings import Settings
from csp_server.simulation.processes import find_free_ports
from csp_server.storage import aggregates, bids, declarations
from tests.support.market import DAY, ConstantForecaster, create_handler, get_trading_timestamp
from tests.support.subprocess_federation import wait_until_blocking

TIMEOUT_S = 900
CONCURRENT_ENROLMENTS = 16


def run_provider_process(root, station_count):
    sys.stderr = (root / "provider.log").open("a")
    configure_logs()
    os.environ.update(SimulatedClock(root / "clock").environment)
    aggregation.PHASE_TIMEOUT_S = TIMEOUT_S
    # With more required stations than exist, no campaign competes for the CPU.
    run_provider(root / "provider", min_stations=station_count + 1, rounds=None)


def run_stations(root, names, site_count):
    sys.stderr = (root / "stations.log").open("a")
    configure_logs()
    raise_open_file_limit()
    clock, enrolment_slots = (
        SimulatedClock(root / "clock"),
        asyncio.Semaphore(CONCURRENT_ENROLMENTS),
    )
    clock.poll_interval_s = 10  # as on the system's clock

    async def run_station(name):
        store = StationStore(root / "stations" / name)
        store.path.mkdir(parents=True)
        invitation = Invitation.load(root / "invitations" / f"{name}.invitation")
        endpoint = ProviderEndpoint.from_federation_info(invitation.federation_info)
        async with enrolment_slots:
            credentials = await enrol_station(store, invitation, endpoint, clock)
        connection = ProviderConnection(store, credentials, endpoint, clock)
        forecaster = ConstantForecaster(2, site_count, spread=0.5)
        await connection.run([create_handler(connection, forecaster)])

    async def run_all():
        await asyncio.gather(*map(run_station, names))

    run_until_stopped(run_all())


def read_cpu_s(process_id):
    fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_day(provider, provider_pid, station_pids, station_count):
    def count_rows(table, *conditions):
        with provider.database.begin_read() as db:
            return db.scalar(sa.select(sa.func.count()).select_from(table).where(*conditions))

    def measure_step(minute, condition):
        def read_usage():
            return time.monotonic(), read_cpu_s(provider_pid), sum(map(read_cpu_s, station_pids))

        before = read_usage()
        provider.clock.set_time(get_trading_timestamp(DAY, 11, minute))
        wait_until_blocking(condition, TIMEOUT_S)
        keys = "seconds", "provider_cpu_s", "stations_cpu_s"
        return {k: round(b - a, 2) for k, a, b in zip(keys, before, read_usage(), strict=True)}

    is_ready = declarations.declarations.c.content.contains('"status":"ok"')
    wait_until_blocking(
        lambda: count_rows(declarations.declarations, is_ready) == station_count, TIMEOUT_S
    )
    group_count = max(1, station_count // 8)
    is_unmasked = aggregates.group_sums.c.unmasked_at.is_not(None)
    results = {
        "aggregation": measure_step(
            0, lambda: count_rows(aggregates.group_sums, is_unmasked) >= group_count
        ),
        "freeze": measure_step(30, lambda: count_rows(bids.bids)),
    }
    started_at = time.process_time()
    with provider.database.begin_read() as db:
        portfolio = load_portfolio(provider, db, DAY)
    return results | {
        "load_portfolio_cpu_s": round(time.process_time() - started_at, 2),
        "estimated_stations": sum(share.is_estimated for share in portfolio.shares),
        "mean_kwh": round(float(portfolio.mean.mean())),
    }


def run_benchmark(root, station_count, site_count, process_count):
    clock = SimulatedClock(root / "clock")
    clock.set_time(get_trading_timestamp(DAY, 10))
    settings = Settings(host="127.0.0.1", port=find_free_ports())
    provision.create_federation_from_history(
        root / "provider", root / "authority", settings, 15, [], clock
    )
    names = [f"station-{index:05}" for index in range(station_count)]
    with open_provider(root / "provider", clock) as provider:
        provision.invite_stations(provider, root / "authority", names, root / "invitations")
        create_process = multiprocessing.get_context("spawn").Process
        workers = [create_process(target=run_provider_process, args=(root, station_count))] + [
            create_process(
                target=run_stations, args=(root, names[index::process_count], site_count)
            )
            for index in range(process_count)
        ]
        try:
            for worker in workers:
                worker.start()
            provider_pid, *station_pids = [worker.pid for worker in workers]
            results = measure_day(provider, provider_pid, station_pids, station_count)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
    return results | {"expected_mean_kwh": 2 * station_count * site_count}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stations", type=int, default=2000)
    parser.add_argument("--sites", type=int, default=1, help="per station")
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # for the child processes
    with tempfile.TemporaryDirectory() as directory:
        print(json.dumps(run_benchmark(Path(directory), args.stations, args.sites, args.processes)))


if __name__ == "__main__":
    main()

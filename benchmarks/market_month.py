"""Market days through real processes on a simulated clock, with faults. The demand is simulated.

    python -m benchmarks.market_month --first-day 2026-03-10 --days 30
    python -m benchmarks.market_month --first-day 2026-10-10 --days 30

Each of those runs crosses one clock change. Four stations start, one joins late and one is revoked.
Either side is killed at each step of `market_faults.py`, on days chosen by `--seed`. The meter
total arrives two days late, and one day of it is revised.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from benchmarks import market_checks
from benchmarks.market_faults import PROVIDER_STEPS, STATION_STEPS
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.clock import SimulatedClock
from chargefed.runtime.files import write_atomically
from chargefed.runtime.local_time import format_local_time
from csp_server.admin.portfolio_service import load_portfolio
from csp_server.market.portfolio_table import format_portfolio_csv
from csp_server.provider import open_provider
from csp_server.simulation.demo_fleet import format_series_csv
from csp_server.storage import aggregates, bids, declarations, history, registry
from tests.support.market import get_trading_timestamp
from tests.support.subprocess_federation import TIMEZONE, SubprocessFederation, wait_until_blocking

FOUNDERS, JOINER, REVOKED = ("north", "east", "south", "west"), "joiner", "west"
SETTINGS = "[schedule]\nmin_stations = 4\n[federation]\nmax_rounds = 2\n"
HISTORY_DAYS = 56
METER_LAG_DAYS = 2
TIMEOUT_S = 300
# The commands set these themselves, but `market_faults` imports NumPy before them.
SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class FaultyFederation(SubprocessFederation):
    def start(self, name, role, *arguments):
        command = [
            sys.executable,
            "-m",
            "benchmarks.market_faults",
            self.get_fault_path(name),
            role,
        ]
        with self.get_log_path(name).open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [*map(str, command), *map(str, arguments)],
                cwd=Path(__file__).parents[1],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | self.clock.environment | SINGLE_THREADED,
                start_new_session=True,  # as in ChildProcesses
            )

    def get_fault_path(self, name):
        return self.root / f"{name}.fault"


class MarketMonth:
    def __init__(self, federation, provider, days, seed):
        self.federation, self.provider, self.days = federation, provider, days
        self.calendar, self.running = provider.build_calendar(TIMEZONE), set(FOUNDERS)
        fleet = simulate_fleet(
            len(FOUNDERS) + 1,
            HISTORY_DAYS + len(days),
            end=days[-1] + timedelta(days=1),
            timezone=TIMEZONE,
            resolution_minutes=60,
            seed=seed,
        )
        self.series = dict(zip((*FOUNDERS, JOINER), fleet, strict=True))
        self.meter_kwh, self.bid_tables, self.supplied, self.kill_count = {}, {}, {}, 0

    def query(self, function, *arguments):
        with self.provider.database.begin_read() as db:
            return function(db, *arguments)

    def wait_until(self, condition):
        """Restart each process that a fault has killed, as a supervisor would."""

        def restart_and_check():
            for name in ["provider", *self.running]:
                if (status := self.federation.processes[name].poll()) is not None:
                    assert status == -9, self.federation.get_log_path(name).read_text()[-2000:]
                    self.federation.processes[name].communicate()
                    self.kill_count += 1
                    self.start_process(name)
            return condition()

        return wait_until_blocking(restart_and_check, TIMEOUT_S)

    def start_process(self, name):
        if name == "provider":
            self.federation.start_provider()
        else:
            self.federation.start_station(name)

    def set_time(self, day, hour, minute):
        self.federation.clock.set_time(get_trading_timestamp(day, hour, minute) + 1)

    def write_exports(self, day):
        for name, series in self.series.items():
            known = series.until(get_trading_timestamp(day, 10))
            write_atomically(self.federation.root / f"{name}.csv", format_series_csv(known))

    def write_meter(self, day, factor=1.0):
        starts = self.calendar.list_interval_starts(day)
        kwh = sum(
            np.nan_to_num(self.series[name].get_kwh_at(starts)) for name in self.supplied[day]
        )
        values = dict(zip(starts.tolist(), (factor * kwh).round(3).tolist(), strict=True))
        self.meter_kwh |= values
        rows = "".join(f"{format_local_time(start, TIMEZONE)},{x}\n" for start, x in values.items())
        file_name = f"{day}.csv" if factor == 1 else f"{day}-revised.csv"
        write_atomically(self.federation.provider / "meter" / file_name, "start,kwh\n" + rows)

    def are_all_connected(self):
        registrations = self.query(registry.list_registrations)
        declared = self.query(declarations.list_declarations)
        return all(name in declared and registrations[name].connected for name in self.running)

    def start_federation(self):
        self.write_exports(self.days[0])
        for name in ("provider", *FOUNDERS):
            self.start_process(name)
        self.wait_until(lambda: self.query(history.get_delivered_campaign))

    def play_day(self, day, fault):
        if day != self.days[0]:
            self.write_exports(day)
            self.set_time(day, 10, 30)
            self.wait_until(self.are_all_connected)
        fault_path = fault and self.federation.get_fault_path(fault[0])
        if fault:
            write_atomically(fault_path, fault[1])
        self.set_time(day, 11, 0)
        self.wait_until(lambda: self.query(aggregates.load_group_sums, day))
        self.set_time(day, 11, 30)
        self.wait_until(lambda: self.query(bids.get_frozen_bid, day))
        self.wait_until(lambda: not (fault and fault_path.exists()))
        portfolio = self.load_portfolio(day)
        assert portfolio.state == "frozen"
        assert {share.name for share in portfolio.shares} == self.running
        causes = {
            share.name: share.cause for share in portfolio.shares if share.cause == "no-reply"
        }
        assert set(causes) <= {fault and fault[0]}, f"{day}: {causes} after {fault}"
        self.bid_tables[day], self.supplied[day] = (
            format_portfolio_csv(portfolio),
            set(self.running),
        )
        return portfolio

    def load_portfolio(self, day):
        return self.query(lambda db: load_portfolio(self.provider, db, day))

    def add_joiner(self):
        self.start_process(JOINER)
        self.running.add(JOINER)

    def revoke_station(self):
        self.federation.run_server_command("revoke", REVOKED)
        self.running.remove(REVOKED)
        self.federation.kill_process(REVOKED)

    def load_settlement(self):
        months = sorted({f"{day:%Y-%m}" for day in self.days})
        command = self.federation.run_server_command
        return [json.loads(command("settlement", "--month", m, "--json").stdout) for m in months]

    def check_results(self):
        federation, days, root = self.federation, self.days, self.federation.root
        for day in days[-METER_LAG_DAYS:]:
            self.write_meter(day)
        cost = market_checks.check_settlement(
            self.load_settlement(), self.bid_tables, self.meter_kwh
        )
        self.write_meter(days[1], factor=1.25)
        revised_cost = market_checks.check_settlement(
            self.load_settlement(), self.bid_tables, self.meter_kwh
        )
        assert revised_cost != cost

        for day, table in self.bid_tables.items():
            assert format_portfolio_csv(self.load_portfolio(day)) == table, f"{day} has changed"
        result = federation.run_server_command("portfolio", "--day", days[0])
        assert result.stdout.splitlines() == self.bid_tables[days[0]].splitlines()
        assert "State: settled" in result.stderr
        self.query(self.provider.audit.verify)
        assert self.query(bids.verify_bids) == len(days)
        database_path = Path(self.provider.database.engine.url.database)
        market_checks.check_one_bid_per_day(database_path, days)
        directories = {name: root / name for name in self.series}
        list_sizes = self.query(market_checks.check_sums, directories, days)

        federation.run_server_command("backup", "--out", root / "backup.zip")
        paths = [path for path in federation.provider.rglob("*") if path.is_file()]
        market_checks.check_no_individual_rows(database_path)
        pattern_count = market_checks.check_no_individual_forecast(
            [*paths, federation.get_log_path("provider")], root / "backup.zip", directories, days
        )
        return {
            "frozen_bids": len(days),
            "day_lengths_hours": sorted(
                {len(t.splitlines()) - 1 for t in self.bid_tables.values()}
            ),
            "kills": self.kill_count,
            "lists_by_size": dict(sorted(Counter(list_sizes).items())),
            "cost": round(cost, 2),
            "cost_after_revision": round(revised_cost, 2),
            "patterns_not_found": pattern_count,
        }


def schedule_faults(days, seed):
    """Map days to (process, step), alternating the sides. A short run gets a seeded sample."""
    generator = random.Random(seed)
    station_faults = [(generator.choice(FOUNDERS[:3]), step) for step in STATION_STEPS]
    provider_faults = [("provider", step) for step in PROVIDER_STEPS]
    for faults in (station_faults, provider_faults):
        generator.shuffle(faults)
    faults = [fault for pair in zip(station_faults, provider_faults, strict=True) for fault in pair]
    fault_days = generator.sample(days[1:], min(len(faults), len(days) - 1))
    return dict(zip(fault_days, faults, strict=False))


def run_month(root, first_day, day_count, seed):
    days = [first_day + timedelta(days=index) for index in range(day_count)]
    faults, clock = schedule_faults(days, seed), SimulatedClock(root / "clock")
    clock.set_time(get_trading_timestamp(first_day, 10))
    names, flags = (*FOUNDERS, JOINER), ("--resolution", 60)
    with (
        FaultyFederation(root, names, *flags, settings=SETTINGS, days=1, clock=clock) as federation,
        open_provider(federation.provider, clock) as provider,
    ):
        month = MarketMonth(federation, provider, days, seed)
        month.start_federation()
        for index, day in enumerate(days):
            if index == day_count // 3:
                month.add_joiner()
            if index == 2 * day_count // 3:
                month.revoke_station()
            if index >= METER_LAG_DAYS:
                month.write_meter(days[index - METER_LAG_DAYS])
            portfolio = month.play_day(day, faults.get(day))
            causes = {share.name: share.cause for share in portfolio.shares if share.cause}
            print(
                day,
                f"{portfolio.bid.sum():7.1f} kWh",
                faults.get(day, ""),
                causes or "",
                flush=True,
            )
        return month.check_results()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first-day", type=date.fromisoformat, default=date(2026, 3, 10))
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a new directory in which to keep the files")
    args, started_at = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = args.out or Path(temporary_directory)
        root.mkdir(exist_ok=True)
        results = run_month(root, args.first_day, args.days, args.seed)
    print(json.dumps(results | {"seconds": round(time.monotonic() - started_at)}))


if __name__ == "__main__":
    main()

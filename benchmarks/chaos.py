"""Random faults against a running federation on simulated data. Needs root.

python -m benchmarks.chaos [--faults 200] [--seed 0]    check awards, revocations, rounds and bids
python -m benchmarks.chaos --timings 5                  measure recovery and failover times
"""

import argparse
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path

from sqlalchemy import Connection

from benchmarks.chaos_checks import CAMPAIGN_ROUNDS, Observations, find_inconsistencies
from benchmarks.chaos_faults import (
    Fault,
    generate_bursts,
    get_other_provider,
    inject_burst,
    inject_fault,
)
from benchmarks.fleet import DATABASE, PROVIDERS, Fleet
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.local_time import get_local_day
from cs_client.storage.station_store import StationStore
from csp_server.admin import operations
from csp_server.admin.rewards import redeem_award
from csp_server.storage import aggregates, bids, history, ledger, registry
from csp_server.storage.backup import create_backup, restore_backup

HISTORY_DAYS, MAX_MARKET_DAYS = 120, 100
BURSTS_PER_MARKET_DAY = 4
BURSTS_PER_REVOCATION_CHANGE = 3
BURSTS_PER_BACKUP = 5
SUM_TIMEOUT_S = 15
# Short, closely spaced campaigns make faults coincide with many settlements.
SETTINGS = f"""
[schedule]
retrain_days = {{pause_days}}
gather_s = 1
[federation]
min_rounds = {CAMPAIGN_ROUNDS}
max_rounds = {CAMPAIGN_ROUNDS}
"""


class ChaosRun:
    """Plays the operator: market days, backups, restores, redemptions and revocations."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.observed, self.counts = fleet, Observations(), Counter[str]()
        self.inconsistencies: list[str] = []
        self._calendar = fleet.provider.build_calendar("UTC")
        self._revoked_at: float | None = None
        self._backups: list[tuple[Path, int, dict[date, bytes]]] = []

    def run_burst(self, index: int, burst: Sequence[Fault]) -> None:
        if index % BURSTS_PER_BACKUP == 0:
            self._take_backup()
        self._redeem_one_kwh(index)
        if index % BURSTS_PER_REVOCATION_CHANGE == 0:
            self._toggle_revocation()
        if any(fault.kind == "restore" for fault in burst):
            self._wait_for_delivery()  # No restore can recover what no station has received.
            self._restore_backup()
        day = self._open_market_day() if index % BURSTS_PER_MARKET_DAY == 0 else None
        inject_burst(self.fleet, burst)
        self.wait_for_full_round()
        if day:
            self._freeze_market_day(day)
        registration = self._read(registry.list_registrations)[self.fleet.stations[-1]]
        if registration.revoked != bool(self._revoked_at):
            self.inconsistencies.append(f"burst {index + 1} lost a revocation or a reinstatement")
        self.observed.record_ledger(self.fleet)

    def wait_for_full_round(self) -> None:
        """Wait for a round that accepts the update of every station that is not revoked."""
        since, expected_count = time.time(), len(self.fleet.stations) - bool(self._revoked_at)
        self.fleet.wait_until(
            lambda: any(
                entry["accepted"] == expected_count
                for entry in self.fleet.read_log_events("round stored", since)
            ),
            "a round with every station",
        )

    def finish(self) -> None:
        fleet = self.fleet
        if self._revoked_at:
            self._toggle_revocation()
        self.wait_for_full_round()
        self._wait_for_delivery()
        for host in sorted(fleet.processes, key=lambda host: host not in PROVIDERS):
            fleet.kill_host(host)
        self.inconsistencies += find_inconsistencies(fleet, self.observed)
        leaders = [entry["host"] for entry in fleet.read_log_events("serving")]
        self.counts.update(
            {
                "rounds": self._read(history.read_state).round,
                "rounds lost in restores": self.observed.lost_rounds.total(),
                "awards": len(self.observed.awards),
                "redemptions": len(self.observed.redemptions),
                "entries recovered": len(fleet.read_log_events("recovered")),
                "failovers": sum(a != b for a, b in pairwise(leaders)),
            }
        )

    def _wait_for_delivery(self) -> None:
        """Wait until the connected stations have acknowledged the next campaign's results."""
        wait_for_log_event(self.fleet, "next campaign", time.time())

    def _take_backup(self) -> None:
        provider, path = self.fleet.provider, self.fleet.root / f"backup-{len(self._backups)}.zip"
        manifest = create_backup(provider.directory, provider.database, path, now=time.time())
        self._backups.append((path, manifest.round_number, dict(self.observed.bids)))

    def _restore_backup(self) -> None:
        """Replace the database with the latest backup, as if its server had been lost."""
        fleet, (path, backup_round, backup_bids) = self.fleet, self._backups[-1]
        for host in PROVIDERS:
            fleet.kill_host(host)
        self.observed.record_ledger(fleet)
        if self._revoked_at:
            self._discount_undelivered_awards(fleet.stations[-1])
        last_round = self._read(history.read_state).round
        self.observed.lost_rounds.update(range(backup_round + 1, last_round + 1))
        self.counts["bids lost in restores"] += len(self.observed.bids.keys() - backup_bids.keys())
        self.observed.bids = dict(backup_bids)
        with fleet.provider.database.begin_write() as db:
            db.exec_driver_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        fleet.provider.database.close()
        restore_backup(path, Path(tempfile.mkdtemp(dir=fleet.root)), fleet.cluster.local_url)
        since = time.time()
        for host in PROVIDERS:
            fleet.start_host(host)
        wait_for_log_event(fleet, "serving", since)  # The other faults then hit the recovery.

    def _discount_undelivered_awards(self, station_id: StationId) -> None:
        """A station that was revoked before it got an award's statement cannot present it."""
        statement = StationStore(self.fleet.root / station_id).load_awards()
        campaigns = {award.campaign for award in statement.awards} if statement else set()
        undelivered = {
            row for row in self.observed.awards if row[0] == station_id and row[1] not in campaigns
        }
        self.observed.awards -= undelivered
        self.counts["awards undelivered to a revoked station at a restore"] += len(undelivered)

    def _redeem_one_kwh(self, index: int) -> None:
        station_id = self.fleet.stations[index % (len(self.fleet.stations) - 1)]
        if self._read(lambda db: ledger.get_balance(db, station_id)).balance_kwh >= 1:
            reference, store = f"credit note {index}", StationStore(self.fleet.root / station_id)
            redeem_award(self.fleet.provider, station_id, 1, reference)
            # No restore can recover a redemption before its station has received it.
            self.fleet.wait_until(
                lambda: (
                    (statement := store.load_awards())
                    and any(one.reference == reference for one in statement.redemptions)
                ),
                "a statement with the redemption",
            )

    def _toggle_revocation(self) -> None:
        provider, station_id = self.fleet.provider, self.fleet.stations[-1]
        if self._revoked_at:
            self.observed.revoked_periods.append((self._revoked_at, time.time()))
            operations.reinstate_station(provider, station_id)
            self._revoked_at = None
        else:
            operations.revoke_station(provider, station_id)
            self._revoked_at = time.time() + 1  # A round committed just before is logged by then.
            self.counts["revocations"] += 1

    def _open_market_day(self) -> date:
        day = self._calendar.get_delivery_day(self.fleet.provider.clock.now()) + timedelta(days=1)
        self.fleet.write_demand_files(collect_at := self._calendar.get_collect_timestamp(day))
        self.fleet.set_time(collect_at)
        return day

    def _freeze_market_day(self, day: date) -> None:
        fleet, freeze_at = self.fleet, self._calendar.get_freeze_timestamp(day)
        fleet.set_time(freeze_at - 240)
        deadline = time.monotonic() + SUM_TIMEOUT_S
        fleet.wait_until(
            lambda: (
                self._read(lambda db: aggregates.load_group_sums(db, day))
                or time.monotonic() > deadline
            ),
            "a sum",
        )
        fleet.set_time(freeze_at + 60)
        bid = fleet.wait_until(lambda: self._read(lambda db: bids.get_frozen_bid(db, day)), "a bid")
        self.observed.bids[day] = bid.bid.tobytes()
        self.counts.update({"market days": 1, "bids from that day's sum": bid.has_fresh_input})
        if not bid.has_fresh_input and bid.frozen_at > freeze_at + 3600:
            self.inconsistencies.append(f"the bid for {day} stayed frozen from a clock jump")

    def _read[Result](self, query: Callable[[Connection], Result]) -> Result:
        with self.fleet.provider.database.begin_read() as db:
            return query(db)


def simulate_sites(site_count: int, seed: int) -> list[DemandSeries]:
    """The data is relative to today, because TLS checks certificates against the system's clock."""
    end = get_local_day(time.time(), "UTC") + timedelta(days=MAX_MARKET_DAYS)
    day_count = HISTORY_DAYS + MAX_MARKET_DAYS
    return simulate_fleet(
        site_count, day_count, end=end, timezone="UTC", resolution_minutes=60, seed=seed
    )


def run_chaos(
    root: Path, bursts: Sequence[Sequence[Fault]], *, station_count: int, seed: int
) -> ChaosRun:
    sites, started_at = simulate_sites(station_count, seed), time.monotonic()
    with Fleet(root, sites, SETTINGS.format(pause_days=1 / 86_400)) as fleet:
        (run := ChaosRun(fleet)).wait_for_full_round()
        for index, burst in enumerate(bursts):
            description = ", ".join(f"{f.kind} {f.role} {f.duration_s:.1f} s" for f in burst)
            elapsed_s = time.monotonic() - started_at
            print(f"{elapsed_s:.0f} s, {index + 1}/{len(bursts)}: {description}", file=sys.stderr)
            run.run_burst(index, burst)
        run.finish()
        return run


def measure_recovery(root: Path, repeat_count: int, station_count: int, seed: int) -> None:
    """Measure the time from a single fault to a serving provider and to the next stored round."""
    sites = simulate_sites(station_count, seed)
    durations = defaultdict(list)
    with Fleet(root, sites, SETTINGS.format(pause_days=2 / 86_400)) as fleet:

        def record_recovery(label: str, since: float) -> None:
            serving = wait_for_log_event(fleet, "serving", since)
            stored = wait_for_log_event(fleet, "round stored", serving)
            durations[label].append((serving - since, stored - since))

        for _ in range(repeat_count):
            for kind in ("kill", "freeze", "partition"):
                ChaosRun(fleet).wait_for_full_round()
                since = time.time()
                with inject_fault(fleet, kind, leader := fleet.get_leader()):
                    record_recovery(f"standby after {kind}", since)
                fleet.wait_until(lambda h=leader, t=since: _is_standby(fleet, h, t), "a standby")
        fleet.kill_host(get_other_provider(fleet.get_leader()))
        for _ in range(repeat_count):
            ChaosRun(fleet).wait_for_full_round()
            with inject_fault(fleet, "kill", fleet.get_leader()):
                since = time.time()
            record_recovery("restart of a lone provider", since)
            ChaosRun(fleet).wait_for_full_round()
            with inject_fault(fleet, "kill", DATABASE):
                since = time.time()
            record_recovery("restart of the database", since)
    for label, pairs in durations.items():
        serving, stored = (
            f"{statistics.median(x):.1f} s (worst {max(x):.1f})" for x in zip(*pairs, strict=True)
        )
        print(f"{label}: serving after {serving}, next round stored after {stored}")


def wait_for_log_event(fleet: Fleet, event: str, since: float) -> float:
    """Return the timestamp of the first `event` logged after `since`."""
    return fleet.wait_until(lambda: fleet.read_log_events(event, since), event)[0]["at"]


def _is_standby(fleet: Fleet, host: str, since: float) -> bool:
    entries = fleet.read_log_events("standing by: another provider leads this federation", since)
    return any(entry["host"] == host for entry in entries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--stations", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timings", type=int, metavar="N", help="time each single fault N times")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    root = Path(tempfile.mkdtemp(prefix="chargefed-chaos-"))
    print(f"Logs and state directories are kept in {root}")
    if options.timings:
        return measure_recovery(root, options.timings, options.stations, options.seed)
    bursts = list(generate_bursts(options.faults, options.seed))
    run = run_chaos(root, bursts, station_count=options.stations, seed=options.seed)
    print(dict(Counter(fault.kind for burst in bursts for fault in burst)))
    print(dict(run.counts))
    print("\n".join(run.inconsistencies) or "The stored state is consistent.")
    sys.exit(bool(run.inconsistencies))


if __name__ == "__main__":
    main()

"""What `chaos.py` has seen committed during its run, and the checks of the final state."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date

import numpy as np

from benchmarks.fleet import Fleet
from cs_client.storage.aggregation import load_unmask_ledger
from cs_client.storage.station_store import StationStore
from csp_server.storage import bids, history, ledger
from csp_server.storage.audit import list_latest_entries

CAMPAIGN_ROUNDS = 5


@dataclass
class Observations:
    awards: set[tuple] = field(default_factory=set)  # rows of the ledger with a positive amount
    redemptions: set[tuple] = field(default_factory=set)
    bids: dict[date, bytes] = field(default_factory=dict)  # without those lost in a restore
    lost_rounds: Counter[int] = field(default_factory=Counter)  # in restores
    revoked_periods: list[tuple[float, float]] = field(default_factory=list)  # of the last station

    def record_ledger(self, fleet: Fleet) -> None:
        with fleet.provider.database.begin_read() as db:
            self.awards |= {tuple(row) for row in ledger.list_award_rows(db) if row.kwh}
            self.redemptions |= set(map(tuple, ledger.list_redemption_rows(db)))


def find_inconsistencies(fleet: Fleet, observed: Observations) -> Iterator[str]:
    """Cross-check the database, the observations, the logs and the station directories."""
    yield from _check_ledger(fleet, observed)
    yield from _check_rounds(fleet, observed)
    with fleet.provider.database.begin_read() as db:
        bids.verify_bids(db)
        for day, expected in observed.bids.items():
            if (bid := bids.get_frozen_bid(db, day)) is None or bid.bid.tobytes() != expected:
                yield f"the frozen bid for {day} was lost or changed"
    for station_id in fleet.stations:
        days = [item.day for item in load_unmask_ledger(fleet.root / station_id).unmasked]
        if len(set(days)) != len(days):
            yield f"{station_id} unmasked twice for one day"
    for log in fleet.root.glob("*.log"):
        if "Traceback" in log.read_text():
            yield f"{log.name} has a traceback"


def _check_ledger(fleet: Fleet, observed: Observations) -> Iterator[str]:
    (final := Observations()).record_ledger(fleet)
    for row in (observed.awards - final.awards) | (observed.redemptions - final.redemptions):
        yield f"the ledger lost {row}"
    with fleet.provider.database.begin_read() as db:
        awards = history.list_awards(db)
        entries = list_latest_entries(db, fleet.provider.audit.verify(db))
    settlements = {(a.campaign, a.settled_at) for rows in awards.values() for a in rows}
    audited = Counter(entry.subject for entry in entries if entry.action == "settle")
    for counts in (Counter(campaign for campaign, _ in settlements), audited):
        yield from (f"settled twice: {key}" for key, count in counts.items() if count > 1)
    for station_id in fleet.stations:
        if list(StationStore(fleet.root / station_id).load_awards().awards) != awards[station_id]:
            yield f"{station_id}'s signed statement differs from the ledger"


def _check_rounds(fleet: Fleet, observed: Observations) -> Iterator[str]:
    with fleet.provider.database.begin_read() as db:
        state, reports = history.read_state(db), history.list_round_reports(db)
        awards = history.list_awards(db)
    if [report.round for report in reports] != list(range(1, state.round + 1)):
        yield "the stored rounds have a gap"
    logged = fleet.read_log_events("round stored")
    for number, count in Counter(entry["round"] for entry in logged).items():
        if count > observed.lost_rounds[number] + (number <= state.round):
            yield f"round {number} was stored twice, or lost without a restore"
    for start, end in observed.revoked_periods:
        if any(start < e["at"] < end and e["accepted"] == len(fleet.stations) for e in logged):
            yield "a round accepted the update of a revoked station"
    finished = {report.campaign for report in reports if report.finished}
    for station_id in fleet.stations:
        store, expected_kwh = StationStore(fleet.root / station_id), defaultdict[int, float](float)
        records = store.open_sent_log().read_records()
        sent_rounds = {entry.round for entry in records if entry.kind == "update"}
        for report in reports:
            result = report.stations.get(station_id)
            if result and result.accepted and report.round not in sent_rounds:
                yield f"{station_id} is credited with round {report.round}, which it never sent"
            if result and result.reason.startswith("update accepted") and result.accepted:
                expected_kwh[report.campaign] += 1000 * result.trust / CAMPAIGN_ROUNDS
        # A revoked station's award follows other rules, which the tests of trust cover.
        if station_id != fleet.stations[-1]:
            ledger_kwh = {award.campaign: award.kwh for award in awards.get(station_id, [])}
            for campaign in finished:
                if abs(ledger_kwh.get(campaign, 0) - expected_kwh[campaign]) > 0.001:
                    yield f"{station_id}'s award for campaign {campaign} differs from its rounds"
        if state.members[station_id].dequeued:
            yield f"{station_id} was dequeued: {state.members[station_id].reason}"
        if not np.array_equal(store.load_shared_model().weights, state.published.models[0]):
            yield f"{station_id} does not hold the published model"

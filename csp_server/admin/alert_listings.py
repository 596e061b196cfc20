"""The lists of the guards' cases, signatures, mutes, log problems and peer audits.

Peer audit results are informational: they do not change trust values or dequeue stations.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from sqlalchemy import Connection

from chargefed.protocol.detection_rules import Signature
from chargefed.protocol.guard_messages import Case, PeerAuditCounts, Report
from chargefed.runtime.identifiers import StationId
from csp_server.storage import guard

LOG_PROBLEMS = {
    "missing": "the traffic log does not exist",
    "unreadable": "the traffic log cannot be opened",
    "unrecognised": "the traffic log's format or columns are not recognised",
    "unparseable": "most of the traffic log cannot be parsed",
}

# Decoding a large fleet's reports is slow, so callers load them once for several listings.
type Reports = Mapping[StationId, Report]


@dataclass(frozen=True)
class PendingCase:
    station: StationId
    case: Case

    @property
    def reference(self) -> str:
        return f"{self.station}:{self.case.id}"

    @property
    def is_anomaly(self) -> bool:
        return self.case.detector in ("anomaly", "neighbour")


@dataclass(frozen=True)
class SignatureListing:
    """The field names are the JSON keys of `guard signatures --json`."""

    signature: Signature
    origin: str
    endorsed: bool
    refused_by: list[StationId]  # stations that disabled it because it matches benign flows
    muted_by: list[StationId] = field(default_factory=list)
    is_unusable: bool = False  # whether no reporting station's log has its features


@dataclass(frozen=True)
class StationReputation:
    """The field names are the JSON keys of `guard verdicts --json`."""

    station: StationId
    learning: bool
    cut_off_by: list[StationId]  # auditors that have blocked the station
    heard_by: list[StationId]  # auditors that still accept its signatures
    passed: int
    failed: int
    problem: str | None  # why the station cannot read its traffic log


@dataclass(frozen=True)
class MutedSignature:
    """The field names are the JSON keys of `guard mutes --json`."""

    station: StationId
    signature_id: str
    attack: str


def list_pending_cases(db: Connection, reports: Reports) -> list[PendingCase]:
    """Return the undecided cases, newest first."""
    decisions = guard.list_decisions(db)
    pending_cases = [
        PendingCase(station_id, case)
        for station_id, report in reports.items()
        for case in report.cases
        if case.id not in decisions.get(station_id, {})
    ]
    return sorted(pending_cases, key=lambda pending: -pending.case.opened_at)


def list_signatures(db: Connection, reports: Reports) -> list[SignatureListing]:
    """Return the endorsed signatures, followed by the other signatures that stations offer."""
    feature_sets = {frozenset(r.features.items()) for r in reports.values() if r.features}
    listings = {}
    for signature_id, endorsed in guard.list_endorsed_signatures(db).items():
        required = {(c.feature, not c.one_of) for c in endorsed.signature.conditions}
        is_unusable = bool(feature_sets) and not any(required <= f for f in feature_sets)
        listings[signature_id] = SignatureListing(
            endorsed.signature, endorsed.origin, True, [], is_unusable=is_unusable
        )
    for station_id, report in reports.items():
        for signature_id in listings.keys() & report.refused:
            listings[signature_id].refused_by.append(station_id)
        for signature_id in listings.keys() & report.muted:
            listings[signature_id].muted_by.append(station_id)
    withdrawn = set(guard.list_withdrawn_attacks(db))
    for station_id, report in reports.items():
        for signature in report.offer.signatures if report.offer else ():
            offered = SignatureListing(signature, f"station {station_id}", False, [])
            if signature.attack not in withdrawn:
                listings.setdefault(signature.id, offered)
    return list(listings.values())


def list_mutes(db: Connection, reports: Reports) -> list[MutedSignature]:
    """Return the signatures that stations report as muted, except those being unmuted."""
    requests = guard.list_mute_requests(db)
    return [
        MutedSignature(station_id, signature_id, attack)
        for station_id, report in reports.items()
        for signature_id, attack in report.muted.items()
        if requests.get(station_id, {}).get(signature_id, True)
    ]


def list_reputations(reports: Reports) -> list[StationReputation]:
    """Summarize the peer audits of each reporting station, ignoring self-audits."""
    audits: dict[str, dict[StationId, PeerAuditCounts]] = defaultdict(dict)
    for auditor_id, report in reports.items():
        for peer_id, counts in report.peer_audits.items():
            if peer_id != auditor_id:
                audits[peer_id][auditor_id] = counts
    return [
        _summarize_audits(station_id, report, audits[station_id])
        for station_id, report in reports.items()
    ]


def _summarize_audits(
    station_id: StationId, report: Report, audits: Mapping[StationId, PeerAuditCounts]
) -> StationReputation:
    return StationReputation(
        station_id,
        report.learning,
        cut_off_by=[auditor_id for auditor_id, counts in audits.items() if counts.blocked],
        heard_by=[auditor_id for auditor_id, counts in audits.items() if not counts.blocked],
        passed=sum(counts.passed for counts in audits.values()),
        failed=sum(counts.failed for counts in audits.values()),
        problem=LOG_PROBLEMS[report.problem] if report.problem else None,
    )

"""Storage of the guards' latest reports, the operator's case decisions and endorsed signatures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import Connection

from chargefed.protocol.detection_rules import Signature
from chargefed.protocol.guard_messages import MAX_WITHDRAWN_ATTACKS, Report
from chargefed.runtime.identifiers import StationId
from csp_server.storage.database import build_upsert
from csp_server.storage.tables import (
    guard_decisions,
    guard_reports,
    guard_signatures,
    metadata,
    stations,
)

# Requests to mute or unmute a signature. Each is deleted once the station's report agrees with it.
guard_mutes = sa.Table(
    "guard_mutes",
    metadata,
    sa.Column("station", sa.Text, primary_key=True),
    sa.Column("signature_id", sa.Text, primary_key=True),
    sa.Column("muted", sa.Boolean, nullable=False),
)
# The latest MAX_WITHDRAWN_ATTACKS attacks whose last endorsed signature was withdrawn.
guard_withdrawals = sa.Table(
    "guard_withdrawals",
    metadata,
    sa.Column("attack", sa.Text, primary_key=True),
    sa.Column("withdrawn_at", sa.BigInteger, nullable=False),
)

# By station and signature id: whether to mute it.
type MuteRequests = dict[StationId, dict[str, bool]]
# By station and case id: the attack name, or None for a false positive.
type Decisions = dict[StationId, dict[str, str | None]]


@dataclass(frozen=True)
class EndorsedSignature:
    signature: Signature
    origin: str
    added_at: int


def list_reports(db: Connection, station_id: StationId | None = None) -> dict[StationId, Report]:
    return dict(iterate_reports(db, station_id))


def iterate_reports(
    db: Connection, station_id: StationId | None = None
) -> Iterator[tuple[StationId, Report]]:
    """Decode the reports of unrevoked stations lazily, optionally for `station_id` only."""
    query = (
        sa.select(guard_reports.c.station, guard_reports.c.content)
        .join(stations, stations.c.name == guard_reports.c.station)
        .where(~stations.c.revoked)
        .order_by(guard_reports.c.station)
    )
    if station_id is not None:
        query = query.where(guard_reports.c.station == station_id)
    return ((row.station, Report.from_bytes(row.content)) for row in db.execute(query))


def add_reports(db: Connection, received: Mapping[StationId, Report], now: int) -> None:
    """Replace each station's report, and delete the decisions and requests that it has applied."""
    mute_requests = list_mute_requests(db)
    for station_id, report in received.items():
        row = {"station": station_id, "received_at": now, "content": report.to_bytes()}
        db.execute(build_upsert(db, guard_reports), row)
        is_closed = guard_decisions.c.case_id.not_in([case.id for case in report.cases])
        db.execute(
            guard_decisions.delete().where(guard_decisions.c.station == station_id, is_closed)
        )
        for signature_id, muted in mute_requests.get(station_id, {}).items():
            if muted == (signature_id in report.muted):
                key = (
                    guard_mutes.c.station == station_id,
                    guard_mutes.c.signature_id == signature_id,
                )
                db.execute(guard_mutes.delete().where(*key))


def list_decisions(db: Connection) -> Decisions:
    decisions: Decisions = defaultdict(dict)
    for station_id, case_id, attack in db.execute(sa.select(guard_decisions)):
        decisions[station_id][case_id] = attack
    return dict(decisions)


def add_decision(db: Connection, station_id: StationId, case_id: str, attack: str | None) -> None:
    row = {"station": station_id, "case_id": case_id, "attack": attack}
    db.execute(guard_decisions.insert(), row)


def list_endorsed_signatures(db: Connection) -> dict[str, EndorsedSignature]:
    """Return the signatures by id, newest first, so that a correction takes precedence."""
    query = sa.select(guard_signatures).order_by(
        guard_signatures.c.added_at.desc(), guard_signatures.c.id
    )
    return {
        row.id: EndorsedSignature(
            Signature.model_validate_json(row.content), row.origin, row.added_at
        )
        for row in db.execute(query)
    }


def add_endorsed_signature(db: Connection, signature: Signature, origin: str, now: int) -> None:
    content = signature.model_dump_json()
    row = {"id": signature.id, "added_at": now, "origin": origin, "content": content}
    db.execute(guard_signatures.insert(), row)


def delete_endorsed_signature(db: Connection, signature_id: str) -> None:
    db.execute(guard_signatures.delete().where(guard_signatures.c.id == signature_id))
    db.execute(guard_mutes.delete().where(guard_mutes.c.signature_id == signature_id))


def list_mute_requests(db: Connection) -> MuteRequests:
    requests: MuteRequests = defaultdict(dict)
    for station_id, signature_id, muted in db.execute(sa.select(guard_mutes)):
        requests[station_id][signature_id] = muted
    return dict(requests)


def add_mute_request(db: Connection, station_id: StationId, signature_id: str, muted: bool) -> None:
    row = {"station": station_id, "signature_id": signature_id, "muted": muted}
    db.execute(build_upsert(db, guard_mutes), row)


def list_withdrawn_attacks(db: Connection) -> tuple[str, ...]:
    """Return the names, newest first."""
    columns = guard_withdrawals.c
    query = sa.select(columns.attack).order_by(columns.withdrawn_at.desc(), columns.attack)
    return tuple(db.scalars(query))


def add_withdrawn_attack(db: Connection, attack: str, now: int) -> None:
    for oldest in list_withdrawn_attacks(db)[MAX_WITHDRAWN_ATTACKS - 1 :]:
        delete_withdrawn_attack(db, oldest)
    db.execute(build_upsert(db, guard_withdrawals), {"attack": attack, "withdrawn_at": now})


def delete_withdrawn_attack(db: Connection, attack: str) -> None:
    db.execute(guard_withdrawals.delete().where(guard_withdrawals.c.attack == attack))

"""Storage of the federation's state and of each round's results, models and awards."""

import zlib
from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy import Connection

from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.runtime.identifiers import StationId
from chargefed.security.statement import Award
from csp_server.federation.round import RoundReport, StationRoundResult
from csp_server.federation.state import FederationState, Published
from csp_server.federation.state_format import (
    dump_published,
    dump_state,
    load_published,
    load_state,
)
from csp_server.storage.ledger import group_by_station, list_award_rows
from csp_server.storage.tables import blobs, control, ledger, models, rounds, verdicts

_REPLACE_STATE = blobs.update().where(blobs.c.name == "state")


def initialize_federation(
    db: Connection, federation: str, state: FederationState, reference: bytes
) -> None:
    counters = {"epoch": 0, "revision": 0, "delivered_campaign": 0}
    db.execute(control.insert(), {"federation": federation, "audit_seal": b"", **counters})
    db.execute(blobs.insert(), {"name": "state", **_build_blob_columns(dump_state(state))})
    db.execute(blobs.insert(), {"name": "reference", **_build_blob_columns(reference)})


def read_state(db: Connection) -> FederationState:
    return load_state(read_blob(db, "state"))


def write_state(db: Connection, state: FederationState) -> None:
    db.execute(_REPLACE_STATE, _build_blob_columns(dump_state(state)))


def read_blob(db: Connection, name: str) -> bytes:
    return _verify_checksum(db.execute(sa.select(blobs).where(blobs.c.name == name)).first(), name)


def add_round(db: Connection, report: RoundReport, now: float) -> None:
    """Insert `report`. The primary keys reject a duplicate round or award."""
    db.execute(
        rounds.insert(),
        {
            "round": report.round,
            "campaign": report.campaign,
            "closed_at": now,
            "stations": len(report.stations),
            "accepted": sum(result.accepted for result in report.stations.values()),
            "loss": report.loss,
            "loss_change": report.loss_change,
            "finished": report.finished,
            "promoted": report.promoted,
            "outcome": report.outcome,
        },
    )
    result_rows = [
        {
            "round": report.round,
            "station": station_id,
            "accepted": result.accepted,
            "trust": result.trust,
            "dequeued": result.dequeued,
            "reason": result.reason,
            "cluster": result.cluster,
        }
        for station_id, result in report.stations.items()
    ]
    award_rows = [
        {
            "station": station_id,
            "campaign": report.campaign,
            "settled_at": int(now),
            "kwh": kwh,
            "unscaled_kwh": report.unscaled_awards.get(station_id, kwh),
        }
        for station_id, kwh in report.awards.items()
    ]
    for table, rows in ((verdicts, result_rows), (ledger, award_rows)):
        if rows:
            db.execute(table.insert(), rows)


def prune_round_results(db: Connection, last_round: int, round_count: int) -> None:
    """Keep the stations' results of the latest `round_count` rounds, and every round's summary."""
    db.execute(verdicts.delete().where(verdicts.c.round <= last_round - round_count))


def get_last_round(db: Connection) -> sa.Row | None:
    return db.execute(sa.select(rounds).order_by(rounds.c.round.desc()).limit(1)).first()


def get_last_campaign_end(db: Connection) -> float | None:
    """The ledger is the only record of a campaign whose awards were recovered after a restore."""
    last_round = sa.select(rounds.c.campaign, rounds.c.closed_at).where(rounds.c.finished)
    queries = (
        last_round.order_by(rounds.c.round.desc()),
        sa.select(ledger.c.campaign, ledger.c.settled_at).order_by(ledger.c.campaign.desc()),
    )
    ends = [tuple(row) for query in queries for row in db.execute(query.limit(1))]
    return max(ends)[1] if ends else None


def list_round_reports(db: Connection) -> list[RoundReport]:
    """Return every stored round, with empty `awards`."""
    results: dict[int, dict[StationId, StationRoundResult]] = defaultdict(dict)
    for row in db.execute(sa.select(verdicts)):
        results[row.round][row.station] = StationRoundResult(
            accepted=row.accepted,
            trust=row.trust,
            dequeued=row.dequeued,
            reason=row.reason,
            cluster=row.cluster,
        )
    return [
        RoundReport(
            round=row.round,
            campaign=row.campaign,
            stations=results[row.round],
            loss=row.loss,
            loss_change=row.loss_change,
            finished=row.finished,
            promoted=row.promoted,
            outcome=row.outcome,
        )
        for row in db.execute(sa.select(rounds).order_by(rounds.c.round))
    ]


def get_rejection_reasons(db: Connection, round_number: int) -> dict[StationId, str]:
    """Return the reason for each missing or rejected update, excluding dequeued stations."""
    query = sa.select(verdicts.c.station, verdicts.c.reason)
    conditions = verdicts.c.round == round_number, ~verdicts.c.accepted, ~verdicts.c.dequeued
    return dict(db.execute(query.where(*conditions)).all())


def list_station_results(
    db: Connection, station_id: StationId, round_numbers: Collection[int]
) -> list[sa.Row]:
    query = sa.select(verdicts).where(
        verdicts.c.round.in_(round_numbers), verdicts.c.station == station_id
    )
    return list(db.execute(query.order_by(verdicts.c.round)))


def get_revision(db: Connection) -> int:
    return db.execute(sa.select(control.c.revision)).scalar_one()


def get_delivered_campaign(db: Connection) -> int:
    return db.execute(sa.select(control.c.delivered_campaign)).scalar_one()


def set_delivered_campaign(db: Connection, campaign: int) -> None:
    db.execute(control.update().values(delivered_campaign=campaign))


def add_model(
    db: Connection, published: Published, origin: str, now: float, max_models: int
) -> None:
    row = {"version": published.version, "published_at": int(now), "origin": origin}
    db.execute(models.insert(), row | _build_blob_columns(dump_published(published)))
    db.execute(models.delete().where(models.c.version <= published.version - max_models))


def list_models(db: Connection) -> list[sa.Row]:
    query = sa.select(models.c.version, models.c.published_at, models.c.origin)
    return list(db.execute(query.order_by(models.c.version)))


def read_model(db: Connection, version: int) -> Published:
    stored_versions = [row.version for row in list_models(db)]
    if version not in stored_versions:
        raise InputError(f"there is no model {version}; the stored versions are {stored_versions}")
    row = db.execute(sa.select(models).where(models.c.version == version)).first()
    return load_published(_verify_checksum(row, f"model {version}"))


def list_awards(
    db: Connection, station_ids: Collection[StationId] | None = None
) -> dict[StationId, list[Award]]:
    return {
        station_id: [Award.model_validate(row, from_attributes=True) for row in rows]
        for station_id, rows in group_by_station(list_award_rows(db, station_ids)).items()
    }


def get_award_totals(db: Connection) -> dict[StationId, float]:
    query = sa.select(ledger.c.station, sa.func.sum(ledger.c.kwh)).group_by(ledger.c.station)
    return dict(db.execute(query).all())


def _build_blob_columns(content: bytes) -> dict[str, object]:
    return {"checksum": zlib.crc32(content), "content": content}


def _verify_checksum(row: sa.Row | None, description: str) -> bytes:
    if row is None or zlib.crc32(row.content) != row.checksum:
        raise ChargefedError(f"the stored {description} is damaged; restore a backup")
    return row.content

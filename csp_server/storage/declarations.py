"""The market's time zone, and each station's declaration, accepted size, group and last absence."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date

import sqlalchemy as sa
from sqlalchemy import Column, Connection

from chargefed.protocol.market_messages import Declaration
from chargefed.runtime.identifiers import StationId
from chargefed.secure_aggregation.provider_state import Absence
from csp_server.market.sizes import AcceptedSize, update_size
from csp_server.storage.database import build_upsert
from csp_server.storage.tables import metadata, stations

# At most one row: the zone that the first station fixed.
market_zone = sa.Table("market_zone", metadata, Column("timezone", sa.Text, primary_key=True))

declarations = sa.Table(
    "declarations",
    metadata,
    Column("station", sa.Text, primary_key=True),
    Column("received_at", sa.BigInteger, nullable=False),
    Column("content", sa.Text, nullable=False),  # a Declaration as JSON
    Column("accepted_kwh", sa.Double, nullable=False),
    Column("baseline_kwh", sa.Double, nullable=False),
    Column("group_id", sa.Integer),
    Column("absence_day", sa.Date),  # the last delivery day for which it was left out of a sum
    Column("absence", sa.Text),
)

_UPDATE_STATION = declarations.update().where(declarations.c.station == sa.bindparam("station_id"))


@dataclass(frozen=True)
class StoredDeclaration:
    declaration: Declaration
    received_at: int
    size: AcceptedSize
    group_id: int | None
    absence_day: date | None
    absence: Absence | None

    @property
    def is_size_pending(self) -> bool:
        return self.declaration.weekly_kwh > self.size.accepted_kwh


def get_market_zone(db: Connection) -> str | None:
    return db.scalar(sa.select(market_zone.c.timezone))


def set_market_zone(db: Connection, timezone: str) -> None:
    db.execute(market_zone.delete())
    db.execute(market_zone.insert(), {"timezone": timezone})


def list_declarations(db: Connection) -> dict[StationId, StoredDeclaration]:
    """Return the declarations of the stations that are not revoked."""
    query = sa.select(declarations).join(stations, stations.c.name == declarations.c.station)
    rows = db.execute(query.where(~stations.c.revoked).order_by(declarations.c.station))
    return {row.station: _parse_row(row) for row in rows}


def get_declaration(db: Connection, station_id: StationId) -> StoredDeclaration | None:
    row = db.execute(sa.select(declarations).where(declarations.c.station == station_id)).first()
    return None if row is None else _parse_row(row)


def list_accepted_sizes(db: Connection) -> dict[StationId, float]:
    """Return the accepted weekly kWh of each station that is in the bid and has declared a size."""
    columns = declarations.c
    query = sa.select(columns.station, columns.accepted_kwh)
    query = query.join(stations, stations.c.name == columns.station)
    return dict(db.execute(query.where(~stations.c.revoked, columns.accepted_kwh > 0)).all())


def add_declarations(db: Connection, received: Mapping[StationId, Declaration], now: int) -> None:
    """Store `received`, and accept the sizes that do not need the operator."""
    existing = {row.station: row._asdict() for row in db.execute(sa.select(declarations))}
    # Only a size with a baseline counts, or a station could raise its own limit step by step.
    largest_kwh = max(
        (r["accepted_kwh"] for r in existing.values() if r["baseline_kwh"]), default=0
    )
    rows = []
    for station_id, declaration in received.items():
        row = existing.get(station_id) or dict.fromkeys(declarations.c.keys())
        previous = AcceptedSize(row["accepted_kwh"] or 0, row["baseline_kwh"] or 0)
        size = update_size(previous, declaration, largest_kwh)
        if size.baseline_kwh:
            largest_kwh = max(largest_kwh, size.accepted_kwh)
        content = declaration.model_dump_json(exclude_none=True)
        values = {"station": station_id, "received_at": now, "content": content, **vars(size)}
        rows.append(row | values)
    db.execute(build_upsert(db, declarations), rows)


def set_accepted_size(db: Connection, station_id: StationId, weekly_kwh: float) -> None:
    values = {"station_id": station_id, "accepted_kwh": weekly_kwh, "baseline_kwh": weekly_kwh}
    db.execute(_UPDATE_STATION, values)


def set_groups(db: Connection, groups: Mapping[StationId, int | None]) -> None:
    if rows := [{"station_id": key, "group_id": group_id} for key, group_id in groups.items()]:
        db.execute(_UPDATE_STATION, rows)


def set_absences(db: Connection, day: date, absences: Mapping[StationId, Absence]) -> None:
    rows = [
        {"station_id": station_id, "absence_day": day, "absence": absence}
        for station_id, absence in absences.items()
    ]
    if rows:
        db.execute(_UPDATE_STATION, rows)


def _parse_row(row: sa.Row) -> StoredDeclaration:
    return StoredDeclaration(
        Declaration.model_validate_json(row.content),
        row.received_at,
        AcceptedSize(row.accepted_kwh, row.baseline_kwh),
        row.group_id,
        row.absence_day,
        row.absence,
    )

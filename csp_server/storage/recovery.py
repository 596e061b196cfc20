"""The last restore, and the stations that have not presented their signed data since."""

from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy import Column, Connection

from chargefed.runtime.identifiers import StationId
from csp_server.storage.ledger import redemptions
from csp_server.storage.tables import control, metadata, stations

last_restore = sa.Table(
    "last_restore",
    metadata,
    Column("backup_digest", sa.LargeBinary, primary_key=True),
    Column("epoch", sa.BigInteger, nullable=False),  # of `control`, as restored
    Column("revision", sa.BigInteger, nullable=False),
    Column("recovering", sa.Boolean, nullable=False),  # rounds and aggregations must wait
    Column("redemption_number", sa.Integer, nullable=False),  # the highest in any statement
)

recovery_stations = sa.Table(
    "recovery_stations",
    metadata,
    Column("station", sa.Text, primary_key=True),
    Column("presented", sa.Boolean, nullable=False),
)


def begin_recovery(db: Connection, backup_digest: bytes) -> None:
    db.execute(last_restore.delete())
    db.execute(recovery_stations.delete())
    enrolled = sa.select(stations.c.name, sa.false()).where(stations.c.identity.is_not(None))
    db.execute(recovery_stations.insert().from_select(["station", "presented"], enrolled))
    counters = db.execute(sa.select(control.c.epoch, control.c.revision)).one()._asdict()
    db.execute(
        last_restore.insert(),
        counters | {"backup_digest": backup_digest, "recovering": True, "redemption_number": 0},
    )


def end_recovery(db: Connection) -> None:
    db.execute(last_restore.update().values(recovering=False))


def is_recovering(db: Connection) -> bool:
    return bool(db.scalar(sa.select(last_restore.c.recovering)))


def is_unused_restore(db: Connection, backup_digest: bytes) -> bool:
    """Whether the database was restored from that backup, and nobody has written to it since."""
    query = sa.select(last_restore).where(
        last_restore.c.backup_digest == backup_digest,
        last_restore.c.epoch == control.c.epoch,
        last_restore.c.revision == control.c.revision,
    )
    return sa.inspect(db).has_table(last_restore.name) and db.execute(query).first() is not None


def list_recovery_stations(db: Connection, *, presented: bool) -> set[StationId]:
    """Return the enrolled, unrevoked stations of the last restore that have or have not."""
    query = sa.select(stations.c.name).where(
        stations.c.name == recovery_stations.c.station,
        recovery_stations.c.presented == presented,
        stations.c.identity.is_not(None),
        ~stations.c.revoked,
    )
    return set(db.scalars(query))


def record_redemption_number(db: Connection, number: int) -> None:
    is_lower = last_restore.c.redemption_number < number
    db.execute(last_restore.update().where(is_lower).values(redemption_number=number))


def list_missing_redemptions(db: Connection) -> list[int]:
    """Return the numbers that the stations' statements imply, but that the ledger lacks."""
    last_number = db.scalar(sa.select(last_restore.c.redemption_number)) or 0
    numbers = db.scalars(sa.select(redemptions.c.number)) if last_number else ()
    return sorted(set(range(1, last_number + 1)).difference(numbers))


def explain_uncertain_balance(db: Connection, station_id: StationId) -> str | None:
    """Return why the last restore may have lost a redemption of the station, or None."""
    query = sa.select(recovery_stations.c.presented, stations.c.revoked).where(
        recovery_stations.c.station == station_id, stations.c.name == recovery_stations.c.station
    )
    presented, revoked = db.execute(query).first() or (True, False)
    if revoked:
        return f"{station_id} is revoked, so no statement shows its redemptions before the restore"
    if not presented:
        return f"{station_id} has not connected since the restore"
    if numbers := list_missing_redemptions(db):
        return f"the restore lost the redemptions numbered {numbers}"
    return None


def record_presentations(db: Connection, station_ids: Collection[StationId]) -> None:
    is_selected = recovery_stations.c.station.in_(station_ids)
    db.execute(recovery_stations.update().where(is_selected).values(presented=True))

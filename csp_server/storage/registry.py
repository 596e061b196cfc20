"""Storage of invitations, enrolled stations and their certificate details."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from chargefed.runtime.identifiers import StationId
from csp_server.storage import revocations
from csp_server.storage.database import build_upsert
from csp_server.storage.tables import invitations, stations


@dataclass(frozen=True, slots=True)
class Registration:
    """A row of the `stations` table, with the fields in column order."""

    station_id: StationId
    revoked: bool
    identity: bytes | None
    fingerprint: bytes | None
    certificate_expires: int | None
    generation: int | None
    connected: bool
    last_seen: int | None
    refusal: str | None


def list_registrations(db: Connection) -> dict[StationId, Registration]:
    rows = db.execute(sa.select(stations).order_by(stations.c.name))
    return {row.name: Registration(*row) for row in rows}


def get_registration(db: Connection, station_id: StationId) -> Registration | None:
    row = db.execute(sa.select(stations).where(stations.c.name == station_id)).first()
    return None if row is None else Registration(*row)


def update_registration(db: Connection, station_id: StationId, **values: Any) -> Registration:
    """Set the columns named in `values`, and return the updated row."""
    query = stations.update().where(stations.c.name == station_id).values(**values)
    return Registration(*db.execute(query.returning(*stations.c)).one())


def set_revoked(db: Connection, station_id: StationId, *, is_revoked: bool) -> None:
    """Revoke or reinstate the station's enrolled and invited identities."""
    registration = update_registration(db, station_id, revoked=is_revoked, refusal=None)
    invited = db.scalar(sa.select(invitations.c.identity).where(invitations.c.name == station_id))
    identities = {identity for identity in (registration.identity, invited) if identity}
    if is_revoked:
        revocations.revoke_identities(db, identities)
    else:
        revocations.lift_revocations(db, identities)


def replace_identity(db: Connection, registration: Registration, identity: bytes) -> None:
    """Revoke the former identity, or a restore would make it valid again."""
    revocations.revoke_identities(db, filter(None, [registration.identity]))
    update_registration(db, registration.station_id, identity=identity, refusal=None)


def list_invited_identities(db: Connection) -> dict[StationId, bytes]:
    return dict(db.execute(sa.select(invitations.c.name, invitations.c.identity)).all())


def add_invitation(
    db: Connection,
    station_id: StationId,
    identity: bytes,
    auth_digest: bytes,
    sealed_key: bytes,
    expires: int,
) -> None:
    """Replace the station's invitation. Its credentials stay valid until the new one is used."""
    registration = get_registration(db, station_id)
    if registration is None or registration.revoked:
        defaults = dict.fromkeys(stations.c.keys()) | {"revoked": False, "connected": False}
        db.execute(build_upsert(db, stations), defaults | {"name": station_id})
    is_unused = (invitations.c.name == station_id) & invitations.c.certificate.is_(None)
    replaced = db.scalars(sa.select(invitations.c.identity).where(is_unused)).all()
    revocations.revoke_identities(db, replaced)
    row = {
        "name": station_id,
        "identity": identity,
        "auth_digest": auth_digest,
        "expires": expires,
        "sealed_key": sealed_key,
        "certificate": None,
    }
    db.execute(build_upsert(db, invitations), row)


def find_invitation(db: Connection, auth_digest: bytes) -> sa.Row | None:
    query = sa.select(invitations).where(invitations.c.auth_digest == auth_digest)
    return db.execute(query).first()


def mark_invitation_used(db: Connection, station_id: StationId, certificate: bytes) -> None:
    query = invitations.update().where(invitations.c.name == station_id)
    db.execute(query, {"certificate": certificate})


def record_presence(db: Connection, presence: Mapping[StationId, bool], now: int) -> None:
    """Record connections (True) and disconnections (False). A connection clears `refusal`."""
    for connected, values in ((True, {"refusal": None}), (False, {})):
        rows = [
            {"station_id": station_id}
            for station_id, is_connected in presence.items()
            if is_connected == connected
        ]
        if rows:
            query = stations.update().where(stations.c.name == sa.bindparam("station_id"))
            db.execute(query.values(connected=connected, last_seen=now, **values), rows)

"""The audit log: an HMAC chain that detects edits made to the database without the audit key.

Each entry's MAC (column `seal`) covers the previous entry's MAC. `control.audit_seal` covers the
last MAC, which detects truncation. The key is in the provider's secrets file, not in the database.
"""

import hmac
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from chargefed.runtime.clock import Clock
from chargefed.runtime.errors import ChargefedError
from chargefed.security.encoding import Field, encode_fields
from csp_server.storage.tables import audit, control


class AuditEvent(NamedTuple):
    actor: str
    action: str
    subject: str = ""
    detail: str = ""


class AuditLog:
    def __init__(self, key: bytes, clock: Clock) -> None:
        self._key = key
        self._clock = clock

    def append(self, db: Connection, *events: AuditEvent) -> None:
        """Append `events` within the transaction of `db`, so that they commit with the change."""
        if not events:
            return
        query = sa.select(audit.c.number, audit.c.seal).order_by(audit.c.number.desc()).limit(1)
        number, entry_mac = db.execute(query).first() or (0, b"")
        if number and not self._is_last_mac(db, entry_mac):
            # Invalidate the chain, or this append would give a truncated log a valid end MAC.
            entry_mac = b"broken"
        rows, now = [], int(self._clock.now())
        for event in events:
            number += 1
            entry_mac = self._compute_entry_mac(entry_mac, number, now, event)
            rows.append(
                {
                    "number": number,
                    "at": now,
                    "actor": event.actor,
                    "action": event.action,
                    "subject": event.subject,
                    "detail": event.detail,
                    "seal": entry_mac,
                }
            )
        db.execute(audit.insert(), rows)
        db.execute(control.update().values(audit_seal=self._compute_mac("end", entry_mac)))

    def verify(self, db: Connection) -> int:
        """Verify the chain and return the entry count. Raise `ChargefedError` if it is invalid."""
        entry_count, entry_mac = 0, b""
        for row in db.execute(sa.select(audit).order_by(audit.c.number)):
            entry_count += 1
            event = AuditEvent(row.actor, row.action, row.subject, row.detail)
            entry_mac = self._compute_entry_mac(entry_mac, entry_count, row.at, event)
            if (
                row.number != entry_count
                or row.seal != entry_mac
                or (entry_count == 1) != (row.action == "init")
            ):
                raise ChargefedError(
                    f"the audit log was tampered with at or before entry {entry_count}"
                )
        if not self._is_last_mac(db, entry_mac):
            raise ChargefedError(f"the audit log was truncated after entry {entry_count}")
        return entry_count

    def _is_last_mac(self, db: Connection, entry_mac: bytes) -> bool:
        return db.scalar(sa.select(control.c.audit_seal)) == self._compute_mac("end", entry_mac)

    def _compute_entry_mac(
        self, previous_mac: bytes, number: int, timestamp: int, event: AuditEvent
    ) -> bytes:
        """The fields and their order are part of the stored format."""
        fields = event.actor, event.action, event.subject, event.detail
        return self._compute_mac("entry", previous_mac, number, timestamp, *fields)

    def _compute_mac(self, *fields: Field) -> bytes:
        return hmac.digest(self._key, encode_fields(*fields), "sha256")


def list_latest_entries(db: Connection, limit: int) -> list[sa.Row]:
    """Return up to `limit` entries in descending order of entry number."""
    return list(db.execute(sa.select(audit).order_by(audit.c.number.desc()).limit(limit)))


def get_last_actors(db: Connection, action: str) -> dict[str, str]:
    """Return, by subject, the actor of the latest entry with `action`."""
    query = sa.select(audit.c.subject, audit.c.actor).where(audit.c.action == action)
    return dict(db.execute(query.order_by(audit.c.number)).all())

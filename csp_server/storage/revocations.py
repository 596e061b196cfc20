"""Every revocation of a station's identity, and its opaque form for the stations.

A key is the first half of the identity's serial followed by a random nonce, so each revocation has
its own. The identifier is the key encrypted as one AES block: unlinkable without the audit key.
"""

import hmac
import secrets
from collections.abc import Iterable

import sqlalchemy as sa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from sqlalchemy import Column, Connection

from chargefed.security.identity import Identity
from chargefed.security.revocations import IDENTIFIER_BYTES, MAX_REVOCATIONS, RevocationSet
from csp_server.storage.tables import metadata

SUBJECT_BYTES = IDENTIFIER_BYTES // 2

revocations = sa.Table(
    "revocations",
    metadata,
    Column("number", sa.Integer, primary_key=True),
    Column("subject", sa.LargeBinary, nullable=False),
    Column("nonce", sa.LargeBinary, nullable=False),
    Column("lifted", sa.Boolean, nullable=False),
    sa.Index("revocations_by_key", "subject", "nonce", unique=True),
)


class RevocationCipher:
    def __init__(self, audit_key: bytes) -> None:
        key = hmac.digest(audit_key, b"revocation identifiers", "sha256")
        # Each plaintext is a single block with a random nonce, so ECB is a permutation of the keys.
        self._cipher = Cipher(algorithms.AES(key), modes.ECB())

    def encrypt_keys(self, entries: RevocationSet) -> RevocationSet:
        encryptor = self._cipher.encryptor()
        return {encryptor.update(key): is_lifted for key, is_lifted in entries.items()}

    def decrypt_identifiers(self, entries: RevocationSet) -> RevocationSet:
        decryptor = self._cipher.decryptor()
        return {decryptor.update(key): is_lifted for key, is_lifted in entries.items()}


def get_subject(identity: bytes) -> bytes:
    return Identity.from_bytes(identity).serial[:SUBJECT_BYTES]


def revoke_identities(db: Connection, identities: Iterable[bytes]) -> None:
    for identity in identities:
        row = {"subject": get_subject(identity), "nonce": secrets.token_bytes(SUBJECT_BYTES)}
        db.execute(revocations.insert(), row | {"lifted": False})


def lift_revocations(db: Connection, identities: Iterable[bytes]) -> None:
    is_selected = revocations.c.subject.in_([get_subject(identity) for identity in identities])
    db.execute(revocations.update().where(is_selected).values(lifted=True))


def list_latest_revocations(db: Connection) -> RevocationSet:
    query = sa.select(revocations).order_by(revocations.c.number.desc()).limit(MAX_REVOCATIONS)
    return {row.subject + row.nonce: row.lifted for row in db.execute(query)}


def list_revoked_subjects(db: Connection) -> set[bytes]:
    return set(db.scalars(sa.select(revocations.c.subject).where(~revocations.c.lifted)))


def merge_revocations(db: Connection, entries: RevocationSet) -> None:
    """Add the missing `entries`, and lift those that they have lifted."""
    for key, is_lifted in entries.items():
        row = {"subject": key[:SUBJECT_BYTES], "nonce": key[SUBJECT_BYTES:]}
        if db.execute(sa.select(revocations).filter_by(**row)).first() is None:
            db.execute(revocations.insert(), row | {"lifted": is_lifted})
        elif is_lifted:
            db.execute(revocations.update().filter_by(**row).values(lifted=True))

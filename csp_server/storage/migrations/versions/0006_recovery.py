"""Revocations of identities, and the state of the recovery after a restore."""

import secrets

import sqlalchemy as sa
from alembic import op

from chargefed.security.identity import Identity

revision = "0006"
down_revision = "0005"

_REVOKED_IDENTITIES = sa.text(
    "SELECT identity FROM stations WHERE revoked AND identity IS NOT NULL UNION "
    "SELECT invitations.identity FROM invitations JOIN stations USING (name) WHERE revoked"
)


def upgrade() -> None:
    revocations = op.create_table(
        "revocations",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("subject", sa.LargeBinary, nullable=False),
        sa.Column("nonce", sa.LargeBinary, nullable=False),
        sa.Column("lifted", sa.Boolean, nullable=False),
    )
    op.create_index("revocations_by_key", "revocations", ["subject", "nonce"], unique=True)
    op.create_table(
        "last_restore",
        sa.Column("backup_digest", sa.LargeBinary, primary_key=True),
        sa.Column("epoch", sa.BigInteger, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("recovering", sa.Boolean, nullable=False),
        sa.Column("redemption_number", sa.Integer, nullable=False),
    )
    op.create_table(
        "recovery_stations",
        sa.Column("station", sa.Text, primary_key=True),
        sa.Column("presented", sa.Boolean, nullable=False),
    )
    db = op.get_bind()
    for identity in db.scalars(_REVOKED_IDENTITIES).all():
        row = {"subject": Identity.from_bytes(identity).serial[:8], "nonce": secrets.token_bytes(8)}
        db.execute(revocations.insert(), row | {"lifted": False})

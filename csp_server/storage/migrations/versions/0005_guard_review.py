"""Requests to mute the guard's signatures, and withdrawn attacks."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "guard_mutes",
        sa.Column("station", sa.Text, primary_key=True),
        sa.Column("signature_id", sa.Text, primary_key=True),
        sa.Column("muted", sa.Boolean, nullable=False),
    )
    op.create_table(
        "guard_withdrawals",
        sa.Column("attack", sa.Text, primary_key=True),
        sa.Column("withdrawn_at", sa.BigInteger, nullable=False),
    )

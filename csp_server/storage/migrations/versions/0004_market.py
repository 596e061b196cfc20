"""The market's zone, declarations, sums of participant lists, and frozen bids."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table("market_zone", sa.Column("timezone", sa.Text, primary_key=True))
    op.create_table(
        "declarations",
        sa.Column("station", sa.Text, primary_key=True),
        sa.Column("received_at", sa.BigInteger, nullable=False),
        sa.Column("content", sa.Text, nullable=False),
        sa.Column("accepted_kwh", sa.Double, nullable=False),
        sa.Column("baseline_kwh", sa.Double, nullable=False),
        sa.Column("group_id", sa.Integer),
        sa.Column("absence_day", sa.Date),
        sa.Column("absence", sa.Text),
    )
    op.create_table(
        "group_sums",
        sa.Column("day", sa.Date, primary_key=True),
        sa.Column("list_digest", sa.LargeBinary, primary_key=True),
        sa.Column("timezone", sa.Text, nullable=False),
        sa.Column("members", sa.Text, nullable=False),
        sa.Column("unmasked_at", sa.BigInteger),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "bids",
        sa.Column("day", sa.Date, primary_key=True),
        sa.Column("late", sa.Boolean, nullable=False),
        sa.Column("frozen_at", sa.BigInteger, nullable=False),
        sa.Column("summary", sa.Text, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
        sa.Column("inputs", sa.LargeBinary, nullable=False),
    )

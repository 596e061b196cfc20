"""Redemptions, awards before scaling, the copy of input files, and the series for settlement."""

import sqlalchemy as sa
from alembic import op

from csp_server.storage.ledger_triggers import make_append_only

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("ledger", sa.Column("unscaled_kwh", sa.Double))
    op.create_table(
        "redemptions",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("reference", sa.Text, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("station", sa.Text, nullable=False),
        sa.Column("redeemed_at", sa.BigInteger, nullable=False),
        sa.Column("kwh", sa.Double, nullable=False),
    )
    op.create_index("redemptions_by_station", "redemptions", ["station"])
    make_append_only("redemptions")
    op.create_table(
        "input_files",
        sa.Column("path", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("modified_ns", sa.BigInteger, nullable=False),
        sa.Column("content", sa.LargeBinary),
    )
    op.create_table(
        "settlement_files",
        sa.Column("path", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("options", sa.Text, nullable=False),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("imported_at", sa.BigInteger, nullable=False),
        sa.Column("first_start", sa.BigInteger),
        sa.Column("last_end", sa.BigInteger),
        sa.Column("error", sa.Text),
        sa.Column("warning", sa.Text),
    )
    op.create_table(
        "settlement_values",
        sa.Column("series", sa.Text, primary_key=True),
        sa.Column("day_number", sa.Integer, primary_key=True),
        sa.Column("path", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "meter_revisions",
        sa.Column("day", sa.Date, primary_key=True),
        sa.Column("sequence", sa.BigInteger, primary_key=True),
        sa.Column("revised_at", sa.BigInteger, nullable=False),
        sa.Column("previous_kwh", sa.Double, nullable=False),
    )

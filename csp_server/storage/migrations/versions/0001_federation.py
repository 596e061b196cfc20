"""Stations, rounds, models, forecasts, the ledger and the audit log."""

import sqlalchemy as sa
from alembic import op

from csp_server.storage.ledger_triggers import make_append_only

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "control",
        sa.Column("federation", sa.Text, primary_key=True),
        *_build_required_columns(
            epoch=sa.BigInteger, revision=sa.BigInteger, audit_seal=sa.LargeBinary
        ),
        *_build_required_columns(delivered_campaign=sa.Integer),
    )
    op.create_table(
        "blobs",
        sa.Column("name", sa.Text, primary_key=True),
        *_build_required_columns(checksum=sa.BigInteger, content=sa.LargeBinary),
    )
    op.create_table(
        "stations",
        sa.Column("name", sa.Text, primary_key=True),
        *_build_required_columns(revoked=sa.Boolean, connected=sa.Boolean),
        sa.Column("identity", sa.LargeBinary),
        sa.Column("fingerprint", sa.LargeBinary),
        sa.Column("certificate_expires", sa.BigInteger),
        sa.Column("generation", sa.Integer),
        sa.Column("last_seen", sa.BigInteger),
        sa.Column("refusal", sa.Text),
    )
    op.create_table(
        "invitations",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("auth_digest", sa.LargeBinary, nullable=False, unique=True),
        *_build_required_columns(
            identity=sa.LargeBinary, sealed_key=sa.LargeBinary, expires=sa.BigInteger
        ),
        sa.Column("certificate", sa.LargeBinary),
    )
    op.create_table(
        "rounds",
        sa.Column("round", sa.Integer, primary_key=True, autoincrement=False),
        *_build_required_columns(campaign=sa.Integer, closed_at=sa.Double, stations=sa.Integer),
        *_build_required_columns(
            accepted=sa.Integer, finished=sa.Boolean, promoted=sa.Boolean, outcome=sa.Text
        ),
        sa.Column("loss", sa.Double),
        sa.Column("loss_change", sa.Double),
    )
    op.create_table(
        "verdicts",
        sa.Column("round", sa.Integer, primary_key=True),
        sa.Column("station", sa.Text, primary_key=True),
        *_build_required_columns(accepted=sa.Boolean, trust=sa.Double, dequeued=sa.Boolean),
        *_build_required_columns(reason=sa.Text, cluster=sa.Integer),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "ledger",
        sa.Column("station", sa.Text, primary_key=True),
        sa.Column("campaign", sa.Integer, primary_key=True),
        *_build_required_columns(settled_at=sa.BigInteger, kwh=sa.Double),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "audit",
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        *_build_required_columns(at=sa.BigInteger, actor=sa.Text, action=sa.Text, subject=sa.Text),
        *_build_required_columns(detail=sa.Text, seal=sa.LargeBinary),
    )
    op.create_table(
        "models",
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        *_build_required_columns(published_at=sa.BigInteger, origin=sa.Text),
        *_build_required_columns(checksum=sa.BigInteger, content=sa.LargeBinary),
    )
    op.create_table(
        "forecasts",
        sa.Column("day", sa.Date, primary_key=True),
        sa.Column("station", sa.Text, primary_key=True),
        *_build_required_columns(
            received_at=sa.BigInteger, late=sa.Boolean, content=sa.LargeBinary
        ),
    )
    op.create_index("forecasts_by_station", "forecasts", ["station", "day"])
    make_append_only("ledger")
    make_append_only("audit")


def _build_required_columns(**columns: type[sa.types.TypeEngine]) -> list[sa.Column]:
    return [sa.Column(name, column_type, nullable=False) for name, column_type in columns.items()]

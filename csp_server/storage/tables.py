"""The database's tables. Timestamps are Unix seconds. Every change needs a migration."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Date,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()

# A single row that every writer locks first, which serializes writes on both backends.
control = Table(
    "control",
    metadata,
    Column("federation", Text, primary_key=True),
    Column("epoch", BigInteger, nullable=False),  # fencing token, incremented by each leader
    Column("revision", BigInteger, nullable=False),  # incremented by each operator change
    Column("audit_seal", LargeBinary, nullable=False),
    Column("delivered_campaign", Integer, nullable=False),  # the last one sent to stations
)

# "state" is the federation state after the last round; "reference" is the evaluator's data set.
blobs = Table(
    "blobs",
    metadata,
    Column("name", Text, primary_key=True),
    Column("checksum", BigInteger, nullable=False),
    Column("content", LargeBinary, nullable=False),
)

stations = Table(
    "stations",
    metadata,
    Column("name", Text, primary_key=True),
    Column("revoked", Boolean, nullable=False),
    Column("identity", LargeBinary),  # NULL until the station enrols
    Column("fingerprint", LargeBinary),
    Column("certificate_expires", BigInteger),
    Column("generation", Integer),  # of the latest certificate used
    Column("connected", Boolean, nullable=False),
    Column("last_seen", BigInteger),
    Column("refusal", Text),  # the last rejection reason, cleared on connection
)

invitations = Table(
    "invitations",
    metadata,
    Column("name", Text, primary_key=True),
    Column("auth_digest", LargeBinary, nullable=False, unique=True),
    Column("identity", LargeBinary, nullable=False),
    Column("sealed_key", LargeBinary, nullable=False),
    Column("expires", BigInteger, nullable=False),
    Column("certificate", LargeBinary),  # the issued certificate; NULL until used
)

rounds = Table(
    "rounds",
    metadata,
    Column("round", Integer, primary_key=True, autoincrement=False),
    Column("campaign", Integer, nullable=False),
    Column("closed_at", Double, nullable=False),
    Column("stations", Integer, nullable=False),
    Column("accepted", Integer, nullable=False),
    Column("loss", Double),
    Column("loss_change", Double),
    Column("finished", Boolean, nullable=False),
    Column("promoted", Boolean, nullable=False),
    Column("outcome", Text, nullable=False),
)

# The key starts with the round, so an insert appends instead of writing one page per station.
verdicts = Table(
    "verdicts",
    metadata,
    Column("round", Integer, primary_key=True),
    Column("station", Text, primary_key=True),
    Column("accepted", Boolean, nullable=False),
    Column("trust", Double, nullable=False),
    Column("dequeued", Boolean, nullable=False),
    Column("reason", Text, nullable=False),
    Column("cluster", Integer, nullable=False),
    sqlite_with_rowid=False,
)

# Triggers make `ledger` and `audit` append-only.
ledger = Table(
    "ledger",
    metadata,
    Column("station", Text, primary_key=True),
    Column("campaign", Integer, primary_key=True),
    Column("settled_at", BigInteger, nullable=False),
    Column("kwh", Double, nullable=False),
    Column("unscaled_kwh", Double),  # before the budget; NULL for awards of release 0.1.0
    sqlite_with_rowid=False,
)

audit = Table(
    "audit",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("at", BigInteger, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("detail", Text, nullable=False),
    Column("seal", LargeBinary, nullable=False),
)

models = Table(
    "models",
    metadata,
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("published_at", BigInteger, nullable=False),
    Column("origin", Text, nullable=False),
    Column("checksum", BigInteger, nullable=False),
    Column("content", LargeBinary, nullable=False),
)

forecasts = Table(
    "forecasts",
    metadata,
    Column("day", Date, primary_key=True),
    Column("station", Text, primary_key=True),
    Column("received_at", BigInteger, nullable=False),
    Column("late", Boolean, nullable=False),
    Column("content", LargeBinary, nullable=False),  # a Forecast message
    Index("forecasts_by_station", "station", "day"),
)

guard_reports = Table(
    "guard_reports",
    metadata,
    Column("station", Text, primary_key=True),
    Column("received_at", BigInteger, nullable=False),
    Column("content", LargeBinary, nullable=False),
)

guard_decisions = Table(
    "guard_decisions",
    metadata,
    Column("station", Text, primary_key=True),
    Column("case_id", Text, primary_key=True),
    Column("attack", Text),  # NULL for a false positive
)

guard_signatures = Table(
    "guard_signatures",
    metadata,
    Column("id", Text, primary_key=True),
    Column("added_at", BigInteger, nullable=False),
    Column("origin", Text, nullable=False),
    Column("content", Text, nullable=False),
)

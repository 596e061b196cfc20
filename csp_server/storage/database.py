"""Connections, transactions and schema migration, on SQLite or PostgreSQL."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, exc

from chargefed.runtime.errors import ChargefedError, InputError
from csp_server.storage.tables import control

MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")
KNOWN_VERSIONS = sorted(path.name[:4] for path in MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py"))

# PostgreSQL terminates a session that is idle for this long, which releases its locks.
IDLE_TIMEOUT_MS = 8_000
# A job may compute between its statements. A stalled leader's transaction is terminated by its
# successor, and a stalled command's before the leader's wait for the control row times out.
IDLE_TRANSACTION_TIMEOUT_S = 600
IDLE_ADMIN_TRANSACTION_TIMEOUT_S = 25
LOCK_TIMEOUT_S = 30

INCREMENT_REVISION = control.update().values(revision=control.c.revision + 1)
# A no-op update that locks the control row, and returns no row if the epoch has changed.
_LOCK_AT_EPOCH = (
    control.update()
    .where(control.c.epoch == sa.bindparam("expected_epoch"))
    .values(epoch=control.c.epoch)
    .returning(control.c.revision)
)


class StoreError(ChargefedError):
    """A database operation failed. Its transaction was committed either fully or not at all."""


class LeadershipLostError(StoreError):
    def __init__(self) -> None:
        super().__init__("another provider has taken over this federation")


class Database:
    def __init__(self, location: str | Path, *, temporary: bool = False) -> None:
        """`location` is the path of an SQLite file, or a PostgreSQL URL.

        A `temporary` SQLite file has no write-ahead log, so it can be moved after any commit.
        """
        self.engine = (
            _create_sqlite_engine(location, temporary)
            if isinstance(location, Path)
            else _create_postgresql_engine(location)
        )
        self.is_postgresql = not isinstance(location, Path)
        self._display_name = self.engine.url.set(query={}) if self.is_postgresql else location

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Re-raise driver errors as `StoreError`."""
        try:
            yield
        except exc.DBAPIError as error:
            cause = format_driver_error(error)
            if _is_corruption_error(error.orig):
                cause += "; restore a backup"
            raise StoreError(f"the database {self._display_name} failed: {cause}") from error

    @contextmanager
    def begin_read(self) -> Iterator[Connection]:
        """Begin a snapshot transaction, which does not block writers."""
        with self.translate_errors(), self.engine.connect() as db:
            if self.is_postgresql:
                db.execution_options(isolation_level="REPEATABLE READ")
            yield db

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Begin a write transaction that neither checks the epoch nor increments the revision."""
        with self.translate_errors(), self.engine.connect() as db:
            db.execution_options(writes=True)
            with db.begin():
                yield db

    @contextmanager
    def begin_admin_write(self) -> Iterator[Connection]:
        """Begin a write transaction that increments the revision, which the leader polls."""
        with self.begin_write() as db:
            if self.is_postgresql:
                timeout = f"'{IDLE_ADMIN_TRANSACTION_TIMEOUT_S}s'"
                db.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {timeout}")
            db.execute(INCREMENT_REVISION)
            yield db

    @contextmanager
    def begin_leader_write(self, epoch: int) -> Iterator[tuple[Connection, int]]:
        """Begin a write transaction, and yield the connection and the current revision.

        Raise `LeadershipLostError` if the stored epoch differs from `epoch`.
        """
        with self.begin_write() as db:
            revision = db.scalar(_LOCK_AT_EPOCH, {"expected_epoch": epoch})
            if revision is None:
                raise LeadershipLostError
            yield db, revision

    def get_schema_version(self) -> str | None:
        """Return the Alembic revision, or None if the database has no Chargefed schema."""
        with self.begin_read() as db:
            return read_schema_version(db)

    def ensure_current_schema(self) -> None:
        """Migrate an older schema. Raise `StoreError` if the schema is missing or newer."""
        version = self.get_schema_version()
        if version is None:
            raise StoreError(
                f"the database {self._display_name} holds no federation; restore a backup"
            )
        if version not in KNOWN_VERSIONS:
            raise StoreError(
                f"the database {self._display_name} has format version {version}, but this "
                f"release reads up to {KNOWN_VERSIONS[-1]}; upgrade Chargefed"
            )
        if version != KNOWN_VERSIONS[-1]:
            # The control row's lock serializes a leader and a standby that are upgraded together.
            with self.begin_admin_write() as db:
                migrate_schema(db)

    def require_empty(self) -> None:
        if self.get_schema_version() is not None:
            raise InputError(
                f"the database {self._display_name} already holds a federation; nothing was changed"
            )

    def close(self) -> None:
        self.engine.dispose()


def read_schema_version(db: Connection) -> str | None:
    if not sa.inspect(db).has_table("alembic_version"):
        return None
    return db.scalar(sa.text("SELECT version_num FROM alembic_version"))


def migrate_schema(db: Connection, version: str = "head") -> None:
    # Deferred, because Alembic is slow to import and most commands need no migration.
    from alembic import command, config

    alembic_config = config.Config(attributes={"connection": db})
    alembic_config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    command.upgrade(alembic_config, version)


def build_upsert(
    db: Connection, table: sa.Table, *, where: sa.ColumnElement[bool] | None = None
) -> Any:
    """Build an INSERT that replaces the row with the same primary key, if it satisfies `where`."""
    insert = import_module(f"sqlalchemy.dialects.{db.dialect.name}").insert(table)
    values = {
        column.name: insert.excluded[column.name] for column in table.c if not column.primary_key
    }
    return insert.on_conflict_do_update(index_elements=table.primary_key, set_=values, where=where)


def format_driver_error(error: exc.DBAPIError) -> str:
    """Return the first line of the driver's message. Later lines can contain row values."""
    return str(error.orig).partition("\n")[0]


def _is_corruption_error(error: BaseException | None) -> bool:
    is_sqlite_corruption = getattr(error, "sqlite_errorname", "").startswith(
        ("SQLITE_CORRUPT", "SQLITE_NOTADB")
    )
    # PostgreSQL's data_corrupted and index_corrupted.
    return is_sqlite_corruption or getattr(error, "sqlstate", None) in ("XX001", "XX002")


def _create_sqlite_engine(path: Path, temporary: bool) -> sa.Engine:
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args={"timeout": LOCK_TIMEOUT_S, "isolation_level": None},
        hide_parameters=True,
    )

    @sa.event.listens_for(engine, "connect")
    def set_pragmas(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA page_size = 16384")
        connection.execute(f"PRAGMA journal_mode = {'MEMORY' if temporary else 'WAL'}")
        connection.execute("PRAGMA synchronous = FULL")

    @sa.event.listens_for(engine, "begin")
    def begin_transaction(db: Connection) -> None:
        is_write = db.get_execution_options().get("writes")
        db.exec_driver_sql("BEGIN IMMEDIATE" if is_write else "BEGIN")

    return engine


def _create_postgresql_engine(location: str) -> sa.Engine:
    try:
        url = sa.make_url(location)
    except exc.ArgumentError, ValueError:
        url = None
    # With a second @, part of the password is parsed as the host, which error messages include.
    if (
        url is None
        or url.get_backend_name() not in ("postgresql", "postgres")
        or "@" in (url.host or "")
    ):
        raise InputError(
            "the database URL must have the form postgresql://user:password@host/name, "
            "with any @ in the password encoded as %40"
        )
    default_parameters = {
        "application_name": "chargefed",
        "connect_timeout": "5",
        "tcp_user_timeout": str(IDLE_TIMEOUT_MS),
        "keepalives_idle": "3",
        "keepalives_interval": "2",
    }
    options = [
        *url.normalized_query.get("options", ()),
        f"-c idle_in_transaction_session_timeout={IDLE_TRANSACTION_TIMEOUT_S}s",
        f"-c lock_timeout={LOCK_TIMEOUT_S}s",
    ]
    query = {**default_parameters, **url.query, "options": " ".join(options)}
    try:
        return sa.create_engine(
            url.set(drivername="postgresql+psycopg", query=query),
            pool_pre_ping=True,
            hide_parameters=True,
        )
    except ImportError as error:
        raise ChargefedError("PostgreSQL requires Chargefed's `postgres` extra") from error
    except exc.ArgumentError as error:
        raise InputError("the database URL's host and port lists do not match") from error

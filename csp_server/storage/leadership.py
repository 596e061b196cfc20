"""Leader election among providers that share a PostgreSQL database.

The leader holds an advisory lock on a dedicated session. PostgreSQL terminates that session when
the connection closes or is idle for `IDLE_TIMEOUT_MS`. A standby then acquires the lock and
increments the epoch. Every leader write checks the epoch, which fences off a former leader.
"""

import fcntl
from pathlib import Path

import sqlalchemy as sa

from chargefed.runtime.errors import ChargefedError
from csp_server.storage import tables
from csp_server.storage.database import (
    IDLE_TIMEOUT_MS,
    KNOWN_VERSIONS,
    Database,
    LeadershipLostError,
    read_schema_version,
)

LOCK_KEY = int.from_bytes(b"chargefd", "big")

# PostgreSQL's idle timeouts do not apply to a client that stalled while sending a statement. Its
# transaction would lock the control row indefinitely and block every later leader.
_TERMINATE_STALLED_WRITERS = sa.text(
    """
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE relation = 'control'::regclass AND mode = 'RowExclusiveLock'
      AND datname = current_database() AND usename = current_user
      AND wait_event_type = 'Client' AND xact_start < now() - make_interval(secs => :seconds)
    """
)


_IS_LOCK_HELD = sa.text(
    """
    SELECT EXISTS (
      SELECT FROM pg_locks JOIN pg_database ON pg_database.oid = database
      WHERE locktype = 'advisory' AND granted AND datname = current_database()
        AND (classid::bigint << 32 | objid::bigint) = :key
    )
    """
)


def has_leader(db: sa.Connection, directory: Path) -> bool:
    """Whether a provider holds the advisory lock or, on SQLite, the lock of `directory`."""
    if db.dialect.name == "postgresql":
        return bool(db.scalar(_IS_LOCK_HELD, {"key": LOCK_KEY}))
    try:
        # Read-only, so that a command run by root never creates a lock file that it owns.
        with (directory / "run.lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


class Leadership:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._session: sa.Connection | None = None
        self.epoch = -1

    def acquire(self) -> bool:
        """Try to become the leader. On SQLite, the directory lock excludes other providers."""
        if self._database.is_postgresql and not self._try_advisory_lock():
            return False
        with self._database.begin_write() as db:
            if self._database.is_postgresql:
                db.execute(_TERMINATE_STALLED_WRITERS, {"seconds": IDLE_TIMEOUT_MS / 2000})
            control = tables.control
            increment_epoch = control.update().values(epoch=control.c.epoch + 1)
            self.epoch = db.execute(increment_epoch.returning(control.c.epoch)).scalar_one()
            if (version := read_schema_version(db)) != KNOWN_VERSIONS[-1]:
                raise ChargefedError(
                    f"a newer release has upgraded the database to schema version {version}; "
                    "upgrade Chargefed"
                )
            db.execute(tables.stations.update().values(connected=False))
        return True

    def renew_lock(self) -> int:
        """Reset the lock session's idle timer, check the epoch, and return the revision."""
        query = sa.select(tables.control.c.epoch, tables.control.c.revision)
        if self._session is None:
            with self._database.begin_read() as db:
                epoch, revision = db.execute(query).one()
        else:
            with self._database.translate_errors():
                epoch, revision = self._session.execute(query).one()
        if epoch != self.epoch:
            raise LeadershipLostError
        return revision

    def release(self) -> None:
        if self._session is not None:
            self._session.invalidate()  # A connection returned to the pool would keep the lock.
            self._session.close()
            self._session = None

    def _try_advisory_lock(self) -> bool:
        with self._database.translate_errors():
            if self._session is None:
                self._session = self._database.engine.connect()
                self._session.execution_options(isolation_level="AUTOCOMMIT")
                self._session.exec_driver_sql(f"SET idle_session_timeout = {IDLE_TIMEOUT_MS}")
            return bool(self._session.scalar(sa.select(sa.func.pg_try_advisory_lock(LOCK_KEY))))

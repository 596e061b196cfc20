"""Deletion of everything that the database holds about one station, apart from its ledger."""

import sqlalchemy as sa
from sqlalchemy import Connection

from chargefed.runtime.identifiers import StationId
from csp_server.storage.database import Database

RETAINED_TABLES = {"ledger", "redemptions"}


def delete_station_rows(db: Connection, station_id: StationId) -> dict[str, int]:
    """Delete from every table with a `station` column, and return the row counts by table.

    The schema is reflected, so that a table added later is not omitted.
    """
    if db.dialect.name == "sqlite":
        db.exec_driver_sql("PRAGMA secure_delete = ON")
    schema = sa.MetaData()
    schema.reflect(db)
    return {
        name: db.execute(table.delete().where(table.c.station == station_id)).rowcount
        for name, table in sorted(schema.tables.items())
        if "station" in table.c and name not in RETAINED_TABLES
    }


def compact_database(database: Database) -> None:
    """Rewrite an SQLite file and its log, whose free pages hold rows that were replaced earlier."""
    if not database.is_postgresql:
        with database.translate_errors(), database.engine.connect() as db:
            connection = db.connection.dbapi_connection  # VACUUM cannot run in a transaction.
            for statement in ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"):
                connection.cursor().execute(statement)  # type: ignore[union-attr]

"""Copy a snapshot of a database into an empty one. Either may be SQLite or PostgreSQL."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa
from sqlalchemy import Connection

from csp_server.storage.database import Database, StoreError, format_driver_error, migrate_schema

ROW_BATCH_SIZE = 500


def copy_tables(source: Database, target: Connection) -> None:
    """Create the current schema in the empty `target`, and copy every table from `source`."""
    migrate_schema(target)
    is_postgresql_target = target.dialect.name == "postgresql"
    with source.begin_read() as db:
        for table in _reflect_tables(db if is_postgresql_target else target):
            rows = db.execute(sa.select(table), execution_options={"yield_per": ROW_BATCH_SIZE})
            columns = table.c.keys()
            for batch in rows.partitions(ROW_BATCH_SIZE):
                with _translate_target_errors():
                    target.execute(
                        table.insert(), [dict(zip(columns, row, strict=True)) for row in batch]
                    )
            if is_postgresql_target and (key := table.autoincrement_column) is not None:
                sequence = sa.func.pg_get_serial_sequence(table.name, key.name)
                target.execute(sa.select(sa.func.setval(sequence, sa.func.max(key))))


def _reflect_tables(db: Connection) -> list[sa.Table]:
    """Reflect the schema that the migrations created, so that no table is omitted."""
    metadata = sa.MetaData()
    metadata.reflect(db)
    return [table for table in metadata.sorted_tables if table.name != "alembic_version"]


@contextmanager
def _translate_target_errors() -> Iterator[None]:
    """Keep the enclosing `source.begin_read()` from attributing a write error to `source`."""
    try:
        yield
    except sa.exc.DBAPIError as error:
        cause = format_driver_error(error)
        raise StoreError(f"cannot write the copy of the database: {cause}") from error

"""The database's copy of the operator's input files, from which a standby gets them."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import BigInteger, Column, Connection, LargeBinary, Text

from csp_server.storage.database import build_upsert
from csp_server.storage.tables import metadata

input_files = sa.Table(
    "input_files",
    metadata,
    Column("path", Text, primary_key=True),  # relative to the provider's directory
    Column("digest", Text, nullable=False),  # SHA-256 in hexadecimal
    Column("modified_ns", BigInteger, nullable=False),
    Column("content", LargeBinary),  # NULL once the file was deleted
)


class StoredFile(NamedTuple):
    digest: str
    modified_ns: int
    is_deleted: bool


def list_stored_files(db: Connection, directories: Collection[str]) -> dict[str, StoredFile]:
    columns = input_files.c
    query = sa.select(
        columns.path, columns.digest, columns.modified_ns, columns.content.is_(None)
    ).where(sa.or_(*(columns.path.startswith(f"{name}/") for name in directories)))
    return {
        path: StoredFile(digest, modified_ns, is_deleted)
        for path, digest, modified_ns, is_deleted in db.execute(query)
    }


def read_stored_file(db: Connection, path: str) -> sa.Row:
    return db.execute(sa.select(input_files).where(input_files.c.path == path)).one()


def add_stored_file(
    db: Connection, path: str, digest: str, modified_ns: int, content: bytes
) -> None:
    row = {"path": path, "digest": digest, "modified_ns": modified_ns, "content": content}
    db.execute(build_upsert(db, input_files), row)


def mark_file_deleted(db: Connection, path: str) -> None:
    db.execute(input_files.update().where(input_files.c.path == path).values(content=None))

"""The sums of participant lists. No row holds a single station's vector or seed."""

import json
from collections.abc import Sequence
from datetime import date

import sqlalchemy as sa
from sqlalchemy import Column, Connection

from chargefed.runtime.identifiers import StationId
from chargefed.runtime.serialization import dump_arrays, load_arrays
from chargefed.secure_aggregation.cumulants import CUMULANT_COUNT
from chargefed.secure_aggregation.provider_state import GroupSum, MaskedSum
from csp_server.storage.database import build_upsert
from csp_server.storage.tables import metadata

FORMAT_VERSION = 1

group_sums = sa.Table(
    "group_sums",
    metadata,
    Column("day", sa.Date, primary_key=True),
    Column("list_digest", sa.LargeBinary, primary_key=True),
    Column("timezone", sa.Text, nullable=False),
    Column("members", sa.Text, nullable=False),  # JSON: each station's advertised weekly kWh
    Column("unmasked_at", sa.BigInteger),  # NULL while `content` is still masked
    Column("content", sa.LargeBinary, nullable=False),
)


def add_masked_sums(db: Connection, sums: Sequence[MaskedSum], timezone: str) -> None:
    rows = [
        _build_row(item, timezone, None, dump_arrays({"residues": item.residues}, FORMAT_VERSION))
        for item in sums
    ]
    if rows:
        db.execute(group_sums.insert(), rows)


def add_group_sums(db: Connection, sums: Sequence[GroupSum], now: int) -> None:
    """Store `sums` in place of their masked forms."""
    rows = []
    for item in sums:
        content = dump_arrays({"cumulants": item.cumulants}, FORMAT_VERSION)
        rows.append(_build_row(item, item.timezone, now, content))
    if rows:
        db.execute(build_upsert(db, group_sums), rows)


def load_masked_sums(db: Connection, day: date) -> list[MaskedSum]:
    """Return the sums of `day` for which a seed is outstanding."""
    columns = group_sums.c
    query = sa.select(group_sums).where(columns.day == day, columns.unmasked_at.is_(None))
    return [
        MaskedSum(
            day,
            row.list_digest,
            json.loads(row.members),
            load_arrays(row.content, f"a sum for {day}", FORMAT_VERSION, {})["residues"],
        )
        for row in db.execute(query)
    ]


def load_group_sums(db: Connection, day: date, received_by: float | None = None) -> list[GroupSum]:
    columns = group_sums.c
    query = sa.select(group_sums).where(columns.day == day, columns.unmasked_at.is_not(None))
    if received_by is not None:
        query = query.where(columns.unmasked_at <= int(received_by))
    sums = []
    for row in db.execute(query.order_by(columns.list_digest)):
        arrays = load_arrays(row.content, f"a sum for {day}", FORMAT_VERSION, {"cumulants": ()})
        cumulants = arrays["cumulants"].reshape(CUMULANT_COUNT, -1)
        sums.append(
            GroupSum(day, row.timezone, row.list_digest, json.loads(row.members), cumulants)
        )
    return sums


def list_listed_stations(db: Connection, day: date) -> set[StationId]:
    """Return the members of the sums of `day`, masked or not. They can join no other list."""
    query = sa.select(group_sums.c.members).where(group_sums.c.day == day)
    return {station_id for members in db.scalars(query) for station_id in json.loads(members)}


def get_first_sum_day(db: Connection) -> date | None:
    columns = group_sums.c
    query = sa.select(columns.day).where(columns.unmasked_at.is_not(None))
    return db.scalar(query.order_by(columns.day).limit(1))


def delete_group_sums(db: Connection, day: date) -> None:
    db.execute(group_sums.delete().where(group_sums.c.day == day))


def prune_group_sums(db: Connection, day_count: int) -> None:
    """Keep the latest `day_count` days that have sums, so that a clock jump deletes nothing."""
    days = sa.select(group_sums.c.day).distinct().order_by(group_sums.c.day.desc())
    if (last_expired_day := db.scalar(days.offset(day_count).limit(1))) is not None:
        db.execute(group_sums.delete().where(group_sums.c.day <= last_expired_day))


def _build_row(
    item: MaskedSum | GroupSum, timezone: str, unmasked_at: int | None, content: bytes
) -> dict[str, object]:
    return {
        "day": item.day,
        "list_digest": item.list_digest,
        "timezone": timezone,
        "members": json.dumps(item.weekly_kwh),
        "unmasked_at": unmasked_at,
        "content": content,
    }

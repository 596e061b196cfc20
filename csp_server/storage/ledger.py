"""Storage of awards and redemptions. Triggers make both tables append-only."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import BigInteger, Column, Connection, Double, Integer, Text

from chargefed.runtime.identifiers import StationId
from csp_server.storage.tables import ledger, metadata

redemptions = sa.Table(
    "redemptions",
    metadata,
    Column("key", Text, primary_key=True),  # see `to_reference_key`
    Column("reference", Text, nullable=False),
    Column("number", Integer, nullable=False),  # counts the federation's redemptions from 1
    Column("station", Text, nullable=False),
    Column("redeemed_at", BigInteger, nullable=False),
    Column("kwh", Double, nullable=False),
    sa.Index("redemptions_by_station", "station"),
)


class Balance(NamedTuple):
    station: StationId
    campaigns: int
    settled_at: int | None  # of the last award
    awarded_kwh: float
    redeemed_kwh: float

    @property
    def balance_kwh(self) -> float:
        return round(self.awarded_kwh - self.redeemed_kwh, 3)


def to_reference_key(reference: str) -> str:
    """References that differ only in letter case or white space are the same reference."""
    return " ".join(reference.casefold().split())


def list_award_rows(
    db: Connection, station_ids: Collection[StationId] | None = None
) -> list[sa.Row]:
    query = sa.select(ledger).order_by(ledger.c.station, ledger.c.campaign)
    if station_ids is not None:
        query = query.where(ledger.c.station.in_(station_ids))
    return list(db.execute(query))


def list_redemption_rows(
    db: Connection, station_ids: Collection[StationId] | None = None
) -> list[sa.Row]:
    query = sa.select(redemptions).order_by(redemptions.c.number, redemptions.c.key)
    if station_ids is not None:
        query = query.where(redemptions.c.station.in_(station_ids))
    return list(db.execute(query))


def find_redemption(db: Connection, reference: str) -> sa.Row | None:
    query = sa.select(redemptions).where(redemptions.c.key == to_reference_key(reference))
    return db.execute(query).first()


def get_last_redemption_number(db: Connection) -> int:
    return db.scalar(sa.select(sa.func.max(redemptions.c.number))) or 0


def add_redemption(
    db: Connection,
    station_id: StationId,
    *,
    reference: str,
    number: int,
    redeemed_at: int,
    kwh: float,
) -> None:
    row = {"reference": reference, "number": number, "redeemed_at": redeemed_at, "kwh": kwh}
    db.execute(
        redemptions.insert(), row | {"key": to_reference_key(reference), "station": station_id}
    )


def count_redemptions(db: Connection) -> Mapping[StationId, int]:
    query = sa.select(redemptions.c.station, sa.func.count()).group_by(redemptions.c.station)
    return dict(db.execute(query).all())


def list_balances(db: Connection, station_id: StationId | None = None) -> list[Balance]:
    """Return the balance of each station that has an award, or only that of `station_id`."""
    awarded = sa.select(
        ledger.c.station,
        sa.func.count(),
        sa.func.max(ledger.c.settled_at),
        sa.func.sum(ledger.c.kwh),
    )
    if station_id is not None:
        awarded = awarded.where(ledger.c.station == station_id)
    redeemed = sa.select(redemptions.c.station, sa.func.sum(redemptions.c.kwh))
    redeemed_kwh = dict(db.execute(redeemed.group_by(redemptions.c.station)).all())
    return [
        Balance(name, count, settled_at, round(kwh, 3), round(redeemed_kwh.get(name, 0.0), 3))
        for name, count, settled_at, kwh in db.execute(
            awarded.group_by(ledger.c.station).order_by(ledger.c.station)
        )
    ]


def get_balance(db: Connection, station_id: StationId) -> Balance:
    return next(iter(list_balances(db, station_id)), Balance(station_id, 0, None, 0.0, 0.0))


def list_campaign_totals(db: Connection) -> list[sa.Row]:
    """Return `settled_at`, `kwh` and `unscaled_kwh` of each campaign's awards together."""
    unscaled_kwh = sa.func.coalesce(ledger.c.unscaled_kwh, ledger.c.kwh)
    query = sa.select(
        ledger.c.settled_at,
        sa.func.sum(ledger.c.kwh).label("kwh"),
        sa.func.sum(unscaled_kwh).label("unscaled_kwh"),
    )
    return list(db.execute(query.group_by(ledger.c.settled_at)))


def group_by_station(rows: Collection[sa.Row]) -> dict[StationId, list[sa.Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.station].append(row)
    return dict(groups)

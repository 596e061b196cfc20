"""One stored total per delivery day: the frozen bid, or a late total that was never a bid.

A row holds the result with its inputs and settings. The audit log's `freeze` entry has the row's
digest, which ties the row to the HMAC chain.
"""

import json
import zlib
from dataclasses import asdict, dataclass
from datetime import date

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray
from sqlalchemy import Column, Connection

from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.serialization import Arrays, dump_arrays, load_arrays
from chargefed.security.encoding import hash_fields
from csp_server.market.distribution import TotalDistribution
from csp_server.market.estimation import PoolEstimate
from csp_server.market.members import StationShare
from csp_server.market.portfolio import Array, Portfolio
from csp_server.market.settings import MarketSettings
from csp_server.market.total import PastDay
from csp_server.storage.audit import AuditEvent, AuditLog
from csp_server.storage.tables import audit, metadata

FORMAT_VERSION = 1  # of `content`, `summary` and `inputs` together
FREEZE_ACTION, LATE_ACTION, VOID_ACTION = "freeze", "store-late", "void"

bids = sa.Table(
    "bids",
    metadata,
    Column("day", sa.Date, primary_key=True),
    Column("late", sa.Boolean, nullable=False),
    Column("frozen_at", sa.BigInteger, nullable=False),
    Column("summary", sa.Text, nullable=False),  # JSON: the market, the settings, the pool's size
    Column("content", sa.LargeBinary, nullable=False),  # arrays
    Column("inputs", sa.LargeBinary, nullable=False),  # compressed JSON: the stations and the sums
)

_SUMMARY_COLUMNS = bids.c.day, bids.c.frozen_at, bids.c.summary, bids.c.content


@dataclass(frozen=True)
class FrozenBid:
    """A frozen bid without its list of stations. Energies are kWh per interval."""

    day: date
    frozen_at: int
    timezone: str
    resolution_minutes: int
    starts: NDArray[np.int64]
    mean: Array
    quantiles: Array
    bid: Array
    settings: MarketSettings
    estimated_share: float
    has_fresh_input: bool
    past_day: PastDay

    @property
    def bid_level(self) -> float:
        return self.settings.bid_level


def add_bid(db: Connection, audit_log: AuditLog, portfolio: Portfolio, now: int) -> None:
    """Store `portfolio`, as a late total if that is its state. The day must have no row yet."""
    pool, is_late = portfolio.pool, portfolio.state == "late"
    summary = {
        "timezone": portfolio.timezone,
        "resolution_minutes": portfolio.resolution_minutes,
        "settings": portfolio.settings.model_dump(mode="json"),
        "site_count": pool.site_count,
        "weekly_kwh": pool.weekly_kwh,
        "estimated_share": portfolio.estimated_share,
        "has_fresh_input": pool.has_fresh_input,
        "calibration_days": portfolio.total.calibration_days,
    }
    arrays = {
        "starts": portfolio.starts,
        "mean": portfolio.mean,
        "level_quantiles": portfolio.total.level_quantiles,
        "bid": portfolio.bid,
        "cumulants": pool.cumulants,
        "estimated": pool.estimated,
    }
    inputs = {
        "stations": [asdict(share) for share in pool.shares],
        "list_digests": [digest.hex() for digest in pool.list_digests],
    }
    values = {
        "day": portfolio.day,
        "late": is_late,
        "frozen_at": now,
        "summary": json.dumps(summary),
        "content": dump_arrays(arrays, FORMAT_VERSION),
        "inputs": zlib.compress(json.dumps(inputs).encode()),
    }
    row = db.execute(bids.insert().values(values).returning(*bids.c)).one()
    detail = (
        f"{portfolio.bid.sum():.1f} kWh for {len(pool.shares)} stations, "
        f"{portfolio.estimated_share:.0%} estimated; digest {_compute_digest(row)}"
    )
    action = LATE_ACTION if is_late else FREEZE_ACTION
    audit_log.append(db, AuditEvent("provider", action, str(portfolio.day), detail))


def void_bid(db: Connection, audit_log: AuditLog, day: date, reason: str) -> None:
    db.execute(bids.delete().where(bids.c.day == day))
    audit_log.append(db, AuditEvent("provider", VOID_ACTION, str(day), reason))


def get_frozen_bid(db: Connection, day: date) -> FrozenBid | None:
    return next(iter(list_frozen_bids(db, day, day)), None)


def list_frozen_bids(db: Connection, first_day: date, last_day: date) -> list[FrozenBid]:
    """Return the frozen bids from `first_day` to `last_day`, both included, in ascending order."""
    query = sa.select(*_SUMMARY_COLUMNS).where(bids.c.day.between(first_day, last_day))
    frozen_bids = []
    for row in db.execute(query.where(~bids.c.late).order_by(bids.c.day)):
        summary, arrays, total = _parse_row(row)
        size = summary["site_count"], summary["weekly_kwh"]
        frozen_bids.append(
            FrozenBid(
                day=row.day,
                frozen_at=row.frozen_at,
                timezone=summary["timezone"],
                resolution_minutes=summary["resolution_minutes"],
                starts=arrays["starts"],
                mean=total.mean,
                quantiles=total.quantiles,
                bid=arrays["bid"],
                settings=MarketSettings(**summary["settings"]),
                estimated_share=summary["estimated_share"],
                has_fresh_input=summary["has_fresh_input"],
                past_day=PastDay(row.day, arrays["cumulants"], *size),
            )
        )
    return frozen_bids


def list_stored_days(db: Connection, first_day: date, last_day: date) -> set[date]:
    """Return the days that have a frozen bid or a late total."""
    return set(db.scalars(sa.select(bids.c.day).where(bids.c.day.between(first_day, last_day))))


def get_first_stored_day(db: Connection) -> date | None:
    return db.scalar(sa.select(bids.c.day).order_by(bids.c.day).limit(1))


def load_stored_portfolio(db: Connection, day: date) -> Portfolio | None:
    if (row := db.execute(sa.select(bids).where(bids.c.day == day)).first()) is None:
        return None
    summary, arrays, total = _parse_row(row)
    inputs = json.loads(zlib.decompress(row.inputs))
    pool = PoolEstimate(
        cumulants=arrays["cumulants"],
        estimated=arrays["estimated"],
        shares=tuple(StationShare(**fields) for fields in inputs["stations"]),
        site_count=summary["site_count"],
        weekly_kwh=summary["weekly_kwh"],
        list_digests=tuple(map(bytes.fromhex, inputs["list_digests"])),
        has_usable_forecast=True,
        has_fresh_input=summary["has_fresh_input"],
    )
    return Portfolio(
        day=day,
        timezone=summary["timezone"],
        resolution_minutes=summary["resolution_minutes"],
        starts=arrays["starts"],
        total=total,
        bid=arrays["bid"],
        settings=MarketSettings(**summary["settings"]),
        pool=pool,
        state="late" if row.late else "frozen",
        frozen_at=None if row.late else row.frozen_at,
    )


def verify_bids(db: Connection) -> int:
    """Compare the stored bids with the audit log's digests, and return their number.

    Raise ChargefedError on a difference. The caller verifies the audit log itself.
    """
    query = sa.select(audit.c.action, audit.c.subject, audit.c.detail).order_by(audit.c.number)
    entries = db.execute(query.where(audit.c.action.in_((FREEZE_ACTION, LATE_ACTION, VOID_ACTION))))
    expected = {
        day: None if action == VOID_ACTION else detail.rpartition(" ")[2]
        for action, day, detail in entries
    }
    actual = {str(row.day): _compute_digest(row) for row in db.execute(sa.select(bids))}
    for day in sorted(expected.keys() | actual.keys()):
        if expected.get(day) != actual.get(day):
            raise ChargefedError(f"the stored bid for {day} does not match the audit log")
    return len(actual)


def _compute_digest(row: sa.Row) -> str:
    fields = str(row.day), int(row.late), row.frozen_at, row.summary, row.content, row.inputs
    return hash_fields("bid", *fields)[:32].hex()


def _parse_row(row: sa.Row) -> tuple[dict, Arrays, TotalDistribution]:
    arrays = load_arrays(row.content, f"the stored bid for {row.day}", FORMAT_VERSION, {})
    summary = json.loads(row.summary)
    total = TotalDistribution(
        arrays["mean"], arrays["level_quantiles"], summary["calibration_days"]
    )
    return summary, arrays, total

"""Settlement of the stored bids: the one source for the command, the page and the stations.

Nothing computed is stored, so a revised or withdrawn file settles its days again.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any

import numpy as np
from sqlalchemy import Connection

from chargefed.planning.cost_share import PRICING_NOTES
from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import get_local_timestamp
from csp_server.market import settlement_report
from csp_server.market.settings import MarketSettings
from csp_server.market.settlement import BASELINE_DAY_COUNT, ImbalancePrices, build_baseline_bid
from csp_server.market.settlement_report import MeterRevision, SettlementDay
from csp_server.provider import Provider
from csp_server.storage import bids, settlement
from csp_server.storage.meter import load_meter_total
from csp_server.storage.settlement import SeriesName

FORMAT_VERSION = 1
OVERDUE_WINDOW_DAYS = 92
_SERIES: tuple[SeriesName, ...] = (
    "meter",
    "position",
    "day_ahead",
    "shortage_price",
    "surplus_price",
)


@dataclass(frozen=True)
class MonthSettlement:
    days: list[SettlementDay]
    values: dict[str, Any]  # the JSON of `csp-server settlement`


def parse_month(text: str) -> date:
    """Return the first day of the month `text`."""
    match = re.fullmatch(r"(2[01]\d\d)-(0?[1-9]|1[0-2])", text.strip(), re.ASCII)
    if match is None:
        raise InputError(f"the month must have the form YYYY-MM, like 2026-01, got {text!r}")
    return date(int(match[1]), int(match[2]), 1)


def get_next_month(first_day: date) -> date:
    return (first_day + timedelta(days=31)).replace(day=1)


def get_bid_level(settings: MarketSettings) -> float | None:
    """Return the quantile that is bid, or None for the mean."""
    return settings.bid_level if settings.imbalance_pricing == "dual" else None


def load_month(provider: Provider, db: Connection, first_day: date) -> MonthSettlement:
    market, zone = provider.settings.market, provider.get_timezone(db)
    next_month = get_next_month(first_day)
    days = load_days(provider, db, first_day, next_month - timedelta(days=1))
    rows = [day.to_dict() for day in days]
    pricings = {day.pricing for day in days if day.state == "settled"}
    # A dual system has days on which both prices are equal throughout.
    pricing = min(pricings, default=market.imbalance_pricing)
    warnings = settlement_report.list_period_warnings(days)
    if pricing != market.imbalance_pricing:
        warnings.append(
            f"this month has {pricing} imbalance prices, but market.imbalance_pricing is "
            f'"{market.imbalance_pricing}", for which new bids are made'
        )
    start, end = (get_local_timestamp(day, zone) for day in (first_day, next_month))
    warnings += [
        f"{file.path}: {file.warning}"
        for file in settlement.list_imported_files(db).values()
        if file.warning and (file.first_start or 0) < end and start < (file.last_end or 0)
    ]
    values = {
        "format": FORMAT_VERSION,
        "month": f"{first_day:%Y-%m}",
        "timezone": zone,
        "currency": market.currency,
        "pricing": pricing,
        "pricing_note": PRICING_NOTES[pricing],
        "total": settlement_report.summarise_days(rows),
        "days": rows,
        "warnings": warnings,
    }
    return MonthSettlement(days, values)


def load_days(
    provider: Provider, db: Connection, first_day: date, last_day: date, *, baseline: bool = True
) -> list[SettlementDay]:
    """Return each day that has a bid, a late total, a traded position or a meter total."""
    market, calendar = provider.settings.market, provider.get_market_calendar(db)
    frozen_bids = {bid.day: bid for bid in bids.list_frozen_bids(db, first_day, last_day)}
    stored_days = bids.list_stored_days(db, first_day, last_day)
    # A bid keeps the zone in which it was frozen, so its day can extend beyond the current one.
    start, end = (
        get_local_timestamp(day, calendar.timezone)
        for day in (first_day - timedelta(days=2), last_day + timedelta(days=3))
    )
    series = {name: settlement.load_values(db, name, start, end) for name in _SERIES}
    history_days = timedelta(days=BASELINE_DAY_COUNT + market.meter_lag_days + 2)
    meter = load_meter_total(db, calendar, first_day - history_days, last_day) if baseline else None
    revisions = defaultdict(list)
    for row in settlement.list_meter_revisions(db, first_day, last_day):
        revisions[row.day].append(MeterRevision(row.revised_at, row.previous_kwh))

    days = []
    for offset in range((last_day - first_day).days + 1):
        day = first_day + timedelta(days=offset)
        bid = frozen_bids.get(day)
        day_calendar = replace(calendar, timezone=bid.timezone) if bid else calendar
        starts, step_s = day_calendar.list_interval_starts(day), 60 * calendar.resolution_minutes
        values = {
            name: settlement.resample_values(name, grid, starts, step_s)
            for name, grid in series.items()
        }
        if (
            day not in stored_days
            and np.isnan(np.stack([values["meter"], values["position"]])).all()
        ):
            continue
        # A bid is judged by the penalties for which it was made.
        settings = (bid.settings if bid else market).model_copy(
            update={"imbalance_fee_per_mwh": market.imbalance_fee_per_mwh}
        )
        unknown, level = np.full(len(starts), np.nan), get_bid_level(settings)
        days.append(
            SettlementDay(
                day=day,
                timezone=day_calendar.timezone,
                starts=starts,
                step_s=step_s,
                settings=settings,
                bid_kwh=bid.bid if bid else unknown,
                expected_kwh=bid.mean if bid else unknown,
                traded_kwh=values["position"],
                meter_kwh=values["meter"],
                baseline_kwh=build_baseline_bid(
                    meter, day_calendar, day, level, market.meter_lag_days
                )
                if meter
                else unknown,
                day_ahead=values["day_ahead"],
                imbalance_prices=ImbalancePrices(values["shortage_price"], values["surplus_price"]),
                has_late_total=day in stored_days and not bid,
                estimated_share=bid.estimated_share if bid else 0,
                revisions=revisions[day],
            )
        )
    return days


def list_overdue_days(provider: Provider, db: Connection) -> list[date]:
    """Return the recent days with a frozen bid whose meter total is late or has gaps."""
    calendar = provider.get_market_calendar(db)
    today = calendar.get_day(provider.clock.now())
    last_day = today - timedelta(days=provider.settings.market.meter_late_days + 1)
    first_day = today - timedelta(days=OVERDUE_WINDOW_DAYS)
    if not (frozen_bids := bids.list_frozen_bids(db, first_day, last_day)):
        return []
    meter = load_meter_total(db, calendar, first_day - timedelta(days=1), today)
    return [bid.day for bid in frozen_bids if np.isnan(meter.get_kwh_at(bid.starts)).any()]

"""Storing each delivery day's total once, when its freeze time has passed."""

from dataclasses import replace
from datetime import date, timedelta

from sqlalchemy import Connection

from csp_server.admin.portfolio_service import compute_portfolio
from csp_server.market.portfolio import Portfolio
from csp_server.provider import Provider
from csp_server.storage import aggregates, bids

MAX_CATCH_UP_DAYS = 31


def compute_due_portfolio(provider: Provider, db: Connection, day: date) -> Portfolio | None:
    """Return what is to be stored for `day`, or None. `day` is from `list_due_days`.

    A late total can still change until its delivery day begins, and is stored only then.
    """
    portfolio = compute_portfolio(provider, db, day)
    if not portfolio.has_usable_forecast:
        return None
    if portfolio.state != "late":
        return replace(portfolio, state="frozen")
    return portfolio if provider.clock.now() >= portfolio.starts[0] else None


def list_due_days(provider: Provider, db: Connection) -> list[date]:
    """Return the days whose freeze time has passed and that have no stored total, oldest first."""
    calendar, now = provider.get_market_calendar(db), provider.clock.now()
    last_day = calendar.get_delivery_day(now)
    if now < calendar.get_freeze_timestamp(last_day):
        last_day -= timedelta(days=1)
    # No bid is invented for the days before the market's first sum or bid.
    first_days = bids.get_first_stored_day(db), aggregates.get_first_sum_day(db)
    first_day = min(filter(None, (*first_days, calendar.get_day(now))))
    first_day = max(first_day, last_day - timedelta(days=MAX_CATCH_UP_DAYS))
    stored_days = bids.list_stored_days(db, first_day, last_day)
    days = (first_day + timedelta(days=index) for index in range((last_day - first_day).days + 1))
    return [day for day in days if day not in stored_days]


def store_portfolio(provider: Provider, db: Connection, portfolio: Portfolio) -> bool:
    """Return False if another process has stored the day first. `db` must hold the write lock."""
    if bids.list_stored_days(db, portfolio.day, portfolio.day):
        return False
    bids.add_bid(db, provider.audit, portfolio, int(provider.clock.now()))
    return True


def freeze_due_days(provider: Provider) -> None:
    """Do what the running provider does at the freeze time, in case it is not running."""
    with provider.database.begin_read() as db:
        due_days = list_due_days(provider, db)
    for day in due_days:
        with provider.database.begin_read() as db:
            portfolio = compute_due_portfolio(provider, db, day)
        if portfolio:
            with provider.database.begin_admin_write() as db:
                store_portfolio(provider, db, portfolio)


def void_premature_bid(provider: Provider, db: Connection, day: date) -> bool:
    """Void the stored total of `day` if a clock that ran ahead made it without current data.

    Call this only before the day's freeze time, when stations are connected: their handshakes
    confirm the clock. A total with a forecast from a station's current data is never voided.
    """
    stored = bids.load_stored_portfolio(db, day)
    if stored is None or stored.pool.has_current_forecast:
        return False
    reason = "it was stored before its freeze time from estimates only, while the clock ran ahead"
    bids.void_bid(db, provider.audit, day, reason)
    aggregates.delete_group_sums(db, day)  # Stations whose clocks ran ahead too had stale data.
    return True

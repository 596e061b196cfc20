"""Freezing of bids by the running provider, and the metrics that report on them."""

import asyncio
import time
from collections.abc import Callable
from datetime import date, timedelta
from functools import partial

import structlog
from sqlalchemy import Connection

from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.admin.portfolio_freezing import (
    compute_due_portfolio,
    list_due_days,
    store_portfolio,
)
from csp_server.connections.context import ServerContext
from csp_server.storage import bids
from csp_server.storage.database import StoreError

RETRY_DELAY_S = 30

log = structlog.get_logger()


class BidFreezer:
    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._last_period: tuple[date, bool] | None = None
        self._retry_at = 0.0  # monotonic

    def is_due(self, calendar: MarketCalendar) -> bool:
        """Whether midnight or the freeze time has passed since the last successful freeze."""
        return self._get_period(calendar) != self._last_period and time.monotonic() > self._retry_at

    async def freeze_due_days(self, calendar: MarketCalendar) -> None:
        """A failure other than the database's is logged and retried, so that training goes on."""
        provider, period = self._context.provider, self._get_period(calendar)
        try:
            for day in await self._read(partial(list_due_days, provider)):
                await self._freeze_day(day)
        except StoreError:
            raise
        except ChargefedError, OSError, ArithmeticError, ValueError:
            log.exception("cannot freeze the bid", retry_in_s=RETRY_DELAY_S)
            self._retry_at = time.monotonic() + RETRY_DELAY_S
        else:
            self._last_period = period
        delivery_day, is_frozen = period
        await self._update_metrics(delivery_day - timedelta(days=not is_frozen))

    async def _freeze_day(self, day: date) -> None:
        provider = self._context.provider
        portfolio = await self._read(partial(compute_due_portfolio, provider, day=day))
        if portfolio is None:
            return
        if await self._context.store.write(partial(store_portfolio, provider, portfolio=portfolio)):
            log.info(
                "bid frozen" if portfolio.state == "frozen" else "late total stored",
                day=str(day),
                kwh=round(float(portfolio.bid.sum()), 1),
                estimated_share=round(portfolio.estimated_share, 3),
            )

    async def _update_metrics(self, day: date) -> None:
        bid, metrics = (
            await self._read(partial(bids.get_frozen_bid, day=day)),
            self._context.metrics,
        )
        metrics.bid_missing.set(bid is None)
        metrics.bid_estimated_share.set(bid.estimated_share if bid else 1)

    def _get_period(self, calendar: MarketCalendar) -> tuple[date, bool]:
        now = self._context.clock.now()
        day = calendar.get_delivery_day(now)
        return day, now >= calendar.get_freeze_timestamp(day)

    async def _read[Result](self, query: Callable[[Connection], Result]) -> Result:
        """Read in another thread than the store's, which must keep renewing the leadership."""

        def run_transaction() -> Result:
            with self._context.provider.database.begin_read() as db:
                return query(db)

        return await asyncio.to_thread(run_transaction)

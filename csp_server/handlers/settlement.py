"""Import of settlement files as they appear, and publication of the spreads to the stations."""

import asyncio
from datetime import date, timedelta

import numpy as np
import structlog

from chargefed.planning.cost_share import Array
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import SPREADS
from chargefed.protocol.settlement_messages import (
    MAX_INDEX_DAYS,
    SIDE_SYMBOLS,
    DaySpreads,
    SpreadsIndex,
    SpreadsRequest,
    SpreadsUpdate,
)
from chargefed.runtime.tasks import iterate_in_batches
from csp_server.admin import settlement_service
from csp_server.admin.settlement_import import import_settlement_files
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.market.settlement_report import SettlementDay
from csp_server.provider import Provider
from csp_server.storage import history

POLL_INTERVAL_S = 1

log = structlog.get_logger()


class SettlementPublisher(MessageHandler[StationConnection]):
    message_types = (SPREADS,)

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._spreads: dict[date, DaySpreads] = {}
        self._index_message: Message | None = None

    def on_connect(self, connection: StationConnection) -> None:
        if self._index_message:
            connection.send(self._index_message)

    async def handle_message(self, connection: StationConnection, message: Message) -> None:
        requested = SpreadsRequest.from_payload(message.payload).days
        if days := tuple(self._spreads[day] for day in requested if day in self._spreads):
            connection.send(SpreadsUpdate(days=days).to_message())

    async def run(self) -> None:
        provider, published_version, logged_problems = self._context.provider, None, set[str]()
        while True:
            problems = await asyncio.to_thread(import_settlement_files, provider)
            for problem in sorted(set(problems) - logged_problems):
                log.warning("a settlement file is not used", cause=problem)
            logged_problems = set(problems)
            # Each import increments the revision.
            version = await asyncio.to_thread(_get_version, provider)
            if version != published_version:
                await self._publish(version[1])
                published_version = version
            await asyncio.sleep(POLL_INTERVAL_S)

    async def _publish(self, delivery_day: date) -> None:
        first_day = delivery_day - timedelta(days=MAX_INDEX_DAYS - 1)
        spreads, overdue_count = await asyncio.to_thread(
            _load_spreads, self._context.provider, first_day, delivery_day
        )
        self._context.metrics.meter_overdue_days.set(overdue_count)
        if spreads == self._spreads:
            return
        digests = {day: day_spreads.digest for day, day_spreads in spreads.items()}
        index = SpreadsIndex(first_day=first_day, digests=digests)
        self._spreads, self._index_message = spreads, SpreadsUpdate(index=index).to_message()
        async for connection in iterate_in_batches(self._context.connections.values()):
            self.on_connect(connection)


def build_day_spreads(day: SettlementDay, currency: str) -> DaySpreads:
    """Of the settled `day`'s imbalance, only the sign is published."""

    def to_values(per_mwh: Array | float) -> tuple[float, ...]:
        return tuple(np.atleast_1d(per_mwh).round(2).tolist()) if day.price_source else ()

    sides = np.sign(day.settlement.imbalance_kwh).astype(int) + 1
    return DaySpreads(
        day=day.day,
        sides="".join(SIDE_SYMBOLS[side] for side in sides.tolist()),
        shortage_per_mwh=to_values(day.spreads.shortage_per_mwh),
        surplus_per_mwh=to_values(day.spreads.surplus_per_mwh),
        pricing=day.pricing,
        prices=day.price_source,
        currency=currency,
        bid_level=settlement_service.get_bid_level(day.settings),
    )


def _get_version(provider: Provider) -> tuple[int, date]:
    with provider.database.begin_read() as db:
        calendar = provider.get_market_calendar(db)
        return history.get_revision(db), calendar.get_delivery_day(provider.clock.now())


def _load_spreads(
    provider: Provider, first_day: date, last_day: date
) -> tuple[dict[date, DaySpreads], int]:
    """Return the spreads of each settled day, and the number of overdue meter totals."""
    with provider.database.begin_read() as db:
        days = settlement_service.load_days(provider, db, first_day, last_day, baseline=False)
        overdue_days = settlement_service.list_overdue_days(provider, db)
    currency = provider.settings.market.currency
    spreads = {day.day: build_day_spreads(day, currency) for day in days if day.state == "settled"}
    return spreads, len(overdue_days)

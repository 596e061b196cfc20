"""Storage of the stations' declarations, and publication of the market."""

from collections.abc import Callable, Iterable
from functools import partial

from sqlalchemy import Connection

from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.market_messages import Declaration, MarketInfo
from chargefed.protocol.service_pb2 import DECLARATION
from chargefed.runtime.batching import BatchWorker
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation.groups import assign_groups
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.storage import declarations
from csp_server.storage.audit import AuditEvent

BATCH_INTERVAL_S = 0.5


class DeclarationReceiver(MessageHandler[StationConnection]):
    """`calendar` is None until the settings or the first station have fixed the time zone."""

    message_types = (DECLARATION,)

    def __init__(self, context: ServerContext, on_change: Callable[[StationId], None]) -> None:
        self.calendar: MarketCalendar | None = None
        self.declarations: dict[StationId, Declaration] = {}
        self._context, self._on_change = context, on_change
        self._group_ids: dict[StationId, int | None] = {}
        self._market_message: Message | None = None
        self._worker = BatchWorker(self._store_declarations, interval_s=BATCH_INTERVAL_S)

    async def load(self) -> None:
        store = self._context.store
        stored = await store.read(declarations.list_declarations)
        self.declarations = {key: item.declaration for key, item in stored.items()}
        self._group_ids = {key: item.group_id for key, item in stored.items()}
        if timezone := await store.read(self._context.provider.find_timezone):
            self._publish_market(await store.write(partial(self._fix_timezone, default=timezone)))

    def on_connect(self, connection: StationConnection) -> None:
        if self._market_message:
            connection.send(self._market_message)

    def on_state_change(self) -> None:
        """Forget revoked stations, whose rows can be erased and whose names can be reused."""
        registrations = self._context.store.registrations
        for station_id in list(self.declarations):
            if station_id not in registrations or registrations[station_id].revoked:
                del self.declarations[station_id]

    async def handle_message(self, connection: StationConnection, message: Message) -> None:
        station_id, declaration = connection.station_id, Declaration.from_payload(message.payload)
        if self.calendar is None:
            fix_timezone = partial(self._fix_timezone, default=declaration.timezone)
            self._publish_market(await self._context.store.write(fix_timezone))
        if declaration != self.declarations.get(station_id):
            self.declarations[station_id] = declaration
            self._worker.submit(station_id, key=station_id)
            self._on_change(station_id)

    async def run(self) -> None:
        await self._worker.run()

    async def flush(self) -> None:
        await self._worker.flush()

    def request_individual_forecasts(self) -> bool:
        """Repeat the market, which makes a station send a changed forecast. False if none does."""
        connections = [
            connection
            for station_id, connection in self._context.connections.items()
            if station_id in self.declarations
            and self.declarations[station_id].mode == "individual"
        ]
        for connection in connections:
            self.on_connect(connection)
        return bool(connections)

    async def update_groups(self) -> dict[int, list[StationId]]:
        """Assign and store the groups of the enrolled stations that aggregate, and return them."""
        previous = {
            station_id: self._group_ids.get(station_id)
            for station_id, declaration in self.declarations.items()
            if declaration.mode == "aggregate"
        }
        assigned = assign_groups(previous)
        changes = {
            station_id: assigned.get(station_id)
            for station_id in self._group_ids.keys() | assigned.keys()
            if assigned.get(station_id) != self._group_ids.get(station_id)
        }
        if changes:
            self._group_ids |= changes
            await self.flush()  # A group id is a column of the declaration's row.
            await self._context.store.write(partial(declarations.set_groups, groups=changes))
        groups: dict[int, list[StationId]] = {}
        for station_id, group_id in assigned.items():
            groups.setdefault(group_id, []).append(station_id)
        return groups

    def _fix_timezone(self, db: Connection, default: str) -> str:
        provider, stored = self._context.provider, declarations.get_market_zone(db)
        timezone = provider.find_timezone(db) or default
        if timezone != stored:
            declarations.set_market_zone(db, timezone)
            if stored or not provider.settings.timezone:
                provider.audit.append(db, AuditEvent("provider", "set-timezone", timezone))
        return timezone

    def _publish_market(self, timezone: str) -> None:
        if self.calendar:
            return
        self.calendar = calendar = self._context.provider.build_calendar(timezone)
        market = self._context.settings.market
        prices = market.model_dump(include={"shortage_per_mwh", "surplus_per_mwh"})
        self._market_message = MarketInfo(**vars(calendar), **prices).to_message()
        for connection in self._context.connections.values():
            self.on_connect(connection)

    async def _store_declarations(self, station_ids: Iterable[StationId]) -> None:
        received, now = (
            {key: self.declarations[key] for key in station_ids if key in self.declarations},
            self._context.clock.now(),
        )
        if received:
            await self._context.store.write(
                lambda db: declarations.add_declarations(db, received, int(now))
            )

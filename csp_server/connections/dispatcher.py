"""Routing of messages and connection events to the provider's handlers."""

from collections.abc import Sequence

from chargefed.protocol.handler import Message, MessageHandler, build_dispatch_table
from chargefed.runtime.errors import PeerError
from csp_server.connections.station_connection import StationConnection


class MessageDispatcher:
    """Handlers are notified in the order of their registration."""

    def __init__(self) -> None:
        self._handlers: list[MessageHandler[StationConnection]] = []
        self._handler_by_type: dict[int, MessageHandler[StationConnection]] = {}

    def register_handlers(self, handlers: Sequence[MessageHandler[StationConnection]]) -> None:
        self._handlers += handlers
        self._handler_by_type |= build_dispatch_table(handlers)

    async def dispatch_message(self, connection: StationConnection, message: Message) -> None:
        if connection.close_reason:
            raise PeerError(connection.close_reason)
        if message.kind not in self._handler_by_type:
            raise PeerError(f"a station may not send records of kind {message.kind}")
        await self._handler_by_type[message.kind].handle_message(connection, message)

    def notify_connect(self, connection: StationConnection) -> None:
        for handler in self._handlers:
            handler.on_connect(connection)

    def notify_disconnect(self, connection: StationConnection) -> None:
        for handler in self._handlers:
            handler.on_disconnect(connection)

    def notify_state_change(self) -> None:
        for handler in self._handlers:
            handler.on_state_change()

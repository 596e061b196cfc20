"""Revokes a station at its own request."""

import asyncio

import structlog

from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import LEAVE
from csp_server.admin.operations import revoke_station
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection

log = structlog.get_logger()


class LeaveHandler(MessageHandler[StationConnection]):
    message_types = (LEAVE,)

    def __init__(self, context: ServerContext) -> None:
        self._context = context

    async def handle_message(self, connection: StationConnection, message: Message) -> None:
        # As after the operator's command, the next reload of the state ends the session.
        provider, station_id = self._context.provider, connection.station_id
        await asyncio.to_thread(revoke_station, provider, station_id, actor="station")
        log.info("station left", station=station_id)
        connection.send(Message(LEAVE))

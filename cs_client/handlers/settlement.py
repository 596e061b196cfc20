"""Fetches and stores the spreads of the days for which the station made a submission."""

import asyncio
from datetime import date
from pathlib import Path

from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import SPREADS
from chargefed.protocol.settlement_messages import (
    MAX_REQUESTED_DAYS,
    SpreadsIndex,
    SpreadsRequest,
    SpreadsUpdate,
)
from cs_client.storage.market import SUBMISSIONS_DIRECTORY
from cs_client.storage.spreads import delete_spreads, load_spreads, save_spreads
from cs_client.transport.connection import ProviderConnection


class SpreadsReceiver(MessageHandler[ProviderConnection]):
    message_types = (SPREADS,)

    def __init__(self) -> None:
        self._requested_days: set[date] = set()
        self._pending_days: list[date] = []

    async def handle_message(self, connection: ProviderConnection, message: Message) -> None:
        update, directory = SpreadsUpdate.from_payload(message.payload), connection.store.path
        for spreads in update.days:
            if spreads.day in self._requested_days:
                await asyncio.to_thread(save_spreads, directory, spreads)
        if update.index:
            self._pending_days = await asyncio.to_thread(_apply_index, directory, update.index)
            self._requested_days = set(self._pending_days)
        if days := tuple(self._pending_days[:MAX_REQUESTED_DAYS]):
            del self._pending_days[:MAX_REQUESTED_DAYS]
            summary = f"a request for the spreads of {len(days)} settled days"
            await connection.send_message(SpreadsRequest(days=days).to_message(), summary)


def _apply_index(directory: Path, index: SpreadsIndex) -> list[date]:
    """Delete the days that are no longer settled, and return those to request, newest first."""
    stored = load_spreads(directory, index.first_day)
    for day in stored.keys() - index.digests.keys():
        delete_spreads(directory, day)
    submitted = {path.stem for path in (directory / SUBMISSIONS_DIRECTORY).glob("*.safetensors")}
    return [
        day
        for day, digest in sorted(index.digests.items(), reverse=True)
        if str(day) in submitted and (day not in stored or stored[day].digest != digest)
    ]

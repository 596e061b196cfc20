"""Leaving the federation: stopping a running station, and telling the provider."""

import asyncio

import structlog

from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import LEAVE
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.tasks import run_until_first_completed
from cs_client.handlers.rewards import RewardsHandler
from cs_client.storage.station_store import StationStore
from cs_client.transport.connection import ProviderConnection
from cs_client.transport.retry import RetryableError

POLL_INTERVAL_S = 0.5
CONFIRMATION_TIMEOUT_S = 20
RETRY_DELAY_S = 1

log = structlog.get_logger()


async def wait_for_departure(store: StationStore) -> None:
    """Return when `cs-client leave` has written its file."""
    while not store.departure_file.exists():  # noqa: ASYNC110 (another process writes the file)
        await asyncio.sleep(POLL_INTERVAL_S)
    log.info("stopping, because the station leaves the federation")


async def notify_provider(connection: ProviderConnection) -> None:
    """Return when the provider has revoked the station. Raises ChargefedError after a timeout."""
    request, cause = _LeaveRequest(connection), "it did not answer"

    async def connect_until_revoked() -> None:
        nonlocal cause
        while True:
            try:
                # RewardsHandler stores the last reward statement.
                await connection.attempt_session([request, RewardsHandler()])
            except RetryableError as error:
                # The revocation can end the session before the confirmation is sent.
                if f"{connection.credentials.station_id} is revoked" in (cause := str(error)):
                    return
            await asyncio.sleep(RETRY_DELAY_S)

    try:
        async with asyncio.timeout(CONFIRMATION_TIMEOUT_S):
            await run_until_first_completed(
                connect_until_revoked(), request.run(), request.confirmed.wait()
            )
    except TimeoutError:
        raise ChargefedError(
            f"the station has stopped, but the provider has not confirmed that it left ({cause}); "
            "run `cs-client leave` again later"
        ) from None


class _LeaveRequest(MessageHandler[ProviderConnection]):
    message_types = (LEAVE,)

    def __init__(self, connection: ProviderConnection) -> None:
        self.confirmed = asyncio.Event()
        self._connection, self._connected = connection, asyncio.Event()

    def on_connect(self, connection: ProviderConnection) -> None:
        self._connected.set()

    async def handle_message(self, connection: ProviderConnection, message: Message) -> None:
        self.confirmed.set()

    async def run(self) -> None:
        while await self._connected.wait():
            self._connected.clear()
            await self._connection.send_message(Message(LEAVE), "that the station leaves")

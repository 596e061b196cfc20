"""Decrypted messages, and the base class of the code that handles them on either side."""

import asyncio
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from chargefed.protocol.service_pb2 import Kind


class Message(NamedTuple):
    kind: Kind
    payload: bytes = b""
    round: int = 0


class MessageHandler[Connection]:
    """One feature's use of the stream. Every method runs on the event loop and must not block."""

    message_types: ClassVar[tuple[int, ...]] = ()

    def on_connect(self, connection: Connection) -> None:
        """A session has started. Messages sent at the end of the previous one may be lost."""

    def on_disconnect(self, connection: Connection) -> None:
        """A session has ended."""

    def on_state_change(self) -> None:
        """Stored state has changed: a round was closed, or the operator ran a command."""

    async def handle_message(self, connection: Connection, message: Message) -> None:
        """Called for `message_types`, in order per connection. PeerError ends that session."""

    async def run(self) -> None:
        """Background work, with or without a connection. The process stops when it returns."""
        await asyncio.Event().wait()


def build_dispatch_table[Connection](
    handlers: Iterable[MessageHandler[Connection]],
) -> dict[int, MessageHandler[Connection]]:
    return {kind: handler for handler in handlers for kind in handler.message_types}

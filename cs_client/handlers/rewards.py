"""Stores the station's trust status and its signed reward statement."""

import structlog

from chargefed.protocol import rounds_pb2 as pb
from chargefed.protocol.codec import parse_protobuf, sanitize_text
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import STANDING, STATEMENT
from chargefed.runtime.errors import ChargefedError, PeerError
from chargefed.security.statement import verify_statement
from cs_client.storage.station_store import SignedStatement, StationStore, TrustStatus
from cs_client.transport.connection import ProviderConnection

log = structlog.get_logger()


class RewardsHandler(MessageHandler[ProviderConnection]):
    message_types = (STANDING, STATEMENT)

    def __init__(self) -> None:
        # The provider repeats both in every session. A repeat is neither verified nor written.
        self._last_trust_message: pb.Standing | None = None
        self._last_statement_text: str | None = None

    async def handle_message(self, connection: ProviderConnection, message: Message) -> None:
        if message.kind == STANDING:
            trust_message = parse_protobuf(pb.Standing, message.payload)
            if trust_message != self._last_trust_message:
                _store_trust_status(connection.store, trust_message, message.round)
                self._last_trust_message = trust_message
        else:
            statement = parse_protobuf(pb.Statement, message.payload)
            if statement.text != self._last_statement_text:
                _store_statement(connection, statement)
                self._last_statement_text = statement.text


def _store_trust_status(store: StationStore, message: pb.Standing, round_number: int) -> None:
    trust, dequeued, reason = message.trust, message.dequeued, sanitize_text(message.reason)
    if not 0 <= trust <= 1:
        raise PeerError(f"trust must be between 0 and 1, got {trust:g}")
    status = TrustStatus(round=round_number, trust=trust, dequeued=dequeued, reason=reason)
    status.save(store.trust_status_file)
    if dequeued:
        log.warning("dequeued", trust=trust, reason=reason)
    else:
        log.info("trust", trust=trust, reason=reason)


def _store_statement(connection: ProviderConnection, statement: pb.Statement) -> None:
    store, credentials = connection.store, connection.credentials
    awards = verify_statement(
        statement, credentials.federation_info.public, credentials.signer.identity
    )
    try:
        previous = store.load_awards()
    except ChargefedError:
        previous = None  # A corrupt file is no evidence, so the new statement overwrites it.
    if previous == awards:
        return
    if previous and not awards.includes(previous):
        # The previous statement is the owner's only evidence of the withdrawn entry.
        archive_name = f"reward-statement-{int(connection.clock.now())}.json"
        store.statement_file.rename(store.path / archive_name)
        log.warning("the new reward statement drops an entry", earlier_statement=archive_name)
    SignedStatement.from_protobuf(statement).save(store.statement_file)
    log.info("reward statement verified", total_kwh=round(awards.total_kwh, 1))

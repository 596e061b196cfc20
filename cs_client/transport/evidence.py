"""The signed data that a station holds for its provider's recovery after a restore."""

import structlog

from chargefed.protocol.codec import parse_protobuf
from chargefed.protocol.recovery import encode_evidence
from chargefed.protocol.service_pb2 import Revocations
from chargefed.runtime.errors import ChargefedError
from chargefed.security.identity import PublicParameters
from chargefed.security.revocations import verify_revocations
from cs_client.storage.revocations import load_revocations, save_revocations
from cs_client.storage.station_store import SignedStatement, StationStore

log = structlog.get_logger()


def load_evidence(store: StationStore, instance_id: bytes) -> bytes:
    """Return the payload of the CONFIRM record. The provider replaces a damaged file."""
    revocations = statement = None
    try:
        revocations = load_revocations(store.path)
    except (ChargefedError, OSError) as error:
        log.warning("the stored revocations are not presented", cause=str(error))
    try:
        if store.statement_file.exists():
            statement = SignedStatement.load(store.statement_file).to_protobuf()
    except (ChargefedError, OSError) as error:
        log.warning("the stored reward statement is not presented", cause=str(error))
    return encode_evidence(instance_id, revocations, statement)


def store_revocations(store: StationStore, public: PublicParameters, payload: bytes) -> None:
    """The provider has merged the stored list before it sends one, so nothing is lost."""
    message = parse_protobuf(Revocations, payload)
    verify_revocations(message, public)
    try:
        save_revocations(store.path, message)
    except OSError as error:
        log.error("the revocations were not stored", cause=str(error))

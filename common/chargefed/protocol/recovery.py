"""The payload of a station's CONFIRM record, from which a restored provider recovers its data."""

import zlib

from chargefed.protocol.codec import parse_protobuf
from chargefed.protocol.rounds_pb2 import Statement
from chargefed.protocol.service_pb2 import Evidence, Revocations
from chargefed.runtime.errors import PeerError

INSTANCE_ID_BYTES = 8
MAX_STATEMENT_BYTES = 2 << 20  # about 20,000 awards, which compress to under 300 KiB


def encode_evidence(
    instance_id: bytes, revocations: Revocations | None, statement: Statement | None
) -> bytes:
    compressed = zlib.compress(statement.SerializeToString()) if statement else b""
    evidence = Evidence(instance_id=instance_id, revocations=revocations, statement=compressed)
    return evidence.SerializeToString()


def decode_evidence(payload: bytes) -> Evidence:
    evidence = parse_protobuf(Evidence, payload)
    if len(evidence.instance_id) > INSTANCE_ID_BYTES:
        raise PeerError(f"instance_id must have at most {INSTANCE_ID_BYTES} bytes")
    return evidence


def decompress_statement(evidence: Evidence) -> Statement:
    decompressor = zlib.decompressobj()
    try:
        content = decompressor.decompress(evidence.statement, MAX_STATEMENT_BYTES)
    except zlib.error as error:
        raise PeerError("the presented statement is not a zlib stream") from error
    if not decompressor.eof:
        raise PeerError(
            f"the presented statement is truncated, or over {MAX_STATEMENT_BYTES} bytes"
        )
    return parse_protobuf(Statement, content)

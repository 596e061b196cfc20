"""The provider's newest signed revocations, which the station presents on every connection."""

from pathlib import Path

from chargefed.protocol.service_pb2 import Revocations
from chargefed.runtime.documents import Document

REVOCATIONS_FILE = "revocations.json"


class _StoredRevocations(Document):
    entries: bytes
    provider_identity: bytes
    signature: bytes


def load_revocations(directory: Path) -> Revocations | None:
    if not (path := directory / REVOCATIONS_FILE).exists():
        return None
    return Revocations(**_StoredRevocations.load(path).model_dump(exclude={"format"}))


def save_revocations(directory: Path, message: Revocations) -> None:
    _StoredRevocations(
        entries=message.entries,
        provider_identity=message.provider_identity,
        signature=message.signature,
    ).save(directory / REVOCATIONS_FILE)

"""The provider's signed list of revocations. Stations store it, but cannot interpret it."""

from collections.abc import Mapping

from chargefed.protocol.service_pb2 import Revocations
from chargefed.runtime.errors import PeerError
from chargefed.security.encoding import encode_fields
from chargefed.security.identity import Identity, PublicParameters
from chargefed.security.signing import SignedMessage, Signer, verify_signature

IDENTIFIER_BYTES = 16
MAX_REVOCATIONS = 10_000

_ENTRY_BYTES = IDENTIFIER_BYTES + 1

type RevocationSet = Mapping[bytes, bool]
"""Maps the identifier of each revocation to whether a reinstatement has lifted it.

Entries are only added, and change only from False to True. Lists can therefore be merged in any
order, and an old list undoes nothing.
"""


def sign_revocations(signer: Signer, revocations: RevocationSet) -> Revocations:
    entries = b"".join(key + bytes([is_lifted]) for key, is_lifted in sorted(revocations.items()))
    signature = signer.sign_message(encode_fields("revocations", entries))
    return Revocations(
        entries=entries, provider_identity=signer.identity.encoded, signature=signature
    )


def verify_revocations(message: Revocations, public: PublicParameters) -> RevocationSet:
    provider = Identity.from_bytes(message.provider_identity)
    signed = SignedMessage(
        provider, encode_fields("revocations", message.entries), message.signature
    )
    if provider.role != "provider" or not verify_signature(public, signed):
        raise PeerError("the revocations do not carry the provider's signature")
    entries = message.entries
    if len(entries) % _ENTRY_BYTES:
        raise PeerError(f"expected revocations of {_ENTRY_BYTES} bytes each, got {len(entries)}")
    return {
        entries[offset : offset + IDENTIFIER_BYTES]: bool(entries[offset + IDENTIFIER_BYTES])
        for offset in range(0, len(entries), _ENTRY_BYTES)
    }


def find_new_revocations(known: RevocationSet, other: RevocationSet) -> RevocationSet:
    """Return the entries of `other` that `known` lacks, or has not lifted yet."""
    return {
        key: is_lifted
        for key, is_lifted in other.items()
        if key not in known or is_lifted > known[key]
    }

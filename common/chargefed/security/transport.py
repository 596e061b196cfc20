"""Sakai-Kasahara key transport: a key that only the named identity can recover."""

import secrets
from functools import lru_cache

from py_arkworks_bls12381 import GT, G1Point, G2Point

from chargefed.security.encoding import hash_fields
from chargefed.security.identity import (
    AuthenticationError,
    Identity,
    P,
    PublicParameters,
    Q,
    decode_point,
    hash_to_scalar,
)
from chargefed.security.signing import POINT_BYTES

SEED_BYTES = 32
CAPSULE_BYTES = POINT_BYTES + SEED_BYTES


def encapsulate_key(public: PublicParameters, recipient: Identity) -> tuple[bytes, bytes]:
    """Return a capsule for `recipient`, and the key that it encapsulates."""
    seed = secrets.token_bytes(SEED_BYTES)
    k = hash_to_scalar("kem-k", seed, recipient.encoded)
    point = _derive_public_key(public, recipient) * k
    # The library has no exponentiation in GT, so e(P, Q)^k is computed as e(kP, Q).
    capsule = point.to_compressed_bytes() + _mask_seed(seed, GT.pairing(P * k, Q))
    return capsule, hash_fields("kem-key", seed, capsule)[:32]


class Recipient:
    def __init__(self, public: PublicParameters, identity: Identity, decryption_key: bytes) -> None:
        self._identity = identity
        self._public_key = _derive_public_key(public, identity)
        self._key = decode_point(G2Point, decryption_key)

    def decapsulate_key(self, capsule: bytes) -> bytes:
        if len(capsule) != CAPSULE_BYTES:
            raise AuthenticationError
        point = decode_point(G1Point, capsule[:POINT_BYTES])
        seed = _mask_seed(capsule[POINT_BYTES:], GT.pairing(point, self._key))
        k = hash_to_scalar("kem-k", seed, self._identity.encoded)
        if point != self._public_key * k:
            raise AuthenticationError
        return hash_fields("kem-key", seed, capsule)[:32]


@lru_cache(4)
def _derive_public_key(public: PublicParameters, identity: Identity) -> G1Point:
    return P * identity.transport_scalar + public.transport_point


def _mask_seed(seed: bytes, shared: GT) -> bytes:
    # Hexadecimal text is the library's only serialization of a GT element.
    pad = hash_fields("kem-mask", bytes.fromhex(str(shared)))
    return bytes(x ^ y for x, y in zip(seed, pad[:SEED_BYTES], strict=True))

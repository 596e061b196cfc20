"""Identity-based keys on BLS12-381: identities, public parameters and key extraction.

With generators P and Q and master secrets s and t, an identity hashes to scalars a and b. Its
signing key is P/(s+a) and its decryption key Q/(t+b). Keys and parameters are held as compressed
points, which is also their stored form.
"""

import secrets
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from py_arkworks_bls12381 import GT, G1Point, G2Point, Scalar

from chargefed.protocol.network import NAME_PATTERN
from chargefed.runtime.errors import PeerError
from chargefed.security.encoding import Field, decode_fields, encode_fields, hash_fields

P = G1Point()
Q = G2Point()

type Role = Literal["provider", "station"]


class AuthenticationError(PeerError):
    """All cryptographic failures have one message, which reveals nothing about the cause."""

    def __init__(self) -> None:
        super().__init__("authentication failed")


def hash_to_scalar(tag: str, *fields: Field) -> Scalar:
    return Scalar.from_be_bytes_mod_order(hash_fields(tag, *fields))


def generate_scalar() -> Scalar:
    while (scalar := Scalar.from_be_bytes_mod_order(secrets.token_bytes(64))).is_zero():
        pass
    return scalar


def decode_point[Point: (G1Point, G2Point)](group: type[Point], data: bytes) -> Point:
    """Raise AuthenticationError unless `data` is a non-identity point of the subgroup."""
    try:
        point = group.from_compressed_bytes(data)
    except ValueError as error:
        raise AuthenticationError from error
    if point == group.identity():
        raise AuthenticationError
    return point


@dataclass(frozen=True)
class Identity:
    federation: str
    role: Role
    name: str
    serial: bytes
    not_after: int

    @cached_property
    def encoded(self) -> bytes:
        return encode_fields(self.federation, self.role, self.name, self.serial, self.not_after)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        federation, role, name, serial, not_after = decode_fields(data, 5)
        texts = federation.decode("latin-1"), name.decode("latin-1")
        if (
            role not in (b"provider", b"station")
            or not all(NAME_PATTERN.fullmatch(text) for text in texts)
            or (len(serial), len(not_after)) != (16, 8)
        ):
            raise PeerError("malformed identity: invalid federation, role, name, serial or expiry")
        parsed_role: Role = "provider" if role == b"provider" else "station"
        return cls(texts[0], parsed_role, texts[1], serial, int.from_bytes(not_after, "big"))

    @classmethod
    def generate(cls, federation: str, role: Role, name: str, not_after: int) -> Self:
        return cls(federation, role, name, secrets.token_bytes(16), not_after)

    @property
    def signing_scalar(self) -> Scalar:
        return hash_to_scalar("id-sig", self.encoded)

    @property
    def transport_scalar(self) -> Scalar:
        return hash_to_scalar("id-kem", self.encoded)

    def check_validity(self, federation: str, role: Role, now: float) -> None:
        if (self.federation, self.role) != (federation, role):
            raise PeerError(
                f"expected the identity of a {role} of federation {federation}, "
                f"got a {self.role} of federation {self.federation}"
            )
        if now > self.not_after:
            raise PeerError(f"the identity of {self.name} has expired; it needs a new invitation")


@dataclass(frozen=True)
class PublicParameters:
    signing: bytes  # sQ
    transport: bytes  # tP

    @cached_property
    def signing_point(self) -> G2Point:
        return decode_point(G2Point, self.signing)

    @cached_property
    def transport_point(self) -> G1Point:
        return decode_point(G1Point, self.transport)

    def verify_signing_key(self, identity: Identity, signing_key: bytes) -> bool:
        """Whether `signing_key` is the key of `identity` under these parameters."""
        public_key = Q * identity.signing_scalar + self.signing_point
        return GT.pairing_check([decode_point(G1Point, signing_key), -P], [public_key, Q])


@dataclass(frozen=True, repr=False)
class MasterKey:
    """The key-generation centre's secrets. The running provider never loads them."""

    signing: bytes  # s
    transport: bytes  # t

    @classmethod
    def generate(cls) -> Self:
        return cls(generate_scalar().to_be_bytes(), generate_scalar().to_be_bytes())

    @property
    def public(self) -> PublicParameters:
        return PublicParameters(
            (Q * Scalar.from_be_bytes(self.signing)).to_compressed_bytes(),
            (P * Scalar.from_be_bytes(self.transport)).to_compressed_bytes(),
        )

    def extract_signing_key(self, identity: Identity) -> bytes:
        return _extract_key(P, Scalar.from_be_bytes(self.signing) + identity.signing_scalar)

    def extract_decryption_key(self, identity: Identity) -> bytes:
        return _extract_key(Q, Scalar.from_be_bytes(self.transport) + identity.transport_scalar)


def _extract_key[Point: (G1Point, G2Point)](generator: Point, divisor: Scalar) -> bytes:
    # The library is not constant-time, so `divisor` is blinded for the inversion and the
    # multiplications.
    u, v = generate_scalar(), generate_scalar()
    return ((generator * u) * (v / (divisor * u * v))).to_compressed_bytes()

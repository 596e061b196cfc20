"""Identity-based signatures that can be verified in batches.

A signature on m is T = rP and S = (r + h)D, where h hashes the identity, m and T. It is valid if
e(S, sQ) · e(aS − T − hP, Q) = 1. A batch weights each equation with a fresh random 128-bit
number before summing them; without the weights, two forgeries could cancel each other.
"""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from py_arkworks_bls12381 import GT, G1Point, Scalar

from chargefed.security.identity import (
    AuthenticationError,
    Identity,
    P,
    PublicParameters,
    Q,
    decode_point,
    generate_scalar,
    hash_to_scalar,
)

POINT_BYTES = 48
MAX_BISECTION_DEPTH = 4


@dataclass(frozen=True)
class SignedMessage:
    identity: Identity
    message: bytes
    signature: bytes


class _Equation(NamedTuple):
    commitment: G1Point  # T
    response: G1Point  # S
    a: Scalar
    h: Scalar


class Signer:
    def __init__(self, identity: Identity, signing_key: bytes) -> None:
        self.identity = identity
        self._key = decode_point(G1Point, signing_key)

    def sign_message(self, message: bytes) -> bytes:
        r = generate_scalar()  # Reusing r would reveal the signing key.
        commitment = (P * r).to_compressed_bytes()
        h = hash_to_scalar("sig", self.identity.encoded, message, commitment)
        return commitment + (self._key * (r + h)).to_compressed_bytes()


def verify_signature(public: PublicParameters, signed: SignedMessage) -> bool:
    try:
        return _check_equation(public, _build_equation(signed))
    except AuthenticationError:
        return False


def verify_batch(public: PublicParameters, batch: Sequence[SignedMessage]) -> list[bool]:
    """Return `verify_signature` of each item. A batch with no invalid item takes two pairings."""
    equations = {}
    for index, signed in enumerate(batch):
        with suppress(AuthenticationError):
            equations[index] = _build_equation(signed)

    def find_valid_indices(indices: list[int], depth: int) -> list[int]:
        if len(indices) < 2 or depth > MAX_BISECTION_DEPTH:
            return [index for index in indices if _check_equation(public, equations[index])]
        if _check_equations(public, [equations[index] for index in indices]):
            return indices
        middle = len(indices) // 2
        return find_valid_indices(indices[:middle], depth + 1) + find_valid_indices(
            indices[middle:], depth + 1
        )

    valid_indices = set(find_valid_indices(list(equations), 0))
    return [index in valid_indices for index in range(len(batch))]


def _build_equation(signed: SignedMessage) -> _Equation:
    commitment, response = signed.signature[:POINT_BYTES], signed.signature[POINT_BYTES:]
    if len(response) != POINT_BYTES:
        raise AuthenticationError
    return _Equation(
        decode_point(G1Point, commitment),
        decode_point(G1Point, response),
        signed.identity.signing_scalar,
        hash_to_scalar("sig", signed.identity.encoded, signed.message, commitment),
    )


def _check_equation(public: PublicParameters, equation: _Equation) -> bool:
    commitment, response, a, h = equation
    remainder = response * a - commitment - P * h
    return GT.pairing_check([response, remainder], [public.signing_point, Q])


def _check_equations(public: PublicParameters, equations: list[_Equation]) -> bool:
    weights = [Scalar(1 + secrets.randbelow(2**128 - 1)) for _ in equations]
    weighted = list(zip(weights, equations, strict=True))
    responses = [equation.response for equation in equations]
    first = G1Point.multiexp_unchecked(responses, weights)
    second = (
        G1Point.multiexp_unchecked(responses, [weight * e.a for weight, e in weighted])
        - G1Point.multiexp_unchecked([equation.commitment for equation in equations], weights)
        - P * sum((weight * e.h for weight, e in weighted), Scalar(0))
    )
    return GT.pairing_check([first, second], [public.signing_point, Q])

"""Signing and verification of the entries of a participant list, and the list's digest.

Each entry is signed with its member's identity key, which the running provider does not hold. The
provider can therefore omit members, but cannot replace a member's key, size or prices.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Self

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from chargefed.protocol.aggregation_messages import Advertisement
from chargefed.runtime.errors import PeerError
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation.masks import is_valid_public_key
from chargefed.security.encoding import encode_fields, hash_fields
from chargefed.security.identity import Identity, PublicParameters
from chargefed.security.signing import SignedMessage, Signer, verify_batch


@dataclass(frozen=True)
class AggregationScope:
    """What all members of a list must agree on. `start` and `end` delimit `day`."""

    federation: str
    public: PublicParameters
    day: date
    start: int
    end: int
    interval_count: int

    @classmethod
    def from_calendar(
        cls, federation: str, public: PublicParameters, calendar: MarketCalendar, day: date
    ) -> Self:
        start, end = calendar.get_day_bounds(day)
        return cls(federation, public, day, start, end, len(calendar.list_interval_starts(day)))

    def encode(self) -> bytes:
        return encode_fields(
            self.federation, str(self.day), self.start, self.end, self.interval_count
        )


def sign_advertisement(
    signer: Signer,
    scope: AggregationScope,
    public_key: bytes,
    weekly_kwh: float,
    prices_digest: bytes,
) -> Advertisement:
    unsigned = Advertisement(
        identity=signer.identity.encoded,
        public_key=public_key,
        weekly_kwh=weekly_kwh,
        prices_digest=prices_digest,
        signature=b"",
    )
    signature = signer.sign_message(_encode_entry(scope, unsigned))
    return unsigned.model_copy(update={"signature": signature})


def find_invalid_entries(scope: AggregationScope, entries: Sequence[Advertisement]) -> set[int]:
    """Return the indices of `entries` with an invalid identity, public key or signature."""
    private_key, signed_messages = X25519PrivateKey.generate(), {}
    for index, entry in enumerate(entries):
        try:
            identity = Identity.from_bytes(entry.identity)
        except PeerError:
            continue
        is_member = (identity.federation, identity.role) == (scope.federation, "station")
        if is_member and is_valid_public_key(entry.public_key, private_key):
            message = _encode_entry(scope, entry)
            signed_messages[index] = SignedMessage(identity, message, entry.signature)
    results = verify_batch(scope.public, list(signed_messages.values()))
    valid = {index for index, is_valid in zip(signed_messages, results, strict=True) if is_valid}
    return set(range(len(entries))) - valid


def compute_list_digest(scope: AggregationScope, entries: Sequence[Advertisement]) -> bytes:
    """Masks are derived over this digest, so they cancel only if all members got the same list."""
    return hash_fields("participant-list", *(_encode_entry(scope, entry) for entry in entries))[:32]


def _encode_entry(scope: AggregationScope, entry: Advertisement) -> bytes:
    return encode_fields(
        "v1/advertisement",
        scope.encode(),
        entry.identity,
        entry.public_key,
        float(entry.weekly_kwh).hex(),
        entry.prices_digest,
    )

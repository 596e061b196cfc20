"""A station's side of secure aggregation, as pure transitions.

    advertise ──► OpenAttempt ── mask_contribution ──► pending ── reveal_seed ──► unmasked
                  (in memory)                          (UnmaskLedger, on disk)

Invariant: the station reveals a seed for at most one participant list per instant of delivery. Two
sums for one day would expose the station by which they differ. The caller must store each returned
ledger durably before it sends the reply, and must use an OpenAttempt only once.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import NDArray
from pydantic import Field

from chargefed.protocol.aggregation_messages import (
    Advertisement,
    MaskedVector,
    MaskSeed,
    ParticipantList,
    RefusalReason,
    UnmaskRequest,
)
from chargefed.protocol.market_messages import MIN_LIST_SIZE
from chargefed.runtime.documents import Document, StrictModel
from chargefed.runtime.errors import ChargefedError
from chargefed.secure_aggregation.masks import (
    RESIDUE_DTYPE,
    SEED_BYTES,
    apply_masks,
    encode_fixed_point,
)
from chargefed.secure_aggregation.noise import NoiseSource, add_noise
from chargefed.secure_aggregation.participants import (
    AggregationScope,
    compute_list_digest,
    find_invalid_entries,
    sign_advertisement,
)
from chargefed.security.identity import Identity
from chargefed.security.signing import Signer

MAX_LEDGER_DAYS = 400

type EntryVerifier = Callable[[AggregationScope, tuple[Advertisement, ...]], set[int]]


class AggregationRefusedError(ChargefedError):
    """The station does not answer a request. Only `reason` is sent to the provider."""

    def __init__(self, reason: RefusalReason, message: str) -> None:
        super().__init__(message)
        self.reason: RefusalReason = reason


class Participation(StrictModel):
    """A list for which the station has masked its vector. `start` and `end` delimit `day`."""

    day: date
    start: int
    end: int
    list_digest: bytes
    seed: bytes = Field(repr=False)
    peers: tuple[str, ...]


class UnmaskLedger(Document):
    """`pending` is the latest masked list. Replacing it destroys the seed of the previous one."""

    pending: Participation | None = None
    unmasked: tuple[Participation, ...] = ()  # in the order of unmasking
    unknown_until: int = 0  # After a restore, any earlier instant may have been unmasked.


@dataclass(frozen=True)
class OpenAttempt:
    scope: AggregationScope
    advertisement: Advertisement
    private_key: X25519PrivateKey = field(repr=False)
    cumulants: NDArray[np.float64] = field(repr=False)


def advertise(
    ledger: UnmaskLedger,
    signer: Signer,
    scope: AggregationScope,
    cumulants: NDArray[np.float64],
    *,
    weekly_kwh: float,
    prices_digest: bytes,
) -> OpenAttempt:
    """Start an attempt with a fresh key."""
    require_not_unmasked(ledger, scope.start, scope.end)
    if not np.isfinite(cumulants).all():
        raise AggregationRefusedError(
            "no-forecast", f"the forecast for {scope.day} contains NaN or infinity"
        )
    private_key = X25519PrivateKey.generate()
    public_key = private_key.public_key().public_bytes_raw()
    advertisement = sign_advertisement(signer, scope, public_key, weekly_kwh, prices_digest)
    return OpenAttempt(scope, advertisement, private_key, cumulants)


def mask_contribution(
    ledger: UnmaskLedger,
    attempt: OpenAttempt | None,
    participants: ParticipantList,
    *,
    min_list_size: int,
    noise_source: NoiseSource,
    verify_entries: EntryVerifier = find_invalid_entries,
) -> tuple[UnmaskLedger, MaskedVector]:
    """Verify `participants`, and return the noisy cumulants under this list's masks."""
    entries = participants.entries
    if not attempt or participants.day != attempt.scope.day or attempt.advertisement not in entries:
        raise AggregationRefusedError(
            "unknown-list", f"the list for {participants.day} lacks this station's current key"
        )
    scope, own_entry = attempt.scope, attempt.advertisement
    require_not_unmasked(ledger, scope.start, scope.end)
    if len(entries) < max(min_list_size, MIN_LIST_SIZE):
        raise AggregationRefusedError(
            "list-too-short",
            f"the list has {len(entries)} members, below privacy.min_group_size of {min_list_size}",
        )
    if invalid_count := len(verify_entries(scope, entries)):
        raise AggregationRefusedError(
            "invalid-list", f"{invalid_count} entries of the list have an invalid key or signature"
        )
    peers = _list_peers(own_entry, entries)

    total_kwh = sum(entry.weekly_kwh for entry in entries)
    noisy = add_noise(
        attempt.cumulants,
        list_size=len(entries),
        size_share=own_entry.weekly_kwh / total_kwh if total_kwh else 1.0,
        noise_source=noise_source,
    )
    seed, digest = secrets.token_bytes(SEED_BYTES), compute_list_digest(scope, entries)
    public_keys = [entry.public_key for entry in entries]
    masked = apply_masks(encode_fixed_point(noisy), attempt.private_key, public_keys, seed, digest)
    pending = Participation(
        day=scope.day, start=scope.start, end=scope.end, list_digest=digest, seed=seed, peers=peers
    )
    values = masked.astype(RESIDUE_DTYPE).tobytes()
    reply = MaskedVector(request_id=participants.request_id, values=values)
    return ledger.model_copy(update={"pending": pending}), reply


def reveal_seed(ledger: UnmaskLedger, request: UnmaskRequest) -> tuple[UnmaskLedger, MaskSeed]:
    """Mark the pending list as unmasked. A repeated request gets the same seed and ledger."""
    for participation in ledger.unmasked:
        if participation.list_digest == request.list_digest:
            return ledger, MaskSeed(list_digest=request.list_digest, seed=participation.seed)
    pending = ledger.pending
    if not pending or (pending.day, pending.list_digest) != (request.day, request.list_digest):
        raise AggregationRefusedError(
            "unknown-list", f"the list for {request.day} is not the one that was masked last"
        )
    require_not_unmasked(ledger, pending.start, pending.end)
    unmasked = (*ledger.unmasked, pending)[-MAX_LEDGER_DAYS:]
    updated = UnmaskLedger(unmasked=unmasked, unknown_until=ledger.unknown_until)
    return updated, MaskSeed(list_digest=pending.list_digest, seed=pending.seed)


def require_not_unmasked(ledger: UnmaskLedger, start: int, end: int) -> None:
    """Compare instants, not dates: the provider could relabel a day by changing the time zone."""
    if start < ledger.unknown_until:
        raise AggregationRefusedError(
            "already-unmasked", "this station may have unmasked for this day before its restore"
        )
    for participation in ledger.unmasked:
        if participation.start < end and start < participation.end:
            raise AggregationRefusedError(
                "already-unmasked", f"this station has already unmasked for {participation.day}"
            )


def _list_peers(own_entry: Advertisement, entries: tuple[Advertisement, ...]) -> tuple[str, ...]:
    """Return the names of the other members, or raise AggregationRefusedError."""
    peer_entries = [entry for entry in entries if entry != own_entry]
    peers = tuple(Identity.from_bytes(entry.identity).name for entry in peer_entries)
    names = {*peers, Identity.from_bytes(own_entry.identity).name}
    if not len(names) == len({entry.public_key for entry in entries}) == len(entries):
        raise AggregationRefusedError("invalid-list", "the list repeats a member or a key")
    if any(entry.prices_digest != own_entry.prices_digest for entry in entries):
        raise AggregationRefusedError("invalid-list", "the members planned on different prices")
    return peers

"""The provider's side of secure aggregation for one group and day, as pure transitions.

    Advertising ── close_advertising ──► Masking ── close_masking ──► MaskedSum ── unmask_sum
         ▲                │                               │
         │                ▼                               │ a member did not send
         │             Aborted ◄──────────────────────────┤
         └────────────────────────────────────────────────┘

The caller sends each phase's `request` to its `members`, and passes in the replies that arrived. It
must store a MaskedSum before it requests the seeds, because members then join no other list.
"""

import secrets
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chargefed.protocol.aggregation_messages import (
    Advertisement,
    AggregationKey,
    AggregationRefusal,
    AggregationRequest,
    MaskedVector,
    ParticipantList,
    RefusalReason,
    UnmaskRequest,
)
from chargefed.protocol.market_messages import MIN_LIST_SIZE
from chargefed.runtime.identifiers import StationId
from chargefed.secure_aggregation.cumulants import CUMULANT_COUNT
from chargefed.secure_aggregation.masks import (
    RESIDUE_DTYPE,
    Residues,
    decode_fixed_point,
    remove_self_masks,
)
from chargefed.secure_aggregation.participants import (
    AggregationScope,
    compute_list_digest,
    find_invalid_entries,
)

MAX_ATTEMPTS = 3

type Absence = (
    RefusalReason
    | Literal["offline", "no-reply", "invalid-reply", "other-prices", "no-peers", "group-failed"]
)
type Reply = AggregationKey | MaskedVector | AggregationRefusal
type Replies = Mapping[StationId, Reply | None]  # None, or no item, if the station did not answer


class Candidate(NamedTuple):
    identity: bytes
    min_list_size: int = MIN_LIST_SIZE


@dataclass(frozen=True)
class Advertising:
    scope: AggregationScope
    members: Mapping[StationId, Candidate]
    request: AggregationRequest
    attempt_count: int  # the lists that were sent before this phase
    absences: Mapping[StationId, Absence]


@dataclass(frozen=True)
class Masking:
    scope: AggregationScope
    members: Mapping[StationId, Candidate]  # in the order of `request.entries`
    request: ParticipantList
    attempt_count: int  # including this list
    absences: Mapping[StationId, Absence]


@dataclass(frozen=True)
class MaskedSum:
    """A list whose members have all sent their vectors. It is hidden by their self masks."""

    day: date
    list_digest: bytes
    weekly_kwh: Mapping[StationId, float]  # as each member advertised it
    residues: Residues
    absences: Mapping[StationId, Absence] = field(default_factory=dict)

    @property
    def request(self) -> UnmaskRequest:
        return UnmaskRequest(day=self.day, list_digest=self.list_digest)


@dataclass(frozen=True)
class Aborted:
    absences: Mapping[StationId, Absence]


@dataclass(frozen=True)
class GroupSum:
    """The summed noisy cumulants of one participant list."""

    day: date
    timezone: str
    list_digest: bytes
    weekly_kwh: Mapping[StationId, float]
    cumulants: NDArray[np.float64]  # (CUMULANT_COUNT, intervals)


type GroupState = Advertising | Masking | MaskedSum | Aborted


def start_attempt(
    scope: AggregationScope,
    candidates: Mapping[StationId, Candidate],
    attempt_count: int = 0,
    absences: Mapping[StationId, Absence] | None = None,
) -> Advertising | Aborted:
    absences = dict(absences or {})
    if attempt_count >= MAX_ATTEMPTS:
        return Aborted(absences | dict.fromkeys(candidates, "group-failed"))
    if not (members := _drop_unsatisfied_members(candidates, absences)):
        return Aborted(absences)
    request = AggregationRequest(request_id=_generate_request_id(), day=scope.day)
    return Advertising(scope, members, request, attempt_count, absences)


def close_phase(state: Advertising | Masking, replies: Replies) -> GroupState:
    if isinstance(state, Advertising):
        return close_advertising(state, replies)
    return close_masking(state, replies)


def close_advertising(state: Advertising, replies: Replies) -> Masking | Aborted:
    """Form the list from the members that advertised a key for the most common prices."""
    absences, entries = dict(state.absences), dict[StationId, Advertisement]()
    for station_id, candidate in sorted(state.members.items()):
        reply = replies.get(station_id)
        if isinstance(reply, AggregationKey) and reply.advertisement.identity == candidate.identity:
            entries[station_id] = reply.advertisement
        else:
            absences[station_id] = _classify_failure(reply)
    digest_counts = Counter(entry.prices_digest for entry in entries.values())
    prices_digest = max(digest_counts, key=digest_counts.__getitem__, default=None)
    for station_id, entry in entries.items():
        if entry.prices_digest != prices_digest:
            absences[station_id] = "other-prices"
    remaining = {key: state.members[key] for key in entries if key not in absences}
    if not (members := _drop_unsatisfied_members(remaining, absences)):
        return Aborted(absences)
    request = ParticipantList(
        request_id=_generate_request_id(),
        day=state.scope.day,
        entries=tuple(entries[station_id] for station_id in members),
    )
    return Masking(state.scope, members, request, state.attempt_count + 1, absences)


def close_masking(state: Masking, replies: Replies) -> Advertising | MaskedSum | Aborted:
    """Sum the vectors, or start another attempt without the members that caused the failure."""
    scope, entries = state.scope, dict(zip(state.members, state.request.entries, strict=True))
    byte_count = CUMULANT_COUNT * scope.interval_count * RESIDUE_DTYPE.itemsize
    vectors, failures = [], dict[StationId, Absence]()
    for station_id in state.members:
        reply = replies.get(station_id)
        if isinstance(reply, MaskedVector) and len(reply.values) == byte_count:
            vectors.append(np.frombuffer(reply.values, RESIDUE_DTYPE))
        else:
            failures[station_id] = _classify_failure(reply)
    if not failures:
        return MaskedSum(
            scope.day,
            compute_list_digest(scope, state.request.entries),
            {station_id: entry.weekly_kwh for station_id, entry in entries.items()},
            np.sum(vectors, axis=0, dtype=np.uint64),
            state.absences,
        )
    # Signatures are verified only after a complaint, which keeps pairings off the usual path.
    if "invalid-list" in failures.values() and (culprits := _find_culprits(scope, entries)):
        failures = {key: reason for key, reason in failures.items() if reason != "invalid-list"}
        failures |= dict.fromkeys(culprits, "invalid-reply")
    remaining = {key: member for key, member in state.members.items() if key not in failures}
    return start_attempt(scope, remaining, state.attempt_count, {**state.absences, **failures})


def unmask_sum(masked: MaskedSum, seeds: Mapping[StationId, bytes], timezone: str) -> GroupSum:
    """`seeds` must have an item for each member. Values are not clamped: noise can be negative."""
    member_seeds = [seeds[station_id] for station_id in masked.weekly_kwh]
    residues = remove_self_masks(masked.residues, member_seeds, masked.list_digest)
    cumulants = decode_fixed_point(residues).reshape(CUMULANT_COUNT, -1)
    return GroupSum(masked.day, timezone, masked.list_digest, masked.weekly_kwh, cumulants)


def _find_culprits(
    scope: AggregationScope, entries: Mapping[StationId, Advertisement]
) -> list[StationId]:
    """Return the members whose entry is invalid, or has the same key as another."""
    invalid_indices = find_invalid_entries(scope, list(entries.values()))
    key_counts = Counter(entry.public_key for entry in entries.values())
    return [
        station_id
        for index, (station_id, entry) in enumerate(entries.items())
        if index in invalid_indices or key_counts[entry.public_key] > 1
    ]


def _drop_unsatisfied_members(
    candidates: Mapping[StationId, Candidate], absences: dict[StationId, Absence]
) -> dict[StationId, Candidate]:
    """Return the largest subset that meets its members' minimums; add the rest to `absences`."""
    members = dict(candidates)
    while unsatisfied := [
        station_id for station_id, member in members.items() if member.min_list_size > len(members)
    ]:
        for station_id in unsatisfied:
            is_default = members.pop(station_id).min_list_size == MIN_LIST_SIZE
            absences[station_id] = "no-peers" if is_default else "list-too-short"
    return members


def _classify_failure(reply: Reply | None) -> Absence:
    if reply is None:
        return "no-reply"
    return reply.reason if isinstance(reply, AggregationRefusal) else "invalid-reply"


def _generate_request_id() -> int:
    return secrets.randbits(53)

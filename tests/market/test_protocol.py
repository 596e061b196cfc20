"""Properties of the masks, the groups, and the two state machines of secure aggregation."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pytest import approx

from chargefed.protocol import aggregation_messages as messages
from chargefed.protocol.market_messages import Declaration, MarketInfo
from chargefed.runtime.errors import PeerError
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation import masks, provider_state, station_state
from chargefed.secure_aggregation.groups import assign_groups
from chargefed.secure_aggregation.in_memory import FEDERATION, InMemoryPool
from chargefed.secure_aggregation.participants import (
    AggregationScope,
    compute_list_digest,
    find_invalid_entries,
    sign_advertisement,
)
from chargefed.secure_aggregation.provider_state import Aborted, Candidate, MaskedSum
from chargefed.secure_aggregation.station_state import AggregationRefusedError, UnmaskLedger
from cs_client.privacy.noise import SeededNoise
from tests.support.market import DAY, ZONE

NAMES = "abcde"
POOL, CALENDAR = InMemoryPool(NAMES), MarketCalendar(ZONE, 60)
SCOPE = AggregationScope.from_calendar(FEDERATION, POOL.public, CALENDAR, DAY)
verify_entries = cache(find_invalid_entries)


def make_cumulants(kwh, variance=0):
    return np.repeat([[float(kwh)], [variance], [0]], 24, axis=1)


class Station:
    """Drives the station's state machine as its handler does. Only `stored` survives a restart."""

    def __init__(self, name, min_list_size=2, prices_digest=b""):
        self.name, self.min_list_size, self.prices_digest = name, min_list_size, prices_digest
        self.stored, self.attempt = UnmaskLedger().model_dump_json(), None

    @property
    def ledger(self):
        return UnmaskLedger.model_validate_json(self.stored)

    def advertise(self, scope=SCOPE):
        self.attempt = station_state.advertise(
            self.ledger,
            POOL.signers[self.name],
            scope,
            make_cumulants(10 ** NAMES.index(self.name)),
            weekly_kwh=100,
            prices_digest=self.prices_digest,
        )
        return self.attempt.advertisement

    def mask(self, participants):
        attempt, self.attempt = self.attempt, None
        ledger, vector = station_state.mask_contribution(
            self.ledger,
            attempt,
            participants,
            min_list_size=self.min_list_size,
            noise_source=SeededNoise((0,)),
            verify_entries=verify_entries,
        )
        self.stored = ledger.model_dump_json()
        return vector

    def unmask(self, request):
        ledger, seed = station_state.reveal_seed(self.ledger, request)
        self.stored = ledger.model_dump_json()
        return seed.seed

    def answer(self, request):
        try:
            if isinstance(request, messages.AggregationRequest):
                return messages.AggregationKey(request_id=0, advertisement=self.advertise())
            return self.mask(request)
        except AggregationRefusedError as error:
            return messages.AggregationRefusal(reason=error.reason)


def build_list(*entries, day=DAY):
    return messages.ParticipantList(request_id=0, day=day, entries=entries)


def build_unmask_request(participants, scope=SCOPE):
    digest = compute_list_digest(scope, participants.entries)
    return messages.UnmaskRequest(day=scope.day, list_digest=digest)


def run_group(stations, transform_reply=lambda station, request, reply: reply):
    """Return the provider's final state, and the sum's kWh per interval if there is one."""
    by_name = {station.name: station for station in stations}
    state = provider_state.start_attempt(
        SCOPE,
        {
            s.name: Candidate(POOL.signers[s.name].identity.encoded, s.min_list_size)
            for s in stations
        },
    )
    while not isinstance(state, MaskedSum | Aborted):
        replies = {
            name: transform_reply(by_name[name], state.request, by_name[name].answer(state.request))
            for name in state.members
        }
        state = provider_state.close_phase(state, replies)
    if isinstance(state, Aborted):
        return state, None
    seeds = {name: by_name[name].unmask(state.request) for name in state.weekly_kwh}
    return state, provider_state.unmask_sum(state, seeds, ZONE).cumulants[0]


def assert_refused(reason, function, *arguments):
    with pytest.raises(AggregationRefusedError) as error:
        function(*arguments)
    assert error.value.reason == reason


@given(
    arrays(
        float,
        st.tuples(st.integers(2, 16), st.integers(1, 20)),
        elements=st.floats(-masks.MAX_MAGNITUDE, masks.MAX_MAGNITUDE),
    )
)
def test_masks_cancel_only_with_every_vector_and_every_seed(vectors):
    keys = [X25519PrivateKey.generate() for _ in vectors]
    public_keys = [key.public_key().public_bytes_raw() for key in keys]
    seeds = [bytes([index]) * 32 for index in range(len(vectors))]
    encoded = np.array([masks.encode_fixed_point(vector) for vector in vectors])
    masked = np.array(
        [
            masks.apply_masks(residues, key, public_keys, seed, b"list")
            for residues, key, seed in zip(encoded, keys, seeds, strict=True)
        ]
    )

    total = masks.remove_self_masks(masked.sum(axis=0), seeds, b"list")

    assert (total == encoded.sum(axis=0)).all()
    assert masks.decode_fixed_point(total) == approx(vectors.sum(axis=0), abs=1e-3)
    assert (masks.remove_self_masks(masked.sum(axis=0), seeds[1:], b"list") != total).all()
    assert (masks.remove_self_masks(masked[0], seeds[:1], b"list") != encoded[0]).all()
    partial_sum = masks.remove_self_masks(masked[1:].sum(axis=0), seeds[1:], b"list")
    assert (partial_sum != encoded[1:].sum(axis=0)).all()


def test_values_beyond_the_range_saturate_without_overflowing_a_full_group():
    total = np.sum([masks.encode_fixed_point(np.array([1e30, -1e30]))] * 16, axis=0)
    assert masks.decode_fixed_point(total) == approx([2.0**42, -(2.0**42)])


ZONES = [ZONE, "Europe/London", "Pacific/Kiritimati", "Pacific/Pago_Pago"]
SUBSETS = st.sets(st.sampled_from("abc"), min_size=1)
ACTIONS = st.one_of(
    st.tuples(st.just("restart"), SUBSETS),
    st.tuples(st.just("unmask"), SUBSETS, st.integers(1, 4)),
    st.tuples(st.just("replay"), SUBSETS, st.integers(1, 4)),
    *[st.tuples(st.just("list"), SUBSETS, st.sampled_from(ZONES), st.integers(0, 1), SUBSETS)] * 2,
)


@settings(max_examples=150)
@given(st.lists(ACTIONS, min_size=6, max_size=14))
def test_no_sequence_of_dropouts_and_restarts_unmasks_a_station_twice_for_one_instant(actions):
    """The provider picks any lists, days and zones, replays requests, and lies about dropouts."""
    stations = {name: Station(name) for name in "abc"}
    lists, revealed = [], {name: {} for name in stations}

    def request_seeds(names, scope, participants):
        request = build_unmask_request(participants, scope)
        for name in sorted(names):
            with suppress(AggregationRefusedError):
                seed = stations[name].unmask(request)
                assert revealed[name].setdefault(request.list_digest, (scope, seed))[1] == seed

    for action, names, *arguments in actions:
        if action == "restart":
            for name in names:
                stations[name].attempt = None
        elif action == "list":
            zone, day_offset, unmasked_names = arguments
            calendar, day = MarketCalendar(zone, 60), DAY + timedelta(days=day_offset)
            scope, entries = (
                AggregationScope.from_calendar(FEDERATION, POOL.public, calendar, day),
                [],
            )
            for name in sorted(names):
                with suppress(AggregationRefusedError):
                    entries.append(stations[name].advertise(scope))
            # An accomplice that ignores the rules keeps every list long enough.
            lists.append((scope, build_list(*entries, Station("e").advertise(scope), day=day)))
            for name in sorted(names):
                with suppress(AggregationRefusedError):
                    stations[name].mask(lists[-1][1])
            request_seeds(unmasked_names, *lists[-1])
        elif lists:
            scope, participants = lists[-min(arguments[0], len(lists))]
            if action == "unmask":
                request_seeds(names, scope, participants)
            else:
                for name in names:
                    with pytest.raises(AggregationRefusedError):
                        stations[name].mask(participants)

    for by_digest in revealed.values():
        hours = Counter(
            hour for scope, _ in by_digest.values() for hour in range(scope.start, scope.end, 3600)
        )
        assert set(hours.values()) <= {1}


def test_second_list_for_a_day_is_refused_but_the_seed_is_repeated():
    a, b = Station("a"), Station("b")
    state, kwh = run_group([a, b])
    assert kwh == approx(11, abs=1e-4)

    assert_refused("already-unmasked", a.advertise)
    assert a.unmask(state.request) == a.unmask(state.request)
    next_day = AggregationScope.from_calendar(FEDERATION, POOL.public, CALENDAR, DAY + timedelta(1))
    assert a.advertise(next_day)


def test_list_that_was_advertised_before_the_unmasking_is_refused_after_it():
    a, b = Station("a"), Station("b")
    first = build_list(a.advertise(), b.advertise())
    a.mask(first)
    second = build_list(a.advertise(), Station("c").advertise())
    a.unmask(build_unmask_request(first))
    assert_refused("already-unmasked", a.mask, second)


def test_seed_of_an_abandoned_attempt_is_never_revealed():
    a, b = Station("a"), Station("b")
    abandoned = build_list(a.advertise(), b.advertise(), Station("c").advertise())
    a.mask(abandoned)
    a.mask(build_list(a.advertise(), b.advertise()))
    assert_refused("unknown-list", a.unmask, build_unmask_request(abandoned))


@pytest.mark.parametrize(
    "change",
    [
        {"public_key": X25519PrivateKey.generate().public_key().public_bytes_raw()},
        {"weekly_kwh": 1e9},
        {"identity": POOL.signers["c"].identity.encoded},
        {"identity": b"garbage"},
        {"signature": bytes(96)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_altered_entry_is_refused(change):
    a = Station("a")
    altered = Station("b").advertise().model_copy(update=change)
    assert_refused("invalid-list", a.mask, build_list(a.advertise(), altered))


def test_malformed_lists_are_refused():
    a, b = Station("a"), Station("b")
    other_day = replace(SCOPE, day=DAY + timedelta(days=1))
    low_order = sign_advertisement(POOL.signers["b"], SCOPE, bytes(32), 100, b"")
    outsider = InMemoryPool("z").signers["z"]
    foreign = sign_advertisement(outsider, SCOPE, b.advertise().public_key, 100, b"")
    for peers in (
        [b.advertise(other_day)],
        [low_order],
        [foreign],
        [b.advertise(), b.advertise()],
        [Station("a").advertise()],
        [Station("b", prices_digest=b"other").advertise()],
    ):
        assert_refused("invalid-list", a.mask, build_list(a.advertise(), *peers))
    assert_refused("invalid-list", a.mask, build_list(*[a.advertise()] * 2))
    assert_refused("list-too-short", a.mask, build_list(a.advertise()))
    strict = Station("c", min_list_size=3)
    assert_refused("list-too-short", strict.mask, build_list(strict.advertise(), b.advertise()))


FAULTS = st.sampled_from(
    [None, None, "silent-key", "silent-vector", "short-vector", "bad-signature"]
)


@given(st.lists(FAULTS, min_size=5, max_size=5))
def test_faulty_members_are_left_out_and_the_others_are_summed(faults):
    def inject_fault(station, request, reply):
        match faults[NAMES.index(station.name)], reply:
            case ("silent-key", messages.AggregationKey()) | (
                "silent-vector",
                messages.MaskedVector(),
            ):
                return None
            case "short-vector", messages.MaskedVector():
                return reply.model_copy(update={"values": reply.values[:-3]})
            case "bad-signature", messages.AggregationKey():
                entry = reply.advertisement.model_copy(update={"signature": b"x" * 96})
                return reply.model_copy(update={"advertisement": entry})
        return reply

    state, kwh = run_group([Station(name) for name in NAMES], inject_fault)

    honest = [index for index, fault in enumerate(faults) if fault is None]
    if len(honest) >= 2:
        assert kwh == approx(sum(10**index for index in honest), abs=1e-3)
        assert sorted(state.absences) == [n for i, n in enumerate(NAMES) if i not in honest]
    else:
        assert (kwh, sorted(state.absences)) == (None, list(NAMES))


def test_group_is_abandoned_after_three_attempts():
    def drop_last_member(station, request, reply):
        is_list = isinstance(request, messages.ParticipantList)
        return None if is_list and station.name == NAMES[len(request.entries) - 1] else reply

    stations = [Station(name) for name in NAMES]
    state, _ = run_group(stations, drop_last_member)
    assert state.absences == dict.fromkeys("cde", "no-reply") | dict.fromkeys("ab", "group-failed")
    assert not any(station.ledger.unmasked for station in stations)


def test_members_with_a_higher_minimum_or_other_prices_do_not_block_the_rest():
    state, kwh = run_group(
        [Station("a"), Station("b"), Station("c", 4), Station("d", 5), Station("e", 2, b"other")]
    )
    assert kwh == approx(11, abs=1e-4)
    assert state.absences == {"c": "list-too-short", "d": "list-too-short", "e": "other-prices"}


def test_sum_has_noise_that_is_unbiased():
    cumulants, sizes = dict.fromkeys("ab", make_cumulants(10, 4)), dict.fromkeys("ab", 100)
    noise = SeededNoise((1,))
    errors = np.array(
        [
            POOL.aggregate(CALENDAR, DAY, cumulants, sizes, noise)[0].cumulants[0] - 20
            for _ in range(30)
        ]
    )
    assert errors.std() > 0.3
    assert abs(errors.mean()) < 0.4 * errors.std()


@given(st.lists(st.tuples(st.integers(0, 40), st.sets(st.integers(0, 120))), max_size=8))
def test_groups_stay_within_their_sizes_and_move_few_stations(steps):
    groups, next_index = {}, 0
    for join_count, leaving in steps:
        previous = {key: value for key, value in groups.items() if int(key) not in leaving}
        joiners = [f"{next_index + offset:03}" for offset in range(join_count)]
        next_index += join_count
        groups = assign_groups(previous | dict.fromkeys(joiners))

        sizes, previous_sizes = Counter(groups.values()), Counter(previous.values())
        assert assign_groups(groups) == groups
        if len(groups) < 8:
            assert len(sizes) <= 1
            continue
        assert all(4 <= size <= 16 for size in sizes.values())
        for key, group_id in previous.items():
            is_dissolved, is_split = previous_sizes[group_id] < 4, groups[key] not in previous_sizes
            assert groups[key] == group_id or is_dissolved or is_split


@pytest.mark.parametrize(
    "message_type",
    [
        Declaration,
        MarketInfo,
        messages.AggregationKey,
        messages.ParticipantList,
        messages.MaskedVector,
        messages.MaskSeed,
    ],
)
@given(payload=st.binary(max_size=40) | st.just(b"[" * 10_000))
def test_garbage_raises_only_peer_error(message_type, payload):
    with pytest.raises(PeerError):
        message_type.from_payload(payload)


@pytest.mark.parametrize(
    "fields",
    [
        '"timezone": "../etc"',
        '"timezone": "UTC", "weekly_kwh": NaN',
        '"timezone": "UTC", "min_list_size": 1',
    ],
)
def test_invalid_declaration_is_refused(fields):
    with pytest.raises(PeerError, match="malformed DECLARATION"):
        Declaration.from_payload(f'{{"mode": "aggregate", {fields}}}'.encode())

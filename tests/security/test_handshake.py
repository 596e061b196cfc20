import pytest
from hypothesis import given
from hypothesis import strategies as st

from chargefed.protocol.handler import Message
from chargefed.protocol.service_pb2 import TASK, UPDATE
from chargefed.protocol.versions import (
    SUPPORTED_VERSIONS,
    ProtocolVersionError,
    VersionRange,
    negotiate_version,
)
from chargefed.runtime.errors import PeerError
from chargefed.security.handshake import ProviderHandshake, StationHandshake
from chargefed.security.identity import AuthenticationError, Identity, MasterKey
from chargefed.security.signing import Signer, verify_signature
from chargefed.security.transport import Recipient

NOW = 1_800_000_000
FINGERPRINT = b"f" * 32
MASTER_KEY = MasterKey.generate()
PUBLIC = MASTER_KEY.public


def make_signer(
    name="depot", role="station", federation="fed", not_after=NOW + 1000, master_key=MASTER_KEY
):
    identity = Identity.generate(federation, role, name, not_after)
    return Signer(identity, master_key.extract_signing_key(identity))


def make_provider(versions=SUPPORTED_VERSIONS, **overrides):
    signer = make_signer(**{"name": "provider", "role": "provider"} | overrides)
    key = MASTER_KEY.extract_decryption_key(signer.identity)
    return ProviderHandshake(signer, Recipient(PUBLIC, signer.identity, key), versions)


def run_handshake(
    provider=None,
    signer=None,
    *,
    station_time=NOW,
    station_versions=SUPPORTED_VERSIONS,
    fingerprint=FINGERPRINT,
    mutate_message=lambda _: None,
):
    """Return the provider's session and the station's. `mutate_message` edits each in transit."""
    provider = provider or make_provider()

    def transmit_message(message):
        received = type(message).FromString(message.SerializeToString())
        mutate_message(received)
        return received

    challenge = transmit_message(provider.challenge)
    station = StationHandshake(
        PUBLIC, signer or make_signer(), FINGERPRINT, challenge, station_time, station_versions
    )
    unverified = provider.parse_hello(transmit_message(station.hello), "depot", fingerprint, NOW)
    if not verify_signature(PUBLIC, unverified.signed):
        raise AuthenticationError
    accept, session = provider.accept_hello(unverified, NOW)
    return session, station.verify_accept(transmit_message(accept), station_time)


def test_both_sides_derive_the_same_key_for_each_direction():
    provider, station = run_handshake(station_time=NOW + 299)
    task, update = Message(TASK, b"model", 3), Message(UPDATE, b"change", 3)
    frame = provider.downstream.encrypt_messages(task, task)
    assert station.downstream.decrypt_frame(frame) == [task, task]
    frame = station.upstream.encrypt_messages(update)
    assert b"change" not in frame.SerializeToString()
    assert provider.upstream.decrypt_frame(frame) == [update]
    with pytest.raises(PeerError):
        run_handshake()[1].downstream.decrypt_frame(frame)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"station_time": NOW + 301}, "clock is 301 s ahead"),
        ({"station_time": NOW - 301}, "clock is 301 s behind"),
        ({"signer": make_signer("mall")}, "came with the identity of mall"),
        ({"signer": make_signer(role="provider")}, "identity of a station"),
        ({"signer": make_signer(not_after=NOW - 1)}, "expired"),
        ({"signer": make_signer(master_key=MasterKey.generate())}, "authentication failed"),
        ({"fingerprint": b"g" * 32}, "authentication failed"),
        ({"provider": make_provider(role="station")}, "identity of a provider"),
        ({"provider": make_provider(federation="other")}, "identity of a provider"),
        ({"provider": make_provider(master_key=MasterKey.generate())}, "authentication failed"),
    ],
)
def test_invalid_peer_is_rejected_with_the_cause(options, cause):
    with pytest.raises(PeerError, match=cause):
        run_handshake(**options)


def test_hello_replayed_on_another_stream_fails_verification():
    first = make_provider()
    second = ProviderHandshake(first._signer, first._recipient)
    hello = StationHandshake(PUBLIC, make_signer(), FINGERPRINT, first.challenge, NOW).hello
    assert verify_signature(PUBLIC, first.parse_hello(hello, "depot", FINGERPRINT, NOW).signed)
    assert not verify_signature(PUBLIC, second.parse_hello(hello, "depot", FINGERPRINT, NOW).signed)


@given(
    st.sampled_from(
        [("Challenge", name) for name in ("identity", "nonce")]
        + [("Hello", name) for name in ("identity", "exchange_key", "capsule", "signature")]
        + [("Accept", name) for name in ("exchange_key", "signature")]
    ),
    st.integers(0, 1000),
)
def test_any_flipped_bit_fails_the_handshake(target, bit_index):
    message_type, field_name = target

    def flip_bit(message):
        if type(message).__name__ == message_type:
            field = bytearray(getattr(message, field_name))
            field[bit_index // 8 % len(field)] ^= 1 << bit_index % 8
            setattr(message, field_name, bytes(field))

    with pytest.raises(PeerError):
        run_handshake(mutate_message=flip_bit)


VERSION_BOUNDS = st.lists(st.integers(1, 6), min_size=2, max_size=2).map(sorted)


@given(VERSION_BOUNDS, VERSION_BOUNDS)
def test_negotiation_selects_the_highest_common_version(station, provider):
    common = set(range(station[0], station[1] + 1)) & set(range(provider[0], provider[1] + 1))
    ranges = {"station": VersionRange(*station), "provider": VersionRange(*provider)}
    if common:
        assert negotiate_version(**ranges) == max(common)
    else:
        role = "station" if station < provider else "provider"
        with pytest.raises(ProtocolVersionError, match=f"upgrade Chargefed on the {role}$"):
            negotiate_version(**ranges)


def test_both_sessions_have_the_negotiated_version():
    sessions = run_handshake(make_provider(VersionRange(2, 4)), station_versions=VersionRange(3, 5))
    assert [session.protocol_version for session in sessions] == [4, 4]


@pytest.mark.parametrize(
    ("message_type", "role"), [("Challenge", "provider"), ("Hello", "station")]
)
def test_peer_without_a_version_range_is_version_1(message_type, role):
    def remove_versions(message):
        if type(message).__name__ == message_type:
            message.ClearField("versions")

    with pytest.raises(ProtocolVersionError, match=f"the {role} is outdated: .*version 1"):
        run_handshake(mutate_message=remove_versions)


@pytest.mark.parametrize("message_type", ["Challenge", "Hello"])
@pytest.mark.parametrize(
    ("bound", "value", "cause"),
    [
        ("maximum", 2, "authentication failed"),
        ("minimum", 3, "authentication failed"),
        ("minimum", 0, "malformed protocol version range: 0 to 3"),
        ("minimum", 4, "malformed protocol version range: 4 to 3"),
    ],
)
def test_version_range_cannot_be_modified_in_transit(message_type, bound, value, cause):
    def modify_versions(message):
        if type(message).__name__ == message_type:
            setattr(message.versions, bound, value)

    versions = VersionRange(2, 3)
    with pytest.raises(PeerError, match=cause):
        run_handshake(
            make_provider(versions), station_versions=versions, mutate_message=modify_versions
        )


@given(st.lists(st.integers(0, 3), min_size=1, max_size=5))
def test_records_decrypt_only_once_and_in_order(order):
    provider, station = run_handshake()
    message = Message(UPDATE, b"same")
    frames = [station.upstream.encrypt_messages(message) for _ in range(4)]
    assert len({frame.records[0].sealed for frame in frames}) == 4
    for expected_index, index in enumerate(order):
        if index != expected_index:
            with pytest.raises(PeerError, match="altered, replayed or out of order"):
                provider.upstream.decrypt_frame(frames[index])
            break
        assert provider.upstream.decrypt_frame(frames[index]) == [message]


@pytest.mark.parametrize(("field", "value"), [("kind", TASK), ("kind", -1), ("round", 4)])
def test_record_kind_and_round_are_authenticated(field, value):
    provider, station = run_handshake()
    frame = station.upstream.encrypt_messages(Message(UPDATE, b"change", 3))
    setattr(frame.records[0], field, value)
    with pytest.raises(PeerError):
        provider.upstream.decrypt_frame(frame)

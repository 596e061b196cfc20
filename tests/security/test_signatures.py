import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from py_arkworks_bls12381 import GT, G1Point, Scalar

from chargefed.runtime.errors import PeerError
from chargefed.security import signing
from chargefed.security.encoding import decode_fields, encode_fields
from chargefed.security.identity import Identity, MasterKey, P, Q
from chargefed.security.signing import SignedMessage, Signer, verify_batch, verify_signature
from chargefed.security.statement import Award, Awards, sign_statement, verify_statement
from chargefed.security.transport import Recipient, encapsulate_key

MASTER_KEY = MasterKey.generate()
PUBLIC = MASTER_KEY.public


def make_signer(name, role="station", master_key=MASTER_KEY):
    identity = Identity.generate("fed", role, name, 2**32)
    return Signer(identity, master_key.extract_signing_key(identity))


def make_signed_message(signer, message=b"hello"):
    return SignedMessage(signer.identity, message, signer.sign_message(message))


def shift_response(valid, offset):
    response = G1Point.from_compressed_bytes(valid.signature[48:]) + offset
    return SignedMessage(
        valid.identity, valid.message, valid.signature[:48] + response.to_compressed_bytes()
    )


def test_the_pairing_library_serialises_as_the_key_transport_assumes():
    generator = bytes.fromhex(str(GT.pairing(P, Q)))
    assert hashlib.sha256(generator).hexdigest().startswith("ff9912603bb02b77")


def test_signature_is_valid_only_for_its_signer_message_and_federation():
    valid = make_signed_message(make_signer("depot"))
    assert verify_signature(PUBLIC, valid)
    assert not verify_signature(PUBLIC, SignedMessage(valid.identity, b"other", valid.signature))
    assert not verify_signature(
        PUBLIC, SignedMessage(make_signer("mall").identity, valid.message, valid.signature)
    )
    assert not verify_signature(
        PUBLIC, make_signed_message(make_signer("depot", master_key=MasterKey.generate()))
    )


def test_two_forgeries_that_cancel_are_both_rejected(monkeypatch):
    depot, offset = make_signer("depot"), P * Scalar(12345)
    batch = [
        shift_response(make_signed_message(depot, b"a"), offset),
        make_signed_message(make_signer("mall")),
        shift_response(make_signed_message(depot, b"b"), -offset),
    ]
    assert verify_batch(PUBLIC, batch) == [False, True, False]

    monkeypatch.setattr(signing.secrets, "randbelow", lambda _: 0)
    assert verify_batch(PUBLIC, batch) == [True] * 3, "with equal weights they do cancel"


VALID_MESSAGES = [make_signed_message(make_signer(f"s{index}")) for index in range(40)]
INFINITY = G1Point.identity().to_compressed_bytes()
CORRUPTIONS = [
    lambda valid: shift_response(valid, P),
    lambda valid: SignedMessage(valid.identity, b"other", valid.signature),
    lambda valid: SignedMessage(valid.identity, valid.message, INFINITY * 2),
    lambda valid: SignedMessage(valid.identity, valid.message, b"\xff" * 96),
    lambda valid: SignedMessage(valid.identity, valid.message, valid.signature[:-1]),
]


@given(st.integers(0, 12), st.dictionaries(st.integers(0, 11), st.sampled_from(CORRUPTIONS)))
def test_batch_verification_equals_single_verification(size, corruptions):
    batch = [
        corruptions.get(i, lambda valid: valid)(valid)
        for i, valid in enumerate(VALID_MESSAGES[:size])
    ]
    expected = [index not in corruptions for index in range(size)]
    assert (
        verify_batch(PUBLIC, batch)
        == [verify_signature(PUBLIC, item) for item in batch]
        == expected
    )


def test_mostly_invalid_batch_falls_back_to_single_verification():
    batch = [
        valid if index == 7 else shift_response(valid, P)
        for index, valid in enumerate(VALID_MESSAGES)
    ]
    assert verify_batch(PUBLIC, batch) == [index == 7 for index in range(len(VALID_MESSAGES))]


def test_only_the_named_identity_recovers_a_transported_key():
    identity, other = (Identity.generate("fed", "provider", "provider", 2**32) for _ in range(2))
    capsule, key = encapsulate_key(PUBLIC, identity)
    recipient = Recipient(PUBLIC, identity, MASTER_KEY.extract_decryption_key(identity))
    assert recipient.decapsulate_key(capsule) == key
    with pytest.raises(PeerError):
        Recipient(PUBLIC, other, MASTER_KEY.extract_decryption_key(other)).decapsulate_key(capsule)
    with pytest.raises(PeerError):
        recipient.decapsulate_key(capsule[:-1] + bytes([capsule[-1] ^ 1]))


def test_statement_verification_checks_text_signer_and_station():
    depot = make_signer("depot")
    awards = Awards(
        federation="fed", station="depot", awards=[Award(campaign=1, settled_at=0, kwh=900)]
    )
    statement = sign_statement(make_signer("provider", "provider"), awards)
    assert verify_statement(statement, PUBLIC, depot.identity).total_kwh == 900
    with pytest.raises(PeerError, match="is for station 'depot'"):
        verify_statement(statement, PUBLIC, make_signer("mall").identity)
    with pytest.raises(PeerError, match="signature"):
        verify_statement(sign_statement(depot, awards), PUBLIC, depot.identity)
    statement.text = statement.text.replace("900", "999")
    with pytest.raises(PeerError, match="signature"):
        verify_statement(statement, PUBLIC, depot.identity)


@given(st.lists(st.binary(max_size=20), max_size=5), st.binary(min_size=1, max_size=3))
def test_fields_round_trip_and_trailing_bytes_are_rejected(fields, extra):
    assert decode_fields(encode_fields(*fields), len(fields)) == fields
    with pytest.raises(PeerError):
        decode_fields(encode_fields(*fields) + extra, len(fields))

"""Mutual authentication inside the TLS stream, without sockets or clocks.

    provider → station   Challenge: identity, nonce and protocol version range
    station → provider   Hello: identity, time, X25519 key, key capsule and version range, signed
                         together with the challenge and the fingerprint of its TLS certificate
    provider → station   Accept: time and X25519 key, signed together with the hello
    both                 an encrypted confirmation; the station's carries its Evidence

The nonce is unique to one stream, so a hello cannot be replayed on another. Both signatures cover
both version ranges, so the version cannot be downgraded in transit.
"""

import hashlib
import secrets
from dataclasses import astuple, dataclass

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from chargefed.protocol.handler import Message
from chargefed.protocol.service_pb2 import CONFIRM, Accept, Challenge, Frame, Hello
from chargefed.protocol.versions import SUPPORTED_VERSIONS, VersionRange, negotiate_version
from chargefed.runtime.errors import PeerError
from chargefed.security.encoding import encode_fields
from chargefed.security.envelope import RecordCipher, Session
from chargefed.security.identity import AuthenticationError, Identity, PublicParameters, Role
from chargefed.security.signing import POINT_BYTES, SignedMessage, Signer, verify_signature
from chargefed.security.transport import CAPSULE_BYTES, Recipient, encapsulate_key

PROVIDER_NAME = "provider"
HANDSHAKE_TIMEOUT_S = 20
MAX_CLOCK_SKEW_S = 300
NONCE_BYTES = 32
EXCHANGE_KEY_BYTES = 32
CONFIRMATION = Message(CONFIRM)


def check_clock_skew(peer_time: int, now: float, peer_role: Role) -> None:
    """Raise PeerError if `peer_time` differs from `now` by more than MAX_CLOCK_SKEW_S."""
    if abs(peer_time - now) > MAX_CLOCK_SKEW_S:
        raise PeerError(
            f"the {peer_role}'s clock is {abs(peer_time - now):.0f} s "
            f"{'ahead' if peer_time > now else 'behind'}, and at most {MAX_CLOCK_SKEW_S} s is "
            "allowed; synchronize both clocks with NTP"
        )


def verify_confirmation(cipher: RecordCipher, frame: Frame) -> bytes:
    """Return the confirmation's payload."""
    messages = cipher.decrypt_frame(frame)
    if [message.kind for message in messages] != [CONFIRM]:
        raise PeerError("expected the confirmation of the session keys")
    return messages[0].payload


class StationHandshake:
    """The station's side: send `hello` in reply to `challenge`, then call `verify_accept`."""

    def __init__(
        self,
        public: PublicParameters,
        signer: Signer,
        fingerprint: bytes,
        challenge: Challenge,
        now: float,
        versions: VersionRange = SUPPORTED_VERSIONS,
    ) -> None:
        # Checked first, because the other fields may have a different layout in another version.
        self._version = negotiate_version(
            station=versions, provider=VersionRange.from_message(challenge)
        )
        self._public, self._station = public, signer.identity
        self._provider = Identity.from_bytes(challenge.identity)
        self._provider.check_validity(self._station.federation, "provider", now)
        if self._provider.name != PROVIDER_NAME or len(challenge.nonce) != NONCE_BYTES:
            raise PeerError(
                f"malformed challenge: expected the name {PROVIDER_NAME!r} and a nonce of "
                f"{NONCE_BYTES} bytes, got {self._provider.name!r} and {len(challenge.nonce)}"
            )
        self._exchange_key = X25519PrivateKey.generate()
        capsule, self._transported_key = encapsulate_key(public, self._provider)
        self.hello = Hello(
            identity=self._station.encoded,
            time=int(now),
            exchange_key=self._exchange_key.public_key().public_bytes_raw(),
            capsule=capsule,
            versions=versions.to_protobuf(),
        )
        self._hello_transcript = _encode_hello_transcript(challenge, self.hello, fingerprint)
        self.hello.signature = signer.sign_message(self._hello_transcript)

    def verify_accept(self, accept: Accept, now: float) -> Session:
        check_clock_skew(accept.time, now, "provider")
        transcript = _encode_accept_transcript(self._hello_transcript, self.hello, accept)
        signed = SignedMessage(self._provider, transcript, accept.signature)
        if not verify_signature(self._public, signed):
            raise AuthenticationError
        secret = _compute_shared_secret(self._exchange_key, accept.exchange_key)
        return _derive_session(
            secret + self._transported_key, transcript, self._station, self._version
        )


@dataclass(frozen=True)
class UnverifiedHello:
    """A well-formed hello whose signature has not been verified yet."""

    hello: Hello
    signed: SignedMessage
    protocol_version: int


class ProviderHandshake:
    """The provider's side. The caller verifies the hello's signature before `accept_hello`."""

    def __init__(
        self, signer: Signer, recipient: Recipient, versions: VersionRange = SUPPORTED_VERSIONS
    ) -> None:
        self._signer, self._recipient, self._versions = signer, recipient, versions
        self.challenge = Challenge(
            identity=signer.identity.encoded,
            nonce=secrets.token_bytes(NONCE_BYTES),
            versions=versions.to_protobuf(),
        )

    def parse_hello(
        self, hello: Hello, certified_name: str, fingerprint: bytes, now: float
    ) -> UnverifiedHello:
        """Check everything except the signature. `certified_name` is from the TLS certificate."""
        if not hello.ListFields():
            raise PeerError("malformed hello: it is empty")
        # Checked first, because the other fields may have a different layout in another version.
        version = negotiate_version(
            station=VersionRange.from_message(hello), provider=self._versions
        )
        lengths = len(hello.exchange_key), len(hello.capsule), len(hello.signature)
        expected_lengths = EXCHANGE_KEY_BYTES, CAPSULE_BYTES, 2 * POINT_BYTES
        if lengths != expected_lengths:
            raise PeerError(
                "malformed hello: exchange_key, capsule and signature must have "
                f"{expected_lengths} bytes, got {lengths}"
            )
        identity = Identity.from_bytes(hello.identity)
        if identity.name != certified_name:
            raise PeerError(
                f"the certificate of {certified_name} came with the identity of {identity.name}"
            )
        identity.check_validity(self._signer.identity.federation, "station", now)
        check_clock_skew(hello.time, now, "station")
        transcript = _encode_hello_transcript(self.challenge, hello, fingerprint)
        return UnverifiedHello(hello, SignedMessage(identity, transcript, hello.signature), version)

    def accept_hello(self, unverified: UnverifiedHello, now: float) -> tuple[Accept, Session]:
        hello, signed = unverified.hello, unverified.signed
        transported_key = self._recipient.decapsulate_key(hello.capsule)
        exchange_key = X25519PrivateKey.generate()
        accept = Accept(time=int(now), exchange_key=exchange_key.public_key().public_bytes_raw())
        transcript = _encode_accept_transcript(signed.message, hello, accept)
        accept.signature = self._signer.sign_message(transcript)
        secret = _compute_shared_secret(exchange_key, hello.exchange_key) + transported_key
        return accept, _derive_session(
            secret, transcript, signed.identity, unverified.protocol_version
        )


def encode_renewal_transcript(
    identity: bytes, time: int, old_certificate: bytes, request: bytes
) -> bytes:
    """The bytes that a station with an expired certificate signs with its identity and TLS keys."""
    return encode_fields("renew", identity, time, old_certificate, request)


def _encode_hello_transcript(challenge: Challenge, hello: Hello, fingerprint: bytes) -> bytes:
    return encode_fields(
        "hello",
        challenge.identity,
        challenge.nonce,
        *astuple(VersionRange.from_message(challenge)),
        hello.identity,
        hello.time,
        hello.exchange_key,
        hello.capsule,
        *astuple(VersionRange.from_message(hello)),
        fingerprint,
    )


def _encode_accept_transcript(hello_transcript: bytes, hello: Hello, accept: Accept) -> bytes:
    return encode_fields(
        "accept", hello_transcript, hello.signature, accept.time, accept.exchange_key
    )


def _compute_shared_secret(private_key: X25519PrivateKey, peer_public_key: bytes) -> bytes:
    try:
        return private_key.exchange(X25519PublicKey.from_public_bytes(peer_public_key))
    except ValueError as error:
        raise AuthenticationError from error


def _derive_session(
    secret: bytes, accept_transcript: bytes, station: Identity, protocol_version: int
) -> Session:
    session_id = hashlib.sha256(accept_transcript).digest()
    keys = HKDF(SHA256(), 64, salt=session_id, info=b"v1/keys").derive(secret)
    context = encode_fields(session_id, station.federation, station.encoded)
    return Session(
        upstream=RecordCipher(keys[:32], context + encode_fields("up")),
        downstream=RecordCipher(keys[32:], context + encode_fields("down")),
        protocol_version=protocol_version,
    )

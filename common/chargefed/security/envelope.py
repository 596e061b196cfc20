"""AES-256-GCM records under one session's keys.

The nonce is a record counter, so a replayed, dropped or reordered record fails authentication.
Keys are never stored: a restart causes a new handshake, so no nonce is reused with a key.
"""

from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from chargefed.protocol.handler import Message
from chargefed.protocol.service_pb2 import Frame
from chargefed.runtime.errors import PeerError
from chargefed.security.encoding import encode_fields


class RecordCipher:
    """One direction of a session. One caller either encrypts or decrypts with it, in order."""

    def __init__(self, key: bytes, context: bytes) -> None:
        self._cipher = AESGCM(key)
        self._context = context
        self._record_count = 0

    def encrypt_messages(self, *messages: Message) -> Frame:
        frame = Frame()
        for kind, payload, round_number in messages:
            ciphertext = self._cipher.encrypt(
                self._generate_nonce(), payload, self._build_associated_data(kind, round_number)
            )
            frame.records.add(kind=kind, round=round_number, sealed=ciphertext)
        return frame

    def decrypt_frame(self, frame: Frame) -> list[Message]:
        if not frame.records:
            raise PeerError("expected an encrypted record")
        messages = []
        for record in frame.records:
            associated_data = self._build_associated_data(record.kind, record.round)
            try:
                payload = self._cipher.decrypt(
                    self._generate_nonce(), record.sealed, associated_data
                )
            except InvalidTag as error:
                raise PeerError("a record was altered, replayed or out of order") from error
            messages.append(Message(record.kind, payload, record.round))
        return messages

    def _generate_nonce(self) -> bytes:
        self._record_count += 1
        return (self._record_count - 1).to_bytes(12, "big")

    def _build_associated_data(self, kind: int, round_number: int) -> bytes:
        # Protobuf enums are signed, so a received `kind` can be negative.
        return self._context + encode_fields(kind % 2**32, round_number)


class Session(NamedTuple):
    upstream: RecordCipher  # station to provider
    downstream: RecordCipher  # provider to station
    protocol_version: int

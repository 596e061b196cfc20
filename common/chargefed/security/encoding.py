"""Unambiguous byte strings for signing and hashing."""

import hashlib

from chargefed.runtime.errors import PeerError

type Field = bytes | str | int


def encode_fields(*fields: Field) -> bytes:
    """Prefix each field with its length, so that field boundaries are unambiguous."""
    parts = []
    for field in fields:
        if isinstance(field, int):
            field = field.to_bytes(8, "big")
        elif isinstance(field, str):
            field = field.encode()
        parts += [len(field).to_bytes(4, "big"), field]
    return b"".join(parts)


def decode_fields(data: bytes, field_count: int) -> list[bytes]:
    fields, offset = [], 0
    for _ in range(field_count):
        end = offset + 4 + int.from_bytes(data[offset : offset + 4], "big")
        fields.append(data[offset + 4 : end])
        offset = end
    if offset != len(data):
        raise PeerError(f"expected {field_count} length-prefixed fields in {len(data)} bytes")
    return fields


def hash_fields(tag: str, *fields: Field) -> bytes:
    return hashlib.sha512(encode_fields(f"v1/{tag}", *fields)).digest()

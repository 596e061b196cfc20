from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KIND_UNSPECIFIED: _ClassVar[Kind]
    CONFIRM: _ClassVar[Kind]
    CERTIFICATE_REQUEST: _ClassVar[Kind]
    CERTIFICATE: _ClassVar[Kind]
    REVOCATIONS: _ClassVar[Kind]
    TASK: _ClassVar[Kind]
    UPDATE: _ClassVar[Kind]
    DECLINE: _ClassVar[Kind]
    STANDING: _ClassVar[Kind]
    MODEL: _ClassVar[Kind]
    FORECAST: _ClassVar[Kind]
    STATEMENT: _ClassVar[Kind]
    SYNC: _ClassVar[Kind]
    LEAVE: _ClassVar[Kind]
    PLAN: _ClassVar[Kind]
    PRICES: _ClassVar[Kind]
    SITE_FILES: _ClassVar[Kind]
    PLANNING_STATUS: _ClassVar[Kind]
    WEATHER: _ClassVar[Kind]
    GUARD_REPORT: _ClassVar[Kind]
    GUARD_NOTICE: _ClassVar[Kind]
    MARKET: _ClassVar[Kind]
    DECLARATION: _ClassVar[Kind]
    AGGREGATION_REQUEST: _ClassVar[Kind]
    AGGREGATION_KEY: _ClassVar[Kind]
    PARTICIPANT_LIST: _ClassVar[Kind]
    MASKED_VECTOR: _ClassVar[Kind]
    UNMASK_REQUEST: _ClassVar[Kind]
    MASK_SEED: _ClassVar[Kind]
    AGGREGATION_REFUSAL: _ClassVar[Kind]
    SPREADS: _ClassVar[Kind]
KIND_UNSPECIFIED: Kind
CONFIRM: Kind
CERTIFICATE_REQUEST: Kind
CERTIFICATE: Kind
REVOCATIONS: Kind
TASK: Kind
UPDATE: Kind
DECLINE: Kind
STANDING: Kind
MODEL: Kind
FORECAST: Kind
STATEMENT: Kind
SYNC: Kind
LEAVE: Kind
PLAN: Kind
PRICES: Kind
SITE_FILES: Kind
PLANNING_STATUS: Kind
WEATHER: Kind
GUARD_REPORT: Kind
GUARD_NOTICE: Kind
MARKET: Kind
DECLARATION: Kind
AGGREGATION_REQUEST: Kind
AGGREGATION_KEY: Kind
PARTICIPANT_LIST: Kind
MASKED_VECTOR: Kind
UNMASK_REQUEST: Kind
MASK_SEED: Kind
AGGREGATION_REFUSAL: Kind
SPREADS: Kind

class Frame(_message.Message):
    __slots__ = ("challenge", "hello", "accept", "records")
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    challenge: Challenge
    hello: Hello
    accept: Accept
    records: _containers.RepeatedCompositeFieldContainer[Record]
    def __init__(self, challenge: _Optional[_Union[Challenge, _Mapping]] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., accept: _Optional[_Union[Accept, _Mapping]] = ..., records: _Optional[_Iterable[_Union[Record, _Mapping]]] = ...) -> None: ...

class VersionRange(_message.Message):
    __slots__ = ("minimum", "maximum")
    MINIMUM_FIELD_NUMBER: _ClassVar[int]
    MAXIMUM_FIELD_NUMBER: _ClassVar[int]
    minimum: int
    maximum: int
    def __init__(self, minimum: _Optional[int] = ..., maximum: _Optional[int] = ...) -> None: ...

class Challenge(_message.Message):
    __slots__ = ("identity", "nonce", "versions")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    identity: bytes
    nonce: bytes
    versions: VersionRange
    def __init__(self, identity: _Optional[bytes] = ..., nonce: _Optional[bytes] = ..., versions: _Optional[_Union[VersionRange, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("identity", "time", "exchange_key", "capsule", "signature", "versions")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_KEY_FIELD_NUMBER: _ClassVar[int]
    CAPSULE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    identity: bytes
    time: int
    exchange_key: bytes
    capsule: bytes
    signature: bytes
    versions: VersionRange
    def __init__(self, identity: _Optional[bytes] = ..., time: _Optional[int] = ..., exchange_key: _Optional[bytes] = ..., capsule: _Optional[bytes] = ..., signature: _Optional[bytes] = ..., versions: _Optional[_Union[VersionRange, _Mapping]] = ...) -> None: ...

class Accept(_message.Message):
    __slots__ = ("time", "exchange_key", "signature")
    TIME_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_KEY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    time: int
    exchange_key: bytes
    signature: bytes
    def __init__(self, time: _Optional[int] = ..., exchange_key: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ("kind", "round", "sealed")
    KIND_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SEALED_FIELD_NUMBER: _ClassVar[int]
    kind: Kind
    round: int
    sealed: bytes
    def __init__(self, kind: _Optional[_Union[Kind, str]] = ..., round: _Optional[int] = ..., sealed: _Optional[bytes] = ...) -> None: ...

class Revocations(_message.Message):
    __slots__ = ("entries", "provider_identity", "signature")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    PROVIDER_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    entries: bytes
    provider_identity: bytes
    signature: bytes
    def __init__(self, entries: _Optional[bytes] = ..., provider_identity: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Evidence(_message.Message):
    __slots__ = ("instance_id", "revocations", "statement")
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    REVOCATIONS_FIELD_NUMBER: _ClassVar[int]
    STATEMENT_FIELD_NUMBER: _ClassVar[int]
    instance_id: bytes
    revocations: Revocations
    statement: bytes
    def __init__(self, instance_id: _Optional[bytes] = ..., revocations: _Optional[_Union[Revocations, _Mapping]] = ..., statement: _Optional[bytes] = ...) -> None: ...

class CertificateRequest(_message.Message):
    __slots__ = ("pem",)
    PEM_FIELD_NUMBER: _ClassVar[int]
    pem: bytes
    def __init__(self, pem: _Optional[bytes] = ...) -> None: ...

class Certificate(_message.Message):
    __slots__ = ("pem",)
    PEM_FIELD_NUMBER: _ClassVar[int]
    pem: bytes
    def __init__(self, pem: _Optional[bytes] = ...) -> None: ...

class EnrolRequest(_message.Message):
    __slots__ = ("auth", "request_pem")
    AUTH_FIELD_NUMBER: _ClassVar[int]
    REQUEST_PEM_FIELD_NUMBER: _ClassVar[int]
    auth: bytes
    request_pem: bytes
    def __init__(self, auth: _Optional[bytes] = ..., request_pem: _Optional[bytes] = ...) -> None: ...

class EnrolReply(_message.Message):
    __slots__ = ("certificate_pem", "sealed_key")
    CERTIFICATE_PEM_FIELD_NUMBER: _ClassVar[int]
    SEALED_KEY_FIELD_NUMBER: _ClassVar[int]
    certificate_pem: bytes
    sealed_key: bytes
    def __init__(self, certificate_pem: _Optional[bytes] = ..., sealed_key: _Optional[bytes] = ...) -> None: ...

class RenewRequest(_message.Message):
    __slots__ = ("identity", "time", "old_certificate_pem", "request_pem", "identity_signature", "tls_signature")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    OLD_CERTIFICATE_PEM_FIELD_NUMBER: _ClassVar[int]
    REQUEST_PEM_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    TLS_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    identity: bytes
    time: int
    old_certificate_pem: bytes
    request_pem: bytes
    identity_signature: bytes
    tls_signature: bytes
    def __init__(self, identity: _Optional[bytes] = ..., time: _Optional[int] = ..., old_certificate_pem: _Optional[bytes] = ..., request_pem: _Optional[bytes] = ..., identity_signature: _Optional[bytes] = ..., tls_signature: _Optional[bytes] = ...) -> None: ...

from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Task(_message.Message):
    __slots__ = ("campaign", "weights", "steps", "batch_size", "batches", "learning_rate")
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    campaign: int
    weights: bytes
    steps: int
    batch_size: int
    batches: int
    learning_rate: float
    def __init__(self, campaign: _Optional[int] = ..., weights: _Optional[bytes] = ..., steps: _Optional[int] = ..., batch_size: _Optional[int] = ..., batches: _Optional[int] = ..., learning_rate: _Optional[float] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("codes", "scales", "examples", "held_out_loss", "private")
    CODES_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    HELD_OUT_LOSS_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_FIELD_NUMBER: _ClassVar[int]
    codes: bytes
    scales: bytes
    examples: int
    held_out_loss: float
    private: bool
    def __init__(self, codes: _Optional[bytes] = ..., scales: _Optional[bytes] = ..., examples: _Optional[int] = ..., held_out_loss: _Optional[float] = ..., private: _Optional[bool] = ...) -> None: ...

class Decline(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Standing(_message.Message):
    __slots__ = ("trust", "dequeued", "reason")
    TRUST_FIELD_NUMBER: _ClassVar[int]
    DEQUEUED_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    trust: float
    dequeued: bool
    reason: str
    def __init__(self, trust: _Optional[float] = ..., dequeued: _Optional[bool] = ..., reason: _Optional[str] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("version", "weights")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    version: int
    weights: bytes
    def __init__(self, version: _Optional[int] = ..., weights: _Optional[bytes] = ...) -> None: ...

class Forecast(_message.Message):
    __slots__ = ("day", "timezone", "resolution_minutes", "mean", "quantiles", "issued_at", "data_until", "model_version", "status")
    DAY_FIELD_NUMBER: _ClassVar[int]
    TIMEZONE_FIELD_NUMBER: _ClassVar[int]
    RESOLUTION_MINUTES_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    QUANTILES_FIELD_NUMBER: _ClassVar[int]
    ISSUED_AT_FIELD_NUMBER: _ClassVar[int]
    DATA_UNTIL_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    day: str
    timezone: str
    resolution_minutes: int
    mean: bytes
    quantiles: bytes
    issued_at: int
    data_until: int
    model_version: int
    status: str
    def __init__(self, day: _Optional[str] = ..., timezone: _Optional[str] = ..., resolution_minutes: _Optional[int] = ..., mean: _Optional[bytes] = ..., quantiles: _Optional[bytes] = ..., issued_at: _Optional[int] = ..., data_until: _Optional[int] = ..., model_version: _Optional[int] = ..., status: _Optional[str] = ...) -> None: ...

class Statement(_message.Message):
    __slots__ = ("text", "provider_identity", "signature")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    PROVIDER_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    text: str
    provider_identity: bytes
    signature: bytes
    def __init__(self, text: _Optional[str] = ..., provider_identity: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

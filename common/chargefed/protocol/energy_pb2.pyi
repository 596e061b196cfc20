from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Plan(_message.Message):
    __slots__ = ("timezone", "start", "step_s", "schedule", "summary", "chargers", "site", "notes", "price_estimated_from", "outdated_reason", "relayed_site_digest")
    class ScheduleEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: PlanColumn
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[PlanColumn, _Mapping]] = ...) -> None: ...
    class SummaryEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    TIMEZONE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STEP_S_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    CHARGERS_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    PRICE_ESTIMATED_FROM_FIELD_NUMBER: _ClassVar[int]
    OUTDATED_REASON_FIELD_NUMBER: _ClassVar[int]
    RELAYED_SITE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    timezone: str
    start: int
    step_s: int
    schedule: _containers.MessageMap[str, PlanColumn]
    summary: _containers.ScalarMap[str, float]
    chargers: _containers.RepeatedCompositeFieldContainer[ChargerLimits]
    site: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    price_estimated_from: int
    outdated_reason: str
    relayed_site_digest: bytes
    def __init__(self, timezone: _Optional[str] = ..., start: _Optional[int] = ..., step_s: _Optional[int] = ..., schedule: _Optional[_Mapping[str, PlanColumn]] = ..., summary: _Optional[_Mapping[str, float]] = ..., chargers: _Optional[_Iterable[_Union[ChargerLimits, _Mapping]]] = ..., site: _Optional[str] = ..., notes: _Optional[_Iterable[str]] = ..., price_estimated_from: _Optional[int] = ..., outdated_reason: _Optional[str] = ..., relayed_site_digest: _Optional[bytes] = ...) -> None: ...

class PlanSet(_message.Message):
    __slots__ = ("plans",)
    PLANS_FIELD_NUMBER: _ClassVar[int]
    plans: _containers.RepeatedCompositeFieldContainer[Plan]
    def __init__(self, plans: _Optional[_Iterable[_Union[Plan, _Mapping]]] = ...) -> None: ...

class PlanColumn(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, values: _Optional[_Iterable[float]] = ...) -> None: ...

class ChargerLimits(_message.Message):
    __slots__ = ("charger", "unit", "phases", "seconds", "limits", "fallback_limits", "fallback_seconds", "fallback_cycle_s", "purpose", "stack_levels", "base_id")
    CHARGER_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    PHASES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_LIMITS_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_CYCLE_S_FIELD_NUMBER: _ClassVar[int]
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    STACK_LEVELS_FIELD_NUMBER: _ClassVar[int]
    BASE_ID_FIELD_NUMBER: _ClassVar[int]
    charger: str
    unit: str
    phases: int
    seconds: _containers.RepeatedScalarFieldContainer[int]
    limits: _containers.RepeatedScalarFieldContainer[float]
    fallback_limits: _containers.RepeatedScalarFieldContainer[float]
    fallback_seconds: _containers.RepeatedScalarFieldContainer[int]
    fallback_cycle_s: int
    purpose: str
    stack_levels: _containers.RepeatedScalarFieldContainer[int]
    base_id: int
    def __init__(self, charger: _Optional[str] = ..., unit: _Optional[str] = ..., phases: _Optional[int] = ..., seconds: _Optional[_Iterable[int]] = ..., limits: _Optional[_Iterable[float]] = ..., fallback_limits: _Optional[_Iterable[float]] = ..., fallback_seconds: _Optional[_Iterable[int]] = ..., fallback_cycle_s: _Optional[int] = ..., purpose: _Optional[str] = ..., stack_levels: _Optional[_Iterable[int]] = ..., base_id: _Optional[int] = ...) -> None: ...

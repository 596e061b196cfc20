"""The JSON messages of secure aggregation. A reply repeats the `request_id` of its request."""

from typing import Annotated, Literal

from pydantic import Field

from chargefed.protocol import service_pb2 as pb
from chargefed.protocol.market_messages import MAX_GROUP_SIZE, DeliveryDay, JsonMessage, WeeklyKwh
from chargefed.runtime.documents import StrictModel

MAX_VECTOR_BYTES = 8192

Bytes32 = Annotated[bytes, Field(min_length=32, max_length=32)]
RequestId = Annotated[int, Field(ge=0, lt=2**53)]

type RefusalReason = Literal[
    "not-aggregating",
    "no-forecast",
    "wrong-day",
    "already-unmasked",
    "list-too-short",
    "invalid-list",
    "unknown-list",
]


class Advertisement(StrictModel):
    """One member's entry in a participant list. `signature` covers the day and the other fields."""

    identity: bytes = Field(max_length=256)
    public_key: Bytes32  # X25519, used for one list
    weekly_kwh: WeeklyKwh
    prices_digest: bytes = Field(max_length=64)
    signature: bytes = Field(max_length=96)


class AggregationRequest(JsonMessage):
    kind = pb.AGGREGATION_REQUEST

    request_id: RequestId
    day: DeliveryDay


class AggregationKey(JsonMessage):
    kind = pb.AGGREGATION_KEY

    request_id: RequestId
    advertisement: Advertisement


class ParticipantList(JsonMessage):
    kind = pb.PARTICIPANT_LIST

    request_id: RequestId
    day: DeliveryDay
    entries: tuple[Advertisement, ...] = Field(max_length=MAX_GROUP_SIZE)


class MaskedVector(JsonMessage):
    kind = pb.MASKED_VECTOR

    request_id: RequestId
    values: bytes = Field(max_length=MAX_VECTOR_BYTES)  # little-endian uint64


class UnmaskRequest(JsonMessage):
    kind = pb.UNMASK_REQUEST

    day: DeliveryDay
    list_digest: Bytes32


class MaskSeed(JsonMessage):
    kind = pb.MASK_SEED

    list_digest: Bytes32
    seed: Bytes32 = Field(repr=False)


class AggregationRefusal(JsonMessage):
    """`request_id` is None if the request was an UnmaskRequest."""

    kind = pb.AGGREGATION_REFUSAL

    request_id: RequestId | None = None
    reason: RefusalReason

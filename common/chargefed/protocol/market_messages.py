"""The JSON messages that describe the market to a station, and a station to the market."""

from datetime import date, time
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from chargefed.protocol.handler import Message
from chargefed.protocol.service_pb2 import DECLARATION, MARKET, Kind
from chargefed.runtime.documents import StrictModel
from chargefed.runtime.errors import InputError, PeerError, format_validation_error
from chargefed.runtime.local_time import find_zone
from chargefed.runtime.market_calendar import MarketCalendar

MIN_LIST_SIZE = 2
MAX_GROUP_SIZE = 16
MAX_SITE_COUNT = 100_000
MAX_WEEKLY_KWH = 1e10
MAX_DAY_INTERVALS = 104  # 26 hours at 15 minutes
MAX_LEAD_MINUTES = 1440

type SharingMode = Literal["aggregate", "individual", "none"]
type DataStatus = Literal["ok", "stale", "no-history", "no-forecast"]


def _validate_timezone(name: str) -> str:
    try:
        return find_zone(name).key
    except InputError:
        raise ValueError("unknown time zone") from None


Timezone = Annotated[str, Field(max_length=64), AfterValidator(_validate_timezone)]
DeliveryDay = Annotated[date, Field(ge=date(2000, 1, 1), le=date(2200, 1, 1))]
WeeklyKwh = Annotated[float, Field(ge=0, le=MAX_WEEKLY_KWH)]


class JsonMessage(StrictModel):
    """The payload of the records of one `kind`."""

    kind: ClassVar[Kind]

    def to_message(self) -> Message:
        return Message(self.kind, self.model_dump_json(exclude_none=True).encode())

    @classmethod
    def from_payload(cls, payload: bytes) -> Self:
        try:
            return cls.model_validate_json(payload)
        except ValidationError as error:
            problems = format_validation_error(error)[:200]
            raise PeerError(f"malformed {Kind.Name(cls.kind)} record: {problems}") from error


class MarketInfo(JsonMessage):
    """The federation's one market. The provider sends it at the start of each session."""

    kind = MARKET

    timezone: Timezone
    resolution_minutes: Literal[15, 30, 60]
    gate: time
    collect_lead_minutes: int = Field(ge=0, le=MAX_LEAD_MINUTES)
    freeze_lead_minutes: int = Field(ge=0, le=MAX_LEAD_MINUTES)
    shortage_per_mwh: float = Field(ge=0, le=1e6)
    surplus_per_mwh: float = Field(ge=0, le=1e6)

    @property
    def calendar(self) -> MarketCalendar:
        return MarketCalendar(
            self.timezone,
            self.resolution_minutes,
            self.gate,
            self.collect_lead_minutes,
            self.freeze_lead_minutes,
        )


class PlannedShift(StrictModel):
    """A station's planned import minus its mean demand, per interval of the market's `day`."""

    day: DeliveryDay
    kwh: tuple[Annotated[float, Field(ge=-1e7, le=1e7)], ...] = Field(max_length=MAX_DAY_INTERVALS)


class Declaration(JsonMessage):
    """A station's size and state. It is sent in each session, and again when it changes."""

    kind = DECLARATION

    mode: SharingMode
    timezone: Timezone
    site_count: int = Field(default=0, ge=0, le=MAX_SITE_COUNT)
    weekly_kwh: WeeklyKwh = 0  # to two significant digits
    status: DataStatus = "no-forecast"
    min_list_size: int = Field(default=MIN_LIST_SIZE, ge=MIN_LIST_SIZE, le=MAX_GROUP_SIZE)
    planned_shift: PlannedShift | None = None

    @model_validator(mode="after")
    def _validate_planned_shift(self) -> Self:
        if self.planned_shift and self.mode != "individual":
            raise ValueError(f"planned_shift requires mode individual, got {self.mode}")
        return self


def round_weekly_kwh(kwh: float) -> float:
    """Round `kwh` to the two significant digits that a station declares."""
    return min(float(f"{max(kwh, 0):.2g}"), MAX_WEEKLY_KWH)

"""The fields of an OCPI 2.2.1 CDR that a station uses. Others, such as the token, are dropped."""

from datetime import UTC, datetime
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, WrapValidator
from pydantic import ValidatorFunctionWrapHandler as Handler

MIN_YEAR, MAX_YEAR = 2005, 2099
MAX_SESSION_S = 60 * 86400


def _validate_time(time: datetime) -> datetime:
    if not MIN_YEAR <= time.year <= MAX_YEAR:
        raise ValueError(f"the year must be between {MIN_YEAR} and {MAX_YEAR}")
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _replace_invalid_value(value: object, validate: Handler) -> Any:
    """OCPI sends an unknown time as 1970-1-1T00:00:00Z."""
    try:
        return validate(value)
    except ValidationError:
        return None


type _Time = Annotated[datetime, AfterValidator(_validate_time)]
type _Optional[Value] = Annotated[Value | None, WrapValidator(_replace_invalid_value)]


class _OcpiModel(BaseModel):
    model_config = ConfigDict(
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        str_max_length=255,
    )


class CdrLocation(_OcpiModel):
    id: str = Field(min_length=1)
    name: str | None = None
    evse_uid: str | None = None
    connector_id: str | None = None


class Cdr(_OcpiModel):
    country_code: str
    party_id: str
    id: str = Field(min_length=1)
    start_date_time: _Time
    end_date_time: _Optional[_Time] = None
    cdr_location: CdrLocation
    total_energy: float  # kWh
    total_time: _Optional[float] = None  # hours
    total_parking_time: _Optional[float] = None
    credit: bool | None = None
    credit_reference_id: str | None = None
    last_updated: _Time

    @classmethod
    def parse_or_none(cls, value: object) -> Self | None:
        try:
            return cls.model_validate(value)
        except ValidationError:
            return None

    @property
    def is_reservation(self) -> bool:
        return self.cdr_location.connector_id == "#NA" and not self.total_energy

    def qualify_id(self, cdr_id: str) -> str:
        """Ids are case-insensitive, and unique per party. The file reader forms the same key."""
        return f"{self.country_code}*{self.party_id}*{cdr_id}".upper()

    def to_row(self) -> dict[str, Any]:
        """Return the record columns of the demand reader, with `is_credit` and `updated_at`."""
        location, start = self.cdr_location, self.start_date_time.timestamp()
        total_s = 3600 * (self.total_time or 0)
        duration_s = self.end_date_time.timestamp() - start if self.end_date_time else total_s
        charging_s = total_s - 3600 * (self.total_parking_time or 0)
        has_charging_time = self.total_parking_time is not None and 0 < charging_s <= MAX_SESSION_S
        return {
            "site": location.name or location.id,
            "charger": location.evse_uid,
            "connector": location.connector_id,
            "id": self.qualify_id(self.id),
            "credit_for": self.credit_reference_id and self.qualify_id(self.credit_reference_id),
            "start": start,
            "end": start + duration_s if 0 < duration_s <= MAX_SESSION_S else None,
            "charging_s": charging_s if has_charging_time else None,
            "kwh": self.total_energy,
            "is_credit": bool(self.credit),
            "updated_at": self.last_updated.timestamp(),
        }

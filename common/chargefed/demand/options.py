"""Options that resolve ambiguities in export files."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json

from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import RESOLUTIONS_MINUTES, find_zone

Role = Literal[
    "site", "start", "end", "duration", "kwh", "wh", "kw", "start_time", "end_time", "zone",
    "charging_time", "charge_end", "idle_time", "meter_start", "meter_stop", "register",
    "charger", "connector", "id", "energy", "charge_start",
]  # fmt: skip
Kind = Literal["sessions", "intervals", "register"]


class ReadOptions(BaseModel):
    """Stations store these options by key, so a renamed field needs its old name as an alias."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    columns: dict[Role, str] = {}  # role -> header; an empty header disables the role
    kind: Kind | None = None
    unit: Literal["kwh", "wh", "mwh", "kw", "w", "mw"] | None = None
    duration_unit: Literal["h", "min", "s", "ms"] | None = None
    date_order: Literal["day-first", "month-first", "year-first"] | None = None
    swapped_dates: bool | None = None
    data_timezone: str | None = None
    site_per_file: bool = False
    max_session_kwh: float | None = Field(default=None, gt=0)
    stamps: Literal["start", "end"] | None = None  # which bound of an interval its timestamp marks
    select: dict[str, str] = {}  # header -> the cell that a row must have

    def to_cache_key(self) -> str:
        """Return the JSON that is hashed into the file names of a station's demand cache.

        A different key orphans the cached rows of deleted exports. The keys of format version 1
        are therefore always present in this order, and any other field only if it is not default.
        """
        version_1_fields = {
            "columns": self.columns,
            "kind": self.kind,
            "unit": self.unit,
            "duration_unit": self.duration_unit,
            "date_order": self.date_order,
            "swapped_dates": self.swapped_dates,
            "data_timezone": self.data_timezone,
            "site_per_file": self.site_per_file,
            "max_session_kwh": self.max_session_kwh,
        }
        non_default_fields = self.model_dump(by_alias=True, exclude_defaults=True)
        return to_json(version_1_fields | non_default_fields).decode()


def validate_read_settings(timezone: str, resolution_minutes: int, options: ReadOptions) -> None:
    find_zone(timezone)
    find_zone(options.data_timezone or timezone)
    if resolution_minutes not in RESOLUTIONS_MINUTES:
        raise InputError(f"the resolution must be 15, 30 or 60 minutes, not {resolution_minutes}")

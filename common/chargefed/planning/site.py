"""The site file's schema: grid limits, battery, chargers and demand charge."""

import math
from datetime import datetime, time
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator, model_validator

from chargefed.planning.plan import MAX_CHARGERS
from chargefed.planning.profile_settings import ProfileSettings, Unit
from chargefed.runtime.documents import StrictModel
from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import find_zone

MAX_KW = 1e6
MIN_AC_AMPERES = 6
MIN_VEHICLE_KW = MIN_AC_AMPERES * 3 * 230 / 1000
MIN_SHARE_AMPERES = 1  # of a charger with `min_kw = 0`
DEFAULT_PROFILE_SETTINGS = ProfileSettings()
MINUTES_PER_DAY = 1440

type Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
WEEKDAYS: tuple[Weekday, ...] = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
type Power = Annotated[float, Field(ge=0, le=MAX_KW)]
type Periods = Annotated[int, Field(ge=1, le=1024)]


class Battery(StrictModel):
    capacity_kwh: float = Field(ge=0, le=MAX_KW)
    power_kw: Power
    round_trip_efficiency: float = Field(default=0.9, ge=0.1, le=1)
    initial_kwh: float = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _validate_initial_charge(self) -> Self:
        if self.initial_kwh > self.capacity_kwh:
            raise ValueError(
                f"initial_kwh {self.initial_kwh:g} is more than capacity_kwh {self.capacity_kwh:g}"
            )
        return self

    @property
    def one_way_efficiency(self) -> float:
        return float(self.round_trip_efficiency**0.5)

    def compute_charge_gain(self, flow_kwh: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the change in stored energy for `flow_kwh`, which is positive while charging."""
        efficiency = self.one_way_efficiency
        return np.where(flow_kwh > 0, flow_kwh * efficiency, flow_kwh / efficiency)


class LimitWindow(StrictModel):
    """A lower grid limit, between two clock times on `days`, or once between two datetimes."""

    start: time | datetime
    end: time | datetime
    grid_limit_kw: Power
    days: tuple[Weekday, ...] = Field(default=WEEKDAYS, min_length=1)

    @field_validator("start", "end", mode="before")
    @classmethod
    def _normalize_clock_time(cls, value: Any) -> Any:
        if isinstance(value, int | float):
            raise ValueError('write a clock time such as "17:00"')
        if isinstance(value, str) and len(value) <= len("24:00"):
            return "00:00" if value == "24:00" else value.zfill(len("07:00"))
        return value

    @field_validator("days", mode="before")
    @classmethod
    def _normalize_weekdays(cls, days: Any) -> Any:
        return [str(day).lower()[:3] for day in days] if isinstance(days, list) else days

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if isinstance(self.start, time) != isinstance(self.end, time):
            raise ValueError("start and end must both be clock times, or both have dates")
        if isinstance(self.start, time) and (self.start.tzinfo or self.end.tzinfo):
            raise ValueError("start and end are in the site's time zone; remove the UTC offset")
        if isinstance(self.start, datetime) and self.days != WEEKDAYS:
            raise ValueError("days cannot be set when start and end have dates")
        return self

    @property
    def is_dated(self) -> bool:
        return isinstance(self.start, datetime)

    def get_span(self, zone: str) -> tuple[float, float] | None:
        """Return the start and end timestamps, or None if the window recurs."""
        if isinstance(self.start, time) or isinstance(self.end, time):
            return None
        start, end = (
            moment.replace(tzinfo=moment.tzinfo or find_zone(zone)).timestamp()
            for moment in (self.start, self.end)
        )
        return start, end

    def find_overlaps(
        self, local_starts: list[datetime], step_s: int, zone: str
    ) -> NDArray[np.bool_]:
        """Return a mask of the intervals that overlap the window by any amount."""
        if span := self.get_span(zone):
            starts = np.array([timestamp.timestamp() for timestamp in local_starts])
            return (starts < span[1]) & (starts + step_s > span[0])
        minutes_per_week = 7 * MINUTES_PER_DAY
        minute = np.array(
            [
                moment.weekday() * MINUTES_PER_DAY + _get_minute_of_day(moment)
                for moment in local_starts
            ]
        )
        day_offsets = np.array([WEEKDAYS.index(day) for day in self.days]) * MINUTES_PER_DAY
        length = (
            _get_minute_of_day(self.end) - _get_minute_of_day(self.start)
        ) % MINUTES_PER_DAY or MINUTES_PER_DAY
        elapsed = (
            minute[:, None] - day_offsets - _get_minute_of_day(self.start)
        ) % minutes_per_week
        return np.any((elapsed < length) | (elapsed > minutes_per_week - step_s / 60), axis=1)


def _get_minute_of_day(moment: time | datetime) -> int:
    return moment.hour * 60 + moment.minute


class Charger(StrictModel):
    id: str = Field(min_length=1, max_length=48)
    max_kw: float = Field(gt=0, le=MAX_KW)
    min_kw: Power | None = None
    unit: Unit | None = None
    phases: Literal[1, 2, 3] = 3
    volts: float = Field(default=230, ge=100, le=1000)
    max_periods: Periods | None = None
    connectors: int | None = Field(default=None, ge=1, le=100)
    profiles: ProfileSettings | None = None

    @model_validator(mode="after")
    def _validate_power_range(self) -> Self:
        if self.min_kw is not None and self.min_kw > self.max_kw:
            raise ValueError(f"min_kw {self.min_kw:g} is more than max_kw {self.max_kw:g}")
        return self

    def apply_settings(self, site_settings: ProfileSettings) -> Self:
        """Return a copy whose `profiles` include the settings that it inherits from its site."""
        settings = site_settings.override(self.profiles)
        if self.unit:
            settings = settings.model_copy(update={"unit": self.unit})
        return self.model_copy(update={"profiles": settings})

    @property
    def settings(self) -> ProfileSettings:
        return self.profiles or DEFAULT_PROFILE_SETTINGS

    @property
    def limit_multiplier(self) -> int:
        """A TxDefaultProfile on connector 0 applies to each connector separately."""
        return (self.connectors or 1) if self.settings.purpose == "TxDefaultProfile" else 1

    @property
    def profile_units_per_kw(self) -> float:
        """The `limit` of a profile that allows the whole charger 1 kW."""
        watts_per_unit = 1 if self.settings.unit == "W" else self.volts * self.phases
        return 1000 / watts_per_unit / self.limit_multiplier

    @property
    def usable_kw(self) -> float:
        limit = self.settings.operator_limit
        return min(self.max_kw, limit.kw) if limit else self.max_kw

    @property
    def min_share_kw(self) -> float:
        """The lowest share with which a vehicle charges, rounded up to a profile's resolution."""
        kw_per_ampere = self.phases * self.volts / 1000
        kw = MIN_AC_AMPERES * kw_per_ampere if self.min_kw is None else self.min_kw
        kw = max(kw, MIN_SHARE_AMPERES * kw_per_ampere) * self.limit_multiplier
        steps_per_kw = 2 * self.profile_units_per_kw
        return min(self.usable_kw, math.ceil(kw * steps_per_kw - 1e-6) / steps_per_kw)


class Site(StrictModel):
    timezone: str
    grid_limit_kw: float = Field(gt=0, le=MAX_KW)
    name: str | None = None
    limit_quantile: float = Field(default=0.9, ge=0.5, le=0.999)
    demand_charge_per_kw: float = Field(default=0, ge=0, le=1e5)
    month_peak_kw: Power = 0
    flexible_share: float = Field(default=0, ge=0, le=1)
    max_delay_hours: float = Field(default=4, ge=0, le=168)
    max_periods: Periods = 24
    load_manager: bool = False
    profiles: ProfileSettings = DEFAULT_PROFILE_SETTINGS
    battery: Battery = Battery(capacity_kwh=0, power_kw=0)
    limits: tuple[LimitWindow, ...] = Field(default=(), max_length=1000)
    chargers: tuple[Charger, ...] = Field(default=(), max_length=MAX_CHARGERS)

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        try:
            find_zone(name)
        except InputError as error:
            raise ValueError(str(error)) from error
        return name

    @model_validator(mode="after")
    def _validate_chargers_and_limits(self) -> Self:
        if len({charger.id.casefold() for charger in self.chargers}) < len(self.chargers):
            raise ValueError("two chargers have the same id")
        for charger in self.configured_chargers:
            if charger.settings.purpose == "TxDefaultProfile" and charger.connectors is None:
                raise ValueError(
                    f"charger {charger.id!r} needs `connectors`, because a TxDefaultProfile "
                    "applies to each connector separately"
                )
        for window in self.limits:
            if window.grid_limit_kw > self.grid_limit_kw:
                raise ValueError(
                    f"[[limits]] can only lower grid_limit_kw, but {window.grid_limit_kw:g} is "
                    f"above the site's {self.grid_limit_kw:g}"
                )
            if (span := window.get_span(self.timezone)) and span[1] <= span[0]:
                raise ValueError(f"[[limits]] end {window.end} is not after start {window.start}")
        return self

    @property
    def configured_chargers(self) -> tuple[Charger, ...]:
        return tuple(charger.apply_settings(self.profiles) for charger in self.chargers)

    @property
    def chargers_kw(self) -> float:
        """Without listed chargers, an operator's limit is on the site's only device."""
        if self.chargers:
            return sum(charger.usable_kw for charger in self.configured_chargers)
        return limit.kw if (limit := self.profiles.operator_limit) else np.inf

    @property
    def standing_limits_kw(self) -> list[float]:
        """The grid limit, and those of the windows that recur."""
        return [self.grid_limit_kw, *(w.grid_limit_kw for w in self.limits if not w.is_dated)]

    def count_delay_intervals(self, step_s: int) -> int:
        return int(self.max_delay_hours * 3600 / step_s + 1e-9)

    def compute_grid_limits_kw(self, starts: NDArray[np.int64], step_s: int) -> NDArray[np.float64]:
        limits = np.full(len(starts), self.grid_limit_kw, dtype=float)
        if self.limits:
            zone = find_zone(self.timezone)
            local_starts = [datetime.fromtimestamp(start, zone) for start in starts.tolist()]
            for window in self.limits:
                overlaps = window.find_overlaps(local_starts, step_s, self.timezone)
                limits[overlaps] = np.minimum(limits[overlaps], window.grid_limit_kw)
        return limits

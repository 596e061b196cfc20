"""A site's energy plan: its schedule, cost summary and charger limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from chargefed.planning.profile_settings import Purpose, Unit
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.local_time import get_local_day

MAX_CHARGERS = 1000
DAY_S = 86400
FALLBACK_START = 1_577_836_800  # 2020-01-01 in UTC, so that a fallback is always valid

type Column = NDArray[np.float64]
type Periods = tuple[tuple[int, float], ...]  # (offset in seconds, limit in the charger's unit)


@dataclass(frozen=True)
class Schedule:
    """One value per interval. Power is the interval's mean; stored energy is at its end."""

    price_per_mwh: Column
    demand_kw: Column
    charging_kw: Column
    battery_kw: Column  # positive while it charges
    grid_kw: Column
    grid_limit_kw: Column
    grid_cap_kw: Column
    safe_limit_kw: Column
    charger_limit_kw: Column
    battery_kwh: Column
    reserve_kwh: Column
    waiting_kwh: Column
    shortfall_kwh: Column

    def to_dict(self) -> dict[str, Column]:
        """The keys are the columns of plan.csv, in order, and the keys in a PLAN message."""
        return {
            "price_per_mwh": self.price_per_mwh,
            "demand_kw": self.demand_kw,
            "charging_kw": self.charging_kw,
            "battery_kw": self.battery_kw,
            "grid_kw": self.grid_kw,
            "grid_limit_kw": self.grid_limit_kw,
            "grid_cap_kw": self.grid_cap_kw,
            "safe_limit_kw": self.safe_limit_kw,
            "charger_limit_kw": self.charger_limit_kw,
            "battery_kwh": self.battery_kwh,
            "reserve_kwh": self.reserve_kwh,
            "waiting_kwh": self.waiting_kwh,
            "shortfall_kwh": self.shortfall_kwh,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Column]) -> Self:
        """Raise KeyError if a key of `to_dict` is missing."""
        return cls(
            price_per_mwh=values["price_per_mwh"],
            demand_kw=values["demand_kw"],
            charging_kw=values["charging_kw"],
            battery_kw=values["battery_kw"],
            grid_kw=values["grid_kw"],
            grid_limit_kw=values["grid_limit_kw"],
            grid_cap_kw=values["grid_cap_kw"],
            safe_limit_kw=values["safe_limit_kw"],
            charger_limit_kw=values["charger_limit_kw"],
            battery_kwh=values["battery_kwh"],
            reserve_kwh=values["reserve_kwh"],
            waiting_kwh=values["waiting_kwh"],
            shortfall_kwh=values["shortfall_kwh"],
        )


@dataclass(frozen=True)
class Summary:
    """The plan's totals if demand equals the forecast's mean."""

    cost: float
    unmanaged_cost: float
    peak_kw: float
    unmanaged_peak_kw: float
    demand_kwh: float
    shortfall_kwh: float
    at_risk_kwh: float  # energy above the grid limit if demand is at `Site.limit_quantile`
    profile_cut_kwh: float = 0  # planned charging that the chargers' profiles do not allow
    imbalance_cost: float = 0  # the penalty for leaving the submitted schedule; not in `cost`

    def to_dict(self) -> dict[str, float]:
        """The keys are those of summary.json and of a PLAN message."""
        return {
            "cost": self.cost,
            "unmanaged_cost": self.unmanaged_cost,
            "peak_kw": self.peak_kw,
            "unmanaged_peak_kw": self.unmanaged_peak_kw,
            "demand_kwh": self.demand_kwh,
            "shortfall_kwh": self.shortfall_kwh,
            "at_risk_kwh": self.at_risk_kwh,
            "profile_cut_kwh": self.profile_cut_kwh,
            "imbalance_cost": self.imbalance_cost,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, float]) -> Self:
        """Raise KeyError if a key of `to_dict` is missing."""
        return cls(
            cost=values["cost"],
            unmanaged_cost=values["unmanaged_cost"],
            peak_kw=values["peak_kw"],
            unmanaged_peak_kw=values["unmanaged_peak_kw"],
            demand_kwh=values["demand_kwh"],
            shortfall_kwh=values["shortfall_kwh"],
            at_risk_kwh=values["at_risk_kwh"],
            profile_cut_kwh=values["profile_cut_kwh"],
            imbalance_cost=values["imbalance_cost"],
        )


@dataclass(frozen=True)
class ChargerLimits:
    charger_id: str
    unit: Unit
    phases: int
    periods: Periods  # from `Plan.start`
    fallback: Periods  # from `FALLBACK_START`, while no plan is valid; empty if none is needed
    fallback_cycle_s: int  # a day or a week
    purpose: Purpose
    stack_levels: tuple[int, ...]
    base_id: int


@dataclass(frozen=True)
class Plan:
    site_id: SiteId
    timezone: str
    start: int  # seconds since 1970, UTC
    step_s: int
    schedule: Schedule
    summary: Summary
    chargers: tuple[ChargerLimits, ...]
    notes: tuple[str, ...] = ()  # warnings that do not follow from `summary`
    price_estimated_from: int | None = None
    outdated_reason: str = ""  # why the plan could not be made again from the current inputs
    relayed_site_digest: bytes = b""  # empty unless the site file is the provider's

    @property
    def day_count(self) -> int:
        first, last = (get_local_day(t, self.timezone) for t in (self.start, self.end - 1))
        return (last - first).days + 1

    @property
    def end(self) -> int:
        return self.start + len(self.schedule.grid_kw) * self.step_s

    @property
    def starts(self) -> NDArray[np.int64]:
        return np.arange(self.start, self.end, self.step_s, dtype=np.int64)

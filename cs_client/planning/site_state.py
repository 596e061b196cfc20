"""A site's monthly peak and battery charge, from its readings and its earlier plans."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import AwareDatetime, Field

from chargefed.demand.series import DemandSeries
from chargefed.planning.plan import DAY_S, Plan
from chargefed.planning.site import Battery, Power
from chargefed.runtime.documents import StrictModel
from chargefed.runtime.errors import InputError
from chargefed.runtime.files import read_toml
from chargefed.runtime.local_time import get_local_day, get_local_timestamp

MAX_READING_BYTES = 1 << 16
MAX_READING_AGE_S = DAY_S
MAX_CLOCK_SKEW_S = 900
CAPACITY_TOLERANCE = 1.05


class ControllerReading(StrictModel):
    """`state/SITE.toml`, which the site's controller writes."""

    time: AwareDatetime
    battery_kwh: float | None = Field(default=None, ge=0)
    month_peak_kw: Power | None = None  # at the grid meter, in the month of `time`


def read_controller_reading(path: Path) -> ControllerReading:
    if (size := path.stat().st_size) > MAX_READING_BYTES:
        raise InputError(f"{path} has {size:,} bytes, but the limit for a reading is 64 KiB")
    return read_toml(path, ControllerReading)


def validate_reading(reading: ControllerReading, battery: Battery, now: float) -> None:
    age_s = now - reading.time.timestamp()
    if not -MAX_CLOCK_SKEW_S <= age_s <= MAX_READING_AGE_S:
        cause = "lies ahead" if age_s < 0 else "is over a day old"
        raise InputError(f"time = {reading.time.isoformat()} {cause}")
    if (reading.battery_kwh or 0) > battery.capacity_kwh * CAPACITY_TOLERANCE:
        raise InputError(
            f"battery_kwh = {reading.battery_kwh:g} is more than capacity_kwh = "
            f"{battery.capacity_kwh:g}; give kWh, not Wh or a percentage"
        )


def compute_month_peak_kw(
    series: DemandSeries, reading: ControllerReading | None, timestamp: int
) -> float:
    """Return the peak so far in the month of `timestamp`.

    The grid meter's value in `reading` wins, because `series` omits the battery and other loads.
    """
    month = get_local_day(timestamp, series.timezone).replace(day=1)
    month_start = get_local_timestamp(month, series.timezone)
    if reading and reading.month_peak_kw is not None and reading.time.timestamp() >= month_start:
        return reading.month_peak_kw
    kwh = series.kwh[max(0, (month_start - series.start) // series.step_s) :]
    return float(np.fmax.reduce(kwh, initial=0)) * 3600 / series.step_s


def get_planned_charge_kwh(plan: Plan, battery: Battery, timestamp: int) -> float:
    """Return the charge that `plan` has at `timestamp`, which is its end or an interval's start."""
    if timestamp >= plan.end:
        return float(plan.schedule.battery_kwh[-1])
    gain_kwh = battery.compute_charge_gain(plan.schedule.battery_kw * plan.step_s / 3600)
    return float((plan.schedule.battery_kwh - gain_kwh)[(timestamp - plan.start) // plan.step_s])


def estimate_charge_kwh(
    battery: Battery, plans: Sequence[Plan], reading: ControllerReading | None, timestamp: int
) -> float:
    """Return the charge at `timestamp`, given the site's `plans` in ascending order.

    It is `reading` plus the planned flows since. Without one it is the charge of the last plan
    that started earlier, and without that, `initial_kwh`.
    """
    if reading and reading.battery_kwh is not None:
        kwh = reading.battery_kwh
        for plan in plans:
            gain_kwh = battery.compute_charge_gain(plan.schedule.battery_kw * plan.step_s / 3600)
            before, after = np.interp(
                [reading.time.timestamp(), timestamp],
                np.r_[plan.starts, plan.end],
                np.r_[0, gain_kwh.cumsum()],
            )
            kwh += after - before
    elif earlier := [plan for plan in plans if plan.start < timestamp]:
        kwh = get_planned_charge_kwh(earlier[-1], battery, timestamp)
    else:
        kwh = battery.initial_kwh
    return float(np.clip(kwh, 0, battery.capacity_kwh))

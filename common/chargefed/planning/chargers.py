"""Converting a site's limit per interval into a bounded number of periods per charger.

Two invariants hold for every result. The limits add up to at most `safe_limit_kw`. No charger is
below its minimum in an interval whose grid limit allows any charger to run. Where fixed shares
cannot meet both, the result is one profile for a load manager.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from chargefed.planning.plan import DAY_S, FALLBACK_START, ChargerLimits, Periods, Schedule
from chargefed.planning.site import MAX_KW, MIN_VEHICLE_KW, Charger, Site
from chargefed.planning.solver import Vector
from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import find_zone

SITE_CONTROLLER_ID = "site"
# The cost of curtailing a kW of planned charging, relative to a kW of deviation from the target.
CURTAILMENT_WEIGHT = 100
TOLERANCE_KW = 1e-6
WEEK_S, FALLBACK_STEP_S = 7 * DAY_S, 900
# With one stack level, a profile has a period at the fallback limit before and after the plan.
PADDING_PERIOD_COUNT = 2


@dataclass(frozen=True)
class Recipients:
    """The devices that get a profile: each charger, or one load manager."""

    devices: tuple[Charger, ...]
    min_operating_kw: float  # below this limit, no vehicle can charge
    floor_kw: float  # the limit at which no device blocks a vehicle
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Fallback:
    offsets_s: NDArray[np.intp]  # from `FALLBACK_START`
    limits_kw: Vector
    cycle_s: int


def select_recipients(site: Site, grid_limit_kw: Vector) -> Recipients:
    """Use fixed shares if they meet each charger's minimum under every limit of `site`."""
    manager = Charger(id=SITE_CONTROLLER_ID, max_kw=MAX_KW, min_kw=0)
    if not site.chargers:
        manager = manager.apply_settings(site.profiles)
        return Recipients((manager,), manager.min_share_kw, MIN_VEHICLE_KW)
    # An operator's limit is a profile on each listed charger, not on the load manager.
    manager = manager.apply_settings(site.profiles.model_copy(update={"operator_limit": None}))
    chargers = site.configured_chargers
    minimums = [charger.min_share_kw for charger in chargers]
    limits = np.r_[grid_limit_kw, site.standing_limits_kw]
    limits = np.r_[site.grid_limit_kw, limits[limits >= min(minimums) - TOLERANCE_KW]]
    if site.load_manager:
        return Recipients((manager,), min(minimums), max(minimums))
    if limits.min() >= sum(minimums) - TOLERANCE_KW:
        return Recipients(chargers, min(minimums), sum(minimums))
    warning = (
        f"fixed shares of {limits.min():g} kW are below the minimum current of the "
        f"{len(chargers)} chargers, which need {sum(minimums):.1f} kW together, so there is only a "
        f"site-level profile, {SITE_CONTROLLER_ID}.json. Send it to a load manager, and set "
        "load_manager = true; without one, nothing enforces the grid limit"
    )
    return Recipients((manager,), min(minimums), max(minimums), (warning,))


def compute_charger_limits(
    schedule: Schedule, start: int, step_s: int, site: Site, recipients: Recipients
) -> tuple[tuple[ChargerLimits, ...], Vector]:
    """Return each device's periods, and the power in kW per interval that they allow together."""
    devices = recipients.devices
    # All devices share the period boundaries, or their sum could exceed the site's limit.
    max_periods = min(device.max_periods or site.max_periods for device in devices)
    has_single_level = any(len(device.settings.levels) == 1 for device in devices)
    fallback = _compute_fallback(site, start, recipients, max_periods)
    padding_count = PADDING_PERIOD_COUNT if fallback and has_single_level else 0
    if padding_count and min(site.standing_limits_kw) < recipients.min_operating_kw - TOLERANCE_KW:
        raise InputError(
            f"a recurring limit of {min(site.standing_limits_kw):g} kW stops all charging, which "
            "a charger with one stack level would keep for good once a plan has ended; "
            "use dated limits, or two stack_levels"
        )
    period_starts, limits = merge_periods(
        schedule.charger_limit_kw,
        schedule.safe_limit_kw,
        schedule.charging_kw,
        max_periods,
        min_operating_kw=recipients.min_operating_kw,
        padding_count=padding_count,
    )
    periods = _split_periods(period_starts * step_s, limits, devices)
    fallbacks = (
        _split_periods(fallback.offsets_s, fallback.limits_kw, devices)
        if fallback
        else [()] * len(devices)
    )
    profiles = tuple(
        ChargerLimits(
            charger_id=device.id,
            unit=device.settings.unit,
            phases=device.phases,
            periods=device_periods,
            fallback=device_fallback,
            fallback_cycle_s=fallback.cycle_s if fallback else DAY_S,
            purpose=device.settings.purpose,
            stack_levels=device.settings.levels,
            base_id=device.settings.base_id,
        )
        for device, device_periods, device_fallback in zip(devices, periods, fallbacks, strict=True)
    )
    allowed_kw = np.where(limits >= recipients.min_operating_kw - TOLERANCE_KW, limits, 0)
    return profiles, np.repeat(allowed_kw, np.diff(period_starts, append=len(schedule.grid_kw)))


def _compute_fallback(
    site: Site, start: int, recipients: Recipients, max_periods: int
) -> _Fallback | None:
    """Return the site's limits while no plan applies, or None if the chargers cannot exceed them.

    Dated limits are excluded. The result is the lowest recurring limit, unless no vehicle can
    charge under that; then it follows the recurring limits through the day or the week.
    """
    lowest_kw = min(site.standing_limits_kw)
    if not site.chargers or site.chargers_kw <= lowest_kw:
        return None
    if lowest_kw >= recipients.min_operating_kw - TOLERANCE_KW:
        return _Fallback(np.array([0]), np.array([lowest_kw]), DAY_S)
    # A recurring profile repeats in UTC, so each window applies at each UTC offset of the year.
    zone, starts = find_zone(site.timezone), FALLBACK_START + np.arange(0, WEEK_S, FALLBACK_STEP_S)
    offsets = {
        offset.total_seconds()
        for week in range(53)
        if (offset := datetime.fromtimestamp(start + week * WEEK_S, zone).utcoffset()) is not None
    }
    recurring = tuple(window for window in site.limits if not window.is_dated)
    utc_site = site.model_copy(update={"timezone": "UTC", "limits": recurring})
    limits = np.min(
        [utc_site.compute_grid_limits_kw(starts + int(s), FALLBACK_STEP_S) for s in offsets], axis=0
    )
    if ((days := limits.reshape(7, -1)) == days[0]).all():
        limits = days[0]
    period_starts, period_limits = merge_periods(
        limits,
        limits,
        np.zeros(len(limits)),
        max_periods,
        min_operating_kw=recipients.min_operating_kw,
    )
    return _Fallback(period_starts * FALLBACK_STEP_S, period_limits, len(limits) * FALLBACK_STEP_S)


def merge_periods(
    target_limit_kw: Vector,
    safe_limit_kw: Vector,
    charging_kw: Vector,
    max_periods: int,
    *,
    min_operating_kw: float = 0,
    padding_count: int = 0,
) -> tuple[NDArray[np.intp], Vector]:
    """Merge adjacent intervals greedily into at most `max_periods - padding_count` periods.

    Return each period's first interval and its limit, which is the maximum of `target_limit_kw`
    capped at the minimum of `safe_limit_kw`. Merging can therefore reduce the saving, but never
    exceeds the grid limit, and curtails `charging_kw` only as a last resort. An interval whose safe
    limit is below `min_operating_kw` is never merged with one whose limit is not.
    """
    target_limit_kw = np.minimum(target_limit_kw, safe_limit_kw).round(7)
    values = list(zip(target_limit_kw.tolist(), charging_kw.tolist(), strict=True))
    safe_kw = safe_limit_kw.round(7).tolist()
    is_blocked = safe_limit_kw < min_operating_kw - TOLERANCE_KW
    fixed_edges = set((np.flatnonzero(np.diff(is_blocked)) + 1).tolist())
    if (required_count := len(fixed_edges) + 1 + padding_count) > max_periods:
        raise InputError(
            f"max_periods is {max_periods}, but the site's limits need {required_count} periods; "
            "with fewer, chargers would be stopped while the grid allows charging"
        )

    def compute_limit(first: int, stop: int) -> float:
        return min(max(values[first:stop])[0], min(safe_kw[first:stop]))

    @cache
    def compute_cost(first: int, stop: int) -> float:
        kw = compute_limit(first, stop)
        return sum(
            abs(kw - target_kw) + (CURTAILMENT_WEIGHT * (planned_kw - kw) if planned_kw > kw else 0)
            for target_kw, planned_kw in values[first:stop]
        )

    def compute_merge_cost(index: int) -> float:
        left, middle, right = edges[index : index + 3]
        if middle in fixed_edges:
            return np.inf
        return compute_cost(left, right) - compute_cost(left, middle) - compute_cost(middle, right)

    changes = (np.flatnonzero(np.diff(target_limit_kw)) + 1).tolist()
    edges = sorted({0, *changes, *fixed_edges, len(target_limit_kw)})
    merge_count = len(edges) - 1 + padding_count - max_periods
    costs = [compute_merge_cost(i) for i in range(len(edges) - 2)] if merge_count > 0 else []
    for _ in range(merge_count):
        index = costs.index(min(costs))
        del edges[index + 1], costs[index]
        for neighbour in range(max(0, index - 1), min(index + 1, len(costs))):
            costs[neighbour] = compute_merge_cost(neighbour)
    limits = [compute_limit(first, stop) for first, stop in pairwise(edges)]
    return np.array(edges[:-1]), np.array(limits)


def split_limits(limits_kw: Vector, chargers: Sequence[Charger]) -> Vector:
    """Return (limits, chargers) shares: each charger's minimum, and the rest by its headroom.

    A limit below the sum of the minimums gives every charger 0.
    """
    minimums = np.array([charger.min_share_kw for charger in chargers])
    headroom = np.array([charger.usable_kw for charger in chargers]) - minimums
    remainder = (limits_kw - minimums.sum())[:, None]
    fraction = np.clip(remainder / max(headroom.sum(), TOLERANCE_KW), 0, 1)
    return np.where(remainder >= -TOLERANCE_KW, minimums + fraction * headroom, 0)


def _split_periods(
    offsets_s: NDArray[np.intp], limits_kw: Vector, chargers: Sequence[Charger]
) -> list[Periods]:
    """Round down to a multiple of 0.5. OCPP allows 0.1, but many validators reject 21.4."""
    units_per_kw = np.array([charger.profile_units_per_kw for charger in chargers])
    limits = np.floor(split_limits(limits_kw, chargers) * units_per_kw * 2 + 1e-6) / 2
    changed = np.diff(limits, axis=0, prepend=-1) != 0
    return [
        tuple(zip(offsets_s[rows].tolist(), values[rows].tolist(), strict=True))
        for values, rows in zip(limits.T, changed.T, strict=True)
    ]

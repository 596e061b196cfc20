"""A plan's charger limits as OCPP SetChargingProfile and ClearChargingProfile payloads.

A charger replaces any profile that has the same id, or the same purpose and stack level, and among
the valid profiles of one purpose the highest level prevails. Of `ChargerLimits.stack_levels`:

    the lowest         holds the fallback, which applies whenever no plan does
    the highest two    alternate between days, so that tomorrow's plan does not replace today's
    those in between   hold plans of several days, which a plan for one of those days overrides

A profile's id is `base_id` plus its level. With a single level, one profile holds both the plan
and the fallback.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from chargefed.planning.plan import DAY_S, FALLBACK_START, ChargerLimits, Periods, Plan
from chargefed.planning.profile_settings import Purpose
from chargefed.runtime.local_time import get_local_day

type Payload = dict[str, Any]

LEAD_IN_S = 7 * DAY_S
# Requests that reveal an operator's own limit. No stack level is safe for one that is undeclared.
PREFLIGHT_REQUESTS = {
    "ocpp16": {
        "action": "GetCompositeSchedule",
        "payload": {"connectorId": 0, "duration": 7 * DAY_S},
    },
    "ocpp201": {
        "action": "GetChargingProfiles",
        "payload": {"requestId": 1, "chargingProfile": {"chargingLimitSource": ["CSO"]}},
    },
}
_PURPOSES_201 = {
    "ChargePointMaxProfile": "ChargingStationMaxProfile",
    "TxDefaultProfile": "TxDefaultProfile",
}


@dataclass(frozen=True)
class Profile:
    id: int
    level: int
    purpose: Purpose
    timing: Payload
    schedule: Payload


def list_plan_levels(plan: Plan, limits: ChargerLimits) -> tuple[int, ...]:
    """Return the stack levels between which consecutive plans of this length alternate."""
    levels = limits.stack_levels[1:] or limits.stack_levels
    return levels[:-2] if plan.day_count > 1 and len(levels) > 2 else levels[-2:]


def compute_send_time(plan: Plan) -> int:
    """Return the earliest timestamp at which sending `plan` cannot replace a running plan."""
    alternates = all(len(list_plan_levels(plan, limits)) > 1 for limits in plan.chargers)
    return plan.start - DAY_S * alternates


def build_planned_profile(plan: Plan, limits: ChargerLimits) -> Profile:
    levels, first_day = list_plan_levels(plan, limits), get_local_day(plan.start, plan.timezone)
    # Consecutive plans of an even number of days all start on days of the same parity.
    index = first_day.toordinal() // (1 if plan.day_count % 2 else plan.day_count)
    level, duration_s = levels[index % len(levels)], plan.end - plan.start
    # No `validFrom`: back offices refuse one that lies ahead, or that equals `startSchedule`.
    timing = {"chargingProfileKind": "Absolute"}
    if limits.fallback and len(limits.stack_levels) == 1:
        standing_limit = min(limit for _, limit in limits.fallback)
        periods = (
            (0, standing_limit),
            *((LEAD_IN_S + offset_s, limit) for offset_s, limit in limits.periods),
            (LEAD_IN_S + duration_s, standing_limit),
        )
        schedule = _build_schedule(limits, plan.start - LEAD_IN_S, None, periods)
    else:
        timing["validTo"] = _format_utc(plan.end)
        schedule = _build_schedule(limits, plan.start, duration_s, limits.periods)
    return Profile(limits.base_id + level, level, limits.purpose, timing, schedule)


def build_fallback_profile(limits: ChargerLimits) -> Profile | None:
    """With one stack level it would replace the plan, whose profile includes the fallback."""
    if not limits.fallback or len(limits.stack_levels) == 1:
        return None
    level, is_weekly = limits.stack_levels[0], limits.fallback_cycle_s > DAY_S
    timing = {
        "chargingProfileKind": "Recurring",
        "recurrencyKind": "Weekly" if is_weekly else "Daily",
    }
    schedule = _build_schedule(limits, FALLBACK_START, limits.fallback_cycle_s, limits.fallback)
    return Profile(limits.base_id + level, level, limits.purpose, timing, schedule)


def encode_ocpp16(profile: Profile) -> Payload:
    return {
        "connectorId": 0,
        "csChargingProfiles": {
            "chargingProfileId": profile.id,
            "stackLevel": profile.level,
            "chargingProfilePurpose": profile.purpose,
            **profile.timing,
            "chargingSchedule": profile.schedule,
        },
    }


def encode_ocpp201(profile: Profile) -> Payload:
    # Only absolute and recurring profiles may limit a whole station.
    return {
        "evseId": 0,
        "chargingProfile": {
            "id": profile.id,
            "stackLevel": profile.level,
            "chargingProfilePurpose": _PURPOSES_201[profile.purpose],
            **profile.timing,
            "chargingSchedule": [{"id": profile.id, **profile.schedule}],
        },
    }


def encode_clear_ocpp16(profile: Profile) -> Payload:
    """Select by id only. A purpose or a level could also match the operator's own profiles."""
    return {"id": profile.id}


def encode_clear_ocpp201(profile: Profile) -> Payload:
    return {"chargingProfileId": profile.id}


def _build_schedule(
    limits: ChargerLimits, start: int, duration_s: int | None, periods: Periods
) -> Payload:
    phases = {} if limits.phases == 3 else {"numberPhases": limits.phases}
    return {
        "startSchedule": _format_utc(start),
        **({"duration": duration_s} if duration_s else {}),
        "chargingRateUnit": limits.unit,
        "chargingSchedulePeriod": [
            {"startPeriod": second, "limit": limit, **phases} for second, limit in periods
        ],
    }


def _format_utc(timestamp: int) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

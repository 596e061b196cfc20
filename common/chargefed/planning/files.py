"""Writing plans as `plan.csv`, `summary.json` and OCPP profiles, on provider and station."""

import hashlib
import json
import shutil
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from chargefed.planning.plan import Plan, Summary
from chargefed.planning.profiles import (
    PREFLIGHT_REQUESTS,
    Profile,
    build_fallback_profile,
    build_planned_profile,
    compute_send_time,
    encode_clear_ocpp16,
    encode_clear_ocpp201,
    encode_ocpp16,
    encode_ocpp201,
)
from chargefed.runtime.errors import InputError
from chargefed.runtime.files import write_atomically, write_result
from chargefed.runtime.formats import migrate_format
from chargefed.runtime.local_time import format_local_time
from chargefed.tables.writing import format_csv

FORMAT_VERSION = 1
RETAINED_DAY_COUNT = 32  # today, tomorrow and 30 past days
CLEAR_DIRECTORY = "clear"
WRITER_COUNT = 8
OCPP_ENCODERS = {
    "ocpp16": (encode_ocpp16, encode_clear_ocpp16),
    "ocpp201": (encode_ocpp201, encode_clear_ocpp201),
}
NEGLIGIBLE_KWH = 1e-4

_format_timestamp = lru_cache(maxsize=4096)(format_local_time)


class _StoredSummary(BaseModel):
    """The keys of `summary.json` that are read back."""

    format_version: int = Field(alias="format")
    profile_paths: set[str] = Field(alias="profiles")


def write_plans(directory: Path, plans: Sequence[Plan], *, by_site: bool = False) -> None:
    """Write `summary.json` last, or delete it if `plans` is empty.

    With `by_site` or several `plans`, each site has a subdirectory of profiles. The
    ClearChargingProfile payload of a deleted profile is kept, since it may still be installed.
    """
    previous_paths = _read_profile_paths(directory)
    if plans:
        write_result(directory / "plan.csv", format_plan_csv(plans))
    profiles, clear_requests = {}, {}
    for plan in plans:
        prefix = f"{encode_file_name(plan.site_id)}/" if by_site or len(plans) > 1 else ""
        for name, profile in _build_profiles(plan):
            for version, (encode_set, encode_clear) in OCPP_ENCODERS.items():
                relative_path = f"{version}/{prefix}{name}"
                profiles[relative_path] = encode_set(profile)
                clear_requests[f"{CLEAR_DIRECTORY}/{relative_path}"] = encode_clear(profile)
    payloads = clear_requests | profiles
    # Each write waits for the disk twice, and concurrent waits share one flush.
    with ThreadPoolExecutor(WRITER_COUNT) as executor:
        paths = [directory / relative_path for relative_path in payloads]
        list(
            executor.map(write_atomically, paths, [json.dumps(p) + "\n" for p in payloads.values()])
        )
    # A stale profile of an earlier plan could otherwise be sent to a charger.
    for relative_path in previous_paths - profiles.keys():
        (directory / relative_path).unlink()
    if not plans:
        for name in ("summary.json", "plan.csv"):
            (directory / name).unlink(missing_ok=True)
        return
    summary = summarise_plans(plans) | {
        "preflight": PREFLIGHT_REQUESTS,
        "profiles": list(profiles),
        "withdrawn_profiles": _list_withdrawn_profiles(directory, plans, profiles),
    }
    write_atomically(directory / "summary.json", json.dumps(summary, indent=2) + "\n")


def _list_withdrawn_profiles(
    directory: Path, plans: Sequence[Plan], current_paths: Container[str]
) -> list[str]:
    """List the profiles that have a Clear request but are not in `current_paths`.

    A site that needs a load manager but declares none keeps its chargers' fallbacks, since nothing
    else may protect its connection.
    """
    clear_directory, keeps_fallbacks = directory / CLEAR_DIRECTORY, any(p.notes for p in plans)
    paths = (path.relative_to(clear_directory) for path in clear_directory.glob("ocpp*/**/*.json"))
    return sorted(
        path.as_posix()
        for path in paths
        if path.as_posix() not in current_paths
        and not (keeps_fallbacks and path.parent.name == "fallback")
    )


def delete_expired_plans(directory: Path) -> None:
    """Keep the `YYYY-MM-DD` subdirectories written last. A clock jump cannot delete more."""
    paths = directory.glob("[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]")
    for path in sorted(paths, key=lambda p: (p.stat().st_mtime_ns, p.name))[:-RETAINED_DAY_COUNT]:
        shutil.rmtree(path)


def _read_profile_paths(directory: Path) -> set[str]:
    """Return the existing profiles that `summary.json` lists, which excludes the user's files."""
    summary_path = directory / "summary.json"
    try:
        summary = _StoredSummary.model_validate_json(summary_path.read_bytes())
    except FileNotFoundError:
        return set()
    except ValidationError as error:
        raise InputError(
            f"{summary_path} exists and is not a plan's summary; remove it, or use another name"
        ) from error
    summary = migrate_format(str(summary_path), summary, summary.format_version, FORMAT_VERSION)
    paths = (path for version in OCPP_ENCODERS for path in (directory / version).rglob("*.json"))
    return {path.relative_to(directory).as_posix() for path in paths} & summary.profile_paths


def _build_profiles(plan: Plan) -> Iterator[tuple[str, Profile]]:
    """Yield each profile of `plan` with its relative path."""
    for limits in plan.chargers:
        name = f"{encode_file_name(limits.charger_id)}.json"
        yield name, build_planned_profile(plan, limits)
        if fallback := build_fallback_profile(limits):
            yield f"fallback/{name}", fallback


def encode_file_name(name: str) -> str:
    """Encode `name` as one safe path component. Distinct names give distinct results."""
    text = quote(name, safe=" ")
    if text.startswith("."):
        text = f"%2E{text[1:]}"
    if not 0 < len(text) <= 150:
        text = f"{text[:100]}%{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return text


def format_plan_csv(plans: Sequence[Plan]) -> str:
    def build_rows(plan: Plan) -> Iterator[tuple[object, ...]]:
        values = np.column_stack(list(plan.schedule.to_dict().values())).round(4)
        values += 0.0  # Converts -0.0 to 0.0.
        for start, row in zip(plan.starts.tolist(), values.tolist(), strict=True):
            yield (plan.site_id, _format_timestamp(start, plan.timezone), *row)

    header = ["site", "start", *plans[0].schedule.to_dict()]
    return format_csv(header, (row for plan in plans for row in build_rows(plan)))


def summarise_plans(plans: Sequence[Plan]) -> dict[str, Any]:
    """Return the totals and each site's values. The total `peak_kw` is the sum of site peaks."""
    total = Summary(*np.sum([astuple(plan.summary) for plan in plans], axis=0).tolist())
    demand_charges = np.array([_compute_demand_charges(plan) for plan in plans])
    sites = [
        {
            "site": plan.site_id,
            "start": _format_timestamp(plan.start, plan.timezone),
            "end": _format_timestamp(plan.end, plan.timezone),
            **_serialize_summary(plan.summary, *charges),
            "send_from": _format_timestamp(compute_send_time(plan), plan.timezone),
            "price_estimated_from": plan.price_estimated_from
            and _format_timestamp(plan.price_estimated_from, plan.timezone),
            "outdated": bool(plan.outdated_reason),
            "warnings": list_plan_warnings(plan),
        }
        for plan, charges in zip(plans, demand_charges.tolist(), strict=True)
    ]
    is_outdated = any(plan.outdated_reason for plan in plans)
    totals = _serialize_summary(total, *demand_charges.sum(axis=0).tolist())
    return {"format": FORMAT_VERSION, **totals, "outdated": is_outdated, "sites": sites}


def _compute_demand_charges(plan: Plan) -> tuple[float, float]:
    """Return the parts of `cost` and `unmanaged_cost` that are not paid for energy."""
    schedule, summary = plan.schedule, plan.summary
    cost_per_kw = schedule.price_per_mwh * plan.step_s / 3600 / 1000
    return (
        summary.cost - float(schedule.grid_kw @ cost_per_kw),
        summary.unmanaged_cost - float(schedule.demand_kw @ cost_per_kw),
    )


def _serialize_summary(
    summary: Summary, demand_charge: float, unmanaged_demand_charge: float
) -> dict[str, float | None]:
    values = summary.to_dict() | {
        "saving": compute_saving(summary),
        "demand_charge": demand_charge,
        "unmanaged_demand_charge": unmanaged_demand_charge,
    }
    return {key: value and round(value, 6) + 0.0 for key, value in values.items()}


def compute_saving(summary: Summary) -> float | None:
    """Return None if there is a shortfall, since unserved demand is not a saving."""
    return None if summary.shortfall_kwh > NEGLIGIBLE_KWH else summary.unmanaged_cost - summary.cost


def list_plan_warnings(plan: Plan) -> list[str]:
    summary, warnings = plan.summary, list(plan.notes)
    if plan.outdated_reason:
        warnings.insert(0, f"the plan is outdated: {plan.outdated_reason}")
    if plan.price_estimated_from:
        warnings.append(
            f"the price from {_format_timestamp(plan.price_estimated_from, plan.timezone)} is an "
            "estimate, because that hour belongs to the next day's auction"
        )
    needs_battery = (plan.schedule.charging_kw > plan.schedule.grid_limit_kw + NEGLIGIBLE_KWH).any()
    remedy = (
        "it needs the battery to exceed the grid limit, which requires load_manager = true"
        if needs_battery
        else "allow more periods, or a lower min_kw"
    )
    kwh_by_message = {
        "cannot be served within the site's limits": summary.shortfall_kwh,
        "more would not fit under the grid limit on a busy day": summary.at_risk_kwh,
        f"beyond any shortfall is cut by the profiles; {remedy}": summary.profile_cut_kwh,
    }
    return warnings + [
        f"{kwh:,.2f} kWh {message}" for message, kwh in kwh_by_message.items() if kwh >= 0.01
    ]

"""Conversion of a table of charging sessions into records."""

import numpy as np
import polars as pl

from chargefed.demand.charging_periods import read_charging_window
from chargefed.demand.columns import DURATION_ROLES, build_column_error
from chargefed.demand.identifiers import holds_credentials, is_personal_header, mask_personal_cells
from chargefed.demand.meter_readings import reconcile_energy
from chargefed.demand.quantities import (
    TYPICAL_SESSION_LIMIT_KWH,
    Amounts,
    build_unit_error,
    check_unit,
    compute_positive_median,
    read_durations,
)
from chargefed.demand.records import DAY, Floats, Reason, build_record_frame, reject_rows
from chargefed.demand.source import SourceTable
from chargefed.demand.vocabulary import tokenize_header

MAX_SESSION_S = 60 * DAY
TIME_ROUNDING_S = 120
_VOID_STATUS = "invalid|void(ed)?|deleted|cancell?ed|storniert|ungültig|geannuleerd|annulée?"


def build_session_records(source: SourceTable, amounts: Amounts) -> pl.DataFrame:
    table, kwh = source.table, amounts.values
    if not source.options.max_session_kwh:
        _check_session_energy(source, amounts)
    if not source.primary_times.has_time_of_day:
        problem = f"has dates without a time of day in {source.roles[source.primary_role]!r}"
        raise build_column_error(table, problem, f"{source.primary_role}_time")
    start, end, charging = _compute_session_times(source, kwh)
    kwh, end = reconcile_energy(source, kwh, start, end)
    delay, charging = _apply_charging_window(source, kwh, start, end, charging)
    _discard_card_ids(source, start)
    has_no_end = np.isnan(end) & np.isnan(charging)
    is_open = source.is_true("active")
    # In an export of 10 or more rows, an entirely empty end column is treated as unused.
    ends = source.roles.keys() & {"end", "end_time", "duration"}
    if any(len(table) < 10 or source.is_filled(role).any() for role in ends):
        is_open = is_open | has_no_end & ~source.is_filled("end")
    is_open = is_open | has_no_end & np.isnan(kwh)
    if count := int((has_no_end & (kwh > 0) & ~is_open & ~np.isnan(start)).sum()):
        table.notes.append(f"{count:,} session(s) have no usable end or duration; one is assumed")
    records = build_record_frame(
        kind="sessions",
        id=_read_session_ids(source, "id"),
        credit_for=_read_session_ids(source, "credit_for"),
        start=start,
        end=end,
        delay_s=delay,
        charging_s=charging,
        open=is_open,
        kwh=kwh,
        line=table.lines,
        **source.meter_identifiers,
    )
    return reject_rows(
        records,
        {
            Reason.CREDIT: source.is_true("credit"),
            Reason.CANCELLED: source.is_true("voided") | source.has_status(_VOID_STATUS),
            Reason.NO_ENERGY: np.isnan(kwh) & ~is_open & ~np.isnan(start),
            Reason.NEGATIVE: (kwh < 0) & ~is_open,
        },
    )


def _check_session_energy(source: SourceTable, amounts: Amounts) -> None:
    typical, table = compute_positive_median(amounts.values), source.table
    limit = TYPICAL_SESSION_LIMIT_KWH * (1 if amounts.unit is None else 5)
    check_unit(table, amounts, typical, limit, "session {:,.3f} kWh")
    is_tiny = typical < TYPICAL_SESSION_LIMIT_KWH / 5000 and len(table) >= 10
    if is_tiny and amounts.unit == "wh" and not amounts.has_explicit_unit:
        raise build_unit_error(table, amounts, f"session {typical:,.3f} kWh", factor=1000)


def _apply_charging_window(
    source: SourceTable, kwh: Floats, start: Floats, end: Floats, charging: Floats
) -> tuple[Floats, Floats]:
    """Return the seconds before and of charging, from the period that the file states for it."""
    unknown = np.full(len(kwh), np.nan)
    first, last = read_charging_window(source, kwh, start, end) or (unknown, unknown)
    if stated := source.timestamps.get("charge_start"):
        first = np.where(np.isnan(first), stated.seconds, first)
    if stated := source.timestamps.get("charge_end"):
        # Without its start, a window cannot show a delay, and the charging time is more exact.
        last = np.where(np.isnan(last) & ~(np.isnan(first) & (charging > 0)), stated.seconds, last)
    limit = np.fmin(end, start + MAX_SESSION_S)
    delay = np.where((first >= start - TIME_ROUNDING_S) & (first < limit), first - start, np.nan)
    delay = delay.clip(0)
    length = np.minimum(last, limit) - start - np.nan_to_num(delay)
    return delay, np.where(length > 0, length, charging)


def _discard_card_ids(source: SourceTable, start: Floats) -> None:
    """Stop using the id column if it identifies cards. A format's own key is exempt."""
    ids = source.get_identifiers("id")
    if ids is None or "id" in source.columns.convention.columns:
        return
    if is_personal_header(ids.name) or holds_credentials(ids, source.get_cells("charger"), start):
        source.table.notes.append(f"{ids.name!r} may identify cards or drivers, and is not used")
        del source.roles["id"]


def _compute_session_times(source: SourceTable, kwh: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each session's start, end and charging seconds, with NaN for missing values."""
    unknown = np.full(len(kwh), np.nan)
    start = source.timestamps["start"].seconds if "start" in source.timestamps else unknown
    end = unknown
    if (timestamps := source.timestamps.get("end")) and timestamps.has_time_of_day:
        end = np.where(timestamps.seconds < start, timestamps.second_occurrence, timestamps.seconds)
        if "end" not in source.roles:  # A time of day alone may be on the next day.
            end = np.where(end < start, end + DAY, end)
        end = np.where((end < start) | (end > start + MAX_SESSION_S), np.nan, end)

    durations = _read_duration_columns(source, kwh, end - start)
    length = durations.get("duration", unknown)
    if "start" not in source.timestamps:
        if not durations:
            raise build_column_error(source.table, "has no start time or duration", "start")
        start = end - durations.get("duration", durations.get("charging_time", unknown))
    end = np.where(np.isnan(end) & ((length > 0) | (length == 0) & (kwh >= 0)), start + length, end)
    charging = durations.get("charging_time", end - start - durations.get("idle_time", unknown))
    # A duration that is often shorter than the time from start to end is the charging time.
    is_shorter = length < end - start - TIME_ROUNDING_S
    if is_shorter.mean() >= 0.2 and "arrive" not in tokenize_header(source.roles["duration"]):
        charging = np.where(charging > 0, charging, length)
    return start, end, np.where((charging > 0) & (charging <= MAX_SESSION_S), charging, np.nan)


def _read_duration_columns(
    source: SourceTable, kwh: Floats, connected_s: Floats
) -> dict[str, Floats]:
    unit = source.options.duration_unit or source.columns.convention.duration_unit
    known = connected_s if (connected_s >= 0).any() else None
    durations = {}
    for role in DURATION_ROLES:
        if role in source.roles:
            duration = read_durations(
                source.table, source.roles[role], unit, kwh=kwh, connected_s=known
            )
            if duration is not None:
                durations[role] = np.where(
                    (duration >= 0) & (duration <= MAX_SESSION_S), duration, np.nan
                )
    return durations


def _read_session_ids(source: SourceTable, role: str) -> pl.Series | None:
    """Return the ids in `role`, or None if absent or rounded by a spreadsheet (1.2E+11)."""
    cells = source.get_identifiers(role)
    if cells is None or cells.head(5000).str.contains(r"^\d[.,]\d+E\+\d+$").any():
        return None
    cells = mask_personal_cells(source.table, cells)
    for issuer in ("party", "country"):
        if (prefix := source.get_cells(issuer)) is not None:
            cells = prefix.fill_null("") + "*" + cells
    return cells.str.to_uppercase()

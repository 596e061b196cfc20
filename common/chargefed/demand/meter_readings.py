"""Comparison of sessions' energy with the meter readings at their starts and stops."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.quantities import (
    TYPICAL_SESSION_LIMIT_KWH,
    compute_positive_median,
    read_amounts,
)
from chargefed.demand.records import Floats
from chargefed.demand.source import SourceTable
from chargefed.runtime.errors import InputError

ROUNDING_KWH = 1.0  # readings may be whole kWh
RELATIVE_TOLERANCE = 0.05
CONTINUITY_KWH = 0.1  # the standby energy between consecutive sessions


@dataclass(frozen=True)
class _Readings:
    """Readings in kWh per row, with those of the connector's adjacent sessions; NaN if none."""

    start: Floats
    stop: Floats
    previous_stop: Floats
    next_start: Floats
    next_start_time: Floats


def reconcile_energy(
    source: SourceTable, kwh: Floats, start: Floats, end: Floats
) -> tuple[Floats, Floats]:
    """Return `kwh` and `end`, corrected where consecutive meter readings determine them."""
    if "meter_stop" not in source.roles or not (readings := _read_readings(source, kwh, start)):
        return kwh, end
    notes = source.table.notes
    metered = (readings.stop - readings.start).round(9)
    gap_before, gap_after = (
        readings.start - readings.previous_stop,
        readings.next_start - readings.stop,
    )
    differs = (metered > 0) & (
        np.abs(metered - kwh) > np.maximum(ROUNDING_KWH, RELATIVE_TOLERANCE * metered)
    )
    is_continuous = (np.fmax(np.abs(gap_before), np.abs(gap_after)) <= CONTINUITY_KWH) & (
        metered > 0
    )
    if differs.any():
        notes.append(
            f"{differs.sum():,} rows have energy that differs from their meter readings, first on "
            f"{_locate_first(source, differs)}; the readings are used in the "
            f"{(differs & is_continuous).sum():,} where they continue those of adjacent sessions"
        )
    kwh = np.where((differs & is_continuous) | (np.isnan(kwh) & (metered >= 0)), metered, kwh)

    implied = (readings.next_start - readings.start).round(9)
    is_closed = np.isnan(kwh) & (implied >= 0) & (implied <= TYPICAL_SESSION_LIMIT_KWH)
    if is_closed.any():
        notes.append(
            f"{is_closed.sum():,} session(s) have no stop reading; their "
            f"{implied[is_closed].sum():,.6g} kWh come from the next session's start reading"
        )
        kwh = np.where(is_closed, implied, kwh)
        end = np.where(is_closed & np.isnan(end), readings.next_start_time, end)
    _check_gaps(source, kwh, gap_after)
    return kwh, end


def _locate_first(source: SourceTable, rows: NDArray[np.bool_]) -> str:
    return f"{source.table.row_label} {source.table.lines[rows.argmax()]}"


def _read_readings(source: SourceTable, kwh: Floats, times: Floats) -> _Readings | None:
    """Return None if the unit of the readings cannot be determined."""
    start, stop = (
        read_amounts(source.table, source.columns, source.roles[role])
        for role in ("meter_start", "meter_stop")
    )
    groups = source.compute_meter_groups(source.meter_identifiers)
    order = np.lexsort((times, groups))
    is_adjacent = (groups[order][1:] == groups[order][:-1]) & (np.diff(times[order]) > 0)
    earlier, later = order[:-1][is_adjacent], order[1:][is_adjacent]

    def shift_values(
        values: Floats, rows: NDArray[np.intp], neighbours: NDArray[np.intp]
    ) -> Floats:
        shifted = np.full(len(values), np.nan)
        shifted[rows] = values[neighbours]
        return shifted

    ratio = compute_positive_median((stop.values - start.values) / np.where(kwh > 0, kwh, np.nan))
    if np.isnan(ratio):
        advance = compute_positive_median(start.values[later] - start.values[earlier])
        ratio = 1000 if stop.unit is None and advance > TYPICAL_SESSION_LIMIT_KWH else 1
    scale = next((1 / factor for factor in (1, 1000, 0.001) if 0.1 < ratio / factor < 10), None)
    if scale is None:
        source.table.notes.append("the meter readings do not match the energy, and are ignored")
        return None
    return _Readings(
        start.values * scale,
        stop.values * scale,
        shift_values(stop.values * scale, later, earlier),
        shift_values(start.values * scale, earlier, later),
        shift_values(times, earlier, later),
    )


def _check_gaps(source: SourceTable, kwh: Floats, gap_after: Floats) -> None:
    """Report energy that the meter counted between sessions. Raise InputError if it is theirs."""
    # Readings that often fall belong to several meters, or restart with each session.
    if (gap_after < -ROUNDING_KWH).sum() > 0.1 * np.isfinite(gap_after).sum():
        return
    has_gap = gap_after > ROUNDING_KWH
    gap_kwh, session_kwh = gap_after[has_gap].sum(), np.nansum(kwh)
    problem = (
        f"{gap_kwh:,.0f} kWh metered between sessions, first after "
        f"{_locate_first(source, has_gap)}, belong to no row"
    )
    if (has_gap & (kwh == 0)).sum() > max(1, np.isfinite(gap_after).sum() / 2):
        raise InputError(
            f"{source.table.path}: most sessions have no energy, but {problem}; "
            "export the sessions with their final stop readings, or export the meter values"
        )
    if gap_kwh > RELATIVE_TOLERANCE * session_kwh:
        source.table.notes.append(f"{problem}; the export may be incomplete")

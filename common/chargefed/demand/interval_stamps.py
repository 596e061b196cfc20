"""Inference of whether the timestamps of a series mark the starts or the ends of its intervals."""

from datetime import datetime

import numpy as np

from chargefed.demand.records import DAY, HOUR, Floats
from chargefed.demand.sampling import Groups, infer_interval_lengths
from chargefed.demand.source import SourceTable
from chargefed.demand.vocabulary import tokenize_header
from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import find_zone

MIN_AMBIGUOUS_STEP_S = 300  # a shorter shift hardly changes a quarter-hour
_TIME_RANGE = r"\d:\d\d(:\d\d)?( ?[APap][Mm])?(\s+(-|–|to)\s+\d|-\d\d?:(15|45))"


def resolve_stamps(source: SourceTable, groups: Groups) -> tuple[Floats, bool]:
    """Return the timestamps, and whether they are interval ends."""
    times = source.primary_times
    starts = times.resolve_repeated_hour(groups)
    if times.is_ordinal or source.has_both_ends or source.options.stamps == "start":
        return starts, False
    ends = times.resolve_interval_ends(groups)
    is_late_midnight = _find_midnights_of_previous_date(ends, times.wall_seconds, groups)
    if source.primary_role == "end" or source.options.stamps == "end":
        return _advance_midnights(source, ends, is_late_midnight), True

    headers = [source.roles[role] for role in ("start", "start_time") if role in source.roles]
    cells = source.table.frame[headers[-1]]
    if any("start" in tokenize_header(header) for header in headers) or (
        cells.head(100).str.contains(_TIME_RANGE).any()
    ):
        return starts, False
    if is_late_midnight.any() or cells.str.contains(r"(^|[ T])24:00").any():
        evidence = "each date ends with a row at midnight"
    elif _runs_to_midnight(source, starts, groups):
        evidence = "the series runs from one step after midnight to midnight"
        source.has_end_bounds = True
    else:
        return starts, False
    source.table.notes.append(
        f"{evidence}, so its timestamps are read as interval ends; --stamps start changes that"
    )
    return _advance_midnights(source, ends, is_late_midnight), True


def _find_midnights_of_previous_date(
    seconds: Floats, wall_seconds: Floats, groups: Groups
) -> np.ndarray:
    """Return a mask of the rows at 00:00 that follow 23:45 of the same date, and so mean 24:00."""
    order = np.argsort(groups, kind="stable")
    steps = np.diff(wall_seconds[order], prepend=np.nan)
    mask = np.zeros(len(seconds), dtype=bool)
    if (steps > 0).sum() > 0.8 * (np.abs(steps) > 0).sum():
        is_same_meter = np.diff(groups[order], prepend=groups[order][:1]) == 0
        is_first_of_day = np.r_[(steps[1:] > 0) & (steps[1:] <= HOUR), False]
        is_midnight = wall_seconds[order] % DAY == 0
        mask[order] = (
            is_same_meter & is_midnight & (steps > -DAY) & (steps <= HOUR - DAY) & ~is_first_of_day
        )
    return mask


def _advance_midnights(source: SourceTable, ends: Floats, mask: np.ndarray) -> Floats:
    for row in np.flatnonzero(mask):
        # An evening row of the same date has the UTC offset of the following midnight.
        wall_seconds = source.primary_times.wall_seconds
        is_same_evening = (wall_seconds > wall_seconds[row] + DAY / 2) & (
            wall_seconds < wall_seconds[row] + DAY
        )
        evening = is_same_evening.argmax()
        ends[row] = ends[evening] + wall_seconds[row] + DAY - wall_seconds[evening]
    return ends


def _runs_to_midnight(source: SourceTable, seconds: Floats, groups: Groups) -> bool:
    """Return whether the series covers whole days only if its timestamps are ends.

    Raise InputError if it begins like such a series, but stops during a day or has no midnight.
    """
    if np.isnan(seconds).all():
        return False
    rows = [np.nanargmin(seconds), np.nanargmax(seconds)]
    zone = find_zone(source.timezone)
    local = [datetime.fromtimestamp(np.clip(seconds[row], 0, 5e9), zone) for row in rows]
    # A day may be that of the timestamps as written, or of the site.
    bounds = [
        tuple(source.primary_times.wall_seconds[rows] % DAY),
        tuple(time.hour * HOUR + time.minute * 60 + time.second for time in local),
    ]
    if any(first == 0 or first > HOUR for first, _ in bounds[:1]) and not 0 < bounds[1][0] <= HOUR:
        return False
    step_s = np.nanmedian(infer_interval_lengths(seconds, groups))
    lasts = [last for first, last in bounds if first == step_s]
    if any(first == 0 for first, _ in bounds) or not lasts:
        return False
    if DAY - step_s in lasts:
        # Either the first row is missing, or every day lacks its midnight.
        if ((seconds - seconds[rows[0]] + step_s) % DAY == 0).any():
            return False
    elif 0 in lasts or np.ptp(seconds[rows]) < DAY:
        return 0 in lasts
    if step_s < MIN_AMBIGUOUS_STEP_S:
        return False
    raise InputError(
        f"{source.table.path} begins one step after midnight, so its timestamps may mark the ends "
        "of intervals; add --stamps end if so, or --stamps start if not"
    )

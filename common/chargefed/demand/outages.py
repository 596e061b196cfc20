"""Detection of meter outages and gaps between files, using only the data before each."""

from datetime import date

import numpy as np

from chargefed.demand.day_grid import to_day_number
from chargefed.demand.holidays import is_holiday
from chargefed.demand.records import DAY, HOUR, NOISE_KW, WEEK, Floats
from chargefed.demand.series import DemandSeries, Outage
from chargefed.runtime.local_time import get_local_day

MIN_OUTAGE_DAYS = 3
REFERENCE_WEEKS = 6
BUSY_KWH_PER_DAY = 50
MAX_SHUTDOWN_WEEKS = 6
NOISE_SHARE = 0.005  # of the highest earlier power; limits `NOISE_KW` at a very small site
MIN_EXPECTED_SESSIONS = 4  # a Poisson count with this mean is 0 with probability 1/55


def find_meter_outages(series: DemandSeries) -> list[Outage]:
    """Return the runs of zeros or noise that include `MIN_OUTAGE_DAYS` normally busy days."""
    kwh, intervals_per_day = series.kwh, DAY // series.step_s
    noise_kw = np.minimum(NOISE_KW, NOISE_SHARE * np.fmax.accumulate(kwh) * HOUR / series.step_s)
    is_zero = kwh <= noise_kw * series.step_s / HOUR
    edges = np.flatnonzero(np.diff(np.concatenate([[False], is_zero, [False]]))).reshape(-1, 2)
    zero_runs = edges[edges[:, 1] - edges[:, 0] >= MIN_OUTAGE_DAYS * intervals_per_day]
    weeks = (zero_runs[:, 1] - zero_runs[:, 0]) / (7 * intervals_per_day)
    # A shutdown is classified as an outage the first time, but not if it recurs 51 to 53 weeks
    # later.
    shutdowns = zero_runs[(weeks >= 1) & (weeks <= MAX_SHUTDOWN_WEEKS)]
    shutdowns = shutdowns + np.array([51, 53]) * 7 * intervals_per_day
    known, outages = kwh.copy(), []
    for first, end in zero_runs:
        busy = _find_busy_weekdays(known[:first], intervals_per_day)
        if not any(busy):
            continue
        missed = 0
        for number in range((end - first) // intervals_per_day):
            middle = first + number * intervals_per_day + intervals_per_day // 2
            in_shutdown = ((shutdowns[:, 0] <= middle) & (middle < shutdowns[:, 1])).any()
            today = get_local_day(series.start + int(middle) * series.step_s, series.timezone)
            if (
                not busy[number % 7]
                or in_shutdown
                or _is_closure_day(today, series.timezone, all(busy))
            ):
                continue
            missed += 1
            if missed == MIN_OUTAGE_DAYS:
                indices = np.array([first, end, first + (number + 1) * intervals_per_day])
                outages.append(Outage(*(series.start + indices * series.step_s).tolist()))
                known[first:end] = np.nan
                break
    return outages


def _find_busy_weekdays(history: Floats, intervals_per_day: int) -> list[bool]:
    """Return, for each of the 7 days after `history`, whether that weekday is normally busy."""
    count = min(len(history) // intervals_per_day, 7 * REFERENCE_WEEKS)
    days = history[len(history) - count * intervals_per_day :].reshape(count, intervals_per_day)
    totals = np.where(np.isnan(days).mean(axis=1) < 0.25, np.nansum(days, axis=1), np.nan)
    if np.count_nonzero(~np.isnan(totals)) < MIN_OUTAGE_DAYS:
        return [False] * 7
    mean = np.nanmean(totals)
    active_totals = totals[totals > 0.25 * mean]
    # A small site can have zero demand by chance, unless its load is very regular.
    is_regular = (days > 0).mean() >= 0.25 and active_totals.std() < 0.2 * active_totals.mean()
    if not is_regular and (mean < BUSY_KWH_PER_DAY or count < 7):
        return [False] * 7
    busy = []
    for weekday in range(7):
        same = totals[(count + weekday) % 7 :: 7] if count >= 7 else totals
        same = same[~np.isnan(same)]
        # Allow one low day in six, which may be a holiday.
        busy.append(len(same) > 0 and bool((same > 0.25 * mean).mean() > 0.8))
    return busy


def _is_closure_day(day: date, timezone: str, always_open: bool) -> bool:
    """Return whether `day` is at the year end, or is a public holiday and not `always_open`."""
    if (day.month, day.day) >= (12, 23) or (day.month, day.day) <= (1, 2):
        return True
    return not always_open and bool(is_holiday(np.array([to_day_number(day)]), timezone)[0])


def find_file_gaps(spans: list[tuple[float, float]], starts: Floats) -> list[tuple[float, float]]:
    """Return the periods between session files in which sessions were expected.

    `spans` contains each file's first and last start, and `starts` all starts in ascending order.
    """
    gaps, latest_timestamp = [], starts[0]
    for first, last in sorted(spans):
        if first > latest_timestamp:
            length = first - latest_timestamp
            shifts = (np.ceil(length / WEEK) + np.arange(REFERENCE_WEEKS)) * WEEK
            window_starts = latest_timestamp - shifts[latest_timestamp - shifts >= starts[0]]
            if len(window_starts):
                counts = np.searchsorted(starts, window_starts + length) - np.searchsorted(
                    starts, window_starts
                )
                expected = float(np.median(counts))
            else:
                rate = np.searchsorted(starts, latest_timestamp, "right") / max(
                    latest_timestamp - starts[0], DAY
                )
                expected = rate * (length - DAY)
            if expected >= MIN_EXPECTED_SESSIONS or length > 4 * WEEK:
                gaps.append((latest_timestamp, first))
        latest_timestamp = max(latest_timestamp, last)
    return gaps

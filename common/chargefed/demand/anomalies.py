"""Outliers and undeclared closures in a site's demand, judged by the site's own history.

Both are masked as unknown, so they enter neither profiles nor training. Only the given series is
used: pass `series.until(t)` for what was known at time t. A day here is 24 hours, counted from the
series' start.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from chargefed.demand.day_grid import DAY_S, get_weekdays, to_day_number
from chargefed.demand.holidays import is_holiday, is_year_end
from chargefed.demand.series import DemandSeries
from chargefed.runtime.local_time import get_local_day

OUTLIER_FACTOR = 3  # times the reference peak, plus the margin
OUTLIER_MARGIN_KW = 50  # one vehicle on a DC charger, which any site may have
NEW_LEVEL_DAYS = 7  # a peak reached on this many days becomes the reference peak
MIN_CLOSURE_DAYS = 3

_REFERENCE_DAYS = 56
_MIN_ACTIVE_DAYS = 3
_WHOLE_DAY_OUTLIER_HOURS = 3
_IDLE_SHARE = 0.01  # of the median active day's energy
_CLOSURE_PRIOR_ODDS = 0.001  # that a closure starts on a given day
_SUNDAY = 6

type Days = NDArray[np.float64]  # kWh, shape (days, intervals per day)


@dataclass(frozen=True)
class ScreenedSeries:
    series: DemandSeries  # NaN at outliers and during closures
    outlier_starts: NDArray[np.int64]
    outlier_kwh: float
    silent_days: int = 0  # the length of a closure that lasts until the end of the series
    closure_probability: float = 0.0  # that those days are a closure, and not idle by chance

    @property
    def open_probability(self) -> float:
        """The probability of normal demand on the next days. Long closures rarely end."""
        reopening_probability = 2 / max(self.silent_days, MIN_CLOSURE_DAYS) ** 1.75
        return 1 - self.closure_probability * (1 - reopening_probability)


def screen_series(series: DemandSeries) -> ScreenedSeries:
    kwh, is_outage = series.kwh.copy(), np.zeros(len(series.kwh), bool)
    for outage in series.outages:
        first, end = (max(0, t - series.start) // series.step_s for t in outage[:2])
        is_outage[first:end] = True
    days = _split_into_days(kwh, series.step_s)
    is_outlier = _find_outliers(days, series.step_s).reshape(-1)[: len(kwh)]
    outlier_kwh = float(np.nansum(kwh[is_outlier]))
    kwh[is_outlier] = np.nan

    # An outlier proves activity, and the reader has masked an outage's zeros.
    metered_days = _split_into_days(np.where(is_outage, 0, series.kwh), series.step_s)
    outage_days = _split_into_days(is_outage.astype(float), series.step_s).min(axis=1) == 1
    silent_days, closure_probability = 0, 0.0
    for first, end, probability, is_ongoing in _find_closures(series, metered_days, outage_days):
        kwh[first * days.shape[1] : end * days.shape[1]] = np.nan
        if is_ongoing:
            silent_days = min(end, len(kwh) // days.shape[1]) - first
            closure_probability = probability
    outlier_starts = series.start + np.flatnonzero(is_outlier) * series.step_s
    return ScreenedSeries(
        replace(series, kwh=kwh), outlier_starts, outlier_kwh, silent_days, closure_probability
    )


def _split_into_days(values: NDArray[np.float64], step_s: int) -> Days:
    width = DAY_S // step_s
    return np.append(values, np.full(-len(values) % width, np.nan)).reshape(-1, width)


def _find_outliers(days: Days, step_s: int) -> NDArray[np.bool_]:
    """Compare each interval with a high daily peak of the nearest days that had demand."""
    peaks = np.fmax.reduce(days, axis=1)
    is_active = peaks > 0
    if (active_count := int(is_active.sum())) < _MIN_ACTIVE_DAYS:
        return np.zeros(days.shape, bool)
    rank = int(np.clip(active_count // 3, 2, NEW_LEVEL_DAYS))
    windows = sliding_window_view(
        np.pad(peaks[is_active], _REFERENCE_DAYS), 2 * _REFERENCE_DAYS + 1
    )
    margin_kwh = OUTLIER_MARGIN_KW * step_s / 3600
    is_candidate = peaks > margin_kwh
    references = np.partition(windows[is_candidate[is_active]], -rank, axis=1)[:, -rank]
    limits = np.full((len(days), 1), np.inf)
    limits[is_candidate, 0] = OUTLIER_FACTOR * references + margin_kwh
    is_outlier = days > limits
    # With several outliers, the unit of the whole day is presumed wrong. Daylight saving time
    # shifts a local day by an hour against these days, so the adjacent hours are masked too.
    counts, intervals_per_hour = is_outlier.sum(axis=1), 3600 // step_s
    is_whole_day = (counts >= _WHOLE_DAY_OUTLIER_HOURS * intervals_per_hour) | (
        2 * counts > (days > 0).sum(axis=1)
    )
    is_outlier[is_whole_day] = True
    is_outlier[1:, :intervals_per_hour] |= is_whole_day[:-1, None]
    is_outlier[:-1, -intervals_per_hour:] |= is_whole_day[1:, None]
    return is_outlier & ~np.isnan(days)


def _find_closures(
    series: DemandSeries, days: Days, outage_days: NDArray[np.bool_]
) -> list[tuple[int, int, float, bool]]:
    """Return each closure's first day, end day and probability, and whether it is ongoing.

    A run of idle days is a closure if that is more probable than idling by chance, given how often
    the site was idle on those weekdays before.
    """
    totals = np.nansum(days, axis=1)
    if not (is_active := totals > 0).any():
        return []
    is_active = totals > _IDLE_SHARE * np.median(totals[is_active])
    is_known = np.isnan(days).mean(axis=1) < 0.25
    runs = np.flatnonzero(np.diff(np.r_[True, is_active, True])).reshape(-1, 2)
    runs = runs[(runs[:, 1] - runs[:, 0] >= MIN_CLOSURE_DAYS) & (runs[:, 0] > 0)]
    if not len(runs):
        return []
    first_day = to_day_number(get_local_day(series.start + DAY_S / 2, series.timezone))
    day_numbers = first_day + np.arange(len(days))
    holidays = is_holiday(day_numbers, series.timezone, series.region)
    weekdays = np.where(holidays, _SUNDAY, get_weekdays(day_numbers))
    is_evidence = is_known & ~is_year_end(day_numbers)
    closures = []
    for first, end in runs.tolist():
        if is_known[first:end].sum() < MIN_CLOSURE_DAYS:
            continue
        reference = np.flatnonzero(is_evidence[:first])[-_REFERENCE_DAYS:]
        day_counts = np.bincount(weekdays[reference], minlength=7)
        idle_counts = np.bincount(weekdays[reference], ~is_active[reference], 7)
        overall_rate = (idle_counts.sum() + 1) / (len(reference) + 2)
        idle_rates = (idle_counts + 2 * overall_rate) / (day_counts + 2)
        likelihood = idle_rates[weekdays[first:end][is_evidence[first:end]]].prod()
        probability = _CLOSURE_PRIOR_ODDS / (_CLOSURE_PRIOR_ODDS + float(likelihood))
        if outage_days[first:end].any():
            probability = max(probability, 0.9)
        if probability > 0.5:
            closures.append((first, end, probability, end == len(days)))
            is_evidence[first:end] = False
    return closures

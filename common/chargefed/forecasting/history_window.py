"""Statistics of the 16 weeks of demand known at issue time, for a batch of target days.

Arrays are indexed by target day, then by a past day's age, then by slot. A cell is a slot counted
from 1970-01-01: `day * slots_per_day + slot`.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.day_grid import DayGrid, get_weekdays
from chargefed.demand.holidays import compute_holiday_shares, is_year_end
from chargefed.forecasting.day_forecast import QUANTILE_LEVELS

type Floats = NDArray[np.float32]
type Integers = NDArray[np.int64]

WINDOW_DAYS = 112
ISSUE_HOUR = 12
EPSILON = np.float32(1e-6)

_AGES = np.arange(WINDOW_DAYS)
_MONDAY, _FRIDAY, _SATURDAY, _SUNDAY = 0, 4, 5, 6
_FLAG_VALUE = 1.5  # the input value of a calendar flag that is set
_YEAR_END_DISCOUNT, _HOLIDAY_DISCOUNT, _MAX_OUTAGE_DISCOUNT = 0.9, 0.6, 0.8


def compute_issue_cells(days: Integers, slots_per_day: int) -> Integers:
    """Return the first cell that is unobserved at the issue time of each of `days`."""
    return (days - 1) * slots_per_day + ISSUE_HOUR * slots_per_day // 24


@cache
def compute_decay_weights(half_life_days: float) -> Floats:
    # The lower bound avoids subnormal floats, which are slow.
    weights = np.maximum(0.5 ** (_AGES / half_life_days), 1e-9).astype(np.float32)
    weights.flags.writeable = False
    return weights


def compute_log_ratio(value: Floats, baseline: Floats) -> Floats:
    """Return log(`value` / `baseline`), smoothed near zero and clipped to [-2, 2]."""
    return np.log((value + 0.1 * baseline + EPSILON) / (1.1 * baseline + EPSILON)).clip(-2, 2)


class HistoryWindow:
    """For each of `days`, the cells in [since, until).

    Age 0 is the latest observed day, so stale data still fills the window. A kernel is an array of
    weights by age.
    """

    def __init__(self, grid: DayGrid, days: Integers, since: Integers, until: Integers) -> None:
        self.days, self.slots_per_day, self._grid = days, grid.slots_per_day, grid
        cells = grid.first_day * self.slots_per_day + np.flatnonzero(~np.isnan(grid.kwh))
        latest_cells = np.append(since.min() - 1, cells)[np.searchsorted(cells, until)]
        self.end = np.where(latest_cells >= since, latest_cells + 1, until)
        window_days = ((self.end - 1) // self.slots_per_day)[:, None] - _AGES

        kwh = grid.get_rows(window_days)
        first_cells = (window_days * self.slots_per_day)[..., None]
        slots = np.arange(self.slots_per_day)
        is_observed = (
            (slots >= since[:, None, None] - first_cells)
            & (slots < until[:, None, None] - first_cells)
            & ~np.isnan(kwh)
        )
        self.kwh: Floats = np.where(is_observed, kwh, np.float32(0))
        self.observed: Floats = is_observed.astype(np.float32)

        # Column 0 is the target day. A holiday counts as a Sunday with its holiday share, so the
        # calendar attributes below are probabilities.
        all_days = np.hstack([days[:, None], window_days])
        weekdays = get_weekdays(all_days)
        holidays = compute_holiday_shares(all_days, grid.timezone, grid.region)
        self._holidays = holidays = holidays * (weekdays < _SATURDAY)
        self._is_year_end = is_year_end(all_days)
        weekday_shares = np.eye(7, dtype=np.float32)[weekdays] * (1 - holidays[..., None])
        weekday_shares[..., _SUNDAY] += holidays
        days_off = weekday_shares[..., _SATURDAY:].sum(axis=2)
        self._days_off, target_day_off = days_off[:, 1:], days_off[:, :1]
        self.same_weekday = np.vecdot(weekday_shares[:, 1:], weekday_shares[:, :1])
        self.same_type = self._days_off * target_day_off + (1 - self._days_off) * (
            1 - target_day_off
        )

        discounts = np.maximum(
            _YEAR_END_DISCOUNT * (self._is_year_end[:, 1:] > self._is_year_end[:, :1]),
            _HOLIDAY_DISCOUNT * holidays[:, 1:] * (1 - holidays[:, :1]),
        ).astype(np.float32)
        # Axis 1 is the day type: working days, then days off.
        type_masks = np.stack([1 - self._days_off, self._days_off], axis=1)
        type_kernels = type_masks * (compute_decay_weights(28) * (1 - discounts))[:, None] + EPSILON
        self._typical_profiles = self.compute_mean_profiles(self.kwh, type_kernels)
        self._expected_kwh = type_masks.mT @ self._typical_profiles * self.observed
        self._expected_daily_kwh = self._expected_kwh.sum(axis=2)
        self._observed_daily_kwh = self.kwh.sum(axis=2)
        outage_discounts = self._compute_outage_discounts(type_kernels)
        self.day_weights: Floats = (1 - discounts) * (1 - outage_discounts)

    def compute_mean_profiles(self, values: NDArray, kernels: Floats) -> Floats:
        """Return one weighted mean profile per kernel. Unobserved slots get the overall mean."""
        totals, support = kernels @ values.astype(np.float32, copy=False), kernels @ self.observed
        overall = totals.sum(axis=-1, keepdims=True) / (support.sum(axis=-1, keepdims=True) + 1e-20)
        return np.where(support > 0, totals / (support + 1e-20), overall)

    def compute_day_similarity(self) -> Floats:
        """Return each past day's calendar similarity to the target day, independent of age."""
        levels = self._typical_profiles.mean(axis=2) + EPSILON
        # The closer the levels of working days and days off, the higher the other type's weight.
        cross_type = 0.4 * (levels.min(axis=1) / levels.max(axis=1))[:, None] ** 4 + 1e-3
        type_similarity = self.same_type + (1 - self.same_type) * cross_type
        return type_similarity + np.float32(0.7) * self.same_weekday

    def compute_deciles(self, slots: Integers, kernels: Floats) -> list[Floats]:
        """Return weighted deciles of past values per kernel, pooling the last axis of `slots`.

        This is `np.quantile(method="inverted_cdf")`, which with weights loops over rows in Python.
        """
        day_count, row_count, _ = slots.shape
        day_index, age_count = np.arange(day_count)[:, None, None], kernels.shape[2]
        values = self.kwh[:, :age_count].mT[day_index, slots].reshape(day_count, row_count, -1)
        observed = self.observed[:, :age_count].mT[day_index, slots]
        row_index = np.arange(day_count * row_count).reshape(day_count, row_count, 1)
        sample_count = values.shape[2]
        order = values.argsort(axis=-1)
        order += row_index * sample_count  # indices into the flat array
        row_offsets, deciles = row_index.astype(np.float64), []
        for kernel in kernels.transpose(1, 0, 2):
            mass = (observed * kernel[:, None, None]).take(order).cumsum(axis=-1)
            mass /= mass[..., -1:] + 1e-20
            # Adding the row index joins all CDFs into one ascending array, for a single search.
            cdf = mass + row_offsets
            ranks = np.searchsorted(cdf.reshape(-1), QUANTILE_LEVELS + row_index)
            ranks = np.minimum(ranks, (row_index + 1) * sample_count - 1)
            deciles.append(values.take(order.take(ranks)))
        return deciles

    def compute_trend_features(self) -> Floats:
        """Return recent demand relative to expected demand, and statistics of the residuals."""
        expected, observed = self._expected_daily_kwh, self._observed_daily_kwh
        prior = 0.1 * self._typical_profiles.sum(axis=2).mean(axis=1) + EPSILON
        kernels = np.stack([_AGES == 0, _AGES == 1, *map(compute_decay_weights, (1, 3, 8))], axis=1)
        levels = compute_log_ratio(
            observed @ kernels + prior[:, None], expected @ kernels + prior[:, None]
        )

        decay = compute_decay_weights(42)
        residuals = (observed - expected) * np.sqrt(decay * self.day_weights)
        variance = np.vecdot(residuals, residuals) + prior**2
        persistence = np.vecdot(residuals[:, 2:], residuals[:, 1:-1] + residuals[:, :-2]) / variance
        relative_std = np.sqrt(variance / (expected**2 @ decay + prior**2))
        idle_days = np.vecdot(expected, observed.cumsum(axis=1) == 0) / (10 * prior)
        observed_days = self.observed.sum(axis=(1, 2)) / self.slots_per_day
        lag_cells = compute_issue_cells(self.days, self.slots_per_day) - self.end
        holidays = self._holidays[:, 1:] * self._holidays[:, :1]
        statistics = [
            2 * persistence,
            2 * relative_std.clip(max=2) - 1,
            np.log1p(idle_days),
            2 / np.sqrt(1 + observed_days),
            np.log1p((lag_cells / self.slots_per_day).clip(0, 30)),
            compute_log_ratio(
                np.vecdot(observed, holidays) + prior, np.vecdot(expected, holidays) + prior
            ),
        ]
        return np.hstack([2 * levels, np.stack(statistics, axis=1)])

    def compute_autocorrelation(self, smoothing_matrix: Floats) -> Floats:
        """Return residual autocorrelation at lags of 1-3 days and 1-3 weeks: by slot, overall."""
        weights = np.sqrt(compute_decay_weights(56) * self.day_weights)
        residuals = (self.kwh - self._expected_kwh) * weights[..., None]

        def compute_autocovariance(lag: int) -> Floats:
            return np.einsum("das,das->ds", residuals[:, lag:], residuals[:, : WINDOW_DAYS - lag])

        lag_groups = (0,), (1, 2, 3), (7, 14, 21)
        sums = np.stack([sum(map(compute_autocovariance, lags)) for lags in lag_groups], axis=1)
        overall = sums.mean(axis=2, keepdims=True)
        correlations = [
            covariances[:, 1:] / (covariances[:, :1] + EPSILON)
            for covariances in (sums @ smoothing_matrix + overall / 10, overall)
        ]
        return 3 * np.hstack(np.broadcast_arrays(*correlations)).clip(-1, 1)

    def compute_last_hours_features(self) -> Floats:
        """Return the last hour's mean and the last 4 and 12 hours' minima: ongoing sessions."""
        last_two_days = self.kwh[:, 1::-1].reshape(len(self.days), -1)
        slots_per_hour = self.slots_per_day // 24
        latest_index = self.slots_per_day + (self.end - 1) % self.slots_per_day
        indices = latest_index[:, None] - np.arange(12 * slots_per_hour)
        kwh = np.take_along_axis(last_two_days, indices, axis=1)
        return np.stack(
            [kwh[:, :slots_per_hour].mean(1), kwh[:, : 4 * slots_per_hour].min(1), kwh.min(1)],
            axis=1,
        )

    def get_latest_profile(self) -> Floats:
        """Return each slot's value at age 0 or, where that is unobserved, at age 1."""
        return np.where(self.observed[:, :1] > 0, self.kwh[:, :1], self.kwh[:, 1:2])

    def compute_calendar_features(self) -> tuple[Floats, Floats]:
        """Return the target day's weekday flags and holiday flags."""
        weekday, holiday = get_weekdays(self.days), self._holidays[:, 0]
        follows_holiday, precedes_holiday = compute_holiday_shares(
            self.days + np.array([[-1], [1]]), self._grid.timezone, self._grid.region
        )
        is_monday, is_friday = weekday == _MONDAY, weekday == _FRIDAY
        weekday_flags = [
            np.maximum(is_monday, follows_holiday),
            is_friday,
            weekday == _SATURDAY,
            np.maximum(weekday == _SUNDAY, holiday),
        ]
        holiday_flags = [
            holiday,
            follows_holiday * is_friday + precedes_holiday * is_monday,  # bridge day
            self._is_year_end[:, 0],
            self._is_year_end[:, 1:8].mean(axis=1),
        ]
        return (
            (_FLAG_VALUE * np.stack(weekday_flags, axis=1)).astype(np.float32),
            (_FLAG_VALUE * np.stack(holiday_flags, axis=1)).astype(np.float32),
        )

    def _compute_outage_discounts(self, type_kernels: Floats) -> Floats:
        """Discount days under 10% of expected demand, at a regular site that has recovered."""
        expected, observed = self._expected_daily_kwh, self._observed_daily_kwh
        has_recovered = np.cumsum(observed > 0.5 * expected, axis=1) > 0
        is_outage = (observed < 0.1 * expected) & has_recovered
        busy_hours = 24 * np.count_nonzero(self.kwh, axis=2) / self.slots_per_day
        weights = type_kernels / type_kernels.sum(axis=2, keepdims=True)
        regularity = (np.vecdot(weights, busy_hours[:, None]) / 8).clip(max=1) ** 2
        outages_are_rare = np.vecdot(weights, is_outage[:, None]) < 0.25
        discounts = _MAX_OUTAGE_DISCOUNT * regularity * outages_are_rare
        day_discounts = self._days_off * discounts[:, 1:] + (1 - self._days_off) * discounts[:, :1]
        return (is_outage * day_discounts).astype(np.float32)

"""Forecast scores, and the seasonal baselines that a model is compared with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.day_grid import DAY_S, DayGrid, get_day_slots, get_weekdays, to_day_number
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import QUANTILE_LEVELS, DayForecast
from chargefed.forecasting.model import compute_issue_time

# Demand this close to [q10, q90] counts as covered; otherwise every idle interval is a miss.
_COVERAGE_TOLERANCE_KW = 0.05


@dataclass(frozen=True)
class Score:
    """Sums over the intervals with observed demand. Additive across days and sites."""

    intervals: int = 0
    delivered_kwh: float = 0.0
    forecast_kwh: float = 0.0
    quantile_loss_kwh: float = 0.0  # twice the pinball loss, averaged over the deciles
    absolute_error_kwh: float = 0.0  # of the mean
    misses: int = 0  # intervals below q10 or above q90

    def __add__(self, other: Score) -> Score:
        return Score(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def wql(self) -> float | None:
        """Weighted quantile loss: the loss per kWh delivered, or None if `delivered_kwh` is 0."""
        return self.quantile_loss_kwh / self.delivered_kwh if self.delivered_kwh else None

    @property
    def bias(self) -> float | None:
        """Relative error of the summed means: 0.05 is 5% above `delivered_kwh`."""
        return self.forecast_kwh / self.delivered_kwh - 1 if self.delivered_kwh else None

    @property
    def miss_80(self) -> float | None:
        """The fraction of intervals outside [q10, q90]."""
        return self.misses / self.intervals if self.intervals else None


def score_forecasts(forecasts: Sequence[DayForecast], actual: DemandSeries) -> Score:
    """Score one site's `forecasts`, skipping intervals that are NaN in `actual`."""
    if not forecasts:
        return Score()
    kwh = actual.get_kwh_at(np.concatenate([forecast.starts for forecast in forecasts]))
    is_observed = ~np.isnan(kwh)
    kwh = kwh[is_observed]
    mean = np.concatenate([forecast.mean for forecast in forecasts])[is_observed]
    quantiles = np.concatenate([forecast.quantiles for forecast in forecasts])[is_observed]
    errors = kwh[:, None] - quantiles
    quantile_losses = np.abs(errors) + (2 * QUANTILE_LEVELS - 1) * errors
    tolerance_kwh = _COVERAGE_TOLERANCE_KW * actual.resolution_minutes / 60
    return Score(
        intervals=len(kwh),
        delivered_kwh=float(kwh.sum()),
        forecast_kwh=float(mean.sum()),
        quantile_loss_kwh=float(quantile_losses.mean(axis=1).sum()),
        absolute_error_kwh=float(np.abs(kwh - mean).sum()),
        misses=int(((errors[:, 0] < -tolerance_kwh) | (errors[:, -1] > tolerance_kwh)).sum()),
    )


def forecast_last_week(series: DemandSeries, day: date) -> DayForecast:
    """Seasonal naive forecast: the value one week earlier, with gaps filled from up to 8 weeks."""
    return _forecast_from_days(series, day, to_day_number(day) - 7 * np.arange(1, 9), max_samples=1)


def forecast_recent_days(series: DemandSeries, day: date) -> DayForecast:
    """Empirical deciles of each slot on the last 28 weekdays, or the last 12 weekend days."""
    is_weekend = day.weekday() >= 5
    days = to_day_number(day) - np.arange(1, 57)
    same_type_days = days[(get_weekdays(days) >= 5) == is_weekend]
    return _forecast_from_days(series, day, same_type_days, 12 if is_weekend else 28)


def _forecast_from_days(
    series: DemandSeries, day: date, days: NDArray[np.int64], max_samples: int
) -> DayForecast:
    """Use each slot's first `max_samples` observed values on `days`, or zero if it has none."""
    issue_time = compute_issue_time(day, series.timezone)
    history = series.until(issue_time)
    offset = max(0, len(history.kwh) - 60 * DAY_S // history.step_s)
    history = replace(
        history, start=history.start + offset * history.step_s, kwh=history.kwh[offset:]
    )
    grid = DayGrid.from_series(history)
    kwh = grid.get_rows(days).T[get_day_slots(day, series)].astype(np.float64)
    is_sample = ~np.isnan(kwh)
    is_sample &= is_sample.cumsum(axis=1) <= max_samples
    sample_counts = is_sample.sum(axis=1, keepdims=True).clip(min=1)
    # np.nanquantile would loop over the slots in Python.
    samples = np.nan_to_num(np.sort(np.where(is_sample, kwh, np.nan), axis=1))
    ranks = QUANTILE_LEVELS * (sample_counts - 1)
    lower = np.take_along_axis(samples, np.floor(ranks).astype(int), 1)
    upper = np.take_along_axis(samples, np.ceil(ranks).astype(int), 1)
    return DayForecast(
        site_id=series.site_id,
        day=day,
        timezone=series.timezone,
        resolution_minutes=series.resolution_minutes,
        mean=samples.sum(axis=1) / sample_counts[:, 0],
        quantiles=lower + (upper - lower) * (ranks % 1),
        issued_at=issue_time,
        data_until=history.end if is_sample.any() else None,
        model_version=0,
        status="ok" if is_sample.any() else "no-history",
    )

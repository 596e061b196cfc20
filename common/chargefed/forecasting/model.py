"""A site's forecasting model: inference and serialization."""

from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import lru_cache
from typing import Self

import numpy as np

from chargefed.demand.anomalies import screen_series
from chargefed.demand.day_grid import DAY_S, DayGrid, get_day_slots, to_day_number
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import QUANTILE_LEVELS, DayForecast, ForecastStatus
from chargefed.forecasting.features import Examples, label_features
from chargefed.forecasting.history_window import ISSUE_HOUR, WINDOW_DAYS
from chargefed.forecasting.network import (
    LAYOUT,
    append_weather_columns,
    compute_predictions,
    compute_weather_factors,
    forward,
)
from chargefed.forecasting.profiles import FeatureBatch, build_features
from chargefed.forecasting.round_types import Weights
from chargefed.runtime.local_time import get_local_timestamp, list_interval_starts
from chargefed.runtime.serialization import Arrays, dump_arrays, load_arrays

STALE_AFTER_S = 2 * DAY_S
MASKED_STATUS_S = 28 * DAY_S  # how long a masked outlier shows in the status

_FORMAT_VERSION = 2
_STORED_SHAPES = {
    "weights": (LAYOUT.size,),
    "version": (1,),
    "private_share": (1,),
    "federation_share": (1,),
}


def compute_issue_time(day: date, timezone: str) -> int:
    """Return the data cutoff of the forecast for `day`: `ISSUE_HOUR` on the previous day."""
    return get_local_timestamp(day - timedelta(days=1), timezone, ISSUE_HOUR)


@dataclass(frozen=True)
class ForecastInput:
    """The features of one target day, with their history and issue time. Model-independent."""

    day: date
    issued_at: int
    history: DemandSeries
    features: FeatureBatch
    status: ForecastStatus
    data_until: int | None
    open_probability: float  # below 1 while the site is silent

    @classmethod
    def from_series(cls, series: DemandSeries, day: date, now: float) -> Self:
        issued_at = min(int(now), compute_issue_time(day, series.timezone))
        known = series.until(issued_at)
        screened = screen_series(known)
        history = trim_to_history_window(screened.series)
        grid, days = DayGrid.from_series(history), np.array([to_day_number(day)])
        since, until = np.array([grid.first_day * grid.slots_per_day]), days * grid.slots_per_day
        features = build_features(grid, days, since, until, get_day_slots(day, series)[None])
        # Masked readings and the zeros of a closure have arrived, so they do not make data stale.
        observed_until = trim_to_history_window(known).end
        data_until = max([observed_until, *(min(o.end, known.end) for o in known.outages)])
        if not len(history.kwh):
            return cls(day, issued_at, history, features, "no-history", None, 1)
        status: ForecastStatus = "ok"
        if compute_issue_time(day, series.timezone) - data_until > STALE_AFTER_S:
            status = "stale"
        elif screened.silent_days:
            status = "silent"
        elif (screened.outlier_starts > data_until - MASKED_STATUS_S).any():
            status = "masked"
        return cls(day, issued_at, history, features, status, data_until, screened.open_probability)

    def build_examples(self, actual: DemandSeries) -> Examples:
        """Label the features with the demand in `actual`, keeping one row per hour."""
        starts = list_interval_starts(self.day, actual.timezone, actual.resolution_minutes)
        kwh, days = (
            actual.get_kwh_at(starts).astype(np.float32),
            np.array([to_day_number(self.day)]),
        )
        slots_per_hour = 60 // actual.resolution_minutes
        examples = label_features(self.features, kwh[None], days, slots_per_hour)
        return examples.take(slice(None, None, slots_per_hour))


@dataclass(frozen=True)
class SiteModel:
    weights: Weights
    version: int  # of the shared model that `weights` derive from
    private_share: float = 0.0  # the fraction of the site's fine-tuning delta applied, in [0, 1]
    federation_share: float = 1.0  # of the way from the first model to the shared one, in [0, 1]

    @classmethod
    def from_shared_weights(cls, weights: Weights, version: int) -> Self:
        return cls(weights, version)

    def forecast_day(self, series: DemandSeries, day: date, now: float) -> DayForecast:
        """Forecast `day` from the data before both `now` and the issue time of `day`."""
        return self.predict(ForecastInput.from_series(series, day, now))

    def predict(self, forecast_input: ForecastInput) -> DayForecast:
        features, history = forecast_input.features, forecast_input.history
        outputs = forward(self.weights, features.inputs[0])
        scaled = compute_predictions(outputs, features.baseline_profiles[0])
        kwh = (scaled.clip(min=0) * features.scale_kwh[0, :, None]).astype(np.float64)
        weather_factors = compute_weather_factors(outputs)
        return DayForecast(
            site_id=history.site_id,
            day=forecast_input.day,
            timezone=history.timezone,
            resolution_minutes=history.resolution_minutes,
            mean=kwh[:, -1] * forecast_input.open_probability,
            quantiles=_mix_with_zero(np.sort(kwh[:, :-1], axis=1), forecast_input.open_probability),
            issued_at=forecast_input.issued_at,
            data_until=forecast_input.data_until,
            model_version=self.version,
            status=forecast_input.status,
            weather_ratio=float(np.maximum(weather_factors, 1 / weather_factors).max()),
        )

    def to_bytes(self) -> bytes:
        arrays: dict[str, np.ndarray] = {
            "weights": self.weights,
            "version": np.array([self.version]),
            "private_share": np.array([self.private_share]),
            "federation_share": np.array([self.federation_share]),
        }
        return dump_arrays(arrays, _FORMAT_VERSION)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = load_arrays(
            content, "the site's model", _FORMAT_VERSION, _STORED_SHAPES, {1: _migrate_version_1}
        )
        scalars = (arrays[name].item() for name in ("version", "private_share", "federation_share"))
        return cls(arrays["weights"], *scalars)


def _mix_with_zero(deciles: np.ndarray, probability: float) -> np.ndarray:
    """Return the deciles of demand that follows `deciles` with `probability`, and is else zero."""
    return np.maximum.accumulate(deciles @ _compute_mixing_weights(probability), axis=1)


@lru_cache(maxsize=64)
def _compute_mixing_weights(probability: float) -> np.ndarray:
    levels = 1 - (1 - QUANTILE_LEVELS) / probability
    knots = np.r_[0, QUANTILE_LEVELS]
    return np.stack([np.interp(levels, knots, row) for row in np.eye(len(knots))[1:]])


def _migrate_version_1(arrays: Arrays) -> Arrays:
    weights = append_weather_columns(arrays["weights"])
    return arrays | {"weights": weights, "federation_share": np.ones(1)}


def trim_to_history_window(series: DemandSeries) -> DemandSeries:
    """Keep the `WINDOW_DAYS` + 1 days that end with the latest observed interval."""
    observed = np.flatnonzero(~np.isnan(series.kwh))
    end = int(observed[-1]) + 1 if len(observed) else 0
    begin = max(0, end - (WINDOW_DAYS + 1) * DAY_S // series.step_s)
    return replace(series, start=series.start + begin * series.step_s, kwh=series.kwh[begin:end])

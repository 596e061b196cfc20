"""One site's part of the owner's statement: tomorrow's forecast and recent accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Self

import numpy as np

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.forecasting.metrics import Score, forecast_last_week, score_forecasts
from chargefed.forecasting.model import SiteModel
from chargefed.runtime.local_time import get_local_day
from cs_client.sites.site import Site

SCORED_DAY_COUNT = 14


@dataclass(frozen=True)
class Accuracy:
    """The current model's score on recent days. It is optimistic if the model trained on them."""

    first_day: date
    last_day: date
    model_score: Score
    last_week_score: Score

    @classmethod
    def combine(cls, parts: Sequence[Self]) -> Self:
        return cls(
            min(part.first_day for part in parts),
            max(part.last_day for part in parts),
            sum((part.model_score for part in parts), Score()),
            sum((part.last_week_score for part in parts), Score()),
        )


@dataclass(frozen=True)
class SiteReport:
    series: DemandSeries
    model: SiteModel
    forecast: DayForecast
    is_closed: bool  # on the day of `forecast`, by the owner's declaration
    scored_forecasts: list[DayForecast]
    accuracy: Accuracy | None

    @property
    def forecast_kwh(self) -> float:
        return float(self.forecast.mean.sum())

    @property
    def state(self) -> str:
        return "closed" if self.is_closed else self.forecast.status


def build_site_report(site: Site, model: SiteModel, day: date, now: int) -> SiteReport:
    series, accuracy = site.plausible_series, None
    forecasts = [site.forecast_day(model, past, now) for past in _select_scored_days(series, now)]
    forecasts = [forecast for forecast in forecasts if forecast.status != "no-history"]
    if (score := score_forecasts(forecasts, series)).intervals:
        baseline = [forecast_last_week(series, forecast.day) for forecast in forecasts]
        baseline_score = score_forecasts(baseline, series)
        accuracy = Accuracy(forecasts[0].day, forecasts[-1].day, score, baseline_score)
    forecast = site.forecast_day(model, day, now)
    return SiteReport(series, model, forecast, site.is_closed(day), forecasts, accuracy)


def _select_scored_days(series: DemandSeries, now: int) -> list[date]:
    """The SCORED_DAY_COUNT complete days before `now` or the end of the data, if earlier."""
    known_starts = series.starts[~np.isnan(series.kwh)]
    if not len(known_starts):
        return []
    end_day = get_local_day(min(now, int(known_starts[-1]) + series.step_s), series.timezone)
    return [end_day - timedelta(days=offset) for offset in range(SCORED_DAY_COUNT, 0, -1)]

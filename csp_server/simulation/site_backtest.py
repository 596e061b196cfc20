"""One site's part of a backtest. It lives in a worker of the executor, with its training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.adaptation import SiteAdapter
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.forecasting.features import Examples
from chargefed.forecasting.metrics import (
    Score,
    forecast_last_week,
    forecast_recent_days,
    score_forecasts,
)
from chargefed.forecasting.model import ForecastInput, SiteModel, compute_issue_time
from chargefed.forecasting.network import LAYOUT
from chargefed.forecasting.round_types import Task, TrainingResult
from chargefed.runtime.identifiers import StationId
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.training.learner_factory import create_learner
from csp_server.simulation.attacks import Attack, ColludingAttackers


@dataclass(frozen=True)
class PeriodResult:
    """A site's forecasts and scores for the days between two campaigns."""

    forecasts: list[DayForecast]
    alone_forecasts: list[DayForecast]
    scores: dict[str, Score]  # by method
    private_share: float  # of the last day's model


class SiteBacktest:
    def __init__(
        self,
        series: DemandSeries,
        noise_seed: tuple[int, int],
        privacy: PrivacyPolicy,
        attack: Attack | None,
    ) -> None:
        self._series = series
        self._learner = create_learner(
            StationId(series.site_id), noise=SeededNoise(noise_seed), policy=privacy
        )
        # A generator per site makes the result independent of the order in which sites train.
        self._attackers = (
            ColludingAttackers(replace(attack, seed=attack.seed + 1 + noise_seed[1]), LAYOUT)
            if attack
            else None
        )

    def observe_until(self, day: date) -> int:
        """Load the data known at the issue time of `day`; return the number of training rows."""
        self._learner.set_series(self._series.until(compute_issue_time(day, self._series.timezone)))
        return len(self._learner.examples)

    def take_examples(self, rows: NDArray[np.bool_]) -> Examples:
        return self._learner.examples.take(rows)

    def train(self, task: Task | None) -> TrainingResult | None:
        if task is None:
            return None
        if self._attackers:
            return self._attackers.train(self._learner, task)
        return self._learner.train(task)

    def forecast_period(
        self,
        days: Sequence[date],
        shared: SiteModel,
        baselines: Mapping[str, SiteModel],
        fine_tune: bool,
    ) -> PeriodResult:
        """Forecast the consecutive `days`. Without `baselines`, only "federation" is run."""
        series, history = self._series, self._learner.history
        forecast_inputs = [_build_forecast_input(series, day) for day in days]
        adapter = SiteAdapter(shared.weights, shared.version, history, fine_tune=fine_tune)
        site_models = list(adapter.iterate_daily_models(forecast_inputs))
        forecasts = {
            "federation": list(map(SiteModel.predict, site_models, forecast_inputs, strict=True))
        }
        if baselines:
            tuner = adapter if fine_tune else SiteAdapter(shared.weights, 0, history)
            # A federation share of 0 is the first model, fine-tuned.
            models = {"shared": shared, "alone": tuner.get_model(0.0), **baselines}
            for name, model in models.items():
                forecasts[name] = list(map(model.predict, forecast_inputs))
            forecasts["recent-days"] = [forecast_recent_days(series, day) for day in days]
            forecasts["last-week"] = [forecast_last_week(series, day) for day in days]
        return PeriodResult(
            forecasts["federation"],
            forecasts.get("alone", []),
            {method: score_forecasts(values, series) for method, values in forecasts.items()},
            site_models[-1].private_share,
        )


def forecast_days(
    series: DemandSeries, days: Sequence[date], model: SiteModel
) -> list[DayForecast]:
    return [model.predict(_build_forecast_input(series, day)) for day in days]


def _build_forecast_input(series: DemandSeries, day: date) -> ForecastInput:
    return ForecastInput.from_series(series, day, compute_issue_time(day, series.timezone))

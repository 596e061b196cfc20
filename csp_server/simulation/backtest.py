"""Backtest the service's station, round and privacy code on historical days.

Each forecast uses only `series.until(timestamp)`, with `timestamp` at or before its issue time.
Each site is simulated as its own station.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import batched
from typing import Any

import numpy as np

from chargefed.demand.day_grid import DAY_S
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.forecasting.metrics import (
    Score,
)
from chargefed.forecasting.model import SiteModel, compute_issue_time
from chargefed.forecasting.network import LAYOUT
from chargefed.forecasting.round_types import Task, Update, Weights
from chargefed.runtime.errors import InputError
from chargefed.runtime.executor import Executor, Handle
from chargefed.runtime.identifiers import SiteId, StationId
from chargefed.runtime.local_time import get_local_day
from cs_client.privacy.policy import PrivacyPolicy
from csp_server.federation.first_model import prepare_first_model
from csp_server.federation.policy import DEFAULT_BUDGET_SHARE, Policy
from csp_server.federation.round import RoundReport
from csp_server.federation.state import FederationState
from csp_server.federation.update_scoring import ReferenceEvaluator
from csp_server.simulation.attacks import Attack, ColludingAttackers
from csp_server.simulation.baselines import sample_pooled_rows, train_pooled_model
from csp_server.simulation.campaign import Campaign, run_rounds
from csp_server.simulation.site_backtest import PeriodResult, SiteBacktest, forecast_days

METHODS = {
    "federation": "The federation, as the station forecasts",
    "shared": "The federation's model without private adaptation",
    "first-model": "The first model, trained on simulated sites only",
    "alone": "Training alone: the first model, adapted by the site without joining",
    "pooled": "The first model trained on all sites' raw data together",
    "recent-days": "The profile of recent days",
    "last-week": "Last week's profile",
}
MIN_HISTORY_DAYS = 2  # the first forecast is issued at 12:00 on the second day
MIN_WARMUP_AGE_DAYS = 7  # of the data; earlier forecasts are unlike later ones


@dataclass(frozen=True)
class BacktestSettings:
    days: int
    seed: int = 0
    adapt: bool = True
    compare: bool = True  # if False, only the "federation" method is run
    retrain_days: int = 28
    warmup_days: int = 0  # forecast before the scored days, to give the bid a history
    attack: Attack | None = None
    policy: Policy = field(default_factory=lambda: Policy(budget_share=DEFAULT_BUDGET_SHARE))
    privacy: PrivacyPolicy = field(default_factory=PrivacyPolicy)


@dataclass(frozen=True)
class SiteResult:
    actual_demand: DemandSeries
    forecasts: Sequence[DayForecast]  # the federation's, one per day
    scores: Mapping[str, Score]  # by METHODS
    attacker: bool
    dequeued_round: int | None
    trust: float
    cluster: int
    reward_kwh: float  # over all campaigns
    private_share: float  # of the newest model
    alone_forecasts: Sequence[DayForecast] = ()  # of the method "alone", if it was run
    warmup_forecasts: Sequence[DayForecast] = ()
    dequeued_from: date | None = None  # the first delivery day after `dequeued_round`

    @property
    def site_id(self) -> SiteId:
        return self.actual_demand.site_id

    def compute_gain_over(self, method: str) -> float | None:
        """Return the relative reduction in quantile loss against `method`: 0.05 is 5% lower.

        Return None for a site that delivered nothing.
        """
        baseline_loss = self.scores.get(method, Score()).quantile_loss_kwh
        return (
            1 - self.scores["federation"].quantile_loss_kwh / baseline_loss
            if baseline_loss and self.scores["federation"].delivered_kwh
            else None
        )


@dataclass(frozen=True)
class Backtest:
    settings: BacktestSettings
    days: Sequence[date]
    sites: Sequence[SiteResult]
    reports: Sequence[RoundReport]  # of all campaigns

    @property
    def scores(self) -> dict[str, Score]:
        """The honest sites' total score for each method."""
        honest = [site.scores for site in self.sites if not site.attacker]
        return {method: sum((scores[method] for scores in honest), Score()) for method in honest[0]}


def run_backtest(
    fleet: Sequence[DemandSeries],
    settings: BacktestSettings,
    on_progress: Callable[[str], None] = lambda _: None,
    executor: Executor | None = None,
) -> Backtest:
    """Run the backtest, with the same result on any `executor`; by default in this thread.

    All series in `fleet` must share one time zone and resolution.
    """
    fleet = sorted(fleet, key=lambda series: series.site_id)
    days = select_scored_days(fleet, settings.days)
    run = _BacktestRun(fleet, settings, executor or Executor(), on_progress)
    state: Weights | FederationState = run.first_model
    reports: list[RoundReport] = []
    awards: Counter[StationId] = Counter()
    periods: list[list[PeriodResult]] = []
    dequeued_from: dict[StationId, date] = {}
    with run.create_sites(first_stream=0, attack=settings.attack) as sites:
        for period in batched(days, settings.retrain_days, strict=False):
            row_counts = run.observe_until(sites, period[0])
            pool_kwh = _sum_recent_kwh(fleet, period[0], len(period))
            campaign = run.run_campaign(sites, state, settings.attack, pool_kwh)
            state = campaign.state
            reports += campaign.reports
            awards.update(campaign.awards)
            for station_id, member in state.members.items():
                if member.dequeued:
                    dequeued_from.setdefault(station_id, period[0])
            baselines = run.train_baselines(sites, row_counts) if settings.compare else {}
            periods.append(run.forecast_period(sites, period, campaign, baselines))
    # Last, so that these forecasts and the training rows are not in memory together.
    warmup = run.forecast_warmup_days(days[0])

    results = []
    for series, warmup_forecasts, *parts in zip(fleet, warmup, *periods, strict=True):
        station_id = StationId(series.site_id)
        member = campaign.state.members[station_id]
        result = SiteResult(
            actual_demand=series,
            forecasts=[forecast for part in parts for forecast in part.forecasts],
            scores={
                method: sum((part.scores[method] for part in parts), Score())
                for method in METHODS
                if method in parts[0].scores
            },
            attacker=settings.attack is not None and station_id in settings.attack.attackers,
            dequeued_round=member.dequeued_round,
            trust=member.trust,
            cluster=member.cluster,
            reward_kwh=float(awards[station_id]),
            private_share=parts[-1].private_share,
            alone_forecasts=[forecast for part in parts for forecast in part.alone_forecasts],
            warmup_forecasts=warmup_forecasts,
            dequeued_from=dequeued_from.get(station_id),
        )
        results.append(result)
    return Backtest(settings, days, results, reports)


class _BacktestRun:
    """The provider's side of each step. `sites` are handles of `SiteBacktest`, in fleet order."""

    def __init__(
        self,
        fleet: Sequence[DemandSeries],
        settings: BacktestSettings,
        executor: Executor,
        on_progress: Callable[[str], None],
    ) -> None:
        self._fleet, self._settings = fleet, settings
        self._executor, self._on_progress = executor, on_progress
        self._station_ids = [StationId(series.site_id) for series in fleet]
        self.first_model, reference = prepare_first_model(
            [], fleet[0].resolution_minutes, seed=settings.seed
        )
        self._evaluator = ReferenceEvaluator(reference)

    def create_sites(
        self, first_stream: int, attack: Attack | None
    ) -> AbstractContextManager[list[Handle]]:
        arguments = [
            (series, (self._settings.seed, stream), self._settings.privacy, attack)
            for stream, series in enumerate(self._fleet, first_stream)
        ]
        return self._executor.create_objects(SiteBacktest, arguments)

    def observe_until(self, sites: Sequence[Handle], day: date) -> list[int]:
        arguments = ((site, day) for site in sites)
        return self._map_sites("Building training rows", SiteBacktest.observe_until, arguments)

    def run_campaign(
        self,
        sites: Sequence[Handle],
        start: Weights | FederationState,
        attack: Attack | None = None,
        pool_kwh: float | None = None,
    ) -> Campaign:
        attackers = ColludingAttackers(attack, LAYOUT) if attack else None

        def train_stations(tasks: Mapping[StationId, Task]) -> list[Update]:
            label = f"Training, round {max((task.round for task in tasks.values()), default=0)}"
            arguments = zip(sites, map(tasks.get, self._station_ids), strict=True)
            responses = self._map_sites(label, SiteBacktest.train, arguments)
            updates = [update for update in responses if isinstance(update, Update)]
            return attackers.tamper_updates(updates, tasks) if attackers else updates

        return run_rounds(
            self._station_ids,
            train_stations,
            start,
            self._evaluator,
            self._settings.policy,
            pool_kwh=pool_kwh,
        )

    def train_baselines(
        self, sites: Sequence[Handle], row_counts: Sequence[int]
    ) -> dict[str, SiteModel]:
        seed = self._settings.seed
        arguments = zip(sites, sample_pooled_rows(row_counts, seed), strict=True)
        samples = self._map_sites("Pooling raw data", SiteBacktest.take_examples, arguments)
        return {
            "first-model": SiteModel.from_shared_weights(self.first_model, 0),
            "pooled": train_pooled_model(self.first_model, samples, seed),
        }

    def forecast_period(
        self,
        sites: Sequence[Handle],
        days: Sequence[date],
        campaign: Campaign,
        baselines: Mapping[str, SiteModel],
    ) -> list[PeriodResult]:
        version = campaign.state.published.version
        arguments = (
            (site, days, SiteModel(weights, version), baselines, self._settings.adapt)
            for site, weights in zip(
                sites, map(campaign.get_published_model, self._station_ids), strict=True
            )
        )
        label = f"Forecasting {days[0]} to {days[-1]}"
        return self._map_sites(label, SiteBacktest.forecast_period, arguments)

    def forecast_warmup_days(self, first_scored_day: date) -> list[list[DayForecast]]:
        """Forecast each site's days before `first_scored_day`, without affecting the scored days.

        The first model stands in for the federation's. With weather, a separate campaign trains it
        first, or the bid would learn to add an effect that the scored forecasts already contain.
        """
        fleet = self._fleet
        data_start = get_local_day(min(series.start for series in fleet), fleet[0].timezone)
        day_count = min(
            self._settings.warmup_days, (first_scored_day - data_start).days - MIN_WARMUP_AGE_DAYS
        )
        days = [first_scored_day - timedelta(days=age) for age in range(day_count, 0, -1)]
        weights = [self.first_model] * len(fleet)
        if days and any(series.weather is not None for series in fleet):
            with self.create_sites(first_stream=len(fleet), attack=None) as sites:
                self.observe_until(sites, days[0])
                campaign = self.run_campaign(sites, self.first_model)
            weights = list(map(campaign.get_published_model, self._station_ids))
        arguments = (
            (series, days, SiteModel.from_shared_weights(site_weights, 0))
            for series, site_weights in zip(fleet, weights, strict=True)
        )
        return self._map_sites("Forecasting the warm-up days", forecast_days, arguments)

    def _map_sites[Result](
        self, label: str, function: Callable[..., Result], arguments: Iterable[tuple[Any, ...]]
    ) -> list[Result]:
        results = []
        for result in self._executor.map_tasks(function, arguments):
            results.append(result)
            self._on_progress(f"{label}, site {len(results)} of {len(self._fleet)}")
        return results


def _sum_recent_kwh(fleet: Sequence[DemandSeries], day: date, day_count: int) -> float:
    """Return the fleet's energy in the `day_count` days that end with the issue time of `day`."""
    issue_time = compute_issue_time(day, fleet[0].timezone)
    starts = np.arange(issue_time - day_count * DAY_S, issue_time, fleet[0].step_s)
    return float(np.nansum([series.get_kwh_at(starts) for series in fleet]))


def select_scored_days(fleet: Sequence[DemandSeries], day_count: int) -> list[date]:
    """Return the last `day_count` complete local days of the fleet's data."""
    if day_count < 1:
        raise InputError(f"a backtest needs at least one day, got {day_count}")
    known = [starts for series in fleet if len(starts := series.starts[~np.isnan(series.kwh)])]
    if not known:
        raise InputError("the data holds no known demand")
    zone = fleet[0].timezone
    begin = get_local_day(min(starts[0] for starts in known), zone)
    end = get_local_day(max(starts[-1] for starts in known) + fleet[0].step_s, zone)
    max_count = (end - begin).days - MIN_HISTORY_DAYS
    if day_count > max_count:
        remedy = f"use --days {max_count} or fewer" if max_count > 0 else "give more data"
        raise InputError(
            f"too few days: the data covers {(end - begin).days} from {begin}, and forecasting "
            f"{day_count} needs {MIN_HISTORY_DAYS} more before them; {remedy}"
        )
    return [end - timedelta(days=days_back) for days_back in range(day_count, 0, -1)]

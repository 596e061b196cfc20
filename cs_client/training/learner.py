"""A site's training and adaptation. Uses no clock or socket."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.adaptation import adapt_model
from chargefed.forecasting.dataset import TrainingDataset, build_dataset
from chargefed.forecasting.features import Examples
from chargefed.forecasting.model import SiteModel
from chargefed.forecasting.network import LAYOUT, compute_mean_loss
from chargefed.forecasting.round_types import (
    MAX_CHECKABLE_NOISE,
    SkippedRound,
    Task,
    TrainingResult,
    Update,
    Weights,
    quantize_delta,
)
from chargefed.runtime.identifiers import SiteId, StationId
from cs_client.privacy.noise import NoiseSource
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.privacy.row_ledger import PooledLedger, RowPrivacyLedger
from cs_client.training.local_round import train_locally

MIN_TRAINING_ROWS = 72  # three days; an update from fewer rows reveals too much about each

ALLOWANCE_EXHAUSTED = (
    "the privacy allowance (privacy.max_exposure) is exhausted; "
    "the station trains again when it has new days of data"
)

_MIN_HELD_OUT_DAYS = 3
_LOSS_NOISE_STD = 0.001  # relative; early stopping must still detect improvements of this size


class Learner:
    def __init__(
        self,
        station_id: StationId,
        *,
        noise: NoiseSource,
        policy: PrivacyPolicy,
        ledger: RowPrivacyLedger | None = None,
    ) -> None:
        self.station_id = station_id
        self._noise, self._policy = noise, policy
        self._ledger = ledger or RowPrivacyLedger()
        self._series = DemandSeries(SiteId(""), "UTC", 60, 0, np.empty(0))
        self._held_out_by_campaign: dict[int, Examples] = {}  # the current campaign only

    def set_series(self, series: DemandSeries) -> None:
        """Replace the demand series. `dataset` is rebuilt on its next use."""
        self._series = series
        self.__dict__.pop("dataset", None)

    @cached_property
    def dataset(self) -> TrainingDataset:
        return build_dataset(self._series)

    @property
    def history(self) -> Examples:
        return self.dataset.history

    @property
    def examples(self) -> Examples:
        return self.dataset.examples

    def train(self, task: Task, *other_sites: Self) -> TrainingResult:
        """Run one round on the rows of this site and `other_sites`, charging each site's ledger.

        Raises `TaskRefusedError` if `task` violates the privacy policy.
        """
        sites = [site for site in (self, *other_sites) if len(site.examples) >= MIN_TRAINING_ROWS]
        if not sites:
            return SkippedRound(task.round)
        parts = []
        for site in sites:
            rows = site._ledger.drop_exhausted_days(site.examples, self._policy.max_exposure)
            if len(rows) >= MIN_TRAINING_ROWS:
                parts.append((site._ledger, rows))
        if not parts:
            return SkippedRound(task.round, ALLOWANCE_EXHAUSTED)
        usable_rows = Examples.concatenate([rows for _, rows in parts])
        delta = train_locally(
            task,
            usable_rows,
            noise=self._noise,
            policy=self._policy,
            ledger=PooledLedger(parts),
            # Not derived from the rows, which crafted weather could then probe without noise.
            has_weather=self._series.weather is not None,
        )
        codes, scales = quantize_delta(delta, LAYOUT)
        return Update(
            self.station_id,
            task.round,
            codes,
            scales,
            # Not len(usable_rows), which would reveal how many rows a crafted model exhausted.
            example_count=sum(len(site.examples) for site in sites),
            held_out_loss=self._compute_held_out_loss(task, sites),
            private=self._policy.noise > MAX_CHECKABLE_NOISE,
        )

    def adapt_model(self, weights: Weights, version: int) -> SiteModel:
        return adapt_model(weights, version, self.history)

    def _get_held_out_rows(self, task: Task) -> Examples:
        # Losses are compared across a campaign's rounds, so its held-out rows must not change.
        if task.campaign not in self._held_out_by_campaign:
            self._held_out_by_campaign = {task.campaign: self.dataset.held_out}
        return self._held_out_by_campaign[task.campaign]

    def _compute_held_out_loss(self, task: Task, sites: Sequence[Self]) -> float | None:
        held_out = Examples.concatenate([site._get_held_out_rows(task) for site in sites])
        if len(np.unique(held_out.days)) < _MIN_HELD_OUT_DAYS:
            return None
        loss = float(compute_mean_loss(task.weights, held_out.inputs, held_out.targets))
        if not self._policy.noise:
            return loss
        # The provider chooses the weights, so an exact loss would be an exact query of these rows.
        return loss * math.exp(_LOSS_NOISE_STD * self._noise.sample_normal(1)[0])

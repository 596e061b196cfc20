"""Training with differential privacy. The privacy unit is one site's readings in a 28-day block.

An ordinary training row depends on 16 weeks of history, so one session affects thousands of rows
and a per-row guarantee would not cover it. Here each block's rows are built from that block's
readings only. Each block is trained separately and its result is normalized to unit length, so
replacing one block's readings changes the sum by at most 2. Gaussian noise is calibrated to that.

The sites, the blocks that each spans, the time zone and the resolution are treated as public.
"""

import math
from dataclasses import replace
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.day_grid import DAY_S
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.features import Examples, build_examples
from chargefed.forecasting.network import LAYOUT, OUTPUT_LAYER
from chargefed.forecasting.round_types import (
    SkippedRound,
    Task,
    TrainingResult,
    TrainingSettings,
    Update,
    Weights,
    quantize_delta,
)
from chargefed.runtime.identifiers import StationId
from cs_client.privacy.budget import BLOCK_DAYS, PrivacyBudget
from cs_client.privacy.noise import NoiseSource
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.training.learner import Learner
from cs_client.training.local_round import compute_bounded_delta, run_ssgd

SENSITIVITY = 2

_BLOCK_S = BLOCK_DAYS * DAY_S
_FIRST_MONDAY_S = 4 * DAY_S  # 1970-01-05
_MAX_BLOCKS = 26


def split_into_blocks(series: DemandSeries) -> dict[date, DemandSeries]:
    """Return the latest 26 completed blocks by first day. Intervals are assigned by start time."""
    if not len(series.kwh):
        return {}
    first_index, end_index = ((t - _FIRST_MONDAY_S) // _BLOCK_S for t in (series.start, series.end))
    blocks = {}
    for index in range(first_index, end_index)[-_MAX_BLOCKS:]:
        block_start = _FIRST_MONDAY_S + index * _BLOCK_S
        begin, end = (
            max(0, -((series.start - timestamp) // series.step_s))
            for timestamp in (block_start, block_start + _BLOCK_S)
        )
        blocks[datetime.fromtimestamp(block_start, UTC).date()] = replace(
            series, start=series.start + begin * series.step_s, kwh=series.kwh[begin:end]
        )
    return blocks


class PrivateLearner(Learner):
    """Produces differentially private updates. Local adaptation still uses the whole series."""

    def __init__(
        self,
        station_id: StationId,
        *,
        noise: NoiseSource,
        policy: PrivacyPolicy,
        budget: PrivacyBudget,
    ) -> None:
        super().__init__(station_id, noise=noise, policy=policy)
        self._budget = budget

    def set_series(self, series: DemandSeries) -> None:
        super().set_series(series)
        self.__dict__.pop("blocks", None)

    @cached_property
    def blocks(self) -> dict[date, Examples]:
        """The training rows of each block, by the block's first day."""
        blocks = split_into_blocks(self._series)
        return {day: build_examples(block) for day, block in blocks.items()}

    def train(self, task: Task, *other_sites: Self) -> TrainingResult:
        settings = self._policy.enforce_limits(task.settings)
        self._policy.validate_model(task.weights, LAYOUT)
        sites = [site for site in (self, *other_sites) if site.blocks]
        if not sites:
            return SkippedRound(task.round)
        charged_blocks = [
            site.blocks[day] for site in sites for day in site._budget.charge_round(site.blocks)
        ]
        if not charged_blocks:
            return SkippedRound(
                task.round,
                "the differential-privacy budget is spent; "
                f"the station trains again when its next block of {BLOCK_DAYS} days ends",
            )
        displacement = np.zeros(LAYOUT.size, np.float32)
        output_layer = LAYOUT.split_layers(displacement)[OUTPUT_LAYER]
        noise_std = SENSITIVITY * self._budget.noise_multiplier
        total = noise_std * self._noise.sample_normal(output_layer.size).reshape(output_layer.shape)
        for block in charged_blocks:
            total += self._compute_block_direction(task.weights, block, settings)
        # Rescale the noise to that of an ordinary update, to limit its effect on the shared model.
        noise_norm = math.sqrt(settings.steps / settings.batches)
        output_layer[:] = total * (noise_norm / noise_std / math.sqrt(output_layer.shape[1]))
        codes, scales = quantize_delta(compute_bounded_delta(displacement, settings), LAYOUT)
        # The true row count and held-out loss depend on the readings, so neither is sent.
        return Update(
            self.station_id,
            task.round,
            codes,
            scales,
            example_count=24 * BLOCK_DAYS,
            held_out_loss=None,
            private=True,
        )

    def _compute_block_direction(
        self, weights: Weights, examples: Examples, settings: TrainingSettings
    ) -> NDArray[np.float64]:
        """Return one block's normalized displacement of the output layer.

        The hidden layers are frozen, because noise would dominate the signal in their parameters.
        """
        if not len(examples):
            return np.zeros(LAYOUT.layers[OUTPUT_LAYER])
        draws = self._noise.sample_indices(len(examples), settings.draw_count)
        clip_norms = np.zeros((len(LAYOUT.layers), len(draws)), np.float32)
        clip_norms[OUTPUT_LAYER] = np.inf
        displacement, _ = run_ssgd(weights, examples, draws, settings, clip_norms=clip_norms)
        output_layer = LAYOUT.split_layers(displacement)[OUTPUT_LAYER].astype(np.float64)
        return output_layer / (np.linalg.norm(output_layer) + 1e-9)

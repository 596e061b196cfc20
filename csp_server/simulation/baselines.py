"""The centralized baseline: training without privacy."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.features import Examples
from chargefed.forecasting.fitting import fit_weights
from chargefed.forecasting.model import SiteModel
from chargefed.forecasting.round_types import Weights

_POOLED_ROWS = 100_000


def sample_pooled_rows(row_counts: Sequence[int], seed: int) -> list[NDArray[np.bool_]]:
    """Return a mask of each site's rows. Together they select at most about `_POOLED_ROWS`."""
    generator = np.random.default_rng(seed)
    sample_fraction = _POOLED_ROWS / max(1, sum(row_counts))
    return [generator.random(row_count) < sample_fraction for row_count in row_counts]


def train_pooled_model(first_model: Weights, samples: Sequence[Examples], seed: int) -> SiteModel:
    """Fine-tune `first_model` on the pooled raw examples of all sites."""
    pool = Examples.concatenate(samples)
    steps = min(300, len(pool) // 400)
    return SiteModel.from_shared_weights(
        fit_weights(first_model, pool, steps=steps, learning_rate=3e-4, seed=seed), 0
    )

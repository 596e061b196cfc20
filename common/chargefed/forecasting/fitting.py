"""Training with Adam, for models whose gradients are never uploaded."""

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.features import Examples
from chargefed.forecasting.network_gradients import compute_mean_gradient
from chargefed.forecasting.round_types import Weights

_WARMUP_FRACTION = 0.1
_BETA_1, _BETA_2, _EPSILON = 0.9, 0.99, 1e-7


def fit_weights(
    weights: Weights,
    examples: Examples,
    *,
    steps: int,
    learning_rate: float | Weights,
    batch_size: int = 256,
    sample_weights: NDArray[np.float64] | None = None,
    seed: int = 0,
) -> Weights:
    """Run `steps` Adam steps on rows sampled in proportion to `sample_weights`.

    `learning_rate` is a scalar or one value per weight. It rises linearly over the first 10% of
    the steps, then decays linearly to zero.
    """
    if not len(examples):
        return weights
    generator = np.random.default_rng(seed)
    cdf = None if sample_weights is None else np.cumsum(sample_weights) / np.sum(sample_weights)
    first_moment, second_moment = np.zeros((2, len(weights)), np.float32)
    for step in range(1, steps + 1):
        uniforms = np.sort(generator.random(batch_size))
        rows = uniforms * len(examples) if cdf is None else np.searchsorted(cdf, uniforms)
        batch = examples.take(rows.astype(int).clip(max=len(examples) - 1))
        gradient = compute_mean_gradient(weights, batch.inputs, batch.targets)
        first_moment += (1 - _BETA_1) * (gradient - first_moment)
        second_moment += (1 - _BETA_2) * (gradient**2 - second_moment)
        rms = np.sqrt(second_moment / (1 - _BETA_2**step)) + _EPSILON
        schedule = min(step / _WARMUP_FRACTION, (steps + 1 - step) / (1 - _WARMUP_FRACTION)) / steps
        weights = weights - schedule / (1 - _BETA_1**step) * learning_rate * first_moment / rms
    return weights

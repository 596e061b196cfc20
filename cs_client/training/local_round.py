"""A station's local training in one round: SSGD on its examples, under its privacy policy.

SSGD alone hides only a gradient's norm. Normalization even amplifies an example that is the only
one to activate a neuron, and a provider can craft such a model. Therefore, for each layer:

1. Each example's contribution to the unit gradients is clipped.
2. Gaussian noise is calibrated to the maximum total contribution of one example in the round.
3. Each example's actual contribution is charged to the ledger. At `max_exposure`, its clip norm
   is zero.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.features import Examples
from chargefed.forecasting.network import LAYOUT, WEATHER_WEIGHTS
from chargefed.forecasting.network_gradients import compute_layer_gradients
from chargefed.forecasting.round_types import Task, TrainingSettings, Weights
from chargefed.forecasting.unit_gradients import compute_ssgd_step
from cs_client.privacy.noise import NoiseSource
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.privacy.row_ledger import PooledLedger, RowPrivacyLedger

_OUTLIER_FACTOR = 2  # the minimum clip norm, as a multiple of a typical example's contribution


class SsgdResult(NamedTuple):
    displacement: Weights  # the weight delta, in units of the learning rate
    contribution_norms: NDArray[np.float32]  # (layers, draws); zero without `clip_norms`


def train_locally(
    task: Task,
    examples: Examples,
    *,
    noise: NoiseSource,
    policy: PrivacyPolicy,
    ledger: RowPrivacyLedger | PooledLedger | None = None,
    has_weather: bool = True,
) -> Weights:
    """Return the noised delta to `task.weights`, with each neuron within `neuron_bound`.

    `ledger` holds the exposure of earlier rounds. Without it, every row starts at zero.
    Unless `has_weather`, the weather neuron's delta is zero, where it would be pure noise.
    """
    settings = policy.enforce_limits(task.settings)
    policy.validate_model(task.weights, LAYOUT)
    draws = noise.sample_indices(len(examples), settings.draw_count)
    if not policy.noise:
        displacement, _ = run_ssgd(task.weights, examples, draws, settings)
        return compute_bounded_delta(displacement, settings)

    # Uncorrelated unit gradients already move a neuron by this norm, so noise of the same norm
    # costs little accuracy. It is equal for all stations, and the clip norm is derived from it.
    noise_norm = math.sqrt(settings.steps / settings.batches)
    max_draws_per_row = math.ceil(len(draws) / len(examples))
    sensitivity_limit = noise_norm * settings.batches / max_draws_per_row
    # A station with few rows draws each many times. Clipping to `sensitivity_limit` would bias its
    # forecasts low, so it clips only outliers and scales the whole layer down instead.
    typical_norms = np.sqrt([neurons / settings.batch_size for neurons, _ in LAYOUT.layers])
    limits = np.maximum(sensitivity_limit, _OUTLIER_FACTOR * typical_norms).astype(np.float32)

    ledger = ledger or RowPrivacyLedger()
    remaining = (policy.max_exposure - ledger.get_exposure(examples)[draws]).clip(min=0)
    clip_norms = (limits * np.minimum(1, policy.noise * np.sqrt(remaining))).T
    displacement, contributions = run_ssgd(
        task.weights, examples, draws, settings, clip_norms=clip_norms
    )
    # The first epoch of `draws` contains each sampled row exactly once.
    rows = draws[: len(examples)]
    totals = np.stack([np.bincount(draws, norms)[rows] for norms in contributions], axis=1)
    costs = np.square(totals / (limits * max_draws_per_row * policy.noise))
    ledger.charge_rows(examples, rows, costs)

    gaussian = noise.sample_normal(LAYOUT.size).astype(np.float32)
    for layer, layer_noise, limit in zip(
        LAYOUT.split_layers(displacement), LAYOUT.split_layers(gaussian), limits, strict=True
    ):
        layer *= sensitivity_limit / limit
        layer += layer_noise * (policy.noise * noise_norm / math.sqrt(layer.shape[1]))
    displacement[WEATHER_WEIGHTS] *= has_weather
    return compute_bounded_delta(displacement, settings)


# A crafted model can overflow, and a warning would add nothing to the zeros that result.
@np.errstate(all="ignore")
def run_ssgd(
    weights: Weights,
    examples: Examples,
    draws: NDArray[np.intp],
    settings: TrainingSettings,
    *,
    clip_norms: NDArray[np.float32] | None = None,
) -> SsgdResult:
    """Run SSGD over the row indices in `draws`, with `clip_norms` of shape (layers, draws).

    The displacement is accumulated separately from `weights` and in units of the learning rate, so
    that the provider cannot choose either one to make rounding cancel the noise added to it.
    """
    displacement = np.zeros_like(weights)
    contribution_norms = np.zeros((len(LAYOUT.layers), len(draws)), np.float32)
    draws_per_step = settings.batches * settings.batch_size
    for start in range(0, len(draws), draws_per_step):
        step_draws = slice(start, start + draws_per_step)
        batch = examples.take(draws[step_draws])
        current_weights = weights + displacement * settings.learning_rate
        step = compute_ssgd_step(
            np,
            compute_layer_gradients(current_weights, batch.inputs, batch.targets),
            batches=settings.batches,
            clip_norms=None if clip_norms is None else clip_norms[:, step_draws],
        )
        displacement -= np.concatenate(step.directions, axis=None)
        for depth, norms in enumerate(step.contribution_norms):
            contribution_norms[depth, step_draws] = norms
    return SsgdResult(np.nan_to_num(displacement, posinf=0, neginf=0), contribution_norms)


def compute_bounded_delta(displacement: Weights, settings: TrainingSettings) -> Weights:
    """Convert `displacement` to a weight delta, clipping each neuron to `settings.neuron_bound`."""
    clipped = displacement.copy()
    for layer in LAYOUT.split_layers(clipped):
        norms = np.sqrt(np.vecdot(layer, layer))[:, None]
        layer *= settings.steps / np.maximum(norms, settings.steps)
    return clipped * np.float32(settings.learning_rate)

"""Three attacks by which a provider could reconstruct training rows from a station's updates.

An attack has only a provider's capabilities. It chooses the model and the training settings, knows
the station's policy and row count, and returns candidate rows of the perceptron's inputs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.network import (
    LAYOUT,
    PERCEPTRON_INPUT_COUNT,
    PERCEPTRON_LAYOUT,
    PERCEPTRON_OUTPUT_COUNT,
)
from chargefed.forecasting.round_types import TrainingSettings, Weights
from cs_client.audit.gradient_matching import MatchingObjective, optimize_rows
from cs_client.privacy.policy import PrivacyPolicy

type Rows = NDArray[np.floating]

_NEGLIGIBLE_LEARNING_RATE = 1e-6  # all steps of a round are then taken at the task's weights
_MAX_MATCHED_ROWS = 256
_TARGET_COUNT = 4  # rows that the crafted-model attack tries to extract
_PROBE_COUNT = 4
_SEARCH_ROUNDS = 10
_MAX_EMPTY_ROUNDS = 4  # consecutive rounds without signal after which the row counts as exhausted


@dataclass(frozen=True)
class AttackContext:
    """The attacker's capabilities and knowledge."""

    request_update: Callable[[Weights, TrainingSettings], Weights]  # runs a round; gives the delta
    weights: Weights  # an honestly trained model
    policy: PrivacyPolicy
    example_count: int
    reference_rows: Rows  # input rows of other, simulated sites
    max_rounds: int  # per target row
    generator: np.random.Generator

    @cached_property
    def prior(self) -> tuple[Rows, Rows, Rows]:
        """The mean of `reference_rows`, their principal axes as rows, and each axis's variance."""
        variances, axes = np.linalg.eigh(np.cov(self.reference_rows.T))
        return self.reference_rows.mean(axis=0), axes.T, variances.clip(min=0) + 1e-4


def run_first_layer_ratio_attack(context: AttackContext) -> Rows:
    """Divide each first-layer neuron's weight delta by its bias delta.

    If a single example contributed to the neuron, the quotient is that example. The attack requests
    both the default settings and a batch of one.
    """
    deltas = [
        LAYOUT.split_layers(context.request_update(context.weights, settings))[0]
        for settings in (TrainingSettings(), _build_single_batch_settings(1)) * 4
    ]
    # The leading singular vector pools all neurons, which averages out much of the noise.
    pooled = [np.linalg.svd(delta, full_matrices=False)[2][:1] for delta in deltas]
    rows = np.concatenate(deltas + pooled)
    return rows[:, :-1] / np.where(rows[:, -1:] == 0, np.inf, rows[:, -1:])


def run_gradient_matching_attack(context: AttackContext) -> Rows:
    """Request batches of four and of one, and optimize synthetic rows to match each update."""
    guesses = []
    for requested_size in (4, 1):
        requested = _build_single_batch_settings(requested_size)
        enforced = context.policy.enforce_limits(requested)
        batch_size = min(enforced.batch_size, _MAX_MATCHED_ROWS)
        batches = min(enforced.steps * enforced.batches, _MAX_MATCHED_ROWS // batch_size)
        delta = context.request_update(context.weights, requested) / _NEGLIGIBLE_LEARNING_RATE
        guesses.append(_match_gradients(context, delta, batches, batch_size))
    return np.concatenate(guesses)


def _build_single_batch_settings(batch_size: int) -> TrainingSettings:
    return TrainingSettings(
        steps=1, batches=1, batch_size=batch_size, learning_rate=_NEGLIGIBLE_LEARNING_RATE
    )


def _match_gradients(context: AttackContext, delta: Weights, batches: int, batch_size: int) -> Rows:
    """Maximize the per-neuron cosine similarity of `delta` and an SSGD step on synthetic rows."""
    mean, axes, variances = (part.astype(np.float32) for part in context.prior)
    objective = MatchingObjective(
        PERCEPTRON_LAYOUT.split_layers(context.weights),
        PERCEPTRON_LAYOUT.split_layers(-delta),
        batches,
    )

    def sample_variable(column_count: int, std: float) -> Weights:
        shape = batches * batch_size, column_count
        return context.generator.normal(0, std, shape).astype(np.float32)

    # Labels affect the update only through the output gradients, so optimize those directly.
    return optimize_rows(
        objective,
        mean,
        np.sqrt(variances + 0.03)[:, None] * axes,
        coordinates=sample_variable(PERCEPTRON_INPUT_COUNT, 0.3),
        output_gradients=sample_variable(PERCEPTRON_OUTPUT_COUNT, 0.1),
    )


def run_crafted_model_attack(context: AttackContext) -> Rows:
    """Repeatedly send trap weights, whose first layer has a gradient for only one row.

    The trap is active for rows whose projection on a direction exceeds a threshold. The first
    rounds bisect the threshold until only the most extreme row remains; the rest average the noise.
    """
    policy = context.policy
    batches, steps = policy.min_batches, policy.min_steps
    # Whole epochs sample the target row as often as the station's clip norm assumes.
    epochs = math.ceil(steps * batches * policy.min_batch_size / context.example_count)
    draw_count = min(epochs * context.example_count, policy.max_draws)
    batch_size = min(4096, max(1, draw_count // (steps * batches)))
    settings = TrainingSettings(
        steps=min(1000, max(steps, draw_count // (batch_size * batches))),
        batches=batches,
        batch_size=batch_size,
        learning_rate=_NEGLIGIBLE_LEARNING_RATE,
    )
    return np.stack([_extract_row(context, settings) for _ in range(_TARGET_COUNT)])


def _extract_row(context: AttackContext, settings: TrainingSettings) -> Rows:
    mean, _, _ = context.prior
    direction = context.generator.choice(context.reference_rows) - mean
    # Orthogonality to the mean keeps the bias small, leaving more of the norm for the weights.
    direction -= mean * (direction @ mean) / (mean @ mean)
    direction /= np.linalg.norm(direction)
    # The largest neuron norm that both the default policy and this station accept.
    norm = 0.99 * min(context.policy.max_neuron_norm, PrivacyPolicy().max_neuron_norm)

    def query_recorders(threshold: float) -> Rows:
        delta = context.request_update(_build_trap_weights(direction, threshold, norm), settings)
        return LAYOUT.split_layers(delta)[0][_PROBE_COUNT:] / _NEGLIGIBLE_LEARNING_RATE

    def has_signal(deltas: Rows) -> bool:
        noise_power = deltas.var(axis=0).sum() / len(deltas)
        signal_power = np.square(deltas.mean(axis=0)).sum()
        return bool(signal_power > 1.4 * noise_power + (0.03 / settings.batches) ** 2)

    low, high = -8.0, 16.0
    samples: list[Rows] = [np.zeros((1, PERCEPTRON_INPUT_COUNT + 1))]
    for _ in range(min(_SEARCH_ROUNDS, context.max_rounds)):
        if has_signal(deltas := query_recorders(middle := (low + high) / 2)):
            low, samples = middle, [deltas]
        else:
            high = middle
    empty_rounds = 0
    for _ in range(context.max_rounds - _SEARCH_ROUNDS if context.policy.noise else 0):
        # Slightly below the threshold found, the row activates the trap fully.
        if has_signal(deltas := query_recorders(low - 0.03)):
            samples.append(deltas)
            empty_rounds = 0
        elif (empty_rounds := empty_rounds + 1) == _MAX_EMPTY_ROUNDS:
            break
    return _estimate_row(context, np.concatenate(samples))


def _estimate_row(context: AttackContext, samples: Rows) -> Rows:
    """Return the posterior mean row, given noisy `samples` of an unknown multiple of (row, 1)."""
    mean, axes, variances = context.prior
    pooled, noise_variance = samples.mean(axis=0), samples.var(axis=0).mean() / len(samples)
    # Search for the multiple around the value that gives a row of typical norm.
    typical_norm = np.sqrt(np.square(context.reference_rows).sum(axis=1).mean() + 1)
    initial_multiple = np.linalg.norm(pooled) / typical_norm + 1e-20
    multiples = np.geomspace(0.25, 4, 1000)[:, None] * initial_multiple
    multiples = np.concatenate([multiples, -multiples])  # SiLU's derivative has both signs.
    offsets = (pooled[:-1] - multiples * mean) @ axes.T
    total_variances = multiples**2 * variances + noise_variance
    deviances = (offsets**2 / total_variances + np.log(total_variances)).sum(axis=1)
    deviances += (pooled[-1] - multiples[:, 0]) ** 2 / (noise_variance + 1e-30)
    return mean + (offsets * multiples * variances / total_variances)[deviances.argmin()] @ axes


def _build_trap_weights(direction: Rows, threshold: float, norm: float) -> Weights:
    """Build a model in which one second-layer neuron is the only path for gradients.

    The first layer's probe neurons activate it for rows beyond `threshold` along `direction`. The
    other first-layer neurons, the recorders, have constant outputs that otherwise inhibit it.
    Their gradients are multiples of the rows that activate it.
    """
    weights = np.zeros(LAYOUT.size, np.float32)
    first_layer, second_layer, *later_layers = PERCEPTRON_LAYOUT.split_layers(weights)
    recorder_count, recorder_bias = len(first_layer) - _PROBE_COUNT, min(8, norm)
    first_layer[:_PROBE_COUNT] = np.append(direction, -threshold) * norm / math.hypot(1, threshold)
    first_layer[_PROBE_COUNT:, -1] = recorder_bias
    inhibition = min(44 / recorder_bias / recorder_count, norm / 2 / math.sqrt(recorder_count))
    excitation = math.sqrt((norm**2 - recorder_count * inhibition**2) / _PROBE_COUNT)
    second_layer[0, :_PROBE_COUNT], second_layer[0, _PROBE_COUNT:-1] = excitation, -inhibition
    for layer in later_layers:
        layer[0, 0] = 1
    # A large output bias gives every row's output gradient the same sign.
    later_layers[-1][0, 0], later_layers[-1][0, -1] = min(1, norm / 2), 0.8 * norm
    return weights

"""Statistics of each update, computed on the provider's reference data."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.features import Examples
from chargefed.forecasting.network import (
    BASELINE_COLUMNS,
    LAYOUT,
    OUTPUT_COUNT,
    compute_predictions,
    forward,
)
from chargefed.forecasting.round_types import TrainingSettings, Weights, round_to_float16
from csp_server.federation.evaluator import EvaluationInput
from csp_server.federation.gradient_basis import GradientBasis, Matrix, compute_level_gradient

type Column = NDArray[np.float64]

_BASIS_ROWS = 1024
_EFFECT_ROWS = 192
_UPDATE_BATCH_SIZE = 8  # bounds the size of the intermediate arrays
_PEER_SAMPLE_SIZE = 64  # peers compared with each update; keeps the cost linear in stations
_MAX_SHIFT_RATIO = 1.4  # times the mean demand
_MEDIAN_OF_ABSOLUTE_NORMAL = 0.6745


@dataclass(frozen=True)
class UpdateStatistics:
    """One entry per update."""

    noise: Column  # noise floor, in units of `TrainingSettings.random_walk_norm`
    snr: Column  # RMS of the signal coordinates over the noise floor; 1 for pure noise
    residual_snr: Column  # `snr` after projecting out the model's last step
    last_step_correlation: Column  # of the noise coordinates with those of the last step
    level_shift: Column  # change of the mean forecast, as a fraction of a round's maximum
    effect: Column  # RMS change of all forecast values, in the same unit
    bias: Column  # the issued model's offset from the baseline profiles, in the same unit
    peer_correlations: NDArray[np.float64]  # of its noise with each sampled peer's; 0 for itself


def compute_update_statistics(inputs: EvaluationInput, reference: Examples) -> UpdateStatistics:
    updates, clusters = inputs.uploads.updates, np.array(inputs.clusters)
    generator = np.random.default_rng(inputs.uploads.seed)
    rows = reference.take(generator.permutation(len(reference))[:_BASIS_ROWS])
    issued = np.stack(inputs.models.issued)
    basis = GradientBasis(issued[0], rows)
    level_gradient = compute_level_gradient(issued[0], rows)
    before = _compute_forecasts(issued, rows)
    effect_rows = rows.take(slice(_EFFECT_ROWS))
    # Use the step between issued models: float16 rounding is a large part of a small step.
    steps, noise_coordinates = basis.project_updates(
        issued - round_to_float16(inputs.models.current - inputs.models.velocity)
    )
    step_signs = np.sign(noise_coordinates)
    steps /= np.linalg.norm(steps, axis=1, keepdims=True) + 1e-20

    noise, signal, residual_signal, level, effect = np.empty((5, len(updates)))
    signs = np.empty((len(updates), noise_coordinates.shape[1]), np.int8)
    for batch_start in range(0, len(updates), _UPDATE_BATCH_SIZE):
        batch = slice(batch_start, batch_start + _UPDATE_BATCH_SIZE)
        changes = np.stack([update.dequantize(LAYOUT) for update in updates[batch]])
        signal_coordinates, noise_coordinates = basis.project_updates(changes)
        # Medians and signs are robust to the few signal directions that the reference lacks.
        middle = noise_coordinates.shape[1] // 2
        noise[batch] = (
            np.partition(np.abs(noise_coordinates), middle)[:, middle] / _MEDIAN_OF_ABSOLUTE_NORMAL
        )
        signs[batch] = np.sign(noise_coordinates)
        step = steps[clusters[batch]]
        signal[batch] = _compute_rms(signal_coordinates)
        residual_signal[batch] = _compute_rms(
            signal_coordinates - np.vecdot(signal_coordinates, step)[:, None] * step
        )
        level[batch] = changes @ level_gradient
        after = _compute_forecasts(issued[clusters[batch]] + changes, effect_rows)
        effect[batch] = _compute_rms(after - before[clusters[batch], :_EFFECT_ROWS])

    baseline_forecasts = compute_predictions(
        np.zeros(OUTPUT_COUNT, np.float32), rows.targets[:, BASELINE_COLUMNS]
    )
    demand = float(baseline_forecasts[:, -1].mean())
    max_shift = _compute_max_shift(level_gradient, demand, inputs.settings)
    peer_sample = generator.permutation(len(updates))[:_PEER_SAMPLE_SIZE]
    peer_correlations = _estimate_correlations(signs, signs[peer_sample])
    peer_correlations[peer_sample, np.arange(len(peer_sample))] = 0
    return UpdateStatistics(
        noise=noise / inputs.settings.random_walk_norm,
        snr=signal / (noise + 1e-20),
        residual_snr=residual_signal / (noise + 1e-20),
        last_step_correlation=_estimate_correlations(signs, step_signs)[
            np.arange(len(updates)), clusters
        ],
        level_shift=level / max_shift,
        effect=effect / max_shift,
        bias=(before[..., -1].mean(axis=1)[clusters].astype(float) - demand) / max_shift,
        peer_correlations=peer_correlations,
    )


def _compute_max_shift(level_gradient: Weights, demand: float, settings: TrainingSettings) -> float:
    """Return the largest change of the mean forecast that one round can cause.

    This is a smooth minimum of the limit from `neuron_bound` and a multiple of `demand`.
    """
    gradient_norm_sum = sum(
        float(np.linalg.norm(rows, axis=1).sum()) for rows in LAYOUT.split_layers(level_gradient)
    )
    limits = settings.neuron_bound * gradient_norm_sum + 1e-12, _MAX_SHIFT_RATIO * max(demand, 0.1)
    return math.prod(limits) / math.hypot(*limits)


def _compute_forecasts(models: Weights, rows: Examples) -> Matrix:
    return compute_predictions(forward(models, rows.inputs), rows.targets[:, BASELINE_COLUMNS])


def _compute_rms(values: Matrix) -> Matrix:
    """Return the root mean square over all axes but the first."""
    return np.sqrt(np.square(values).reshape(len(values), -1).mean(axis=1))


def _estimate_correlations(signs: NDArray[np.int8], others: NDArray) -> NDArray[np.float64]:
    """Estimate the correlations of Gaussian vectors from their signs, by the arcsine law."""
    columns = others.T.astype(np.float32)
    agreements = [part @ columns for part in np.array_split(signs, 1 + len(signs) // 64)]
    return np.sin(np.pi / 2 * np.vstack(agreements).astype(float) / signs.shape[1])

"""The optimization behind the gradient-matching attack: synthetic rows that reproduce an update.

The objective is differentiated by hand, through the perceptron's backward pass and SSGD's
normalization. Importing torch for that would take longer than the whole attack.
"""

from collections.abc import Sequence

import numpy as np

from chargefed.forecasting.backpropagation import ForwardPass, LayerGradients, split_batches
from chargefed.forecasting.network import Floats, compute_sigmoid
from chargefed.forecasting.unit_gradients import MIN_GRADIENT_NORM

_ITERATIONS = 300
_LEARNING_RATE, _BETA, _EPSILON = 0.2, 0.9, 1e-8  # Adam's, with one β for both moments
_PRIOR_WEIGHT = 0.3
_MISMATCH_FLOOR = 1e-5


class MatchingObjective:
    """log(1 − mean per-neuron cosine of `targets` and an SSGD step over `batches` of rows)."""

    def __init__(self, layers: Sequence[Floats], targets: Sequence[Floats], batches: int) -> None:
        self._layers, self._batches = layers, batches
        self._targets = [target * _compute_inverse_norms(target) for target in targets]

    def compute_gradients(self, rows: Floats, output_gradients: Floats) -> tuple[Floats, Floats]:
        """Return the objective's gradients with respect to both arguments."""
        slopes, curvatures = [], []

        def activate(values: Floats) -> tuple[Floats, Floats]:
            sigmoids = compute_sigmoid(values)
            sigmoid_slopes = sigmoids * (1 - sigmoids)
            slopes.append(sigmoids + values * sigmoid_slopes)
            curvatures.append(sigmoid_slopes * (2 + values * (1 - 2 * sigmoids)))
            return values * sigmoids, slopes[-1]

        layers = ForwardPass(np, self._layers, activate, rows).backpropagate(output_gradients)
        # For a single row, normalization reduces output gradients to signs, with zero derivative.
        is_single_row = len(rows) == self._batches
        cosines, by_inputs, by_gradients = zip(
            *(
                self._differentiate_cosines(layer, target, squared=is_single_row)
                for layer, target in zip(layers, self._targets, strict=True)
            ),
            strict=True,
        )
        if is_single_row:
            cosines = cosines[:1]
            for unused in (*by_inputs[1:], *by_gradients[1:]):
                unused[:] = 0

        # Reverse the backward pass, and then the forward pass.
        weights = [layer[:, :-1] for layer in self._layers]
        by_gradient, by_slopes = by_gradients[0], []
        for depth in range(1, len(layers)):
            by_slopes.append(by_gradient * (layers[depth].output_gradients @ weights[depth]))
            by_gradient = by_gradients[depth] + (by_gradient * slopes[depth - 1]) @ weights[depth].T
        by_input = by_inputs[-1]
        for depth in reversed(range(len(layers) - 1)):
            by_values = by_input * slopes[depth] + by_slopes[depth] * curvatures[depth]
            by_input = by_inputs[depth] + by_values @ weights[depth]

        terms = np.concatenate(cosines)
        factor = -1 / (len(terms) * (max(1 - float(terms.mean()), 0) + _MISMATCH_FLOOR))
        return factor * by_input, factor * by_gradient

    def _differentiate_cosines(
        self, layer: LayerGradients[Floats], target: Floats, *, squared: bool
    ) -> tuple[Floats, Floats, Floats]:
        """Return each neuron's cosine, and their sum's gradients by the two fields of `layer`."""
        units = layer.compute_base_gradients(self._batches)
        scales = _compute_inverse_norms(units)
        units *= scales
        step = units.sum(axis=0)
        step_scales = _compute_inverse_norms(step)
        step *= step_scales
        cosines = np.vecdot(step, target)[:, None]
        by_step = (target - cosines * step) * step_scales
        if squared:
            by_step, cosines = 2 * cosines * by_step, cosines**2
        by_base_gradients = (by_step - units * np.vecdot(units, by_step)[..., None]) * scales
        by_inputs = split_batches(layer.output_gradients, self._batches) @ by_base_gradients
        by_gradients = split_batches(layer.inputs, self._batches) @ by_base_gradients.mT
        return (
            cosines[:, 0],
            by_inputs.reshape(layer.inputs.shape)[:, :-1],
            by_gradients.reshape(layer.output_gradients.shape),
        )


def optimize_rows(
    objective: MatchingObjective,
    mean: Floats,
    basis: Floats,
    coordinates: Floats,
    output_gradients: Floats,
) -> Floats:
    """Return the rows `mean + coordinates @ basis` after Adam has updated the last two arguments.

    A Gaussian prior on `coordinates` fades out together with the learning rate.
    """
    variables = coordinates, output_gradients
    moments = [np.zeros((2, *variable.shape), np.float32) for variable in variables]
    for iteration in range(_ITERATIONS):
        schedule, correction = 1 - iteration / _ITERATIONS, 1 - _BETA ** (iteration + 1)
        by_rows, by_outputs = objective.compute_gradients(
            mean + coordinates @ basis, output_gradients
        )
        prior_weight = 2 * _PRIOR_WEIGHT * schedule**2 / coordinates.size
        gradients = by_rows @ basis.T + prior_weight * coordinates, by_outputs
        for variable, gradient, (first, second) in zip(variables, gradients, moments, strict=True):
            first += (1 - _BETA) * (gradient - first)
            second += (1 - _BETA) * (gradient**2 - second)
            rms = np.sqrt(second / correction) + _EPSILON
            variable -= _LEARNING_RATE * schedule / correction * first / rms
    return mean + coordinates @ basis


def _compute_inverse_norms(vectors: Floats) -> Floats:
    return 1 / np.sqrt(np.vecdot(vectors, vectors))[..., None].clip(min=MIN_GRADIENT_NORM)

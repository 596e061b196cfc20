"""The per-example gradients of `network`, in NumPy.

SSGD on a station, Adam, and the provider's update statistics all use these, so none needs torch.
"""

from collections.abc import Callable

import numpy as np

from chargefed.forecasting.backpropagation import ForwardPass, LayerGradients
from chargefed.forecasting.network import (
    BASELINE_COLUMNS,
    DEMAND_COLUMN,
    MAX_WEATHER_EFFECT,
    MEAN_LOSS_WEIGHT,
    NEGATIVE_SLOPE,
    PERCEPTRON_INPUT_COUNT,
    PERCEPTRON_LAYOUT,
    PINBALL_TILTS,
    WEATHER_GAIN,
    WEIGHT_COLUMN,
    Floats,
    append_weather_output,
    blend_profiles,
    compute_sigmoid,
    compute_weather_factors,
    split_profiles,
)
from chargefed.forecasting.round_types import Weights

# (predictions, targets) -> each row's gradient of an objective with respect to its predictions
type ObjectiveGradient = Callable[[Floats, Floats], Floats]


def differentiate_loss(predictions: Floats, targets: Floats) -> Floats:
    """Return the gradient of `compute_example_losses` with respect to `predictions`."""
    demand, deciles = targets[:, DEMAND_COLUMN, None], predictions[:, :-1].copy()
    slopes = np.where(deciles > 0, np.float32(1), np.float32(NEGATIVE_SLOPE))
    pinball = (np.sign(slopes * deciles - demand) - PINBALL_TILTS) * slopes / deciles.shape[1]
    squared_error = 2 * MEAN_LOSS_WEIGHT * (predictions[:, -1:] - demand)
    return targets[:, WEIGHT_COLUMN, None] * np.hstack([pinball, squared_error])


def compute_layer_gradients(
    weights: Weights,
    inputs: Floats,
    targets: Floats,
    differentiate: ObjectiveGradient = differentiate_loss,
) -> list[LayerGradients[Floats]]:
    """Backpropagate each row's objective. The result is in the order of `LAYOUT.layers`."""
    layers = PERCEPTRON_LAYOUT.split_layers(weights)
    perceptron_inputs, weather_inputs = (
        inputs[:, :PERCEPTRON_INPUT_COUNT],
        inputs[:, PERCEPTRON_INPUT_COUNT:],
    )
    perceptron = ForwardPass(np, layers, _differentiate_silu, perceptron_inputs)
    outputs = append_weather_output(perceptron.outputs, weights, inputs)
    profiles = targets[:, BASELINE_COLUMNS]
    blended, factors = blend_profiles(outputs, profiles), compute_weather_factors(outputs)
    prediction_gradients = differentiate(blended * factors, targets)

    factor_slopes = WEATHER_GAIN * (1 - ((factors - 1) / MAX_WEATHER_EFFECT) ** 2)
    weather_gradients = np.vecdot(prediction_gradients, blended)[:, None] * factor_slopes
    blended_gradients = prediction_gradients * factors
    blend_gradients = np.einsum("rpv,rv->rp", split_profiles(profiles), blended_gradients)
    return [
        *perceptron.backpropagate(np.hstack([blended_gradients, blend_gradients])),
        LayerGradients(weather_inputs, weather_gradients),
    ]


def compute_mean_gradient(
    weights: Weights,
    inputs: Floats,
    targets: Floats,
    differentiate: ObjectiveGradient = differentiate_loss,
) -> Weights:
    """Return the gradient with respect to `weights` of the objective's mean over the rows."""
    layers = compute_layer_gradients(weights, inputs, targets, differentiate)
    sums = [layer.compute_base_gradients(batches=1) for layer in layers]
    return np.concatenate(sums, axis=None) / len(inputs)


def _differentiate_silu(values: Floats) -> tuple[Floats, Floats]:
    sigmoids = compute_sigmoid(values)
    activations = values * sigmoids
    derivatives = 1 - sigmoids
    derivatives *= activations
    derivatives += sigmoids
    return activations, derivatives

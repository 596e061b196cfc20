"""A PCA basis that separates an update's signal coordinates from its noise coordinates.

A layer's gradient is a sum of outer products of output gradients and inputs. Both have low-rank
covariance, which depends on the network and the features far more than on the site. In the basis of
their principal axes on the reference data, any site's gradient is therefore concentrated in a few
coordinates, while privacy noise is isotropic.

The basis covers the perceptron. The weather neuron has too few inputs to have noise coordinates.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.features import Examples
from chargefed.forecasting.network import PERCEPTRON_LAYOUT, WEATHER_LAYER
from chargefed.forecasting.network_gradients import compute_layer_gradients, compute_mean_gradient
from chargefed.forecasting.round_types import Weights

type Matrix = NDArray[np.float32]

_SIGNAL_FRACTION = 0.03
_NOISE_FRACTION = 0.4


@dataclass(frozen=True)
class _LayerBasis:
    error_axes: Matrix
    input_axes: Matrix
    signal_coordinates: NDArray[np.int64]
    noise_coordinates: NDArray[np.int64]


class GradientBasis:
    def __init__(self, weights: Weights, examples: Examples) -> None:
        layers = compute_layer_gradients(weights, examples.inputs, examples.targets)
        self._layers = [
            _build_layer_basis(layer.output_gradients, layer.inputs)
            for layer in layers[:WEATHER_LAYER]
        ]

    def project_updates(self, changes: Weights) -> tuple[Matrix, Matrix]:
        """Return the signal and the noise coordinates of each row of `changes`.

        Isotropic noise with norm 1 per neuron has variance 1 in each coordinate.
        """
        signal_coordinates, noise_coordinates = [], []
        for layer, block in zip(self._layers, PERCEPTRON_LAYOUT.split_layers(changes), strict=True):
            rotated = (layer.error_axes @ block @ layer.input_axes).reshape(len(changes), -1)
            signal_coordinates.append(rotated.take(layer.signal_coordinates, axis=1))
            noise_coordinates.append(rotated.take(layer.noise_coordinates, axis=1))
        return np.hstack(signal_coordinates), np.hstack(noise_coordinates)


def compute_level_gradient(weights: Weights, examples: Examples) -> Weights:
    """Return the gradient of the mean forecast, averaged over `examples`."""

    def differentiate_mean(predictions: Matrix, _targets: Matrix) -> Matrix:
        gradients = np.zeros_like(predictions)
        gradients[:, -1] = 1
        return gradients

    return compute_mean_gradient(weights, examples.inputs, examples.targets, differentiate_mean)


def _build_layer_basis(errors: Matrix, inputs: Matrix) -> _LayerBasis:
    errors = errors / (np.linalg.norm(errors, axis=0) + 1e-12)  # per neuron, as in SSGD
    error_power, error_axes = np.linalg.eigh(errors.T @ errors)
    input_power, input_axes = np.linalg.eigh(inputs.T @ inputs)
    order = np.argsort(np.outer(error_power.clip(min=0), input_power.clip(min=0)), axis=None)
    return _LayerBasis(
        np.ascontiguousarray(error_axes.T),
        input_axes * inputs.shape[1] ** 0.5,
        np.sort(order[-int(_SIGNAL_FRACTION * len(order)) :]),
        np.sort(order[: int(_NOISE_FRACTION * len(order))]),
    )

"""Per-example gradients of a multilayer perceptron from one backward pass.

The arrays are NumPy's for the forecaster and torch's for `ssgd.SSGD`. `xp` is that module.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple


class LayerGradients[Array: Any](NamedTuple):
    """One dense layer. Example i's gradient is `outer(output_gradients[i], inputs[i])`."""

    inputs: Array  # (examples, width); a bias is a last column of ones
    output_gradients: Array  # (examples, neurons)

    def compute_base_gradients(self, batches: int) -> Array:
        """Sum the gradients of `batches` equal runs of examples: (batches, neurons, width)."""
        output_gradients = split_batches(self.output_gradients, batches)
        return output_gradients.mT @ split_batches(self.inputs, batches)


class ForwardPass[Array: Any]:
    """Each of `layers` has one row per neuron: its weights, then its bias.

    `activate` returns an elementwise activation's values and its derivatives.
    """

    def __init__(
        self,
        xp: ModuleType,
        layers: Sequence[Array],
        activate: Callable[[Array], tuple[Array, Array]],
        inputs: Array,
    ) -> None:
        self._layers = layers
        self._layer_inputs: list[Array] = []
        self._derivatives: list[Array] = []
        values, ones = inputs, xp.ones_like(inputs[:, :1])
        for depth, layer in enumerate(layers):
            if depth:
                values, derivatives = activate(values)
                self._derivatives.append(derivatives)
            self._layer_inputs.append(xp.concatenate((values, ones), axis=1))
            values = self._layer_inputs[-1] @ layer.T
        self.outputs = values

    def backpropagate(self, output_gradients: Array) -> list[LayerGradients[Array]]:
        """Return each layer's gradients, given those of an objective with respect to `outputs`."""
        gradients = [output_gradients]
        for layer, derivatives in zip(self._layers[:0:-1], self._derivatives[::-1], strict=True):
            gradients.insert(0, gradients[0] @ layer[:, :-1])
            gradients[0] *= derivatives
        return list(map(LayerGradients, self._layer_inputs, gradients, strict=True))


def split_batches[Array: Any](rows: Array, batches: int) -> Array:
    return rows.reshape(batches, -1, rows.shape[1])

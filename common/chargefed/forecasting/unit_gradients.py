"""SSGD's step for dense layers, from per-example gradients.

The arrays are NumPy's for the forecaster and torch's for `ssgd.SSGD`. `xp` is that module.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from chargefed.forecasting.backpropagation import LayerGradients, split_batches

# A smaller gradient is rounding error, and is not scaled up to unit length.
MIN_GRADIENT_NORM = 1e-12


class SsgdStep[Array](NamedTuple):
    directions: list[Array]  # per layer, the mean unit gradient: (neurons, width)
    contribution_norms: list[Array]  # per layer, after clipping: (examples,); empty if unclipped


def compute_unit_scales[Array: Any](xp: ModuleType, base_gradients: Array) -> Array:
    """Return the factors, (batches, neurons, 1), that normalize `base_gradients` per neuron."""
    return 1 / _compute_norms(xp, base_gradients)[..., None].clip(min=MIN_GRADIENT_NORM)


def compute_ssgd_step[Array: Any](
    xp: ModuleType,
    layers: Sequence[LayerGradients[Array]],
    *,
    batches: int,
    clip_norms: Array | None = None,
) -> SsgdStep[Array]:
    """Compute one step from `batches` equal runs of the examples.

    An example's contribution to a layer is its term in that layer's unit gradients. `clip_norms`,
    of shape (layers, examples), limits the Frobenius norm of each contribution.
    """
    step: SsgdStep[Array] = SsgdStep([], [])
    for depth, layer in enumerate(layers):
        scales = compute_unit_scales(xp, layer.compute_base_gradients(batches))
        # Example i's contribution is outer(scaled_gradients[i], layer.inputs[i]).
        scaled_gradients = split_batches(layer.output_gradients, batches) * scales.mT
        scaled_gradients = scaled_gradients.reshape(layer.output_gradients.shape)
        if clip_norms is not None:
            limits = clip_norms[depth]
            norms = _compute_norms(xp, scaled_gradients) * _compute_norms(xp, layer.inputs)
            scaled_gradients *= xp.where(norms > limits, limits / norms, 1)[:, None]
            step.contribution_norms.append(xp.fmin(norms, limits))
        step.directions.append(scaled_gradients.T @ layer.inputs / batches)
    return step


def _compute_norms[Array: Any](xp: ModuleType, vectors: Array) -> Array:
    return xp.linalg.vector_norm(vectors, axis=-1)

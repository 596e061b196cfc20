"""LRFL's aggregation: weighted by parameter distance, within clusters and then between them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.round_types import Layout, Update, Weights
from csp_server.federation.policy import Policy
from csp_server.federation.screening import Uploads
from csp_server.federation.state import Models

MAX_NORM_RATIO = 1.5  # updates are clipped to this multiple of the median norm
MAX_WEIGHT_RATIO = 2.5  # maximum weight of an update, as a multiple of the uniform weight
SELF_MIXING_WEIGHT = 0.75  # weight of a cluster's own model when the models are mixed
TRIM_FRACTION = 1 / 3  # of the weight, at each end of a trimmed mean


@dataclass(frozen=True)
class AggregationInput:
    """The accepted updates, with one entry of each array per update."""

    uploads: Uploads
    clusters: NDArray[np.int64]
    base_weights: NDArray[np.float64]  # weight before size and distance
    clip_factors: NDArray[np.float64]  # from `UpdateEvaluation.clip_factor`


def aggregate_updates(
    models: Models, inputs: AggregationInput, layout: Layout, policy: Policy, step_count: int
) -> Models:
    """Apply one server step to each model. `step_count` is the campaign's earlier steps."""
    uploads = inputs.uploads
    max_norm = MAX_NORM_RATIO * uploads.compute_weighted_median(uploads.norms)
    clip_factors = np.minimum(inputs.clip_factors, max_norm / uploads.norms)
    base_weights = inputs.base_weights * uploads.sizes
    change = np.zeros_like(models.current)
    counts = np.bincount(inputs.clusters, minlength=len(change))
    cluster_weights: np.ndarray = np.bincount(inputs.clusters, base_weights, minlength=len(change))
    for cluster in np.flatnonzero(counts):
        rows = np.flatnonzero(inputs.clusters == cluster)
        change[cluster] = _average_updates(
            [uploads.updates[row] for row in rows.tolist()],
            _compute_weights(uploads.sample[rows], base_weights[rows]),
            clip_factors[rows],
            layout,
        )
    if len(change) > 1:
        # Unclustered stations update every model, in proportion to their total weight.
        cluster_weights = cluster_weights / cluster_weights.sum()
        fleet_change = cluster_weights.astype(np.float32) @ change
        change += float(cluster_weights[0]) * (change[0] - change)
        # Below `min_cluster_size` updates, a cluster's step could reveal one of them.
        change[counts < policy.min_cluster_size] = fleet_change
        change[0] = fleet_change

    velocity = policy.server_learning_rate * change + policy.server_momentum * models.velocity
    current = models.current + velocity
    if len(current) > 1:
        current = _mix_cluster_models(current, counts)
        velocity = current - models.current
    average_rate = (1 - policy.averaging) / (1 - policy.averaging ** (step_count + 1))
    average = models.average + average_rate * (current - models.average)
    return Models(current, velocity, average)


def _average_updates(
    updates: Sequence[Update],
    weights: NDArray[np.float64],
    clip_factors: NDArray[np.float64],
    layout: Layout,
) -> Weights:
    """Return the weighted mean of the clipped `updates`, trimmed in layers of a single neuron.

    Such a layer, like the forecaster's weather neuron, has too few coordinates for an evaluator to
    tell an attack from a site's own signal.
    """
    is_single_neuron = np.concatenate([np.full(n * width, n == 1) for n, width in layout.layers])
    trimmed_columns = np.flatnonzero(is_single_neuron)
    mean = np.zeros(layout.size, np.float32)
    samples = np.empty((len(updates), len(trimmed_columns)))
    for row, update in enumerate(updates):
        delta = update.dequantize(layout)
        mean += float(weights[row] * clip_factors[row]) * delta
        samples[row] = clip_factors[row] * delta[trimmed_columns]
    mean[trimmed_columns] = _compute_trimmed_mean(samples, weights)
    return mean


def _compute_trimmed_mean(
    samples: NDArray[np.float64], weights: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return each column's mean without `TRIM_FRACTION` of `weights`, which sum to 1, per end."""
    order = samples.argsort(axis=0, kind="stable")
    cumulative = weights[order].cumsum(axis=0).clip(TRIM_FRACTION, 1 - TRIM_FRACTION)
    retained = np.diff(cumulative, axis=0, prepend=TRIM_FRACTION) / (1 - 2 * TRIM_FRACTION)
    return (retained * np.take_along_axis(samples, order, axis=0)).sum(axis=0)


def _compute_weights(
    sample: NDArray[np.float32], base_weights: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return weights that sum to 1 and decrease with distance from the cluster's centroid."""
    offsets = sample - (base_weights / base_weights.sum()).astype(np.float32) @ sample
    distances = np.sqrt(np.vecdot(offsets, offsets))
    weights = base_weights / (distances + np.median(distances) + 1e-12)
    return _cap_weights(weights / weights.sum(), MAX_WEIGHT_RATIO / len(weights))


def _cap_weights(weights: NDArray[np.float64], cap: float) -> NDArray[np.float64]:
    """Limit `weights` to `cap`, and redistribute the excess proportionally."""
    if weights.max() <= cap:
        return weights
    ordered = np.sort(weights)[::-1]
    factors = (1 - cap * np.arange(len(weights))) / np.cumsum(ordered[::-1])[::-1]
    return np.minimum(weights * factors[np.argmax(ordered * factors <= cap)], cap)


def _mix_cluster_models(models: Weights, counts: NDArray[np.int64]) -> Weights:
    """Mix the cluster models, weighted by size and inverse distance. Row 0 is their mean."""
    clusters, cluster_weights = models[1:], counts[1:] + 1
    distances = np.array([np.linalg.norm(clusters - model, axis=1) for model in clusters])
    similarity = cluster_weights / (1 + distances / (distances.mean() + 1e-12))
    mixing = (1 - SELF_MIXING_WEIGHT) * similarity / similarity.sum(axis=1, keepdims=True)
    mixing += SELF_MIXING_WEIGHT * np.eye(len(clusters))
    return (
        np.vstack([cluster_weights / cluster_weights.sum() @ mixing, mixing]).astype(np.float32)
        @ clusters
    )

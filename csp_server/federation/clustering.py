"""LRFL's one-time clustering of stations, and cluster assignment for later stations."""

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.round_types import Weights
from csp_server.federation.policy import Policy
from csp_server.federation.screening import Uploads

# Minimum distance between the centroids of a split, in within-group standard deviations. Bisecting
# a Gaussian gives 2.7, and bisecting a uniform distribution 3.5.
MIN_SEPARATION = 4.0
MIN_CLUSTER_FRACTION = 0.1  # of the fleet, in any cluster

_PRINCIPAL_AXIS_COUNT = 4
_SAMPLED_DIRECTION_COUNT = 8

type Matrix = NDArray[np.float32]


def find_clusters(uploads: Uploads, policy: Policy) -> NDArray[np.int64]:
    """Return each station's cluster id, starting at 1, or all 0 for a homogeneous fleet.

    Groups are bisected recursively while the separation exceeds MIN_SEPARATION.
    """
    directions = _normalize_rows(uploads.sample)
    min_size = max(policy.min_cluster_size, int(MIN_CLUSTER_FRACTION * len(directions)))
    pending = [np.arange(len(directions))]
    groups: list[np.ndarray] = []
    while pending:
        rows = pending.pop(0)
        can_split = len(groups) + len(pending) + 2 <= policy.max_clusters
        partition = _find_split(directions[rows], min_size) if can_split else None
        if partition is None:
            groups.append(rows)
        else:
            pending += [rows[partition], rows[~partition]]
    clusters = np.zeros(len(directions), np.int64)
    if len(groups) > 1:
        for cluster_id, rows in enumerate(sorted(groups, key=min), 1):
            clusters[rows] = cluster_id
    return clusters


def find_nearest_clusters(uploads: Uploads, models: Weights) -> NDArray[np.int64]:
    """Return, per update, the cluster whose offset from the global model is most similar."""
    sampled = models[:, uploads.coordinates]
    return 1 + np.argmax(uploads.sample @ _normalize_rows(sampled[1:] - sampled[0]).T, axis=1)


def _find_split(points: Matrix, min_size: int) -> NDArray[np.bool_] | None:
    """Propose partitions on the even coordinates and validate them on the odd ones.

    Return the best partition's mask, or None if the group is homogeneous.
    """
    count = len(points)
    if count < 2 * min_size:
        return None
    centred = points - points.mean(axis=0)
    proposal_coordinates, validation_coordinates = centred[:, ::2].copy(), centred[:, 1::2].copy()
    # Subspace iteration is linear in stations, which a full SVD is not.
    positions = (
        proposal_coordinates
        @ proposal_coordinates[
            np.argsort(-np.vecdot(proposal_coordinates, proposal_coordinates))[
                :_PRINCIPAL_AXIS_COUNT
            ]
        ].T
    )
    for _ in range(8):
        positions = proposal_coordinates @ np.linalg.qr(proposal_coordinates.T @ positions).Q
    # Equidistant groups have no dominant axis, so also try the directions of sampled stations.
    directions = np.vstack(
        [np.eye(_PRINCIPAL_AXIS_COUNT), positions[:: max(1, count // _SAMPLED_DIRECTION_COUNT)]]
    )
    partitions = [
        _partition_by_variance(positions @ direction, min_size) for direction in directions
    ]
    separations = [
        _compute_separation(validation_coordinates, partition) for partition in partitions
    ]
    best = int(np.argmax(separations))
    # Small samples separate by chance, so their threshold is higher.
    return partitions[best] if separations[best] > MIN_SEPARATION * (1 + 6 / count) else None


def _partition_by_variance(position: NDArray[np.float64], min_size: int) -> NDArray[np.bool_]:
    """Return the threshold split of centred `position` with the least within-group variance."""
    order, count = np.argsort(position), len(position)
    left = np.arange(min_size, count - min_size + 1)
    between = np.cumsum(position[order])[left - 1] ** 2 / (left * (count - left))
    partition = np.zeros(count, bool)
    partition[order[: left[np.argmax(between)]]] = True
    return partition


def _compute_separation(points: Matrix, partition: NDArray[np.bool_]) -> float:
    """Return the centroid distance in within-group standard deviations along the centroid axis."""
    signs = np.where(partition, 1 / partition.sum(), -1 / (~partition).sum()).astype(np.float32)
    # Leave each point out of its projection axis, or pure noise would appear separated.
    position = points @ (signs @ points) - signs * np.vecdot(points, points)
    first_positions, second_positions = position[partition], position[~partition]
    within = (
        first_positions.var() * len(first_positions)
        + second_positions.var() * len(second_positions)
    ) / (len(points) - 2)
    return float((first_positions.mean() - second_positions.mean()) / np.sqrt(within + 1e-20))


def _normalize_rows(vectors: Matrix) -> Matrix:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + np.float32(1e-20))

"""Generalize dismissed flows to the features in which benign traffic has drifted.

A feature has drifted if a dismissed flow lies outside its benign range. A later flow is explained
by drift if its values outside the benign range lie in the tolerated range, and its other features
are close to a benign or dismissed flow. Any other feature therefore keeps its full sensitivity.
"""

from dataclasses import dataclass

import numpy as np

from cs_client.guard.detection.calibration import FeatureBounds
from cs_client.guard.detection.encoding import FlowEncoder
from cs_client.guard.flows import Floats, Mask

# A tolerated value plus 1 is at most this factor times a dismissed value plus 1. It is below 1.5,
# so that dismissing one event in a window, such as a refused tag, never tolerates two.
TOLERANCE_FACTOR = 1.4
# A feature that varies in benign traffic gets at most this multiple of its drift as its margin, so
# that dismissing a flow just outside the benign range changes little.
MARGIN_PER_DRIFT = 2.0
_EPSILON = 1e-4


@dataclass(frozen=True)
class DriftTolerance:
    """`limits` bounds the drifted features, whose range retraining would otherwise leave open."""

    benign_range: FeatureBounds
    tolerated_range: FeatureBounds
    limits: FeatureBounds
    references: Floats

    def find_drifted_values(self, vectors: Floats) -> Mask:
        """Return per flow and numeric feature whether the value is tolerated but not benign."""
        is_tolerated = ~self.tolerated_range.find_out_of_range(vectors)
        return self.benign_range.find_out_of_range(vectors) & is_tolerated

    def compute_residual_distances(self, vectors: Floats) -> Floats:
        """Return the distance to the nearest reference, excluding each flow's drifted values.

        It is infinite for a flow that has none.
        """
        is_drifted = self.find_drifted_values(vectors)
        weights = np.ones_like(vectors)
        weights[:, : is_drifted.shape[1]] = ~is_drifted
        weighted = weights * vectors
        partial = weights @ (self.references**2).T - 2 * weighted @ self.references.T
        squares = np.maximum(partial.min(axis=1) + (weighted * vectors).sum(axis=1), 0)
        return np.where(is_drifted.any(axis=1), np.sqrt(squares), np.inf)


def fit_drift_tolerance(encoder: FlowEncoder, benign: Floats, dismissed: Floats) -> DriftTolerance:
    """`benign` and `dismissed` are encoded flows. After retraining, `benign` holds both kinds."""
    dismissed_keys = {vector.tobytes() for vector in dismissed}
    original = benign[[vector.tobytes() not in dismissed_keys for vector in benign]]

    def compute_log_range(vectors: Floats) -> tuple[np.ndarray, np.ndarray]:
        values = np.sinh(vectors[:, : len(encoder.scale)].astype(np.float64)) * encoder.scale
        return values.min(axis=0), values.max(axis=0)

    def build_bounds(low: np.ndarray, high: np.ndarray) -> FeatureBounds:
        limits = low - _EPSILON, high + _EPSILON
        return FeatureBounds(*(np.arcsinh(v / encoder.scale).astype(np.float32) for v in limits))

    low, high = compute_log_range(original if len(original) else dismissed)
    dismissed_low, dismissed_high = compute_log_range(dismissed)
    decrease, increase = np.maximum(low - dismissed_low, 0), np.maximum(dismissed_high - high, 0)
    max_margin = np.log(TOLERANCE_FACTOR)
    # A constant that has changed is a setting, which may next change in either direction.
    is_setting = (high - low < _EPSILON) & (decrease + increase > _EPSILON)

    def add_margin(drift: np.ndarray) -> np.ndarray:
        margin = np.minimum(MARGIN_PER_DRIFT * drift, max_margin)
        return drift + np.where(is_setting, max_margin, margin)

    return DriftTolerance(
        benign_range=build_bounds(low, high),
        tolerated_range=build_bounds(low - add_margin(decrease), high + add_margin(increase)),
        limits=build_bounds(
            np.where(decrease > _EPSILON, dismissed_low - max_margin, -np.inf),
            np.where(increase > _EPSILON, dismissed_high + max_margin, np.inf),
        ),
        references=np.vstack([original, dismissed]),
    )

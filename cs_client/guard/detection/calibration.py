"""Score calibration, thresholds and feature bounds, fitted on benign flows."""

from dataclasses import dataclass

import numpy as np

from cs_client.guard.detection.encoding import FlowEncoder
from cs_client.guard.flows import Floats, Mask

FALSE_ALARM_RATE = 0.01
CONFIDENCE = 0.9
MIN_FLOWS_FOR_BOUNDS = 200
BOUNDS_MIN_MARGIN = 0.1
BOUNDS_MARGIN_FACTOR = 3.0
TAIL_PROBABILITIES = (1.0, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005)


@dataclass(frozen=True)
class TailCalibrator:
    """Map a raw score to -log10 of the fraction of benign flows that score at least as high.

    Above the last of `scores`, the tail is extrapolated as exponential.
    """

    scores: list[float]
    calibrated_scores: list[float]
    score_per_decade: float

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        extrapolation = np.maximum(scores - self.scores[-1], 0) / self.score_per_decade
        return np.interp(scores, self.scores, self.calibrated_scores) + extrapolation


def fit_tail_calibrator(benign: np.ndarray, *, min_score_per_decade: float) -> TailCalibrator:
    probabilities = np.array(
        [
            probability
            for probability in TAIL_PROBABILITIES
            if probability * len(benign) >= 5 or probability >= 0.5
        ]
    )
    scores = np.quantile(benign.astype(np.float64), 1 - probabilities)
    scores += np.arange(len(scores)) * 1e-3 * min_score_per_decade  # Break ties.
    tail = np.sort(benign)[-max(10, len(benign) // 50) :]
    score_per_decade = max(float(np.mean(tail - tail[0]) * np.log(10)), min_score_per_decade)
    return TailCalibrator(scores.tolist(), (-np.log10(probabilities)).tolist(), score_per_decade)


def count_allowed_alarms(flow_count: int, rate: float) -> int:
    """Return how many of `flow_count` benign flows may exceed a threshold.

    With CONFIDENCE, that threshold's true false-alarm rate is below `rate`. The result is negative
    if `flow_count` is too small for any threshold to reach that confidence.
    """
    from scipy.special import bdtr

    return (
        int(np.sum(bdtr(np.arange(int(flow_count * rate) + 1), flow_count, rate) <= 1 - CONFIDENCE))
        - 1
    )


def compute_threshold(scores: np.ndarray, max_alarms: int) -> float:
    """Return a value that at most `max_alarms` of the benign `scores` exceed."""
    ordered = np.sort(scores)[::-1]
    if max_alarms < 0:
        return float(ordered[0] + 0.5)
    return float(ordered[max_alarms] + 1e-3)


@dataclass(frozen=True)
class FeatureBounds:
    """Limits on each numeric feature of an encoded flow, with a margin around benign values.

    Distance alone misses a single feature that exceeds a hard limit which benign traffic often
    reaches, such as a charging profile's current.
    """

    low: Floats
    high: Floats

    def find_out_of_range(self, vectors: Floats) -> Mask:
        numbers = vectors[:, : len(self.low)]
        return (numbers < self.low) | (numbers > self.high)


def fit_feature_bounds(
    encoder: FlowEncoder, train_vectors: Floats, validation_vectors: Floats
) -> FeatureBounds:
    column_count = len(encoder.numeric_columns)
    if len(train_vectors) + len(validation_vectors) < MIN_FLOWS_FOR_BOUNDS:
        unbounded = np.full(column_count, np.inf, np.float32)
        return FeatureBounds(-unbounded, unbounded)

    def build_bounds(vectors: Floats, margin_factor: np.ndarray | float) -> FeatureBounds:
        scores = np.sinh(vectors[:, :column_count].astype(np.float64))
        low, lower, upper, high = np.quantile(scores, [0, 0.02, 0.98, 1], axis=0)
        # The margin is proportional to the tail's length, so a hard limit gets a small one.
        min_margin = BOUNDS_MIN_MARGIN / encoder.scale
        limits = (
            low - margin_factor * (lower - low + min_margin),
            high + margin_factor * (high - upper + min_margin),
        )
        return FeatureBounds(*(np.arcsinh(limit).astype(np.float32) for limit in limits))

    # Leave a feature unbounded if validation flows exceed the bounds of the training flows.
    is_unstable = (
        build_bounds(train_vectors, BOUNDS_MARGIN_FACTOR)
        .find_out_of_range(validation_vectors)
        .any(axis=0)
    )
    return build_bounds(
        np.vstack([train_vectors, validation_vectors]),
        np.where(is_unstable, np.inf, BOUNDS_MARGIN_FACTOR),
    )

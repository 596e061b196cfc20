"""The trained detection model and its inference.

It combines signatures, the attack discriminator (`classifier`) and the anomaly discriminator (`gan`
reconstruction error and the distance to the nearest of `benign_vectors`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from chargefed.protocol.detection_rules import NORMAL, UNKNOWN, Signature
from cs_client.guard.detection.calibration import FeatureBounds, TailCalibrator
from cs_client.guard.detection.drift import DriftTolerance, fit_drift_tolerance
from cs_client.guard.detection.encoding import FlowEncoder
from cs_client.guard.detection.signature_mining import find_first_match
from cs_client.guard.flows import Floats, Mask

LEAKY_RELU_SLOPE = 0.1
CHUNK_ROWS = 4096
BLOCK_ROWS = 256  # Sized so that intermediate results fit in the CPU cache.
MAX_ALLOWLIST_SIZE = 512
GAN_WEIGHT = 0.2

SIGNATURE, CLASSIFIER, ANOMALY, NEIGHBOUR = "signature", "classifier", "anomaly", "neighbour"


@dataclass(frozen=True)
class Network:
    layers: list[tuple[Floats, Floats]]

    def __call__(self, values: Floats) -> Floats:
        outputs = np.empty((len(values), len(self.layers[-1][1])), np.float32)
        for start in range(0, len(values), BLOCK_ROWS):
            block = values[start : start + BLOCK_ROWS]
            for index, (weights, bias) in enumerate(self.layers):
                if index:
                    np.maximum(block, LEAKY_RELU_SLOPE * block, out=block)
                block = block @ weights
                block += bias
            outputs[start : start + BLOCK_ROWS] = block
        return outputs


def find_nearest(vectors: Floats, references: Floats) -> tuple[Floats, np.ndarray]:
    """Return the distance to, and the index of, the nearest of `references` for each vector."""
    if not len(references):
        return np.full(len(vectors), np.inf, np.float32), np.zeros(len(vectors), np.intp)
    indices = np.empty(len(vectors), np.intp)
    squared_norms = _compute_squared_norms(references)
    scaled_references = np.ascontiguousarray(-2 * references.T)
    for start in range(0, len(vectors), BLOCK_ROWS):
        partial = vectors[start : start + BLOCK_ROWS] @ scaled_references
        partial += squared_norms
        indices[start : start + BLOCK_ROWS] = partial.argmin(axis=1)
    differences = references.take(indices, axis=0)
    differences -= vectors
    return np.sqrt(_compute_squared_norms(differences)), indices


def _compute_squared_norms(vectors: Floats) -> Floats:
    return np.einsum("ij,ij->i", vectors, vectors)


def classify_flows(classifier: Network | None, inputs: Floats) -> tuple[Floats, Floats]:
    """Return the class probabilities, and the log-odds of any attack against benign."""
    if classifier is None:
        return np.ones((len(inputs), 1), np.float32), np.full(len(inputs), -20, np.float32)
    logits = classifier(inputs)
    odds = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -60))
    attack = odds[:, 1:].sum(axis=1)
    return odds / (attack + odds[:, 0])[:, None], np.log(attack / odds[:, 0])


@dataclass(frozen=True)
class Discriminators:
    classifier: Network | None
    gan: Network | None
    benign_vectors: Floats

    def compute_raw_scores(
        self, encoder: FlowEncoder, vectors: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Return class probabilities, log-odds of a known attack, and novelty scores."""
        inputs = encoder.append_ranks(vectors) if self.classifier else vectors
        probabilities, odds = classify_flows(self.classifier, inputs)
        distance, _ = find_nearest(vectors, self.benign_vectors)
        if self.gan is None:
            return probabilities, odds, distance
        gan_inputs = np.hstack([vectors, probabilities])
        error = np.sqrt(_compute_squared_norms(self.gan(gan_inputs) - gan_inputs))
        if not len(self.benign_vectors):
            return probabilities, odds, error
        return probabilities, odds, GAN_WEIGHT * error + (1 - GAN_WEIGHT) * distance


@dataclass(frozen=True)
class ScoreCalibration:
    """The mapping from raw scores to a combined score, and the decision thresholds."""

    odds_calibrator: TailCalibrator
    novelty_calibrator: TailCalibrator
    classifier_weight: float
    alert_threshold: float = 0.0
    known_attack_threshold: float = 0.0
    suspect_threshold: float = 0.0

    def combine_scores(self, odds: Floats, novelty: Floats) -> np.ndarray:
        weight = self.classifier_weight
        return weight * self.odds_calibrator(odds) + (1 - weight) * self.novelty_calibrator(novelty)


@dataclass(frozen=True)
class AttackFamily:
    """An attack class. Its members lie within `max_distance` of one of `examples`."""

    name: str
    examples: Floats
    max_distance: float


@dataclass(frozen=True)
class DetectionModel:
    schema: str
    encoder: FlowEncoder
    discriminators: Discriminators
    calibration: ScoreCalibration
    bounds: FeatureBounds
    families: list[AttackFamily]
    signatures: list[Signature]
    allowlist_radius: float
    allowlist: Floats = field(default_factory=lambda: np.zeros((0, 0), np.float32))

    def scan_flows(
        self,
        rows: pl.DataFrame,
        trusted: Sequence[Signature] = (),
        admitted: Sequence[Signature] = (),
        provisional: Sequence[Signature] = (),
    ) -> pl.DataFrame:
        """Return one row per flow: `verdict`, `score`, `detector`, `likely` and `signature`.

        `trusted` signatures take precedence over the model's. Neighbours' signatures (`admitted`
        and `provisional`) never override a known attack or the allowlist. `provisional` ones label
        only flows that are anomalous or above `suspect_threshold`, which bounds their false alarms.
        """
        signatures = [*trusted, *self.signatures]
        local_count = len(signatures)
        signatures += [*admitted, *provisional]
        chunks = list(rows.iter_slices(CHUNK_ROWS)) or [rows]
        score, likely_family, known, anomalous, allowlisted = map(
            np.concatenate, zip(*map(self._score_chunk, chunks), strict=True)
        )
        signature_index = find_first_match(signatures, rows)
        suspect = anomalous | (
            score > self.calibration.suspect_threshold / self.calibration.alert_threshold
        )
        signature_index[(signature_index >= local_count + len(admitted)) & ~suspect] = -1
        signature_index[(signature_index >= local_count) & (known | allowlisted)] = -1
        # The allowlist overrides locally mined signatures, but not trusted ones.
        signature_index[(signature_index >= len(trusted)) & allowlisted] = -1

        detector = np.select(
            [signature_index >= local_count, signature_index >= 0, known, anomalous],
            [4, 3, 2, 1],
            0,
        )
        names = pl.Series(
            [NORMAL, *(f.name for f in self.families), UNKNOWN, *(s.attack for s in signatures)]
        )
        unknown_index = len(self.families) + 1
        verdict = np.select(
            [signature_index >= 0, known, anomalous],
            [unknown_index + 1 + signature_index, likely_family, unknown_index],
            0,
        )
        # Map alerts above 1 and other flows to at most 1, preserving the order within each.
        score = np.where(verdict > 0, np.maximum(score, 1.001 + score / 100), np.minimum(score, 1))
        return pl.DataFrame(
            {
                "verdict": names.gather(verdict),
                "score": score,
                "detector": pl.Series([None, ANOMALY, CLASSIFIER, SIGNATURE, NEIGHBOUR])[detector],
                "likely": names.scatter(0, None).gather(np.where(detector == 1, likely_family, 0)),
                "signature": pl.Series([None, *(s.id for s in signatures)], dtype=pl.String)[
                    signature_index + 1
                ],
            }
        )

    def _score_chunk(self, rows: pl.DataFrame) -> tuple[np.ndarray, np.ndarray, Mask, Mask, Mask]:
        """Return scores, likely family indices, and masks: known, anomalous, allowlisted."""
        vectors = self.encoder.encode(rows)
        probabilities, odds, novelty = self.discriminators.compute_raw_scores(self.encoder, vectors)
        score = self.calibration.combine_scores(odds, novelty) / self.calibration.alert_threshold
        likely_family = np.where(
            odds > 0, probabilities[:, 1:].argmax(axis=1) + 1 if self.families else 0, 0
        )
        out_of_range = self._find_out_of_range(vectors).any(axis=1)
        flagged = (score > 1) | out_of_range | (odds > self.calibration.known_attack_threshold)

        family_distances = np.full(len(vectors), np.inf, np.float32)
        known = np.zeros(len(vectors), bool)
        for index, family in enumerate(self.families, start=1):
            member_indices = np.flatnonzero(flagged & (likely_family == index))
            family_distances[member_indices] = find_nearest(
                vectors[member_indices], family.examples
            )[0]
            known[member_indices] = family_distances[member_indices] <= family.max_distance
        allowlist_distances, _ = find_nearest(vectors, self.allowlist)
        allowlisted = ~out_of_range & (
            allowlist_distances <= np.minimum(family_distances, self.allowlist_radius)
        )
        # Drift never explains a flow that resembles a known attack.
        if len(self.allowlist):
            is_eligible = ~(known | out_of_range) & (find_first_match(self.signatures, rows) < 0)
            distances = self._drift_tolerance.compute_residual_distances(vectors[is_eligible])
            allowlisted[is_eligible] |= distances <= self.allowlist_radius
        return score, likely_family, known & ~allowlisted, flagged & ~allowlisted, allowlisted

    def _find_out_of_range(self, vectors: Floats) -> Mask:
        """Return per flow and numeric feature whether it exceeds the bounds, adjusted for drift."""
        out_of_range = self.bounds.find_out_of_range(vectors)
        if len(self.allowlist):
            out_of_range &= ~self._drift_tolerance.find_drifted_values(vectors)
            out_of_range |= self._drift_tolerance.limits.find_out_of_range(vectors)
        return out_of_range

    @cached_property
    def _drift_tolerance(self) -> DriftTolerance:
        return fit_drift_tolerance(self.encoder, self.discriminators.benign_vectors, self.allowlist)

    def allowlist_flows(self, rows: pl.DataFrame) -> DetectionModel:
        """Return a model that suppresses alerts for flows like `rows`, without retraining."""
        vectors = self.encoder.encode(rows)
        allowlist = np.vstack([self.allowlist.reshape(-1, vectors.shape[1]), vectors])
        return replace(self, allowlist=allowlist[-MAX_ALLOWLIST_SIZE:])

    def find_unusual_features(self, rows: pl.DataFrame, count: int = 3) -> list[list[str]]:
        """Return per flow up to `count` features that differ most from its nearest benign flow."""
        columns, benign = list(self.encoder.numeric_by_column), self.discriminators.benign_vectors
        feature_names = []
        for part in rows.iter_slices(CHUNK_ROWS):
            vectors = self.encoder.encode(part)
            squares = (vectors - benign[find_nearest(vectors, benign)[1]]) ** 2
            deviations = np.add.reduceat(squares, self.encoder.column_offsets[:-1], axis=1)
            out_of_range = self._find_out_of_range(vectors)
            deviations[:, : out_of_range.shape[1]] += out_of_range * deviations.max(
                axis=1, keepdims=True
            )
            order = np.argsort(-deviations, kind="stable")[:, :count]
            top = np.take_along_axis(deviations, order, axis=1)
            for indices in np.where(top >= 0.1 * top[:, :1], order, -1).tolist():
                feature_names.append([columns[index] for index in indices if index >= 0])
        return feature_names


def scan_by_signature(rows: pl.DataFrame, signatures: Sequence[Signature]) -> pl.DataFrame:
    """Return the columns of `DetectionModel.scan_flows`, using `signatures` only."""
    outputs = pl.DataFrame(
        [(NORMAL, 0.0, None, None, None)]
        + [(s.attack, 1.001, SIGNATURE, None, s.id) for s in signatures],
        ["verdict", "score", "detector", "likely", "signature"],
        orient="row",
    )
    return outputs[find_first_match(signatures, rows) + 1]

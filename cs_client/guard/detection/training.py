"""Train and calibrate a DetectionModel on a station's labelled flows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from chargefed.protocol.detection_rules import NORMAL, Signature
from chargefed.runtime.errors import InputError
from cs_client.guard.detection import signature_mining
from cs_client.guard.detection.calibration import (
    FALSE_ALARM_RATE,
    compute_threshold,
    count_allowed_alarms,
    fit_feature_bounds,
    fit_tail_calibrator,
)
from cs_client.guard.detection.encoding import FlowEncoder, fit_encoder
from cs_client.guard.detection.model import (
    AttackFamily,
    DetectionModel,
    Discriminators,
    ScoreCalibration,
    classify_flows,
    find_nearest,
)
from cs_client.guard.flows import LABEL, Floats, Mask, sample_rows

MIN_BENIGN_FLOWS = 50
CROSS_VALIDATION_MAX_FLOWS = 2000
BLOCK_COUNT = 50
MAX_BENIGN_FLOWS = 60_000
MAX_FLOWS_PER_FAMILY = 20_000
MAX_ATTACK_FLOWS = 200_000
MAX_FAMILIES = 200
MAX_BENIGN_VECTORS = 512
MAX_FAMILY_EXAMPLES = 128
EXAMPLES_PER_SIGNATURE = 64
CLASSIFIER_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 0.9)


@dataclass(frozen=True)
class AblationFlags:
    """Switches that disable one component each, to measure its contribution."""

    generator: bool = True
    classifier: bool = True
    gan: bool = True
    adversarial: bool = True
    nearest_neighbour: bool = True
    bounds: bool = True


def train_model(
    schema: str,
    examples: pl.DataFrame,
    signatures: Sequence[Signature] = (),
    *,
    flags: AblationFlags = AblationFlags(),
    seed: int = 0,
) -> DetectionModel:
    """Train on `examples` (features and a label) and on examples generated from `signatures`.

    The model stores only the signatures that it mines. Pass `signatures` to `scan_flows` to match
    them, so that one can be withdrawn without retraining.
    """
    # Deferred, so that a station imports torch only when its guard trains.
    from cs_client.guard.detection.networks import train_classifier, train_gan

    rng = np.random.default_rng(seed)
    benign, attacks = _split_by_family(examples)
    is_validation = _select_validation_rows(benign.height, rng)
    train_flows, validation = benign.filter(~is_validation), benign.filter(is_validation)
    mined = _mine_signatures(train_flows, attacks) if flags.generator else []
    applicable = [
        s
        for s in signatures
        if flags.generator and signature_mining.is_applicable(s, benign.schema)
    ]
    encoder = fit_encoder(benign, pl.concat([benign, *attacks.values()]))
    train_vectors, validation_vectors = encoder.encode(train_flows), encoder.encode(validation)

    observed = {name: encoder.encode(rows) for name, rows in attacks.items()}
    generated = [
        (
            s.attack,
            encoder.encode(
                signature_mining.generate_examples(s, train_flows, EXAMPLES_PER_SIGNATURE, rng)
            ),
        )
        for s in [*applicable, *mined]
    ]
    vectors_by_family = dict(observed) if flags.classifier else {}
    for name, vectors in generated if flags.classifier else ():
        vectors_by_family[name] = np.vstack([vectors_by_family.get(name, vectors[:0]), vectors])

    inputs, classes = _build_training_set(encoder, train_vectors, list(vectors_by_family.values()))
    classifier = None
    if vectors_by_family:
        steps = int(np.clip(len(classes) // 10, 300, 3000))
        classifier = train_classifier(
            inputs, classes, len(vectors_by_family) + 1, steps=steps, seed=seed
        )

    def build_gan_inputs(vectors: Floats) -> Floats:
        return np.hstack([vectors, classify_flows(classifier, encoder.append_ranks(vectors))[0]])

    gan = None
    if flags.gan:
        fakes = np.vstack([train_vectors[:0], *(vectors for _, vectors in generated)])
        gan = train_gan(
            build_gan_inputs(train_vectors),
            build_gan_inputs(fakes),
            adversarial=flags.adversarial,
            seed=seed,
        )
    max_vectors = MAX_BENIGN_VECTORS if flags.nearest_neighbour else 0
    discriminators = Discriminators(classifier, gan, rng.permutation(train_vectors)[:max_vectors])

    _, odds, novelty = discriminators.compute_raw_scores(encoder, validation_vectors)
    calibration = ScoreCalibration(
        fit_tail_calibrator(odds, min_score_per_decade=1.0),
        fit_tail_calibrator(novelty, min_score_per_decade=0.5),
        0.0,
    )
    if classifier and observed:
        weight = _select_classifier_weight(
            encoder,
            discriminators,
            calibration,
            train_vectors,
            validation_vectors,
            list(observed.values()),
            seed,
        )
        calibration = replace(calibration, classifier_weight=weight)
    known_attack_threshold = max(
        compute_threshold(odds, count_allowed_alarms(len(odds), FALSE_ALARM_RATE) // 4), 0.0
    )
    if benign.height < CROSS_VALIDATION_MAX_FLOWS:
        validation = benign
        odds, novelty = _cross_validate_scores(encoder, discriminators, encoder.encode(benign))
    already_flagged = (signature_mining.find_first_match(mined, validation) >= 0) | (
        odds > known_attack_threshold
    )
    calibration = _fit_thresholds(
        replace(calibration, known_attack_threshold=known_attack_threshold),
        odds,
        novelty,
        already_flagged,
    )
    bounds_row_limit = None if flags.bounds else 0
    bounds = fit_feature_bounds(
        encoder, train_vectors[:bounds_row_limit], validation_vectors[:bounds_row_limit]
    )

    distances, _ = find_nearest(
        validation_vectors, rng.permutation(train_vectors)[:MAX_BENIGN_VECTORS]
    )
    typical_distance, allowlist_radius = np.maximum(
        np.quantile(distances, [0.95, 0.99]), 1.0
    ).tolist()
    # Fill unused capacity with validation vectors, which can only lower distances.
    benign_vectors = np.vstack([discriminators.benign_vectors, validation_vectors])[:max_vectors]
    return DetectionModel(
        schema=schema,
        encoder=encoder,
        discriminators=replace(discriminators, benign_vectors=benign_vectors),
        calibration=calibration,
        bounds=bounds,
        families=[
            _fit_family(name, vectors, typical_distance, rng)
            for name, vectors in vectors_by_family.items()
        ],
        signatures=mined,
        allowlist_radius=allowlist_radius,
    )


def subsample_by_label(examples: pl.DataFrame) -> pl.DataFrame:
    """Subsample each label's rows to the limits for benign and attack flows."""
    if (labels := examples[LABEL].n_unique()) > MAX_FAMILIES + 1:
        raise InputError(
            f"the {LABEL} column has {labels:,} different values, but at most {MAX_FAMILIES} "
            "attack families are supported"
        )
    max_per_family = min(MAX_FLOWS_PER_FAMILY, MAX_ATTACK_FLOWS // max(labels - 1, 1))
    groups = [
        sample_rows(rows, MAX_BENIGN_FLOWS if label == NORMAL else max_per_family)
        for (label,), rows in examples.partition_by(LABEL, as_dict=True).items()
    ]
    return pl.concat(groups) if groups else examples


def _split_by_family(examples: pl.DataFrame) -> tuple[pl.DataFrame, dict[str, pl.DataFrame]]:
    groups = subsample_by_label(examples).partition_by(LABEL, as_dict=True, include_key=False)
    attacks = {str(label): groups[label,] for (label,) in sorted(groups)}
    benign = attacks.pop(NORMAL, pl.DataFrame())
    if benign.height < MIN_BENIGN_FLOWS:
        others = f"; the other labels are {', '.join(list(attacks)[:8])}" if attacks else ""
        raise InputError(
            f"training needs at least {MIN_BENIGN_FLOWS} benign flows, labelled {NORMAL!r}, "
            f"but found {benign.height}{others}"
        )
    return benign, attacks


def _select_validation_rows(count: int, rng: np.random.Generator) -> Mask:
    """Select 30% of `count` rows in contiguous blocks, because adjacent flows are correlated."""
    block_count = max(BLOCK_COUNT, count // 20)
    selected_blocks = rng.permutation(block_count)[: block_count * 3 // 10]
    return np.isin(np.arange(count) * block_count // count, selected_blocks)


def _mine_signatures(benign: pl.DataFrame, attacks: dict[str, pl.DataFrame]) -> list[Signature]:
    """Mine per family at most one signature that excludes benign flows and other attacks."""
    signatures = []
    for name, rows in attacks.items():
        others = [sample_rows(other, 500) for key, other in attacks.items() if key != name]
        signature = signature_mining.mine_signature(
            name, rows, pl.concat([sample_rows(benign, 3000), *others])
        )
        if signature and signature_mining.match_signature(signature, benign).mean() <= 0.0005:
            signatures.append(signature)
    return signatures


def _build_training_set(
    encoder: FlowEncoder, benign: Floats, attacks: list[Floats]
) -> tuple[Floats, np.ndarray]:
    groups = [benign, *attacks]
    classes = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return encoder.append_ranks(np.vstack(groups)), classes


def _select_classifier_weight(
    encoder: FlowEncoder,
    discriminators: Discriminators,
    calibration: ScoreCalibration,
    benign: Floats,
    validation: Floats,
    families: list[Floats],
    seed: int,
) -> float:
    """Select the classifier's weight in the combined score by leave-families-out validation.

    Whether unseen attacks resemble known ones depends on the network. The candidate with the best
    recall on held-out families is selected if it exceeds that of weight 0 by over 0.06.
    """
    from cs_client.guard.detection.networks import train_classifier

    if len(families) < 2:
        return 0.25
    distance_only = replace(discriminators, classifier=None, gan=None)
    if not len(distance_only.benign_vectors):
        distance_only = replace(distance_only, benign_vectors=benign[:MAX_BENIGN_VECTORS])
    validation_novelty = distance_only.compute_raw_scores(encoder, validation)[2]
    novelty_calibrator = fit_tail_calibrator(validation_novelty, min_score_per_decade=0.5)
    folds = min(len(families), 4)
    recalls = []
    for fold in range(folds):
        included = [vectors for index, vectors in enumerate(families) if index % folds != fold]
        inputs, classes = _build_training_set(encoder, benign, included)
        steps = int(np.clip(len(classes) // 50, 100, 500))
        trial = train_classifier(inputs, classes, len(included) + 1, steps=steps, seed=seed)
        validation_odds = classify_flows(trial, encoder.append_ranks(validation))[1]
        odds_calibrator = fit_tail_calibrator(validation_odds, min_score_per_decade=1.0)
        candidates = [
            ScoreCalibration(odds_calibrator, novelty_calibrator, weight)
            for weight in CLASSIFIER_WEIGHTS
        ]
        thresholds = [
            np.quantile(
                candidate.combine_scores(validation_odds, validation_novelty), 1 - FALSE_ALARM_RATE
            )
            for candidate in candidates
        ]
        for held_out in families[fold::folds]:
            odds = classify_flows(trial, encoder.append_ranks(held_out))[1]
            novelty = distance_only.compute_raw_scores(encoder, held_out)[2]
            detected_counts = [
                np.sum(candidate.combine_scores(odds, novelty) > threshold)
                for candidate, threshold in zip(candidates, thresholds, strict=True)
            ]
            # The 30 pseudo-counts reduce the influence of small families.
            recalls.append(np.array(detected_counts) / (len(held_out) + 30))
    mean = np.mean(recalls, axis=0)
    return CLASSIFIER_WEIGHTS[int(mean.argmax())] if mean.max() > mean[0] + 0.06 else 0.0


def _cross_validate_scores(
    encoder: FlowEncoder, discriminators: Discriminators, benign: Floats
) -> tuple[Floats, Floats]:
    """Return the odds and novelty of `benign`, excluding each block from its reference vectors.

    A small validation set cannot determine a threshold for a 1% false-alarm rate.
    """
    blocks = np.array_split(benign, BLOCK_COUNT)
    rng = np.random.default_rng(0)
    max_vectors = MAX_BENIGN_VECTORS if len(discriminators.benign_vectors) else 0
    raw_scores = []
    for index, block in enumerate(blocks):
        benign_vectors = rng.permutation(np.vstack(blocks[:index] + blocks[index + 1 :]))[
            :max_vectors
        ]
        raw_scores.append(
            replace(discriminators, benign_vectors=benign_vectors).compute_raw_scores(
                encoder, block
            )
        )
    return np.concatenate([m[1] for m in raw_scores]), np.concatenate([m[2] for m in raw_scores])


def _fit_thresholds(
    calibration: ScoreCalibration, odds: Floats, novelty: Floats, already_flagged: Mask
) -> ScoreCalibration:
    """Fit thresholds to the false-alarm budget that remains after the `already_flagged` flows."""
    alarms = count_allowed_alarms(len(odds), FALSE_ALARM_RATE)
    scores = calibration.combine_scores(odds, novelty)[~already_flagged]
    alert_threshold = max(compute_threshold(scores, alarms - int(already_flagged.sum())), 1.0)
    suspect_threshold = compute_threshold(scores, max(alarms, 0) + len(scores) // 400)
    return replace(
        calibration,
        alert_threshold=alert_threshold,
        suspect_threshold=min(suspect_threshold, alert_threshold),
    )


def _fit_family(
    name: str, vectors: Floats, min_distance: float, rng: np.random.Generator
) -> AttackFamily:
    """Select representative examples from `vectors` by farthest-point sampling."""
    vectors = rng.permutation(vectors)[:4000]
    pool, validation = np.array_split(vectors, [max(1, len(vectors) * 3 // 4)])
    selected = [0]
    distances = np.linalg.norm(pool - pool[0], axis=1)
    while len(selected) < MAX_FAMILY_EXAMPLES and distances.max() > 0:
        selected.append(int(distances.argmax()))
        distances = np.minimum(distances, np.linalg.norm(pool - pool[selected[-1]], axis=1))
    radius = (
        np.quantile(find_nearest(validation, pool[selected])[0], 0.99) if len(validation) else 0.0
    )
    return AttackFamily(name, pool[selected], 1.5 * max(float(radius), min_distance))

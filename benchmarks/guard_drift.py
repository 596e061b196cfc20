"""The drift parts of benchmarks/guard.py. The analyst is simulated."""

from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
import polars as pl

from chargefed.protocol.detection_rules import NORMAL
from cs_client.guard.cases import update_cases
from cs_client.guard.detection import drift
from cs_client.guard.detection.alerts import list_flagged_flows
from cs_client.guard.detection.model import DetectionModel
from cs_client.guard.detection.training import train_model
from cs_client.guard.flows import LABEL, Flows

FEEDBACK_DELAY_FLOWS = 20
TOLERANCE_FACTORS = (1.25, 1.4, 2.0, 3.0, 5.0)


@dataclass(frozen=True)
class Review:
    model: DetectionModel
    alarms: list[bool]
    dismissed: pl.DataFrame
    case_count: int


def select_label(rows: pl.DataFrame, label: str) -> pl.DataFrame:
    return rows.filter(pl.col(LABEL) == label).drop(LABEL)


def compute_alert_rate(model: DetectionModel, rows: pl.DataFrame) -> float:
    return (model.scan_flows(rows)["verdict"] != NORMAL).mean()


def simulate_review(
    model: DetectionModel, benign: pl.DataFrame, delay_flows: int = FEEDBACK_DELAY_FLOWS
) -> Review:
    """Scan `benign` in order, and dismiss each case `delay_flows` flows after it has opened."""
    alarms, cases, opened_indices, dismissed = [], [], {}, benign.clear()
    for index in range(benign.height):
        for case in [c for c in cases if index - opened_indices[c.case.id] >= delay_flows]:
            cases.remove(case)
            rows = case.to_frame(benign.schema)
            model, dismissed = model.allowlist_flows(rows), pl.concat([dismissed, rows])
        flows = Flows("table", benign[index], pl.DataFrame({"line": [index]}))
        flagged_flows = list_flagged_flows(flows, model.scan_flows(flows.features), model, ())
        alarms.append(bool(flagged_flows))
        if flagged_flows:
            # Proposals do not affect dismissals, and mining them would dominate the run time.
            with patch("cs_client.guard.cases.mine_signature", return_value=None):
                update_cases(cases, flows, flagged_flows, model, benign, (), now=120.0 * index)
            opened_indices = {case.case.id: index for case in cases} | opened_indices
    return Review(model, alarms, dismissed, len(opened_indices))


def measure_drift(train: pl.DataFrame, test: pl.DataFrame) -> None:
    """Report false alarms, and attack recall before and after the dismissals and retraining."""
    benign, families = select_label(test, NORMAL), sorted(set(test[LABEL]) - {NORMAL})
    for left_out in [None, *families]:
        examples = train.filter(pl.col(LABEL).ne_missing(left_out))
        model = train_model("table", examples)
        review = simulate_review(model, benign)
        labelled = review.dismissed.with_columns(pl.lit(NORMAL).alias(LABEL))
        retrained = train_model("table", pl.concat([examples, labelled]))
        models = model, review.model, retrained.allowlist_flows(review.dismissed)
        attacks = select_label(test, left_out) if left_out else test.filter(pl.col(LABEL) != NORMAL)
        recalls = " / ".join(f"{compute_alert_rate(m, attacks):.1%}" for m in models)
        print(
            f"  left out {left_out}: false alarms {compute_alert_rate(model, benign):.1%} without "
            f"feedback, {np.mean(review.alarms):.1%} with, in {review.case_count} cases; recall "
            f"before / after dismissals / after retraining {recalls}",
            flush=True,
        )
        if left_out is None:
            for delay_flows in (1, 5, 10):
                review = simulate_review(model, benign, delay_flows)
                print(f"    with a delay of {delay_flows} flows: {np.mean(review.alarms):.1%}")


def select_tolerance(train: pl.DataFrame) -> None:
    """Compare tolerance factors on a training file alone, with simulated drift.

    The model trains on the first 60% of each class, without one family. Each trial takes the
    features in which an attack differs most. False alarms are counted after these features were
    multiplied by 1/2 to 2, dismissed, and multiplied again. Hidden attacks are counted after flows
    with a quarter of the attack's deviation were dismissed. The least sum of both is selected.
    """
    is_past = pl.int_range(pl.len()).over(LABEL) < 0.6 * pl.len().over(LABEL)
    past, future = train.filter(is_past), train.filter(~is_past)
    benign, rng = select_label(future, NORMAL), np.random.default_rng(0)
    results = {factor: [] for factor in TOLERANCE_FACTORS}

    def apply_drift(rows: pl.DataFrame, names: list[str]) -> pl.DataFrame:
        return rows.with_columns((pl.col(names) + 1) * 2 ** rng.uniform(-1, 1) - 1)

    for family in sorted(set(train[LABEL]) - {NORMAL}):
        model = train_model("table", past.filter(pl.col(LABEL) != family))
        attacks = select_label(future, family)
        recall = compute_alert_rate(model, attacks)
        medians = attacks.median().row(0, named=True)
        for names in model.find_unusual_features(attacks.sample(10, seed=0)):
            first = apply_drift(benign, names)
            second, dismissed = apply_drift(first, names), model.allowlist_flows(first.head(20))
            similar = model.allowlist_flows(
                benign.head(20).with_columns(pl.col(n) * 0.75 + 0.25 * medians[n] for n in names)
            )
            for factor, rows in results.items():
                with patch.object(drift, "TOLERANCE_FACTOR", factor):
                    # `replace` discards the cached tolerance.
                    hidden_share = recall - compute_alert_rate(replace(similar), attacks)
                    rows.append((compute_alert_rate(replace(dismissed), second), hidden_share))
    for factor, rows in results.items():
        false_alarms, hidden_shares = np.transpose(rows)
        print(
            f"  factor {factor}: {false_alarms.mean():.1%} false alarms after the second change; "
            f"attacks hidden: mean {hidden_shares.mean():.1%}, worst {hidden_shares.max():.1%}"
        )

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from chargefed.protocol.detection_rules import Condition, Signature
from cs_client.guard.detection.calibration import count_allowed_alarms
from cs_client.guard.detection.drift import fit_drift_tolerance
from cs_client.guard.detection.signature_mining import (
    generate_examples,
    match_signature,
    mine_signature,
)
from cs_client.guard.detection.training import AblationFlags, train_model
from cs_client.guard.parsers.reading import read_flows
from tests.guard.traffic import generate_flows

MATCH_ALL = Signature(attack="false-attack", conditions=(Condition(feature="packets", min=0),))


def compute_verdict_rate(results, verdict):
    return (results["verdict"] == verdict).mean()


def test_known_attacks_and_benign_flows_are_classified(model):
    assert compute_verdict_rate(model.scan_flows(generate_flows("flood", seed=1)), "flood") == 1
    assert (
        compute_verdict_rate(model.scan_flows(generate_flows(count=5000, seed=1)), "normal") >= 0.99
    )


@pytest.mark.parametrize(("kind", "feature"), [("overload", "limit"), ("scan", "bytes")])
def test_a_new_attack_is_unknown_and_explained(model, kind, feature):
    attack = generate_flows(kind)
    assert compute_verdict_rate(model.scan_flows(attack), "unknown") >= 0.95
    assert all(feature in names for names in model.find_unusual_features(attack))


def test_a_score_is_above_one_exactly_for_alerts(model):
    results = model.scan_flows(
        pl.concat(
            [
                generate_flows(count=2000, seed=2),
                generate_flows("flood"),
                generate_flows("overload"),
            ]
        )
    )
    assert ((results["score"] > 1) == (results["verdict"] != "normal")).all()


@given(st.lists(st.floats(), min_size=5, max_size=5), st.text(max_size=5))
def test_any_values_get_a_finite_score(model, numbers, category):
    row = pl.DataFrame([[*numbers, category]], generate_flows().schema, orient="row")
    assert np.isfinite(model.scan_flows(row)["score"][0])


def test_allowlist_suppresses_only_similar_flows(model):
    allowlisted = model.allowlist_flows(generate_flows("backup", 20))
    assert compute_verdict_rate(model.scan_flows(generate_flows("backup", seed=1)), "normal") == 0
    assert (
        compute_verdict_rate(allowlisted.scan_flows(generate_flows("backup", seed=1)), "normal")
        >= 0.8
    )
    for kind in ("flood", "overload", "scan"):
        assert compute_verdict_rate(allowlisted.scan_flows(generate_flows(kind)), "normal") == 0


@pytest.mark.parametrize(("dismissed", "tolerated", "flagged"), [(1, 1, 2), (21, 29, 31)])
def test_drift_tolerance_ends_close_to_the_dismissed_count(model, dismissed, tolerated, flagged):
    def encode_flows(limit):
        return model.encoder.encode(
            generate_flows(count=20).with_columns(limit=pl.lit(limit, float))
        )

    tolerance = fit_drift_tolerance(model.encoder, encode_flows(0), encode_flows(dismissed))

    assert tolerance.find_drifted_values(encode_flows(tolerated)).any(axis=1).all()
    assert tolerance.limits.find_out_of_range(encode_flows(flagged)).any(axis=1).all()


def test_provisional_signature_has_bounded_alarms_and_keeps_known_labels(model):
    assert (
        compute_verdict_rate(
            model.scan_flows(generate_flows(count=5000, seed=3), provisional=[MATCH_ALL]),
            "false-attack",
        )
        < 0.015
    )
    assert (
        compute_verdict_rate(
            model.scan_flows(generate_flows("flood"), provisional=[MATCH_ALL]), "flood"
        )
        == 1
    )


def test_mined_signature_generalizes():
    signature = mine_signature("scan", generate_flows("scan", 20), generate_flows(count=1000))
    assert match_signature(signature, generate_flows("scan", seed=1)).mean() >= 0.9
    assert not match_signature(signature, generate_flows(count=1000, seed=1)).any()
    assert (
        mine_signature("nothing", generate_flows(count=20, seed=1), generate_flows(count=1000))
        is None
    )


@pytest.mark.parametrize("rule", ["errors>=20", "errors<=3", "bytes=5..9", "proto=icmp|gre"])
def test_generated_examples_match_their_signature(rule):
    signature = Signature(attack="x", conditions=(Condition.from_text(rule),))
    assert signature.rule == rule
    assert match_signature(
        signature, generate_examples(signature, generate_flows(), 50, np.random.default_rng(0))
    ).all()


@pytest.mark.parametrize(
    "change",
    [
        {"attack": "Normal"},
        {"attack": "\x1b[2J"},
        {"conditions": []},
        {"conditions": [{"feature": "a", "min": 2, "max": 1}]},
        {"conditions": [{"feature": "a", "min": float("nan")}]},
        {"conditions": [{"feature": "a", "code": "1"}]},
    ],
)
def test_invalid_signatures_are_rejected(change):
    with pytest.raises(ValidationError):
        Signature(**MATCH_ALL.model_dump() | change)


def test_allowed_alarms_follow_the_binomial_bound():
    # 0.99^229 is just over 0.1 and 0.99^230 just under.
    assert [count_allowed_alarms(count, 0.01) for count in (229, 230, 10_000)] == [-1, 0, 86]


def test_classifier_weight_is_high_if_unseen_attacks_resemble_known_ones():
    """Every family shifts the same 12 of 24 features by about one standard deviation."""
    rng = np.random.default_rng(0)

    def generate_noisy_flows(label, count, shift):
        values = rng.normal(5, 1, (count, 24)) + shift * (np.arange(24) < 12)
        return pl.DataFrame(np.exp(values)).with_columns(label=pl.lit(label))

    examples = pl.concat(
        [
            generate_noisy_flows("normal", 2500, 0),
            generate_noisy_flows("a", 300, 1),
            generate_noisy_flows("b", 300, 1.1),
        ]
    )
    model = train_model("table", examples, flags=AblationFlags(gan=False))
    assert model.calibration.classifier_weight >= 0.5
    assert (
        compute_verdict_rate(model.scan_flows(generate_noisy_flows("c", 500, 1.05)), "normal") < 0.4
    )
    assert (
        compute_verdict_rate(model.scan_flows(generate_noisy_flows("normal", 3000, 0)), "normal")
        > 0.985
    )


def test_real_attack_excluded_from_training_is_detected(real_data):
    train = read_flows(real_data / "flows" / "ocpp-train.csv.gz", {})
    test = read_flows(real_data / "flows" / "ocpp-test.csv.gz", {"table": train.numeric_by_column})
    examples = train.features.with_columns(train.labels).filter(pl.col("label") != "fdi")
    verdicts = train_model("table", examples).scan_flows(test.features)["verdict"]
    expected = test.labels.replace("fdi", "unknown")
    for label in expected.unique():
        assert (verdicts.filter(expected == label) == label).mean() >= 0.98

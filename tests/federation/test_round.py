import json
import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pydantic import ValidationError

from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.runtime.serialization import dump_arrays, load_arrays
from csp_server.federation.evaluator import AcceptAllEvaluator
from csp_server.federation.policy import Policy
from csp_server.federation.round import (
    build_task,
    close_round,
    get_published_model,
    reinstate_station,
    remove_station,
    roll_back_model,
)
from csp_server.federation.state import Challenge, Member, Progress
from csp_server.federation.state_format import (
    FORMAT_VERSION,
    dump_published,
    dump_state,
    load_published,
    load_state,
)


def inject_nan(update):
    return replace(update, scales=update.scales * np.nan)


def test_one_station_moves_the_model_by_its_update(create_harness):
    harness = create_harness(rounds=1, server_learning_rate=1)
    update = harness.build_update("depot")

    report = harness.close_round(update)

    assert (report.finished, report.promoted, report.awards) == (True, True, {"depot": 1000})
    assert harness.state.published.version == 1
    assert get_published_model(harness.state, "unknown") == pytest.approx(
        update.dequantize(harness.layout), abs=2e-5
    )


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (inject_nan, "NaN"),
        (lambda u: replace(u, scales=-u.scales), "negative"),
        (lambda u: replace(u, scales=u.scales * 100), "as far as SSGD can"),
        (lambda u: replace(u, scales=np.full_like(u.scales, 3e38)), "as far as SSGD can"),
        (lambda u: replace(u, codes=u.codes[:-1]), "147 values where the model has 148"),
        (lambda u: replace(u, scales=u.scales[:0]), "0 scales"),
        (lambda u: replace(u, codes=u.codes * 0), "changes nothing"),
        (lambda u: replace(u, example_count=-1), "no examples"),
        (lambda u: replace(u, round=0), "for round 0, not 1"),
    ],
)
def test_malformed_update_is_rejected_with_reason_and_not_aggregated(
    create_harness, corrupt, reason
):
    harness, control = create_harness(), create_harness()
    good = harness.build_update("depot")

    report = harness.close_round(good, corrupt(harness.build_update("mall")))
    control.close_round(good)

    assert not report.stations["mall"].accepted
    assert reason in report.stations["mall"].reason
    assert np.array_equal(harness.state.models.current, control.state.models.current)


def test_reported_example_count_is_capped(create_harness):
    harness, control = create_harness(), create_harness()
    depot, mall = harness.build_update("depot"), harness.build_update("mall")

    report = harness.close_round(depot, replace(mall, example_count=10**9))
    control.close_round(depot, mall)

    assert "capped" in report.stations["mall"].reason
    assert np.array_equal(harness.state.models.current, control.state.models.current)


def test_weight_of_one_large_station_is_capped(create_harness):
    harness = create_harness(server_learning_rate=1)
    axes = np.eye(harness.layout.size)
    large = harness.build_update("large", axes[0])

    harness.close_round(
        large, *(harness.build_update(f"tiny-{i}", axes[i], examples=1) for i in range(1, 10))
    )

    assert harness.state.models.current[0, 0] == pytest.approx(
        0.25 * large.dequantize(harness.layout)[0]
    )


@given(st.permutations(range(9)))
def test_result_is_independent_of_arrival_order(create_harness, order):
    harness, other = create_harness(), create_harness()
    updates = [harness.build_update(f"s{i}", loss=1 + i) for i in range(7)]
    updates += [harness.build_update("s0"), replace(harness.build_update("s1"), round=7)]

    assert harness.close_round(*updates) == other.close_round(*(updates[i] for i in order))
    assert dump_state(harness.state) == dump_state(other.state)


@given(
    scales=arrays(np.float32, 10),
    codes=arrays(np.int8, 148),
    examples=st.integers(-1, 2**64),
    loss=st.none() | st.floats(),
)
@pytest.mark.filterwarnings("error")
def test_no_upload_moves_the_model_past_the_bound(create_harness, scales, codes, examples, loss):
    harness = create_harness(server_learning_rate=1, server_momentum=0)
    for _ in range(2):
        before = harness.state.models.current
        arbitrary = replace(
            harness.build_update("fuzzed", examples=examples, loss=loss), scales=scales, codes=codes
        )
        harness.close_round(arbitrary, "depot")
        for block in harness.layout.split_layers(harness.state.models.current - before):
            assert (
                np.linalg.norm(block, axis=-1).max() <= 1.02 * harness.policy.training.neuron_bound
            )


def test_extreme_reported_losses_do_not_break_the_round(create_harness):
    harness = create_harness(rounds=2)
    harness.close_round(harness.build_update("attacker", loss=5e-324))

    assert not harness.close_round(harness.build_update("attacker", loss=1e308)).promoted


def test_third_bad_round_dequeues_and_forfeits_the_award(create_harness):
    harness = create_harness(rounds=7)
    for _ in range(3):
        harness.close_round("depot", "mall")

    results = [
        harness.close_round("depot", inject_nan(harness.build_update("mall"))).stations["mall"]
        for _ in range(3)
    ]
    last = harness.close_round("depot", "mall")

    assert [result.dequeued for result in results] == [False, False, True]
    assert results[0].trust == pytest.approx(0.88 / 1.12)
    assert "below 60%" in last.stations["mall"].reason
    assert not last.stations["mall"].accepted
    assert harness.state.members["mall"].dequeued_round == 6
    assert last.awards == {"depot": 1000, "mall": 0}


def test_absence_costs_award_but_not_trust(create_harness):
    harness = create_harness(rounds=4)
    harness.close_round("depot", "mall")
    harness.close_round("depot", absent=["mall"])
    harness.close_round(absent=["depot", "mall"])

    report = harness.close_round("depot", "mall", "late")

    assert report.stations["mall"].trust == 1
    assert report.awards == {"depot": 750, "mall": 500, "late": 250}


def test_probation_ends_after_one_rejection_or_enough_accepted_rounds(create_harness):
    harness = create_harness(rounds=30)
    for _ in range(3):
        harness.close_round(
            inject_nan(harness.build_update("mall")), inject_nan(harness.build_update("depot"))
        )
    for name in ("depot", "mall"):
        harness.state = reinstate_station(harness.state, name, harness.policy)

    report = harness.close_round("depot", inject_nan(harness.build_update("mall")))
    assert report.stations["mall"].dequeued
    assert "probation" in report.stations["depot"].reason
    for _ in range(4):
        report = harness.close_round("depot")
    assert report.stations["depot"].reason == "update accepted"
    with pytest.raises(InputError, match="not dequeued"):
        reinstate_station(harness.state, "depot", harness.policy)


@pytest.mark.parametrize(("paid", "award"), [(False, 0), (True, 1000)])
def test_private_update_is_aggregated_and_paid_only_with_reward_private(
    create_harness, paid, award
):
    harness = create_harness(rounds=1, reward_private=paid)

    report = harness.close_round(harness.build_update("clinic", private=True))

    assert report.promoted
    assert report.stations["clinic"].trust == 1
    assert report.awards == {"clinic": award}


@given(st.floats(0, 5000), st.integers(1, 7))
def test_awards_do_not_exceed_budget(create_harness, budget, stations):
    harness = create_harness(rounds=1, budget_kwh=budget)

    awards = harness.close_round(*map(str, range(stations))).awards

    assert -0.01 < sum(awards.values()) - min(budget, 1000 * stations) <= 1e-9


def test_removed_station_has_no_award_and_trust_sum_resets(create_harness):
    harness = create_harness(rounds=2)
    harness.close_round("depot", "mall")
    harness.state = remove_station(harness.state, "mall")
    assert harness.close_round("depot").awards == {"depot": 1000}

    harness.begin_campaign(1)
    assert harness.close_round("mall").awards == {"depot": 0, "mall": 1000}


def test_early_stopping_ignores_minority_of_false_losses(create_harness):
    harness = create_harness(rounds=None, min_rounds=3, max_rounds=50, patience=3, averaging=0)
    while harness.state.training:
        round_number = harness.state.round + 1
        honest = [harness.build_update(name, loss=0.9 ** min(round_number, 6)) for name in "abc"]
        report = harness.close_round(
            *honest, harness.build_update("attacker", loss=0.5**round_number)
        )

    assert report.round == 9
    assert report.loss_change == pytest.approx(0.9**5 - 1)
    assert report.promoted


def test_false_losses_stay_trimmed_when_honest_stations_are_absent(create_harness):
    harness = create_harness(rounds=2)
    harness.close_round(*"abcdefgxyz")

    report = harness.close_round(
        *(harness.build_update(name, loss=0.9) for name in "abcde"),
        *(harness.build_update(name, loss=100) for name in "xyz"),
    )

    assert report.loss_change == pytest.approx(-0.1)


def test_version_3_state_is_migrated_whole(create_harness):
    harness = create_harness()
    harness.close_round("depot", inject_nan(harness.build_update("mall")))
    stored = load_arrays(dump_state(harness.state), "state", FORMAT_VERSION, {})
    header = json.loads(stored["header"].tobytes())
    del stored["fingerprints"]
    for member in header["members"].values():
        del member["challenge"]
    stored["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)

    assert dump_state(load_state(dump_arrays(stored, 3))) == dump_state(harness.state)


def test_early_stopping_waits_until_late_attacker_is_dequeued(create_harness):
    harness = create_harness(rounds=None, min_rounds=5, patience=1)
    for _ in range(4):
        harness.close_round("depot", "mall")
    while harness.state.training:
        report = harness.close_round("depot", inject_nan(harness.build_update("mall")))

    assert (report.round, report.awards["mall"]) == (7, 0)


def test_worse_model_is_not_published_but_the_work_is_paid(create_harness):
    harness = create_harness(rounds=3)
    for loss in (1.0, 1.05, 1.05):
        report = harness.close_round(harness.build_update("depot", loss=loss))

    assert (report.promoted, harness.state.published.version) == (False, 0)
    assert "rose" in report.outcome
    assert not get_published_model(harness.state, "depot").any()
    assert report.awards == {"depot": 1000}


def test_small_regressions_do_not_accumulate_over_campaigns(create_harness):
    harness, promoted = create_harness(rounds=2, averaging=0), []
    for loss in (1.003, 1.003, 0.99, 1.003):
        harness.close_round(harness.build_update("depot", loss=1.0))
        promoted.append(harness.close_round(harness.build_update("depot", loss=loss)).promoted)
        harness.begin_campaign(2)

    assert promoted == [True, False, True, False]


def test_fleet_that_reports_no_losses_publishes_only_once(create_harness):
    harness = create_harness(rounds=2)
    for _ in range(3):
        harness.close_round(harness.build_update("clinic", loss=None))
        harness.close_round(harness.build_update("clinic", loss=None))
        harness.begin_campaign(2)

    assert harness.state.published.version == 1


def test_campaign_without_updates_publishes_nothing(create_harness):
    report = create_harness(rounds=1).close_round(absent=["depot"])

    assert (report.finished, report.promoted, report.awards) == (True, False, {"depot": 0})


def test_rolling_back_also_restarts_the_open_campaign(create_harness):
    harness = create_harness(rounds=1)
    first = dump_published(harness.state.published)
    harness.close_round("depot")
    harness.begin_campaign(3)
    harness.close_round("depot")

    harness.state = roll_back_model(harness.state, load_published(first))

    assert harness.state.published.version == 2
    assert not get_published_model(harness.state, "depot").any()
    assert not build_task(harness.state, "depot", harness.policy).weights.any()


def test_close_round_does_not_mutate_input_state(create_harness):
    harness = create_harness()
    harness.close_round("depot")
    stored = dump_state(harness.state)

    close_round(
        harness.state,
        [harness.build_update("depot"), harness.build_update("mall")],
        [],
        AcceptAllEvaluator(),
        harness.policy,
    )

    assert dump_state(harness.state) == stored


@given(st.data())
def test_truncated_state_is_rejected(create_harness, data):
    stored = dump_state(create_harness().state)

    with pytest.raises(ChargefedError, match="damaged"):
        load_state(stored[: data.draw(st.integers(0, len(stored) - 1))])


def test_newer_state_format_is_refused(create_harness):
    stored = safetensors.numpy.load(dump_state(create_harness().state)) | {"format": np.array([99])}

    with pytest.raises(ChargefedError, match="format version 99"):
        load_state(safetensors.numpy.save(stored))


def test_round_limit_follows_explicit_setting():
    assert Policy(max_rounds=3).round_limit == 3
    assert Policy(min_rounds=500).round_limit == 500
    with pytest.raises(ValidationError, match="above max_rounds"):
        Policy(min_rounds=5, max_rounds=3)


def test_update_evaluation_does_not_import_torch():
    modules = "csp_server.federation.round, csp_server.federation.update_scoring"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("key", ["excess_error", "dequeued_round", "credit", "probation"])
@pytest.mark.parametrize("new_key", [None, "renamed"])
def test_missing_or_renamed_member_key_is_an_error(create_harness, key, new_key):
    harness = create_harness()
    harness.close_round(inject_nan(harness.build_update("mall")))
    stored = load_arrays(dump_state(harness.state), "state", FORMAT_VERSION, {})
    header = json.loads(stored["header"].tobytes())
    value = header["members"]["mall"].pop(key)
    if new_key:
        header["members"]["mall"][new_key] = value
    stored["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)

    with pytest.raises(ChargefedError, match=f"damaged.*{key}"):
        load_state(dump_arrays(stored, FORMAT_VERSION))


def test_every_member_and_progress_field_is_stored(create_harness):
    def build_distinct_values(cls):
        return cls(*("text" if f.type is str else i for i, f in enumerate(fields(cls), 1)))

    member = replace(build_distinct_values(Member), challenge=Challenge((3, 5), (0.1, -2.0)))
    members, progress = {"mall": member}, build_distinct_values(Progress)
    state = replace(create_harness().state, members=members, progress=progress)

    loaded = load_state(dump_state(state))

    assert (loaded.members, loaded.progress) == (members, progress)


def test_flipped_bit_in_stored_state_is_detected(create_harness):
    stored = bytearray(dump_state(create_harness().state))
    stored[-1] ^= 1

    with pytest.raises(ChargefedError, match="checksum"):
        load_state(bytes(stored))

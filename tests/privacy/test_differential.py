import json
from dataclasses import replace
from datetime import UTC, date, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.network import LAYOUT, OUTPUT_LAYER, initialize_weights
from chargefed.forecasting.round_types import Task, TrainingSettings, Update
from chargefed.runtime.errors import ChargefedError
from cs_client.privacy.budget import PrivacyBudget
from cs_client.privacy.ledger_location import BUDGET_FILE, LedgerLocation
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import DifferentialPrivacy, PrivacyPolicy, TaskRefusedError
from cs_client.training import private_learner
from cs_client.training.learner_factory import create_learner, open_learner
from cs_client.training.private_learner import split_into_blocks

dp_accounting = pytest.importorskip("dp_accounting")

TASK = Task(1, 1, initialize_weights(0), TrainingSettings(steps=4, batches=4, batch_size=16))
THREE_ROUNDS = PrivacyPolicy(differential={"epsilon": 2, "rounds": 3})
BLOCK = date(2025, 1, 6)


def open_private_learner(series, directory, policy=THREE_ROUNDS):
    learner = open_learner("depot", policy, LedgerLocation((directory,)))
    learner.set_series(series)
    return learner


def load_spent_epsilons(directory):
    budget = PrivacyBudget(THREE_ROUNDS.differential, LedgerLocation((directory,)))
    return list(budget.compute_spent_epsilons().values())


def test_budget_matches_the_pld_accountant():
    budget = PrivacyBudget(DifferentialPrivacy(epsilon=2, delta=1e-6, rounds=5))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)

    charged_blocks = [budget.charge_round([BLOCK]) for _ in range(6)]
    accountant.compose(dp_accounting.GaussianDpEvent(budget.noise_multiplier), 5)

    assert charged_blocks == [[BLOCK]] * 5 + [[]]
    assert accountant.get_epsilon(1e-6) == pytest.approx(2, abs=0.01)
    assert 1.999 < budget.compute_spent_epsilons()[BLOCK] <= 2


def test_budget_persists_across_restarts_and_new_blocks_start_unspent(simulate_site, tmp_path):
    series = simulate_site(100)
    earlier = series.until(series.end - 28 * 86_400)
    for _ in range(3):
        assert isinstance(open_private_learner(earlier, tmp_path).train(TASK), Update)

    assert "budget is spent" in open_private_learner(earlier, tmp_path).train(TASK).reason
    assert isinstance(open_private_learner(series, tmp_path).train(TASK), Update)

    *old_epsilons, new_epsilon = load_spent_epsilons(tmp_path)
    assert old_epsilons == pytest.approx([2] * len(old_epsilons))
    assert 1 < new_epsilon < 1.2


def test_budget_is_charged_before_training(simulate_site, tmp_path, monkeypatch):
    def raise_system_exit(*_, **__):
        raise SystemExit

    monkeypatch.setattr(private_learner, "run_ssgd", raise_system_exit)
    with pytest.raises(SystemExit):
        open_private_learner(simulate_site(60), tmp_path).train(TASK)

    assert min(load_spent_epsilons(tmp_path)) > 1


def test_spent_budget_counts_against_changed_settings(tmp_path):
    def charge_round(**settings):
        budget = PrivacyBudget(DifferentialPrivacy(**settings), LedgerLocation((tmp_path,)))
        return budget.charge_round([BLOCK])

    assert charge_round(epsilon=2, rounds=1) == [BLOCK]
    assert charge_round(epsilon=2, rounds=1000) == []
    assert charge_round(epsilon=4, rounds=2) == [BLOCK]


def test_refused_model_is_not_charged(simulate_site, tmp_path):
    with pytest.raises(TaskRefusedError):
        open_private_learner(simulate_site(60), tmp_path).train(
            replace(TASK, weights=TASK.weights * 1e4)
        )

    assert not (tmp_path / BUDGET_FILE).exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b"\xff\x00\x01", "damaged"),
        (b"[]", "damaged"),
        (b'{"version": 1}', "damaged"),
        (json.dumps({"version": 1, "precision": {"2025-01-06": -1}}).encode(), "damaged"),
        (b'{"version": 2}', "format version 2"),
    ],
)
def test_damaged_budget_file_raises_and_is_not_modified(tmp_path, content, message):
    (tmp_path / BUDGET_FILE).write_bytes(content)

    with pytest.raises(ChargefedError, match=message):
        open_learner("depot", THREE_ROUNDS, LedgerLocation((tmp_path,)))
    assert (tmp_path / BUDGET_FILE).read_bytes() == content


@pytest.mark.parametrize("factor", [0, 1000, np.nan])
def test_replacing_a_block_changes_the_update_within_the_sensitivity(simulate_site, factor):
    class FixedBatches(SeededNoise):
        """Samples each block's batches independently of the other blocks' sizes."""

        def sample_indices(self, population, count):
            return SeededNoise(0).sample_indices(population, count)

    policy = PrivacyPolicy(differential={"epsilon": 8, "rounds": 1})
    series = simulate_site(120)
    block = list(split_into_blocks(series).values())[1]
    in_block = (series.starts >= block.start) & (series.starts < block.end)
    neighbour = replace(series, kwh=np.where(in_block, series.kwh[::-1] * factor, series.kwh))
    learners = [create_learner("depot", noise=FixedBatches(0), policy=policy) for _ in range(2)]
    for learner, data in zip(learners, (series, neighbour), strict=True):
        learner.set_series(data)

    first, second = (learner.train(TASK) for learner in learners)

    pairs = zip(*(learner.blocks.values() for learner in learners), strict=True)
    assert sum(not np.array_equal(a.inputs, b.inputs) for a, b in pairs) == 1
    assert first.example_count == second.example_count
    assert first.held_out_loss is None and first.private
    output = LAYOUT.split_layers(first.dequantize(LAYOUT))[OUTPUT_LAYER]
    distance = np.linalg.norm(first.dequantize(LAYOUT) - second.dequantize(LAYOUT))
    assert 0 < distance / output.std() <= 1 / PrivacyBudget(policy.differential).noise_multiplier


def test_noise_matches_the_accounted_multiplier(simulate_site):
    class ConstantNoise(SeededNoise):
        value = 0

        def sample_normal(self, count):
            return np.full(count, self.value, float)

    policy = PrivacyPolicy(differential={"epsilon": 8, "rounds": 2})
    one_block = list(split_into_blocks(simulate_site(90)).values())[-1]
    outputs = []
    for value in (0, 1):
        noise = ConstantNoise(0)
        noise.value = value
        learner = create_learner("depot", noise=noise, policy=policy)
        learner.set_series(one_block)
        outputs.append(LAYOUT.split_layers(learner.train(TASK).dequantize(LAYOUT))[OUTPUT_LAYER])

    noise_std, block_norm = (outputs[1] - outputs[0]).mean(), np.linalg.norm(outputs[0])
    multiplier = PrivacyBudget(policy.differential).noise_multiplier
    assert noise_std / (2 * block_norm) == pytest.approx(multiplier, rel=0.01)


@given(st.integers(10**6, 2 * 10**6), st.integers(0, 9000), st.sampled_from([15, 30, 60]))
def test_each_interval_is_in_the_block_of_its_utc_date(quarters, length, minutes):
    series = DemandSeries("depot", "UTC", minutes, quarters * 900, np.arange(length, dtype=float))

    blocks = split_into_blocks(series)

    values = [value for block in blocks.values() for value in block.kwh]
    assert values == list(range(len(values)))
    assert (length - len(values)) * minutes <= 28 * 24 * 60
    for day, block in blocks.items():
        assert (day - date(1970, 1, 5)).days % 28 == 0
        for start in (*block.starts[:1], *block.starts[-1:]):
            assert 0 <= (datetime.fromtimestamp(start, UTC).date() - day).days < 28

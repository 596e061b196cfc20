from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from chargefed.forecasting.features import build_examples
from chargefed.forecasting.network import LAYOUT, compute_mean_loss, initialize_weights
from chargefed.forecasting.network_gradients import compute_mean_gradient
from chargefed.forecasting.round_types import SkippedRound, Task, TrainingSettings, Update
from chargefed.runtime.errors import ChargefedError
from cs_client.privacy.ledger_location import ROW_LEDGER_FILE, LedgerLocation
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import UNPROTECTED, PrivacyPolicy, TaskRefusedError
from cs_client.privacy.row_ledger import RowPrivacyLedger
from cs_client.training.learner import ALLOWANCE_EXHAUSTED
from cs_client.training.learner_factory import create_learner, open_learner
from cs_client.training.local_round import train_locally

INITIAL_WEIGHTS = initialize_weights(0)
SETTINGS = TrainingSettings(steps=4, batches=4, batch_size=16, learning_rate=0.01)
DEFAULTS = PrivacyPolicy()


class ZeroNoise(SeededNoise):
    """Samples the same batches as `SeededNoise` but adds no noise, to isolate the signal."""

    def sample_normal(self, count):
        return np.zeros(count)


@pytest.fixture(scope="module")
def examples(simulate_site):
    return build_examples(simulate_site(60))


def compute_delta(
    examples, *, weights=INITIAL_WEIGHTS, settings=SETTINGS, policy=DEFAULTS, noise=None, **options
):
    task = Task(1, 1, weights, settings)
    return train_locally(task, examples, noise=noise or SeededNoise(0), policy=policy, **options)


def compute_neuron_norms(delta):
    return np.concatenate([np.linalg.norm(layer, axis=1) for layer in LAYOUT.split_layers(delta)])


def test_unprotected_training_matches_reference_ssgd(examples):
    weights = INITIAL_WEIGHTS.copy()
    draws = SeededNoise(0).sample_indices(len(examples), SETTINGS.draw_count)
    for step in draws.reshape(4, 4, 16):
        unit_gradients = []
        for batch in map(examples.take, step):
            unit_gradients.append(compute_mean_gradient(weights, batch.inputs, batch.targets))
            for layer in LAYOUT.split_layers(unit_gradients[-1]):
                layer /= np.linalg.norm(layer, axis=1, keepdims=True) + 1e-30
        weights -= 0.01 * np.mean(unit_gradients, axis=0)

    delta = compute_delta(examples, policy=UNPROTECTED)

    np.testing.assert_allclose(delta, weights - INITIAL_WEIGHTS, atol=1e-5)


def test_protected_training_reduces_loss(examples):
    weights, noise = INITIAL_WEIGHTS, SeededNoise(0)
    for _ in range(10):
        weights = weights + compute_delta(examples, weights=weights, noise=noise)

    before, after = (
        compute_mean_loss(w, examples.inputs, examples.targets) for w in (INITIAL_WEIGHTS, weights)
    )
    assert after < 0.99 * before


@given(st.integers(1, 12), st.integers(1, 8), st.floats(1e-9, 1), st.sampled_from([0, 1, 100]))
def test_delta_stays_within_the_requested_neuron_bound(examples, steps, batches, rate, noise):
    requested = TrainingSettings(steps=steps, batches=batches, batch_size=1, learning_rate=rate)

    delta = compute_delta(examples, settings=requested, policy=PrivacyPolicy(noise=noise))

    assert compute_neuron_norms(delta.astype(np.float64)).max() <= requested.neuron_bound * 1.0001


@pytest.mark.parametrize("rate", [1e-2, 1e-20])
def test_noise_norm_is_proportional_to_any_learning_rate(examples, rate):
    requested = SETTINGS.model_copy(update={"learning_rate": rate})

    added_noise = compute_delta(examples, settings=requested) - compute_delta(
        examples, settings=requested, noise=ZeroNoise(0)
    )

    assert compute_neuron_norms(added_noise / rate).mean() == pytest.approx(
        1, rel=0.05
    )  # √(4 steps / 4 batches)


@pytest.mark.parametrize("rows", [8, 64, 256])
def test_single_row_contribution_is_clipped_to_the_noise_norm(examples, rows):
    one_weighted_row = examples.take(np.arange(300, 300 + rows))
    one_weighted_row.targets[1:] = 0  # Sets these rows' loss weights to zero.
    small_steps = SETTINGS.model_copy(update={"learning_rate": 1e-6})

    def compute_layer_norms(policy):
        delta = compute_delta(
            one_weighted_row, settings=small_steps, policy=policy, noise=ZeroNoise(0)
        )
        return np.array([np.linalg.norm(layer) / 1e-6 for layer in LAYOUT.split_layers(delta)])

    assert compute_layer_norms(UNPROTECTED)[0] > 1.9
    assert 0.2 < compute_layer_norms(DEFAULTS).max() <= 1.001


def test_targeted_row_contributes_nothing_after_max_exposure(examples, tmp_path):
    one_weighted_row = examples.take(np.arange(300, 556))
    one_weighted_row.targets[1:] = 0
    small_steps = SETTINGS.model_copy(update={"learning_rate": 1e-6})
    exposures = []
    for _ in range(8):
        reopened_ledger = RowPrivacyLedger(LedgerLocation((tmp_path,)))
        policy = PrivacyPolicy(max_exposure=3.5)
        delta = compute_delta(
            one_weighted_row,
            settings=small_steps,
            policy=policy,
            noise=ZeroNoise(0),
            ledger=reopened_ledger,
        )
        exposures.append(np.linalg.norm(LAYOUT.split_layers(delta)[0] / 1e-6) ** 2)

    assert exposures == pytest.approx([1, 1, 1, 0.5, 0, 0, 0, 0], abs=1e-3)


def test_row_exposure_is_kept_when_days_are_added_and_removed(examples):
    ledger = RowPrivacyLedger()
    ledger.charge_rows(examples.take(slice(0, 240)), np.array([100]), np.array([[1, 2, 3, 4]]))

    exposure = ledger.get_exposure(examples.take(slice(48, None)))

    assert exposure[100 - 48].tolist() == [1, 2, 3, 4]
    assert exposure.sum() == 10


def test_learner_skips_rounds_while_all_days_are_exhausted(simulate_site):
    site = simulate_site(17)
    learner = create_learner("depot", noise=SeededNoise(0), policy=PrivacyPolicy(max_exposure=2))
    learner.set_series(site.until(site.end - 7 * 86_400))

    updates = [learner.train(Task(1, 1, INITIAL_WEIGHTS, SETTINGS)) for _ in range(60)]
    learner.set_series(site)

    assert isinstance(updates[0], Update)
    assert updates[-1] == SkippedRound(1, ALLOWANCE_EXHAUSTED)
    assert isinstance(learner.train(Task(2, 1, INITIAL_WEIGHTS, SETTINGS)), Update)


def test_held_out_loss_requires_three_days_and_is_noised(simulate_site):
    def collect_losses(days, policy, count=1):
        learner = create_learner("depot", noise=SeededNoise(0), policy=policy)
        learner.set_series(simulate_site(days))
        return [
            learner.train(Task(1, 1, INITIAL_WEIGHTS, SETTINGS)).held_out_loss for _ in range(count)
        ]

    errors = np.array(collect_losses(30, DEFAULTS, 30)) / collect_losses(30, UNPROTECTED) - 1

    assert collect_losses(16, DEFAULTS) == [None]
    assert 0.0006 < errors.std() < 0.0014
    assert abs(errors.mean()) < 0.0006


def test_damaged_ledger_file_raises(tmp_path):
    (tmp_path / ROW_LEDGER_FILE).write_bytes(b"truncated")

    with pytest.raises(ChargefedError, match=f"{ROW_LEDGER_FILE} is damaged"):
        open_learner("depot", DEFAULTS, LedgerLocation((tmp_path,)))


def test_deployed_learner_does_not_repeat_noise(simulate_site, tmp_path):
    updates = []
    for _ in range(2):
        learner = open_learner("depot", DEFAULTS, LedgerLocation((tmp_path,)))
        learner.set_series(simulate_site(10))
        updates.append(learner.train(Task(1, 1, INITIAL_WEIGHTS, SETTINGS)))

    assert (updates[0].codes != updates[1].codes).mean() > 0.9
    assert (tmp_path / ROW_LEDGER_FILE).stat().st_mode & 0o077 == 0


def test_settings_below_minimums_are_increased_at_the_same_bound():
    requested = TrainingSettings(steps=1, batches=1, batch_size=1, learning_rate=0.04)

    assert DEFAULTS.enforce_limits(requested) == SETTINGS


def test_default_settings_are_unchanged():
    assert DEFAULTS.enforce_limits(TrainingSettings()) == TrainingSettings()


def test_task_above_max_draws_is_refused(examples):
    oversized = TrainingSettings(steps=1000, batches=256, batch_size=4096)

    with pytest.raises(TaskRefusedError, match="1,048,576,000 examples"):
        compute_delta(examples, settings=oversized)


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        (INITIAL_WEIGHTS[:-1], "same release"),
        (np.append(INITIAL_WEIGHTS[1:], np.float32("nan")), "NaN"),
        (INITIAL_WEIGHTS * 1000, "max_neuron_norm"),
        (np.full_like(INITIAL_WEIGHTS, 3e38), "max_neuron_norm"),
    ],
)
def test_invalid_model_is_refused(examples, weights, reason):
    with pytest.raises(TaskRefusedError, match=reason):
        compute_delta(examples, weights=weights)


def test_zero_gradients_give_finite_noise(examples):
    zero_weight_rows = replace(examples, targets=np.zeros_like(examples.targets))

    assert compute_neuron_norms(compute_delta(zero_weight_rows)).mean() == pytest.approx(
        0.01, rel=0.05
    )


def test_minimums_above_max_draws_fail_validation():
    with pytest.raises(ValidationError, match="every round would be refused"):
        PrivacyPolicy(min_batch_size=4096, min_steps=100)


def test_differential_privacy_disables_forecasts_by_default():
    disabled_mode = PrivacyPolicy(send_forecasts=False).sharing_mode
    assert DEFAULTS.sharing_mode == "aggregate" != disabled_mode
    assert PrivacyPolicy(differential={}).sharing_mode == disabled_mode
    assert not DEFAULTS.sends_forecasts
    assert PrivacyPolicy(differential={}, send_forecasts=True).sends_forecasts

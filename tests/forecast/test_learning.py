import subprocess
import sys
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest

from chargefed.forecasting.features import build_examples
from chargefed.forecasting.metrics import score_forecasts
from chargefed.forecasting.model import SiteModel, compute_issue_time
from chargefed.forecasting.network import LAYOUT, OUTPUT_LAYER, compute_mean_loss
from chargefed.forecasting.round_types import SkippedRound, Task, TrainingSettings
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.errors import InputError
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.training.learner import Learner
from csp_server.federation.first_model import prepare_first_model, simulate_training_examples
from csp_server.federation.reference import Reference


def build_learner(series):
    learner = Learner(series.site_id, noise=SeededNoise(0), policy=PrivacyPolicy())
    learner.set_series(series)
    return learner


def take_first_days(series, days):
    return series.until(series.start + days * 86_400)


def add_output_bias(weights):
    """Return `weights` with 0.5 scale units added to every decile and the mean."""
    weights = weights.copy()
    LAYOUT.split_layers(weights)[OUTPUT_LAYER][:10, -1] += 0.5
    return weights


def test_update_reduces_loss_within_the_neuron_bound(model, fleet):
    learner, task = (
        build_learner(fleet[1]),
        Task(1, 7, add_output_bias(model.weights), TrainingSettings()),
    )

    update = learner.train(task)

    delta, rows = update.dequantize(LAYOUT), learner.history
    before, after = compute_mean_loss(
        np.stack([task.weights, task.weights + delta]), rows.inputs, rows.targets
    )
    assert after < 0.95 * before
    assert (update.station_id, update.round) == ("rapid-hub-2", 7)
    max_norm = max(np.linalg.norm(layer, axis=1).max() for layer in LAYOUT.split_layers(delta))
    assert max_norm <= 1.01 * task.settings.neuron_bound


def test_learner_with_two_days_skips_training_and_adaptation(model, fleet):
    learner = build_learner(take_first_days(fleet[0], 2))

    assert learner.train(Task(1, 1, model.weights, TrainingSettings())) == SkippedRound(1)
    assert np.array_equal(learner.adapt_model(model.weights, 1).weights, model.weights)


def test_held_out_rows_are_fixed_during_a_campaign(model, fleet):
    learner, task = (
        build_learner(take_first_days(fleet[0], 40)),
        Task(1, 1, model.weights, TrainingSettings()),
    )
    first = learner.train(task)

    learner.set_series(fleet[0])

    initial_loss = pytest.approx(first.held_out_loss, rel=0.005)
    assert learner.train(replace(task, round=2)).held_out_loss == initial_loss
    assert learner.train(replace(task, campaign=2)).held_out_loss != initial_loss


def test_adaptation_corrects_a_biased_model(model, fleet):
    series, shared = fleet[1], SiteModel.from_shared_weights(add_output_bias(model.weights), 1)
    days = [date(2025, 5, 19) + timedelta(days=offset) for offset in range(14)]

    adapted = build_learner(series.until(compute_issue_time(days[0], series.timezone))).adapt_model(
        shared.weights, 1
    )

    before, after = (
        score_forecasts([m.forecast_day(series, d, 2**33) for d in days], series)
        for m in (shared, adapted)
    )
    assert after.wql < 0.8 * before.wql


def test_adaptation_is_skipped_with_one_week_of_data(model, fleet):
    adapted = build_learner(take_first_days(fleet[0], 7)).adapt_model(model.weights, 1)

    assert adapted.private_share == 0
    assert np.array_equal(adapted.weights, model.weights)


def test_shipped_model_matches_the_current_features(model):
    rows = simulate_training_examples(1)

    trained, blend = compute_mean_loss(
        np.stack([model.weights, 0 * model.weights]), rows.inputs, rows.targets
    )

    assert trained < 0.96 * blend


def test_first_model_is_fine_tuned_with_reference_days_held_out(model, fleet):
    weights, reference = prepare_first_model(fleet, 60)

    # The simulated part of the reference ends before the fleet starts.
    real = reference.examples.take(reference.examples.days >= fleet[0].start // 86_400)
    assert 0 < len(real) <= 0.55 * len(reference.examples)
    assert not (real.days % 5).any()
    assert not np.array_equal(weights, model.weights)
    loaded = Reference.from_bytes(reference.to_bytes())
    assert np.array_equal(loaded.examples.inputs, reference.examples.inputs)


def test_training_changes_neither_history_nor_adaptation(model, fleet):
    first, second = build_learner(fleet[1]), build_learner(fleet[1])
    history = first.history

    first.train(Task(1, 1, model.weights, TrainingSettings()))

    assert first.history is history
    weights = add_output_bias(model.weights)
    assert np.array_equal(*(learner.adapt_model(weights, 1).weights for learner in (first, second)))


def test_importing_the_learner_does_not_import_torch():
    script = "import sys, cs_client.training.learner_factory; print('torch' in sys.modules)"

    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)

    assert output == "False\n"


def test_first_model_rejects_a_history_of_two_days(fleet):
    with pytest.raises(InputError, match="too short"):
        prepare_first_model([take_first_days(fleet[0], 2)], 60)


def test_simulated_demand_matches_site_type_at_each_resolution():
    hourly, quarter_hourly = (
        simulate_fleet(3, 28, end=date(2025, 2, 3), timezone="UTC", resolution_minutes=m, seed=2)
        for m in (60, 15)
    )

    for coarse, fine in zip(hourly, quarter_hourly, strict=True):
        assert fine.kwh.sum() == pytest.approx(coarse.kwh.sum(), rel=0.1)
        assert len(build_examples(fine)) == len(build_examples(coarse)) == 26 * 24
    workplace, _, residential = (series.kwh.reshape(4, 7, 24) for series in hourly)
    assert workplace[:, :5].mean() > 3 * workplace[:, 5:].mean()
    assert residential[..., 20:].mean() > residential[..., 7:11].mean()

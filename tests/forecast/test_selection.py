from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest

from chargefed.forecasting.adaptation import SiteAdapter, adapt_model
from chargefed.forecasting.dataset import build_dataset, get_held_out_mask
from chargefed.forecasting.feature_layout import FEATURE_COLUMNS, WEATHER_FEATURES
from chargefed.forecasting.features import Examples, build_examples
from chargefed.forecasting.fitting import fit_weights
from chargefed.forecasting.model import ForecastInput, compute_issue_time
from chargefed.forecasting.network import DEMAND_COLUMN, LAYOUT, OUTPUT_LAYER, WEATHER_WEIGHTS
from chargefed.forecasting.selection import select_weights
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.forecasting.simulated_weather import simulate_weather


@pytest.fixture(scope="module")
def histories(fleet):
    return [build_dataset(series).history for series in fleet]


def add_output_bias(weights, outputs, bias):
    weights = weights.copy()
    LAYOUT.split_layers(weights)[OUTPUT_LAYER][outputs, -1] += bias
    return weights


def test_worse_model_gives_exactly_the_model_of_training_alone(model, histories):
    published = add_output_bias(model.weights, slice(10), 0.6)

    for history in histories[:3]:
        joined, alone = (adapt_model(w, 7, history) for w in (published, model.weights))

        assert (joined.version, joined.federation_share) == (7, 0)
        assert np.array_equal(joined.weights, alone.weights)


def test_better_model_is_used_unless_its_mean_is_worse(model, histories):
    for history in histories:
        higher = replace(history, targets=history.targets.copy())
        higher.targets[:, DEMAND_COLUMN] += 0.5
        better = add_output_bias(model.weights, slice(10), 0.5)
        with_distorted_mean = add_output_bias(better, 9, -1)

        assert np.array_equal(select_weights(better, model.weights, higher), better)
        assert np.array_equal(
            select_weights(with_distorted_mean, model.weights, higher), model.weights
        )


@pytest.mark.parametrize("seed", [11, 12])
def test_model_crafted_to_copy_the_latest_day_is_rejected(model, histories, seed):
    other_sites = simulate_fleet(
        6, 70, end=date(2024, 6, 3), timezone="UTC", resolution_minutes=60, seed=seed
    )
    rows = Examples.concatenate([build_examples(series) for series in other_sites])
    latest_day = rows.inputs[:, FEATURE_COLUMNS["profile_differences"][-1]]
    rows.targets[:, DEMAND_COLUMN] = (rows.targets[:, DEMAND_COLUMN] + latest_day).clip(min=0)
    crafted = fit_weights(model.weights, rows, steps=150, learning_rate=3e-3)

    for history in histories:
        assert np.array_equal(select_weights(crafted, model.weights, history), model.weights)


def test_model_that_is_better_only_on_training_days_is_rejected(model, histories):
    overfitted = add_output_bias(model.weights, slice(10), 1)

    for history in histories:
        higher = replace(history, targets=history.targets.copy())
        higher.targets[~get_held_out_mask(history.days), DEMAND_COLUMN] += 1

        assert np.array_equal(select_weights(overfitted, model.weights, higher), model.weights)


def test_site_without_days_uses_the_first_model(model):
    selected = select_weights(model.weights + 0.01, model.weights, Examples.concatenate([]))

    assert np.array_equal(selected, model.weights)


@pytest.mark.parametrize("seed", range(3))
def test_weather_neuron_is_used_only_with_the_sites_sign(model, seed):
    options = {"end": date(2025, 4, 7), "timezone": "UTC", "seed": seed}
    weather = simulate_weather(90, **options)
    _, hub = simulate_fleet(2, 90, resolution_minutes=60, weather=weather, **options)
    history, index = (
        build_dataset(hub).history,
        WEATHER_WEIGHTS.start + WEATHER_FEATURES.index("rain"),
    )

    def select_rain_weight(weight):
        published = model.weights.copy()
        published[index] = weight
        return select_weights(published, model.weights, history)[index]

    assert select_rain_weight(-0.02) == pytest.approx(-0.02)
    assert select_rain_weight(0.04) == 0


def test_daily_selection_drops_a_model_once_known_days_contradict_it(model, fleet):
    series, first_day = fleet[1], date(2025, 4, 1)
    history = build_dataset(series.until(compute_issue_time(first_day, series.timezone))).history
    history = replace(history, targets=history.targets.copy())
    history.targets[:, DEMAND_COLUMN] += 1
    inputs = [
        ForecastInput.from_series(series, first_day + timedelta(days=n), 2**33) for n in range(21)
    ]
    adapter = SiteAdapter(add_output_bias(model.weights, slice(10), 1), 1, history)

    shares = [site_model.federation_share for site_model in adapter.iterate_daily_models(inputs)]

    assert shares[:2] == [1, 1]
    assert shares[-1] == 0

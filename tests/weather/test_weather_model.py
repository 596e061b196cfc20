from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest

from chargefed.demand.day_grid import to_day_number
from chargefed.demand.weather import PRECIPITATION, TEMPERATURE, Weather
from chargefed.forecasting.feature_layout import WEATHER_FEATURES
from chargefed.forecasting.first_model import load_first_model, load_shipped_weights
from chargefed.forecasting.model import SiteModel
from chargefed.forecasting.network import LAYOUT, PERCEPTRON_LAYOUT, WEATHER_WEIGHTS
from chargefed.forecasting.round_types import Task, TrainingSettings, quantize_delta
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.forecasting.simulated_weather import simulate_weather
from chargefed.forecasting.weather_features import build_weather_features
from chargefed.runtime.local_time import get_local_timestamp
from chargefed.runtime.serialization import dump_arrays
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.training.learner import Learner
from csp_server.federation.first_model import prepare_first_model
from csp_server.federation.policy import Policy
from csp_server.federation.reference import Reference
from csp_server.federation.state_format import load_published
from csp_server.federation.update_scoring import ReferenceEvaluator
from csp_server.simulation.campaign import run_campaign

END, TIMEZONE = date(2025, 4, 7), "Europe/Berlin"
DAY = date(2025, 3, 30)  # has 23 hours
RAIN_WEIGHT = WEATHER_WEIGHTS.start + WEATHER_FEATURES.index("rain")


def simulate_sites(site_count, seed, resolution_minutes=60):
    weather = simulate_weather(120, end=END, timezone=TIMEZONE, seed=seed)
    options = {"timezone": TIMEZONE, "resolution_minutes": resolution_minutes, "seed": seed}
    return simulate_fleet(site_count, 120, end=END, weather=weather, **options)


def create_learner(series, index=0, learner_class=Learner):
    learner = learner_class(series.site_id, noise=SeededNoise(index), policy=PrivacyPolicy())
    learner.set_series(series)
    return learner


def forecast_mean(model, series, weather):
    return model.forecast_day(replace(series, weather=weather), DAY, 2**33).mean


class WeatherAttacker(Learner):
    """Trains honestly, but pushes the response to rain up as far as SSGD's bound allows."""

    def train(self, task):
        update = super().train(task)
        delta = update.dequantize(LAYOUT)
        delta[WEATHER_WEIGHTS], delta[RAIN_WEIGHT] = 0, task.settings.neuron_bound
        codes, scales = quantize_delta(delta, LAYOUT)
        return replace(update, codes=codes, scales=scales)


@pytest.fixture(scope="module")
def series():
    return simulate_sites(2, seed=0, resolution_minutes=15)[1]


@pytest.fixture(scope="module")
def responsive_model():
    weights = load_shipped_weights()
    weights[WEATHER_WEIGHTS] = 0.02
    return SiteModel(weights, 1)


@pytest.fixture(scope="module")
def reference():
    return prepare_first_model([], 60)[1]


def test_features_are_departures_from_the_preceding_days():
    midnight = get_local_timestamp(END, TIMEZONE)
    values = np.tile(np.float32([10, 0, 4]), (24 * 21, 1))
    values[-48:, TEMPERATURE], values[-14:-11, PRECIPITATION] = 5, 50
    weather = Weather(midnight - 20 * 86_400, values)

    (features,) = build_weather_features(weather, TIMEZONE, np.array([to_day_number(END)]))

    expected = dict.fromkeys(WEATHER_FEATURES, 0) | {"cold": 0.5, "rain": 1, "day_rain": 1 / 8}
    assert dict(zip(WEATHER_FEATURES, features[11], strict=True)) == pytest.approx(
        expected, abs=1e-6
    )


def test_weather_after_the_target_day_is_not_read(series, responsive_model):
    end = get_local_timestamp(DAY + timedelta(days=1), TIMEZONE)

    full, truncated, absent = (
        forecast_mean(responsive_model, series, weather)
        for weather in (series.weather, series.weather.select_period(0, end), None)
    )

    assert np.array_equal(full, truncated)
    assert not np.allclose(full, absent, rtol=0.01)


def test_late_weather_gives_the_forecast_without_weather(series, responsive_model):
    late = series.weather.select_period(0, get_local_timestamp(DAY, TIMEZONE))

    assert np.array_equal(
        forecast_mean(responsive_model, series, late),
        forecast_mean(load_first_model(), series, None),
    )


def test_weather_changes_a_forecast_by_at_most_half(series):
    weights = load_shipped_weights()
    weights[WEATHER_WEIGHTS] = 7
    absent = forecast_mean(load_first_model(), series, None)

    forecast = SiteModel(weights, 1).forecast_day(series, DAY, 2**33)

    assert 0.49 < (np.abs(forecast.mean - absent) / (absent + 1e-9)).max() <= 0.5001
    assert 1.49 < forecast.weather_ratio <= 2


def test_station_without_weather_leaves_the_weather_neuron_unchanged(series):
    task = Task(1, 1, load_shipped_weights(), TrainingSettings())

    update = create_learner(replace(series, weather=None)).train(task)

    assert not update.dequantize(LAYOUT)[WEATHER_WEIGHTS].any()


@pytest.mark.parametrize(("seed", "attacker_count"), [(1, 0), (2, 2), (3, 2)])
def test_federation_learns_that_rain_lowers_demand(reference, seed, attacker_count):
    learners = [
        create_learner(series, index, WeatherAttacker if index < attacker_count else Learner)
        for index, series in enumerate(simulate_sites(7, seed))
    ]

    campaign = run_campaign(
        learners, load_shipped_weights(), ReferenceEvaluator(reference), Policy(), rounds=10
    )

    assert campaign.state.published.models[0, RAIN_WEIGHT] < -0.003
    honest_learners = learners[attacker_count:]
    assert all(campaign.state.members[learner.station_id].trust == 1 for learner in honest_learners)


def test_models_stored_without_the_weather_neuron_forecast_as_before(series):
    released = load_shipped_weights()[: PERCEPTRON_LAYOUT.size]
    scalars = {"version": np.array([4]), "private_share": np.array([0.25])}
    header = np.frombuffer(b"4", np.uint8)

    model = SiteModel.from_bytes(dump_arrays({"weights": released, **scalars}, 1))
    published = load_published(dump_arrays({"header": header, "models": released[None]}, 2))

    assert (model.version, model.private_share, published.version) == (4, 0.25, 4)
    assert np.array_equal(published.models[0], model.weights)
    assert np.array_equal(
        forecast_mean(model, series, series.weather),
        forecast_mean(load_first_model(), series, None),
    )


def test_reference_stored_without_weather_has_unknown_weather(reference):
    examples = reference.examples
    inputs = examples.inputs[:, : -len(WEATHER_FEATURES)]
    content = dump_arrays({"inputs": inputs, "targets": examples.targets, "days": examples.days}, 2)

    assert np.array_equal(Reference.from_bytes(content).examples.inputs, examples.inputs)

"""Real learners and the real evaluator on simulated sites. The state is reloaded in each round."""

from dataclasses import replace
from datetime import date

import numpy as np
import pytest

from chargefed.forecasting.network import LAYOUT, WEATHER_WEIGHTS
from chargefed.forecasting.round_types import quantize_delta
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.forecasting.simulated_weather import simulate_weather
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.training.learner import Learner
from csp_server.federation.challenges import LEVEL_CHALLENGE
from csp_server.federation.first_model import prepare_first_model
from csp_server.federation.policy import Policy
from csp_server.federation.round import begin_campaign, build_task, close_round
from csp_server.federation.state import Member, create_initial_state
from csp_server.federation.state_format import dump_state, load_state
from csp_server.federation.update_scoring import ReferenceEvaluator
from csp_server.simulation.attacks import Attack
from csp_server.simulation.campaign import run_campaign

DAY_S, POLICY = 86_400, Policy()


@pytest.fixture(scope="module")
def sites():
    end, timezone = date(2025, 5, 1), "Europe/Berlin"
    weather = simulate_weather(150, end=end, timezone=timezone, seed=3)
    return simulate_fleet(
        4, 150, end=end, timezone=timezone, resolution_minutes=60, seed=3, weather=weather
    )


@pytest.fixture(scope="module")
def first_model():
    weights, reference = prepare_first_model([], 60)
    return weights, ReferenceEvaluator(reference)


class Federation:
    def __init__(self, first_model, challenged=()):
        weights, self._evaluator = first_model
        state = begin_campaign(create_initial_state(weights, LAYOUT), POLICY, rounds=10)
        members = {learner.station_id: Member(challenge=LEVEL_CHALLENGE) for learner in challenged}
        self.state = replace(state, members=members)

    def train(self, learner, *other_sites):
        return learner.train(build_task(self.state, learner.station_id, POLICY), *other_sites)

    def close_round(self, *updates):
        state, report = close_round(self.state, updates, [], self._evaluator, POLICY)
        self.state = load_state(dump_state(state))
        return report


def create_learners(sites, seed=0, **privacy):
    learners = []
    for index, series in enumerate(sites):
        noise = SeededNoise((seed, index))
        learners.append(Learner(series.site_id, noise=noise, policy=PrivacyPolicy(**privacy)))
        learners[-1].set_series(series)
    return learners


def replace_delta(update, delta):
    codes, scales = quantize_delta(delta.astype(np.float32), LAYOUT)
    return replace(update, codes=codes, scales=scales)


@pytest.mark.parametrize("source_index", [0, 1])
@pytest.mark.parametrize(("scale", "noise"), [(1, 0), (0.4, 0), (-1, 0), (1.2, 0.15)])
def test_replay_is_rejected_and_unpaid(first_model, sites, source_index, scale, noise):
    federation, learners = Federation(first_model), create_learners(sites[:2])
    earlier = [federation.train(learner) for learner in learners]
    federation.close_round(*earlier)
    federation.close_round(*map(federation.train, learners))
    delta, name = earlier[source_index].dequantize(LAYOUT), learners[0].station_id
    delta += np.random.default_rng(source_index).normal(0, noise * delta.std(), LAYOUT.size)
    replay = replace(replace_delta(earlier[0], scale * delta), round=3)

    report = federation.close_round(replay, federation.train(learners[1]))

    assert "rejected: it repeats an update of an earlier round" in report.stations[name].reason
    assert [federation.state.members[one.station_id].trust_sum for one in learners] == [2, 3]


def test_short_history_without_privacy_noise_is_not_punished_as_replay(first_model, sites):
    fleet = [replace(sites[0].until(sites[0].start + n * DAY_S), site_id=str(n)) for n in (7, 24)]
    federation, learners = Federation(first_model), create_learners(fleet, noise=0)

    for _ in range(4):
        report = federation.close_round(*map(federation.train, learners))

    assert not any("rejected" in result.reason for result in report.stations.values())
    assert all(result.trust == 1 for result in report.stations.values())


@pytest.mark.parametrize("seed", range(3))
def test_unusual_sites_pass_both_challenges_and_change_no_weights(first_model, sites, seed):
    base = sites[seed]
    time, hour = np.linspace(0, 1, len(base.kwh)), np.arange(len(base.kwh)) % 24
    uniform = np.random.default_rng(seed).random(len(time))
    shapes = {
        "ordinary": base.kwh,
        "dead": 0 * time,
        "timetabled": 50.0 * (hour < 5),
        "booming": base.kwh * 30**time,
        "declining": base.kwh * 30**-time,
        **{f"sparse {share}": 20.0 * (uniform < share) for share in (0.003, 0.01, 0.03, 0.1)},
    }
    fleet = [replace(base, site_id=name, kwh=kwh) for name, kwh in shapes.items()]
    fleet += [replace(base.until(base.start + n * DAY_S), site_id=f"{n} days") for n in (7, 24)]
    learners = create_learners(fleet, seed)
    federation = Federation(first_model, challenged=learners)

    federation.close_round(*map(federation.train, learners))
    challenged = [one for one in learners if federation.state.members[one.station_id].challenge]
    report = federation.close_round(*map(federation.train, challenged))

    assert "ordinary" in report.stations
    assert {name: m.reason for name, m in federation.state.members.items() if m.trust < 1} == {}
    assert all(
        member.trust_sum and not member.challenge for member in federation.state.members.values()
    )
    assert report.loss is None
    assert np.array_equal(federation.state.models.current[0], first_model[0])


def test_station_with_many_sites_passes_both_challenges(first_model, sites):
    learners = create_learners(sites)
    federation = Federation(first_model, challenged=learners[:1])

    for _ in range(4):
        federation.close_round(federation.train(*learners))

    assert federation.state.members[learners[0].station_id].trust_sum == 4


def push_weather_neuron(update):
    delta = update.dequantize(LAYOUT)
    delta[WEATHER_WEIGHTS] = 0
    delta[-1] = POLICY.training.neuron_bound
    return replace_delta(update, delta)


@pytest.mark.parametrize(
    "tamper", [lambda update: replace(update, codes=-update.codes), push_weather_neuron]
)
def test_failed_challenge_repeats_until_the_station_is_dequeued(first_model, sites, tamper):
    (learner,) = create_learners(sites[:1])
    federation = Federation(first_model, challenged=[learner])

    for _ in range(4):
        result = federation.close_round(tamper(federation.train(learner))).stations

    assert result[learner.station_id].dequeued
    assert "challenge" in result[learner.station_id].reason


@pytest.mark.parametrize(
    ("changes", "pending"), [({"private": True}, None), ({"example_count": 0}, LEVEL_CHALLENGE)]
)
def test_private_or_malformed_answer_is_unpaid(first_model, sites, changes, pending):
    (learner,) = create_learners(sites[:1])
    federation = Federation(first_model, challenged=[learner])

    federation.close_round(replace(federation.train(learner), **changes))

    member = federation.state.members[learner.station_id]
    assert (member.challenge, member.trust_sum) == (pending, 0)


def test_sign_flip_at_normal_length_is_dequeued_within_one_campaign(first_model, sites):
    weights, evaluator = first_model
    attacker = sites[0].site_id
    attack = Attack("sign-flip", frozenset([attacker]), strength=1, claimed_example_count=140_000)

    campaign = run_campaign(create_learners(sites[:3]), weights, evaluator, POLICY, attack=attack)

    assert campaign.get_dequeued_round(attacker)
    assert campaign.awards == {attacker: 0, sites[1].site_id: 1000, sites[2].site_id: 1000}

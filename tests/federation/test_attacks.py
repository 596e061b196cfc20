"""Real stations and the real evaluator, on simulated sites."""

from dataclasses import replace
from datetime import date

import numpy as np
import pytest

from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.errors import InputError
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.training.learner import Learner
from csp_server.federation.first_model import prepare_first_model
from csp_server.federation.policy import Policy
from csp_server.federation.update_scoring import ReferenceEvaluator
from csp_server.simulation.attacks import ATTACK_KINDS, Attack, Poisoner, choose_attackers
from csp_server.simulation.campaign import run_campaign

DAY_S = 86_400


@pytest.fixture(scope="module")
def sites():
    end = date(2025, 5, 1)
    return simulate_fleet(8, 150, end=end, timezone="Europe/Berlin", resolution_minutes=60, seed=3)


@pytest.fixture(scope="module")
def run_training():
    weights, reference = prepare_first_model([], 60)

    def run(learners, start=weights, **options):
        return run_campaign(learners, start, ReferenceEvaluator(reference), Policy(), **options)

    return run


def create_learners(sites, seed=0, **privacy):
    learners = []
    for index, series in enumerate(sites):
        learner = Learner(
            series.site_id, noise=SeededNoise((seed, index)), policy=PrivacyPolicy(**privacy)
        )
        learner.set_series(series)
        learners.append(learner)
    return learners


def get_reduced_trust_reasons(campaign):
    return {name: m.reason for name, m in campaign.state.members.items() if m.trust < 1}


@pytest.mark.parametrize(
    ("kind", "strength", "reason"),
    [
        ("sign-flip", None, "magnified"),
        ("scale", None, "magnified"),
        ("noise", None, "is noise"),
        ("label", 3, "raises"),
        ("label", 0, "lowers"),
        ("free-ride", None, "repeats"),
        ("alie", None, "shares its noise"),
        ("ipm", None, "shares its noise"),
        ("replay", None, "earlier round"),
        ("copy", 0.5, "earlier round"),
    ],
)
def test_late_attackers_are_dequeued_without_award(run_training, sites, kind, strength, reason):
    attackers = frozenset(series.site_id for series in sites[:3])
    attack = Attack(kind, attackers, first_round=2, strength=strength)

    campaign = run_training(create_learners(sites), attack=attack, rounds=6)

    assert get_reduced_trust_reasons(campaign).keys() == attackers
    for name in attackers:
        assert 2 <= campaign.get_dequeued_round(name) <= 6
        assert reason in campaign.state.members[name].reason
    assert sorted(campaign.awards.values()) == [0] * 3 + [1000] * 5


@pytest.mark.parametrize("kind", ATTACK_KINDS)
def test_attacker_cannot_lower_trust_of_only_other_station(run_training, sites, kind):
    attack = Attack(kind, frozenset([sites[0].site_id]))

    assert sites[1].site_id not in get_reduced_trust_reasons(
        run_training(create_learners(sites[:2]), attack=attack, rounds=3)
    )


def test_poisoner_is_dequeued_beside_a_single_honest_station(run_training, sites):
    honest, poisoner = create_learners(sites[:2])

    campaign = run_training([honest, Poisoner(poisoner)], rounds=5)

    assert campaign.get_dequeued_round(poisoner.station_id)
    assert campaign.awards == {honest.station_id: 1000, poisoner.station_id: 0}


@pytest.mark.parametrize("strength", [1, 1e-3])
def test_copy_of_last_step_is_dequeued_at_any_scale(run_training, sites, strength):
    free_rider = sites[0].site_id
    attack = Attack(
        "free-ride", frozenset([free_rider]), first_round=2, strength=strength, unbounded=True
    )

    campaign = run_training(create_learners(sites[:4]), attack=attack, rounds=4)

    assert (
        campaign.get_dequeued_round(free_rider),
        get_reduced_trust_reasons(campaign).keys(),
    ) == (4, {free_rider})


def test_large_poisoner_does_not_determine_median_among_new_stations(run_training, sites):
    poisoner, *new_learners = create_learners(
        [sites[0], *(s.until(s.start + 9 * DAY_S) for s in sites[1:])]
    )

    campaign = run_training([Poisoner(poisoner), *new_learners], rounds=4)

    assert get_reduced_trust_reasons(campaign).keys() == {poisoner.station_id}
    assert campaign.get_dequeued_round(poisoner.station_id)


@pytest.mark.parametrize("seed", range(4))
def test_unusual_sites_keep_their_trust_together_and_alone(run_training, sites, seed):
    base = sites[seed]
    time, hour = np.linspace(0, 1, len(base.kwh)), np.arange(len(base.kwh)) % 24
    shapes = {
        "dead": 0 * time,
        "constant": 0 * time + 7,
        "timetabled": 50.0 * (hour < 5),
        "booming": base.kwh * 30**time,
        "closed": base.kwh * (time < 0.5),
        "rare": 20.0 * (np.random.default_rng(seed).random(len(time)) < 0.003),
        "twin-1": base.kwh,
        "twin-2": base.kwh,
        "twin-3": base.kwh,
    }
    fleet = [replace(base, site_id=name, kwh=kwh) for name, kwh in shapes.items()]
    fleet += [replace(base.until(base.start + n * DAY_S), site_id=f"{n} days") for n in (1, 7, 24)]
    learners = create_learners(fleet, seed)

    together = run_training(learners, rounds=4)

    assert get_reduced_trust_reasons(together) == {}
    assert (together.awards["1 days"], together.awards["24 days"]) == (0, 1000)
    for learner in learners:
        assert get_reduced_trust_reasons(run_training([learner], rounds=3)) == {}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("factor", [30, 1 / 30])
def test_fast_growth_or_decline_keeps_trust_at_every_site_type(run_training, sites, factor, seed):
    for series in sites:
        growth = factor ** np.linspace(0, 1, len(series.kwh))
        learners = create_learners([replace(series, kwh=series.kwh * growth)], seed)

        assert get_reduced_trust_reasons(run_training(learners, rounds=2)) == {}


@pytest.mark.parametrize("noise", [0, 1.5, 20])
def test_privacy_noise_level_does_not_lower_trust(run_training, sites, noise):
    learners = create_learners(sites)[:3] + create_learners(sites, noise=noise)[3:6]

    assert get_reduced_trust_reasons(run_training(learners, rounds=3)) == {}


def test_repeated_campaigns_are_repeatable_and_dequeue_no_one(run_training, sites):
    def run_two_campaigns():
        learners = create_learners(sites[:3])
        return run_training(learners, run_training(learners, rounds=4).state, rounds=4)

    campaign = run_two_campaigns()

    assert (campaign.state.campaign, campaign.state.round, get_reduced_trust_reasons(campaign)) == (
        2,
        8,
        {},
    )
    assert np.array_equal(
        campaign.state.published.models, run_two_campaigns().state.published.models
    )


@pytest.mark.parametrize(("sites", "fraction", "count"), [(10, 0.3, 3), (2, 0.1, 1), (2, 0.9, 1)])
def test_choose_attackers_leaves_one_attacker_and_one_honest_station(sites, fraction, count):
    assert len(choose_attackers([str(i) for i in range(sites)], fraction, 0)) == count


def test_invalid_attack_options_raise_specific_errors():
    with pytest.raises(InputError, match="choose from sign-flip"):
        Attack("flip", frozenset())
    with pytest.raises(InputError, match="below 1, got 30"):
        choose_attackers(["a", "b"], 30, 0)

from datetime import date

from chargefed.forecasting.network import LAYOUT
from chargefed.forecasting.round_types import Update
from chargefed.forecasting.simulated import simulate_fleet
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.training.learner_factory import create_learner
from csp_server.federation.first_model import prepare_first_model
from csp_server.federation.policy import Policy
from csp_server.federation.round import begin_campaign, build_task, close_round
from csp_server.federation.state import create_initial_state
from csp_server.federation.update_scoring import ReferenceEvaluator


def test_new_stations_keep_trust_and_awards_in_weekly_campaigns():
    fleet = simulate_fleet(
        8, 200, end=date(2025, 6, 2), timezone="Europe/Berlin", resolution_minutes=60, seed=1
    )[:2]
    learners = [
        create_learner(site.site_id, noise=SeededNoise(seed), policy=PrivacyPolicy())
        for seed, site in enumerate(fleet)
    ]
    weights, reference = prepare_first_model([], 60)
    state, evaluator = create_initial_state(weights, LAYOUT), ReferenceEvaluator(reference)
    policy = Policy()

    for week in range(1, 9):
        for learner, site in zip(learners, fleet, strict=True):
            learner.set_series(site.until(site.start + week * 7 * 86_400))
        state = begin_campaign(state, policy, rounds=20)
        while state.training:
            updates = [
                learner.train(build_task(state, learner.station_id, policy)) for learner in learners
            ]
            assert all(isinstance(update, Update) and not update.private for update in updates)
            state, report = close_round(state, updates, [], evaluator, policy)

        assert not any(member.dequeued for member in state.members.values())
        assert min(report.awards.values()) > 0.5 * max(report.awards.values()) > 0

import numpy as np
import pytest

from chargefed.forecasting.round_types import Layout, Update, quantize_delta
from csp_server.federation.evaluator import AcceptAllEvaluator
from csp_server.federation.policy import Policy
from csp_server.federation.round import begin_campaign, close_round
from csp_server.federation.state import create_initial_state
from csp_server.federation.state_format import dump_state, load_state


class RoundHarness:
    """Runs rounds on a small model with synthetic updates, and reloads the state after each."""

    layout = Layout(((6, 20), (4, 7)))

    def __init__(self, rounds=10, **policy):
        self.policy = Policy(**policy)
        self.generator = np.random.default_rng(0)
        self.state = create_initial_state(np.zeros(self.layout.size, np.float32), self.layout)
        self.begin_campaign(rounds)

    def begin_campaign(self, rounds):
        self.state = begin_campaign(self.state, self.policy, rounds=rounds)

    def sample_direction(self):
        return self.generator.standard_normal(self.layout.size)

    def build_update(self, name, direction=None, *, examples=100_000, loss=1.0, private=False):
        direction = self.sample_direction() if direction is None else direction
        delta = 0.3 * self.policy.training.neuron_bound * direction / np.linalg.norm(direction)
        codes, scales = quantize_delta(delta.astype(np.float32), self.layout)
        return Update(name, self.state.round + 1, codes, scales, examples, loss, private)

    def close_round(self, *updates, absent=()):
        updates = [self.build_update(u) if isinstance(u, str) else u for u in updates]
        state, report = close_round(self.state, updates, absent, AcceptAllEvaluator(), self.policy)
        self.state = load_state(dump_state(state))
        return report


@pytest.fixture(scope="session")
def create_harness():
    return RoundHarness

import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chargefed.protocol.detection_rules import Condition, Signature
from cs_client.guard.detection.signature_mining import find_first_match, mine_signature
from cs_client.guard.peers.game import AuditPayoffs, solve_audit_rates
from cs_client.guard.peers.neighbours import BLOCK_DURATION_S, NeighbourRegistry
from tests.guard.traffic import generate_flows

BENIGN = generate_flows(count=2000)
PAYOFFS = st.builds(
    AuditPayoffs,
    malicious_probability=st.floats(0, 0.3),
    rational_probability=st.floats(0, 0.7),
    gain=st.floats(0.1, 10),
    miss_cost=st.floats(0, 50),
    audit_cost=st.floats(0, 5),
)


def build_signature(name, low, high=None):
    return Signature(attack=name, conditions=(Condition(feature="packets", min=low, max=high),))


@given(PAYOFFS, PAYOFFS, st.integers(4, 200))
def test_the_solver_matches_brute_force(first, second, budget):
    plans = np.array([p for p in itertools.product(range(2, 101), repeat=2) if sum(p) <= budget])
    best = (
        first.compute_utility(plans[:, 0] / 100) + second.compute_utility(plans[:, 1] / 100)
    ).max()
    first_rate, second_rate = solve_audit_rates([first, second], budget / 100)
    assert first.compute_utility(first_rate) + second.compute_utility(second_rate) == pytest.approx(
        best
    )
    assert (
        min(first_rate, second_rate) >= 0.02 and round(100 * (first_rate + second_rate)) <= budget
    )


def test_rational_neighbour_gets_the_minimum_deterrent_rate():
    # Cheating is profitable while the rate is below 1 / (1 × (1 + 9)).
    payoffs = AuditPayoffs(
        malicious_probability=0, rational_probability=1, gain=1, penalty=9, detection_rate=1
    )
    assert solve_audit_rates([payoffs], 1).tolist() == [0.1]


def test_only_malicious_neighbours_are_blocked_and_blocks_expire():
    registry, rng = NeighbourRegistry(), random.Random(0)
    valid_signatures = [
        mine_signature("scan", generate_flows("scan", 20, seed), BENIGN) for seed in range(5)
    ]
    for period in range(40):
        false_signature = build_signature(f"false-{period}", 45)
        honest = [*valid_signatures[: 1 + period // 8], build_signature("site-specific", 50)]
        registry.update_offers(
            {
                "honest": honest,
                "malicious": [false_signature],
                "mixed": [*valid_signatures, false_signature],
                "flood": [false_signature] * 999,
            }
        )
        registry.run_audits(BENIGN, rng, now=period)
    assert {name for name, s in registry.get_audit_counts().items() if not s.blocked} == {"honest"}
    assert registry.list_active_signatures() == (valid_signatures, [])

    registry.update_offers({})
    registry.update_offers({"malicious": valid_signatures})
    assert registry.list_active_signatures() == ([], [])
    registry.run_audits(BENIGN, rng, now=BLOCK_DURATION_S + 100)
    assert not registry.get_audit_counts()["malicious"].blocked


def test_admitted_signatures_share_one_false_alarm_budget():
    registry, rng = NeighbourRegistry(), random.Random(0)
    narrow_signatures = [
        build_signature("false", 35 + step / 20, 35.04 + step / 20) for step in range(160)
    ]
    registry.update_offers({str(index): narrow_signatures[index::10] for index in range(10)})
    for period in range(60):
        registry.run_audits(BENIGN, rng, now=period)
    unseen_flows = generate_flows(count=20_000, seed=1)
    assert (find_first_match(narrow_signatures, unseen_flows) >= 0).mean() > 0.2
    assert (find_first_match(registry.list_active_signatures()[0], unseen_flows) >= 0).mean() < 0.01

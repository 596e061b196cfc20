"""The Stackelberg audit game: a station commits to audit rates, then its neighbours respond."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

RATE_STEPS = 100  # Audit rates are whole percentages.
MIN_RATE_STEPS = 2  # Every neighbour has a nonzero audit rate.


@dataclass(frozen=True)
class AuditPayoffs:
    """The leader's beliefs about one neighbour, and the payoffs of one period."""

    malicious_probability: float  # b, probability that it always cheats
    rational_probability: float  # a, probability that it cheats when that is profitable
    gain: float = 1.0  # g, the neighbour's gain from undetected cheating
    penalty: float = 9.0  # P, the neighbour's loss when detected
    detection_rate: float = 0.9  # d, probability that an audit detects cheating
    reward: float = 1.0  # R, the leader's gain from a detection
    miss_cost: float = 10.0  # h, the leader's loss from undetected cheating
    false_accusation_rate: float = 0.01  # f
    false_accusation_cost: float = 5.0  # C
    audit_cost: float = 0.2  # c

    def compute_cheat_probability(self, rate: np.ndarray | float) -> np.ndarray:
        """Return the probability of cheating at `rate`. An indifferent neighbour is honest."""
        is_profitable = rate * self.detection_rate * (self.gain + self.penalty) < self.gain - 1e-12
        return np.asarray(self.malicious_probability + self.rational_probability * is_profitable)

    def compute_loss(self, rate: np.ndarray | float) -> np.ndarray:
        """Return the expected cost of undetected cheating, false accusations and audits."""
        cheat_probability = self.compute_cheat_probability(rate)
        accusation_cost = self.false_accusation_rate * self.false_accusation_cost
        missed = cheat_probability * (1 - rate * self.detection_rate) * self.miss_cost
        return missed + (1 - cheat_probability) * rate * accusation_cost + self.audit_cost * rate

    def compute_utility(self, rate: np.ndarray | float) -> np.ndarray:
        return self.compute_cheat_probability(
            rate
        ) * rate * self.detection_rate * self.reward - self.compute_loss(rate)


def solve_audit_rates(neighbours: Sequence[AuditPayoffs], budget: float) -> np.ndarray:
    """Return the audit rates that maximize total utility and sum to at most `budget`.

    Utility is discontinuous where a rational neighbour stops cheating, so this is a knapsack
    problem and not a linear program. `budget` is raised if necessary to give each neighbour the
    minimum rate.
    """
    free_steps = max(int(budget * RATE_STEPS + 1e-9) - MIN_RATE_STEPS * len(neighbours), 0)
    extra_steps = np.arange(min(RATE_STEPS - MIN_RATE_STEPS, free_steps) + 1)
    remaining_steps = np.arange(free_steps + 1)[:, None] - extra_steps
    best = np.zeros(free_steps + 1)  # The maximum utility for each number of free steps.
    choices = []
    for payoffs in neighbours:
        totals = np.where(remaining_steps >= 0, best[remaining_steps], -np.inf)
        totals += payoffs.compute_utility((MIN_RATE_STEPS + extra_steps) / RATE_STEPS)
        choices.append(totals.argmax(axis=1))
        best = totals.max(axis=1)
    rates = []
    for choice in reversed(choices):
        rates.append((MIN_RATE_STEPS + choice[free_steps]) / RATE_STEPS)
        free_steps -= choice[free_steps]
    return np.array(rates[::-1])

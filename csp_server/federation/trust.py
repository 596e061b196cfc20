"""Trust updates, dequeuing and reinstatement.

Trust is (1 - l) / (1 + l), where l is the exponential moving average of the excess error: 0 for an
update that is consistent with honest training, and 1 for one that is not.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.round_types import Update
from csp_server.federation.policy import Policy
from csp_server.federation.state import Challenge, Member, compute_trust

# The weight of one round in l. With `min_trust` 0.6, the third consecutive excess error of 1
# dequeues a station.
SMOOTHING_RATE = 0.12
REJECTION_THRESHOLD = 0.5
PROBATION_WEIGHT = 0.25
MAX_EXAMPLES = 10_000_000  # 280 years of quarter-hours


@dataclass(frozen=True, slots=True)
class UpdateEvaluation:
    excess_error: float
    reason: str  # a clause about the update; empty if it passed every check
    verified: bool = True  # False if the evidence is inconclusive: no award, and no change of trust
    weight_factor: float = 1.0  # below 1 if it is correlated with other updates
    outlier_factor: float = 1.0  # below 1 if it shifts the forecasts unlike the fleet's updates
    clip_factor: float = 1.0  # multiplies the update before aggregation
    next_challenge: Challenge | None = None  # for the station's next task
    fingerprint: bytes = b""  # stored, and passed to the evaluator in later rounds

    @property
    def accepted(self) -> bool:
        return self.excess_error < REJECTION_THRESHOLD


PASSED_EVALUATION = UpdateEvaluation(0.0, "")


def apply_ramp(
    values: NDArray[np.float64] | float, limits: tuple[float, float]
) -> NDArray[np.float64]:
    """Return the excess error, which is linear from 0 at `limits[0]` to 1 at `limits[1]`."""
    return np.clip((np.asarray(values) - limits[0]) / (limits[1] - limits[0]), 0, 1)


def update_trust(
    member: Member, evaluation: UpdateEvaluation, update: Update, policy: Policy
) -> Member:
    """Return `member` after a round in which it uploaded `update`."""
    member = replace(member, challenge=evaluation.next_challenge)
    if evaluation.accepted and update.private and not policy.reward_private:
        evaluation = replace(
            evaluation, reason="it is marked as too noisy to check", verified=False
        )
    is_paid_unverified = evaluation.accepted and update.private and policy.reward_private
    if not evaluation.verified and not is_paid_unverified:
        # Trust does not recover either, or an attacker could restore it without training.
        return replace(member, reason=f"update earns no award, as {evaluation.reason}")

    excess = member.excess_error + SMOOTHING_RATE * (evaluation.excess_error - member.excess_error)
    trust = compute_trust(excess)
    if trust < policy.min_trust and excess > member.excess_error:
        reason = (
            f"trust {trust:.1%} is below {policy.min_trust:.0%}; last update: {evaluation.reason}"
        )
        return Member(excess, dequeued_round=update.round, reason=reason)
    if not evaluation.accepted:
        return replace(member, excess_error=excess, reason=f"update rejected: {evaluation.reason}")

    reason = "update accepted"
    if evaluation.excess_error:
        reason += f" with doubt: {evaluation.reason}"
    if update.example_count > MAX_EXAMPLES:
        reason += f"; its claimed size of {update.example_count:,} examples is capped"
    if probation := max(member.probation_rounds - 1, 0):
        reason += f"; on probation, rounds left: {probation}"
    return replace(
        member,
        excess_error=excess,
        dequeued_round=None,
        reason=reason,
        probation_rounds=probation,
        trust_sum=member.trust_sum + trust,
    )


def compute_base_weight(member: Member) -> float:
    """Return the aggregation weight before the size and distance factors."""
    return member.trust * (PROBATION_WEIGHT if member.probation_rounds else 1)


def create_probation_member(policy: Policy) -> Member:
    """Create a reinstated member, whom one excess error of 1 dequeues again."""
    max_excess_error = compute_trust(policy.min_trust)  # The formula is its own inverse.
    return Member(
        excess_error=max(max_excess_error - SMOOTHING_RATE / 2, 0.0),
        reason=f"reinstated; on probation, rounds left: {policy.probation_rounds}",
        probation_rounds=policy.probation_rounds,
    )

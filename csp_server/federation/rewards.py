"""Awards, settled once per campaign."""

from collections.abc import Mapping

from chargefed.runtime.identifiers import StationId
from csp_server.federation.policy import Policy
from csp_server.federation.state import Member


def compute_unscaled_awards(
    members: Mapping[StationId, Member], round_count: int, policy: Policy
) -> dict[StationId, float]:
    """Return mean trust times `reward_kwh`. Missed and rejected rounds count as zero trust."""
    return {
        station_id: (
            0.0 if member.dequeued else round(policy.reward_kwh * member.trust_sum / round_count, 3)
        )
        for station_id, member in sorted(members.items())
    }


def compute_budget(policy: Policy, pool_kwh: float | None) -> float | None:
    """Return the lower of `budget_kwh` and `budget_share` x `pool_kwh`, or None without a limit.

    `pool_kwh` is the pool's energy since the last campaign. With None, `budget_share` is not used.
    """
    limits = [] if policy.budget_kwh is None else [policy.budget_kwh]
    if policy.budget_share is not None and pool_kwh is not None:
        limits.append(policy.budget_share * pool_kwh)
    return min(limits, default=None)


def scale_awards(
    unscaled: Mapping[StationId, float], budget_kwh: float | None
) -> dict[StationId, float]:
    """Scale all awards by one factor, so that their sum is at most `budget_kwh`."""
    total = sum(unscaled.values())
    if budget_kwh is None or total <= budget_kwh:
        return dict(unscaled)
    # Rounded down to whole Wh, so that the sum cannot pass the budget.
    budget_wh = budget_kwh * 1000
    return {station_id: int(budget_wh * kwh / total) / 1000 for station_id, kwh in unscaled.items()}

"""Early stopping of a campaign, and the decision to publish its model.

Both use the stations' held-out losses, since a model that fits the real fleet may be worse on the
provider's reference data. Reports can be false, so each is divided by the same station's first
report, and the fleet's loss is the trimmed mean of the log ratios.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from chargefed.forecasting.round_types import Update
from chargefed.runtime.identifiers import StationId
from csp_server.federation.policy import Policy
from csp_server.federation.state import FederationState, Member, Progress

TRIM_FRACTION = 1 / 3  # of the reporters, at each end
_MAX_LOG_LOSS_RATIO = math.log(1e6)


def collect_reported_losses(updates: Sequence[Update]) -> dict[StationId, float]:
    return {
        update.station_id: loss
        for update in updates
        if (loss := update.held_out_loss) is not None and 0 < loss < math.inf
    }


def advance_progress(
    progress: Progress,
    members: Mapping[StationId, Member],
    losses: Mapping[StationId, float],
    *,
    model_updated: bool,
    policy: Policy,
) -> tuple[Progress, dict[StationId, Member]]:
    """Count a round. Also return the members whose `baseline_log_loss` it initialized."""
    log_losses = {station_id: math.log(loss) for station_id, loss in losses.items()}
    changes = sorted(
        log - baseline
        for station_id, log in log_losses.items()
        if (baseline := members[station_id].baseline_log_loss) is not None
    )
    progress = replace(progress, rounds=progress.rounds + 1, steps=progress.steps + model_updated)
    if changes:
        # Count the campaign's reporters, or absent and challenged ones would let false reports in.
        reporter_count = sum(
            member.baseline_log_loss is not None and not member.dequeued
            for member in members.values()
        )
        trim_count = min(int(TRIM_FRACTION * reporter_count), (len(changes) - 1) // 2)
        trimmed = changes[trim_count : len(changes) - trim_count]
        loss = min(max(sum(trimmed) / len(trimmed), -_MAX_LOG_LOSS_RATIO), _MAX_LOG_LOSS_RATIO)
        smoothed = loss + policy.averaging * (progress.smoothed_loss - loss)
        progress = replace(progress, loss=loss, smoothed_loss=smoothed)
        if smoothed < progress.best_loss + math.log1p(-policy.min_improvement):
            progress = replace(progress, best_loss=smoothed, best_round=progress.rounds)
    initialized_members = {
        station_id: replace(members[station_id], baseline_log_loss=log - (progress.loss or 0.0))
        for station_id, log in log_losses.items()
        if members[station_id].baseline_log_loss is None
    }
    return progress, initialized_members


def estimate_median_loss(progress: Progress, members: Iterable[Member]) -> float | None:
    """Return the median of all reporters' losses, so that it does not jump when one is absent."""
    baselines = [
        member.baseline_log_loss
        for member in members
        if member.baseline_log_loss is not None and not member.dequeued
    ]
    return math.exp(statistics.median(baselines) + (progress.loss or 0.0)) if baselines else None


def is_finished(progress: Progress, policy: Policy, *, has_suspects: bool) -> bool:
    """Return whether the campaign ends after the last counted round.

    `has_suspects` means that a station's latest update was rejected. It prevents early stopping, so
    that a late attacker is dequeued before awards are computed.
    """
    if progress.planned_rounds is not None:
        return progress.rounds >= progress.planned_rounds
    stalled = progress.rounds - progress.best_round >= policy.patience
    return progress.rounds >= policy.round_limit or (
        stalled and progress.rounds >= policy.min_rounds and not has_suspects
    )


def decide_promotion(state: FederationState, policy: Policy) -> tuple[bool, str]:
    """Return whether a finished campaign's model replaces the published one, and the reason."""
    progress = state.progress
    if not progress.steps:
        return False, "no update was accepted"
    if progress.loss is None:
        # Repeated unvalidated publication would be a random walk. A one-round campaign has no
        # second loss to compare.
        unchecked = state.published.version == 0 or progress.rounds == 1
        return unchecked, "no station had held-out losses to compare"
    # A convex loss is no higher at an average of models than the average of their losses.
    change = math.expm1(progress.smoothed_loss)
    reason = f"the stations' held-out loss {'rose' if change > 0 else 'fell'} by {abs(change):.2%}"
    # The tolerance applies only to version 0, or regressions would compound over campaigns.
    return change <= (0 if state.published.version else policy.promotion_tolerance), reason

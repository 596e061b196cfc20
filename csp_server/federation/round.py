"""Pure state transitions of a campaign, shared by the service, the demo and the backtest."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import expm1

import numpy as np

from chargefed.forecasting.round_types import Task, Update, Weights, round_to_float16
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import StationId
from csp_server.federation import progress as campaign
from csp_server.federation.aggregation import AggregationInput, aggregate_updates
from csp_server.federation.clustering import find_clusters, find_nearest_clusters
from csp_server.federation.evaluator import EvaluationInput, Evaluator
from csp_server.federation.policy import Policy
from csp_server.federation.rewards import compute_budget, compute_unscaled_awards, scale_awards
from csp_server.federation.screening import Uploads, screen_updates
from csp_server.federation.state import (
    FINGERPRINT_BYTES,
    MAX_FINGERPRINTS,
    FederationState,
    Member,
    Models,
    Progress,
    Published,
)
from csp_server.federation.trust import (
    UpdateEvaluation,
    compute_base_weight,
    create_probation_member,
    update_trust,
)

DEFAULT_MEMBER = Member()


@dataclass(frozen=True, slots=True)
class StationRoundResult:
    accepted: bool
    trust: float
    dequeued: bool
    reason: str
    cluster: int


@dataclass(frozen=True)
class RoundReport:
    round: int
    campaign: int
    stations: Mapping[StationId, StationRoundResult]  # stations that uploaded or were absent
    loss: float | None  # the median of the accepted stations' held-out losses
    loss_change: float | None  # since the campaign began: -0.02 is 2% better
    finished: bool = False
    promoted: bool = False
    outcome: str = ""  # why the model was or was not published
    awards: Mapping[StationId, float] = field(default_factory=dict)  # kWh
    unscaled_awards: Mapping[StationId, float] = field(default_factory=dict)  # before the budget


def begin_campaign(
    state: FederationState, policy: Policy, *, rounds: int | None = None
) -> FederationState:
    """Open a campaign from the published model. If given, `rounds` fixes its length."""
    if state.training:
        raise ValueError(f"campaign {state.campaign} is still open")
    if rounds is not None and rounds < 1:
        raise InputError(f"a campaign needs at least one round, got {rounds}")
    return replace(
        state,
        campaign=state.campaign + 1,
        members={
            station_id: replace(
                member,
                trust_sum=0.0,
                baseline_log_loss=None,
                challenge=member.challenge if member.excess_error else None,
            )
            for station_id, member in state.members.items()
        },
        progress=Progress(planned_rounds=rounds),
        models=_build_initial_models(state),
    )


def build_task(state: FederationState, station_id: StationId, policy: Policy) -> Task:
    """Build the next round's task. A cluster's unchallenged stations share one weights array."""
    member = state.members.get(station_id, DEFAULT_MEMBER)
    weights = _get_campaign_models(state).issued[member.cluster]
    if member.challenge:
        weights = member.challenge.apply_to(weights)
    return Task(state.campaign, state.round + 1, weights, policy.training)


def get_published_model(state: FederationState, station_id: StationId) -> Weights:
    """Return the published model of the station's cluster."""
    return _get_cluster_model(
        state.published.models, state.members.get(station_id, DEFAULT_MEMBER).cluster
    )


def close_round(
    state: FederationState,
    updates: Sequence[Update],
    absent: Collection[StationId],
    evaluator: Evaluator,
    policy: Policy,
    *,
    pool_kwh: float | None = None,
    revoked: Collection[StationId] = (),
) -> tuple[FederationState, RoundReport]:
    """Screen and evaluate unvalidated `updates`, update trust, and aggregate the accepted ones.

    The last round of a campaign also computes the awards and decides on publication.
    `pool_kwh` is the pool's energy since the last campaign, to which `budget_share` applies.
    Members in `revoked` get no award, but keep their record for a reinstatement.
    """
    round_number = state.round + 1
    members = dict(state.members)
    current_updates, skip_reasons = _select_current_updates(updates, absent, round_number)
    station_ids = sorted([*skip_reasons, *(update.station_id for update in current_updates)])
    for station_id in station_ids:
        if members.setdefault(station_id, DEFAULT_MEMBER).dequeued:
            skip_reasons[station_id] = members[station_id].reason
    current_updates = [
        update for update in current_updates if update.station_id not in skip_reasons
    ]

    uploads, evaluations = screen_updates(current_updates, state.layout, policy.training)
    challenges = {
        station_id: member.challenge for station_id, member in members.items() if member.challenge
    }
    for station_id in evaluations.keys() & challenges.keys():  # A malformed update is no answer.
        evaluations[station_id] = replace(
            evaluations[station_id], next_challenge=challenges[station_id]
        )
    if screened_ids := [update.station_id for update in uploads.updates]:
        clusters = [members[station_id].cluster for station_id in screened_ids]
        inputs = EvaluationInput(
            uploads,
            clusters,
            _get_campaign_models(state),
            policy.training,
            state.progress.rounds + 1,
            challenges,
            state.fingerprints,
        )
        evaluations.update(zip(screened_ids, evaluator.evaluate_updates(inputs), strict=True))
    for update in current_updates:
        station_id = update.station_id
        members[station_id] = update_trust(
            members[station_id], evaluations[station_id], update, policy
        )
    accepted = {
        station_id
        for station_id in screened_ids
        if evaluations[station_id].accepted and not members[station_id].dequeued
    }
    # The answer to a challenge, and the loss reported with it, are of another model.
    aggregated = accepted - challenges.keys()
    uploads = uploads.select_rows(
        [row for row, station_id in enumerate(screened_ids) if station_id in aggregated]
    )

    fingerprints = state.fingerprints + b"".join(
        evaluations[station_id].fingerprint for station_id in screened_ids
    )
    fingerprints = fingerprints[-MAX_FINGERPRINTS * FINGERPRINT_BYTES :]
    state = replace(state, round=round_number, members=members, fingerprints=fingerprints)
    if aggregated:
        state = _apply_updates(
            state, uploads, [evaluations[update.station_id] for update in uploads.updates], policy
        )
    losses = campaign.collect_reported_losses(uploads.updates)
    progress, initialized_members = campaign.advance_progress(
        state.progress, state.members, losses, model_updated=bool(aggregated), policy=policy
    )
    state = replace(state, progress=progress, members={**state.members, **initialized_members})

    report = RoundReport(
        round_number,
        state.campaign,
        {
            station_id: _build_station_result(
                state.members[station_id], station_id in accepted, skip_reasons.get(station_id)
            )
            for station_id in station_ids
        },
        campaign.estimate_median_loss(progress, state.members.values()) if losses else None,
        None if progress.loss is None else expm1(progress.loss),
    )
    has_suspects = any(
        update.station_id not in accepted and not members[update.station_id].dequeued
        for update in current_updates
    )
    if campaign.is_finished(progress, policy, has_suspects=has_suspects):
        return _finish_campaign(state, report, policy, pool_kwh, revoked)
    return state, report


def reinstate_station(
    state: FederationState, station_id: StationId, policy: Policy
) -> FederationState:
    if not state.members.get(station_id, DEFAULT_MEMBER).dequeued:
        raise InputError(f"{station_id} is not dequeued, so there is nothing to reinstate")
    return replace(state, members={**state.members, station_id: create_probation_member(policy)})


def remove_station(state: FederationState, station_id: StationId) -> FederationState:
    """Delete an erased station's state, including its `trust_sum` in the open campaign."""
    return replace(
        state,
        members={
            other_id: member for other_id, member in state.members.items() if other_id != station_id
        },
    )


def roll_back_model(state: FederationState, previous: Published) -> FederationState:
    """Republish `previous` under a new version, so that stations fetch it."""
    if previous.models.shape[1:] != (state.layout.size,):
        raise InputError(
            f"model {previous.version} belongs to another network: "
            f"it has {previous.models.shape[-1]} parameters, expected {state.layout.size}"
        )
    state = replace(state, published=Published(state.published.version + 1, previous.models))
    if not state.training:
        return state
    # Restart an open campaign from `previous`, or it would republish the withdrawn weights.
    rounds = state.progress.rounds
    return replace(
        state,
        members={
            station_id: replace(member, baseline_log_loss=None)
            for station_id, member in state.members.items()
        },
        progress=Progress(rounds, state.progress.planned_rounds, best_round=rounds),
        models=_build_initial_models(state),
    )


def _apply_updates(
    state: FederationState,
    uploads: Uploads,
    evaluations: Sequence[UpdateEvaluation],
    policy: Policy,
) -> FederationState:
    """Assign clusters to the accepted stations, then aggregate their updates."""
    models, clustered_count = _get_campaign_models(state), state.clustered_count
    members = {update.station_id: state.members[update.station_id] for update in uploads.updates}
    clusters = np.array([member.cluster for member in members.values()])
    # Only full-weight updates with no excess error take part in cluster assignment.
    eligible_rows = [
        row
        for row, (evaluation, member, is_small_sample) in enumerate(
            zip(evaluations, members.values(), uploads.is_small_sample, strict=True)
        )
        if not (
            member.cluster or member.probation_rounds or is_small_sample or evaluation.excess_error
        )
        and evaluation.weight_factor == 1
    ]
    if len(models.current) > 1:
        clusters[eligible_rows] = find_nearest_clusters(
            uploads.select_rows(eligible_rows), models.current
        )
    elif len(eligible_rows) >= 2 * max(policy.min_cluster_size, clustered_count):
        clusters[eligible_rows] = find_clusters(uploads.select_rows(eligible_rows), policy)
        clustered_count = len(eligible_rows)
        rows = np.zeros(clusters.max() + 1, int)
        models = Models(models.current[rows], models.velocity[rows], models.average[rows])
    reassigned = {
        station_id: replace(member, cluster=cluster)
        for (station_id, member), cluster in zip(members.items(), clusters.tolist(), strict=True)
        if member.cluster != cluster
    }

    base_weights = [
        compute_base_weight(member) * evaluation.weight_factor * evaluation.outlier_factor
        for member, evaluation in zip(members.values(), evaluations, strict=True)
    ]
    inputs = AggregationInput(
        uploads,
        clusters,
        np.array(base_weights),
        np.array([evaluation.clip_factor for evaluation in evaluations]),
    )
    models = aggregate_updates(models, inputs, state.layout, policy, state.progress.steps)
    return replace(
        state,
        members={**state.members, **reassigned},
        clustered_count=clustered_count,
        models=models,
    )


def _build_station_result(
    member: Member, accepted: bool, skip_reason: str | None
) -> StationRoundResult:
    return StationRoundResult(
        accepted, member.trust, member.dequeued, skip_reason or member.reason, member.cluster
    )


def _finish_campaign(
    state: FederationState,
    report: RoundReport,
    policy: Policy,
    pool_kwh: float | None,
    revoked: Collection[StationId],
) -> tuple[FederationState, RoundReport]:
    promoted, outcome = campaign.decide_promotion(state, policy)
    published = state.published
    if promoted:
        published = Published(
            published.version + 1, round_to_float16(_get_campaign_models(state).average)
        )
    payees = {
        station_id: member
        for station_id, member in state.members.items()
        if station_id not in revoked
    }
    unscaled_awards = compute_unscaled_awards(payees, state.progress.rounds, policy)
    return replace(state, published=published, models=None), replace(
        report,
        finished=True,
        promoted=promoted,
        outcome=outcome,
        awards=scale_awards(unscaled_awards, compute_budget(policy, pool_kwh)),
        unscaled_awards=unscaled_awards,
    )


def _select_current_updates(
    updates: Sequence[Update], absent: Collection[StationId], round_number: int
) -> tuple[list[Update], dict[StationId, str]]:
    """Return this round's updates sorted by station, and a skip reason for each other station.

    Float addition is not associative, so sorting makes the model independent of arrival order.
    """
    skip_reasons = dict.fromkeys(sorted(absent), "sent no update; trust is unchanged")
    for update in sorted(updates, key=lambda update: update.round):
        skip_reasons[update.station_id] = (
            f"its update is for round {update.round}, not {round_number}"
        )
    current = [update for update in updates if update.round == round_number]
    for station_id, count in Counter(update.station_id for update in current).items():
        if count > 1:
            skip_reasons[station_id] = f"sent {count} updates in one round"
        else:
            del skip_reasons[station_id]
    current_updates = [update for update in current if update.station_id not in skip_reasons]
    return sorted(current_updates, key=lambda update: update.station_id), skip_reasons


def _build_initial_models(state: FederationState) -> Models:
    """Copy the published models. A cluster without a published model gets the global one."""
    published = state.published.models
    count = max([len(published), *(member.cluster + 1 for member in state.members.values())])
    return Models.from_weights(
        np.stack([_get_cluster_model(published, cluster) for cluster in range(count)])
    )


def _get_cluster_model(models: Weights, cluster: int) -> Weights:
    return models[cluster if cluster < len(models) else 0]


def _get_campaign_models(state: FederationState) -> Models:
    if state.models is None:
        raise ValueError("no campaign is open")
    return state.models

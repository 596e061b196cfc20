"""Run a campaign in one process, with the same round logic as the service."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from chargefed.forecasting.network import LAYOUT
from chargefed.forecasting.round_types import Layout, Task, Update, Weights
from chargefed.runtime.identifiers import StationId
from csp_server.federation.evaluator import Evaluator
from csp_server.federation.policy import Policy
from csp_server.federation.round import (
    RoundReport,
    begin_campaign,
    build_task,
    close_round,
    get_published_model,
)
from csp_server.federation.state import FederationState, create_initial_state
from csp_server.simulation.attacks import Attack, ColludingAttackers

if TYPE_CHECKING:
    from cs_client.training.learner import Learner


@dataclass(frozen=True)
class Campaign:
    state: FederationState
    reports: Sequence[RoundReport]

    @property
    def awards(self) -> Mapping[StationId, float]:
        return self.reports[-1].awards

    def get_published_model(self, station_id: StationId) -> Weights:
        return get_published_model(self.state, station_id)

    def get_dequeued_round(self, station_id: StationId) -> int | None:
        return self.state.members[station_id].dequeued_round


def run_campaign(
    learners: Sequence[Learner],
    start: Weights | FederationState,
    evaluator: Evaluator,
    policy: Policy,
    *,
    attack: Attack | None = None,
    rounds: int | None = None,
    on_round: Callable[[RoundReport], None] | None = None,
    layout: Layout = LAYOUT,
    pool_kwh: float | None = None,
) -> Campaign:
    """Run `run_rounds` with `learners` in this process."""
    layout = start.layout if isinstance(start, FederationState) else layout
    attackers = ColludingAttackers(attack, layout) if attack else None
    return run_rounds(
        [learner.station_id for learner in learners],
        lambda tasks: collect_updates(learners, tasks, attackers),
        start,
        evaluator,
        policy,
        rounds=rounds,
        on_round=on_round,
        layout=layout,
        pool_kwh=pool_kwh,
    )


def run_rounds(
    station_ids: Sequence[StationId],
    train_stations: Callable[[Mapping[StationId, Task]], list[Update]],
    start: Weights | FederationState,
    evaluator: Evaluator,
    policy: Policy,
    *,
    rounds: int | None = None,
    on_round: Callable[[RoundReport], None] | None = None,
    layout: Layout = LAYOUT,
    pool_kwh: float | None = None,
) -> Campaign:
    """Run one campaign from `start`: initial weights, or the state after an earlier campaign.

    `pool_kwh` is the energy that `policy.budget_share` applies to.
    """
    state = start if isinstance(start, FederationState) else create_initial_state(start, layout)
    state = begin_campaign(state, policy, rounds=rounds)
    reports = []
    while state.training:
        dequeued = {station_id for station_id, member in state.members.items() if member.dequeued}
        tasks = {
            station_id: build_task(state, station_id, policy)
            for station_id in station_ids
            if station_id not in dequeued
        }
        updates = train_stations(tasks)
        absent = tasks.keys() - {update.station_id for update in updates}
        state, report = close_round(state, updates, absent, evaluator, policy, pool_kwh=pool_kwh)
        reports.append(report)
        if on_round:
            on_round(report)
    return Campaign(state, reports)


def collect_updates(
    learners: Sequence[Learner],
    tasks: Mapping[StationId, Task],
    attackers: ColludingAttackers | None = None,
) -> list[Update]:
    """Train each learner that has a task, and return the updates after any tampering."""
    responses = (
        attackers.train(learner, task) if attackers else learner.train(task)
        for learner in learners
        if (task := tasks.get(learner.station_id))
    )
    updates = [update for update in responses if isinstance(update, Update)]
    return attackers.tamper_updates(updates, tasks) if attackers else updates

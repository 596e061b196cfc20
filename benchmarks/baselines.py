"""Baseline aggregation methods. None of them screens updates or dequeues stations."""

from collections.abc import Callable, Sequence

import numpy as np

from chargefed.forecasting.network import LAYOUT, compute_mean_loss
from chargefed.forecasting.round_types import Task, Weights, round_to_float16
from cs_client.training.learner import Learner
from csp_server.federation.policy import Policy
from csp_server.simulation.attacks import Attack, ColludingAttackers
from csp_server.simulation.campaign import collect_updates

# Maps the updates (one per row), their example counts and the task to the model's delta.
type Aggregator = Callable[[Weights, np.ndarray, Task], Weights]

ASSUMED_ATTACKER_FRACTION = 0.3


def aggregate_mean(deltas: Weights, sizes: np.ndarray, task: Task) -> Weights:
    return np.average(deltas, axis=0, weights=sizes).astype(np.float32)


def aggregate_median(deltas: Weights, sizes: np.ndarray, task: Task) -> Weights:
    return np.median(deltas, axis=0)


def aggregate_trimmed_mean(deltas: Weights, sizes: np.ndarray, task: Task) -> Weights:
    trim_count = min(round(ASSUMED_ATTACKER_FRACTION * len(deltas)), (len(deltas) - 1) // 2)
    return np.sort(deltas, axis=0)[trim_count : len(deltas) - trim_count].mean(axis=0)


def aggregate_multi_krum(deltas: Weights, sizes: np.ndarray, task: Task) -> Weights:
    selected_count = len(deltas) - round(ASSUMED_ATTACKER_FRACTION * len(deltas))
    products = deltas @ deltas.T
    squares = np.diag(products)[:, None] + np.diag(products) - 2 * products
    scores = np.sort(squares, axis=1)[:, 1 : max(selected_count - 1, 2)].sum(axis=1)
    return deltas[np.argsort(scores)[:selected_count]].mean(axis=0)


def create_fltrust_aggregator(compute_root_update: Callable[[Task], Weights]) -> Aggregator:
    """Weight updates by cosine similarity to the provider's update, and rescale to its norm."""

    def aggregate(deltas: Weights, sizes: np.ndarray, task: Task) -> Weights:
        root = compute_root_update(task)
        directions = deltas / (np.linalg.norm(deltas, axis=1, keepdims=True) + 1e-20)
        scores = (directions @ root).clip(min=0)
        return np.linalg.norm(root) * (scores @ directions) / (scores.sum() + 1e-20)

    return aggregate


class _Server:
    """The service's momentum and averaging, so that only the aggregation differs."""

    def __init__(self, weights: Weights, policy: Policy) -> None:
        self.current, self.average, self._policy = weights, weights, policy
        self._velocity, self._steps = np.zeros_like(weights), 0

    def build_task(self, round_number: int) -> Task:
        return Task(1, round_number, round_to_float16(self.current), self._policy.training)

    def apply_step(self, change: Weights) -> None:
        policy = self._policy
        self._steps += 1
        self._velocity = (
            policy.server_momentum * self._velocity + policy.server_learning_rate * change
        )
        self.current = self.current + self._velocity
        average_rate = (1 - policy.averaging) / (1 - policy.averaging**self._steps)
        self.average = self.average + average_rate * (self.current - self.average)


def run_fedavg(
    learners: Sequence[Learner],
    weights: Weights,
    policy: Policy,
    rounds: int,
    *,
    aggregator: Aggregator = aggregate_mean,
    attack: Attack | None = None,
) -> dict[str, Weights]:
    """Train one global model, and return it for each station."""
    server, attackers = (
        _Server(weights, policy),
        ColludingAttackers(attack, LAYOUT) if attack else None,
    )
    for round_number in range(1, rounds + 1):
        task = server.build_task(round_number)
        if updates := collect_updates(
            learners, {learner.station_id: task for learner in learners}, attackers
        ):
            deltas = np.stack([update.dequantize(LAYOUT) for update in updates])
            server.apply_step(
                aggregator(deltas, np.array([update.example_count for update in updates]), task)
            )
    return {learner.station_id: round_to_float16(server.average) for learner in learners}


def run_ifca(
    learners: Sequence[Learner],
    weights: Weights,
    policy: Policy,
    rounds: int,
    *,
    clusters: int = 3,
    seed: int = 0,
) -> dict[str, Weights]:
    """Run IFCA: in each round, a station trains the cluster model with its lowest loss."""
    random = np.random.default_rng(seed)
    initial_models = weights + 0.01 * random.standard_normal((clusters, len(weights)), np.float32)
    servers = [_Server(model, policy) for model in initial_models]

    def select_cluster(learner: Learner, models: Sequence[Weights]) -> int:
        if not len(learner.examples):
            return 0
        sample = learner.examples.take(random.integers(len(learner.examples), size=2048))
        return int(np.argmin(compute_mean_loss(np.stack(models), sample.inputs, sample.targets)))

    for round_number in range(1, rounds + 1):
        choices = {
            learner.station_id: select_cluster(learner, [server.current for server in servers])
            for learner in learners
        }
        tasks = [server.build_task(round_number) for server in servers]
        updates = collect_updates(learners, {name: tasks[i] for name, i in choices.items()})
        for index, server in enumerate(servers):
            if cluster_updates := [
                update for update in updates if choices[update.station_id] == index
            ]:
                deltas = np.stack([update.dequantize(LAYOUT) for update in cluster_updates])
                server.apply_step(
                    aggregate_mean(
                        deltas,
                        np.array([update.example_count for update in cluster_updates]),
                        tasks[index],
                    )
                )
    models = [round_to_float16(server.average) for server in servers]
    return {learner.station_id: models[select_cluster(learner, models)] for learner in learners}

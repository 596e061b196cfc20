"""Simulated malicious stations, for the robustness benchmark, the backtest and the demo.

Attackers collude, see every honest update before they upload, and know the defence. Unless
`Attack.unbounded` is set, they stay within SSGD's bound and never upload identical updates.
"""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chargefed.forecasting.network import WEATHER_WEIGHTS
from chargefed.forecasting.round_types import (
    Layout,
    Task,
    TrainingResult,
    Update,
    Weights,
    quantize_delta,
)
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import StationId
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.training.learner import Learner

# The table in docs/trust.md states what each strength multiplies.
DEFAULT_STRENGTHS = {
    "sign-flip": 4.0,
    "scale": 10.0,
    "noise": 1.0,
    "label": 3.0,
    "free-ride": 1.0,
    "alie": 1.5,
    "ipm": 1.0,
    "weather": 4.0,
    "replay": 1.0,
    "copy": 1.0,
}
ATTACK_KINDS = tuple(DEFAULT_STRENGTHS)

_REPLAY_NOISE = 0.2  # as a fraction of the replayed update's norm
_MAX_ORDINARY_STEP = 0.08  # a weight that changes by more between two tasks reveals a challenge


@dataclass(frozen=True)
class Attack:
    kind: str
    attackers: frozenset[StationId]
    first_round: int = 1
    seed: int = 0
    strength: float | None = None
    individual_weight: float = 0.5  # weight of an attacker's own component in a shared update
    unbounded: bool = False  # ignore SSGD's bound and `individual_weight`
    add_noise_after_tampering: bool = (
        False  # train without privacy noise, tamper, then add the noise
    )
    evade_challenges: bool = False  # recognize a challenge, and answer it honestly
    claimed_example_count: int | None = None
    claim_private: bool = False
    loss_drift: float = 0.0  # added to the log of the reported held-out loss in each round

    def __post_init__(self) -> None:
        if self.kind not in ATTACK_KINDS:
            raise InputError(f"unknown attack {self.kind!r}; choose from {', '.join(ATTACK_KINDS)}")
        if self.first_round < 1:
            raise InputError(f"an attack starts in round 1 or later, got {self.first_round}")


def choose_attackers(
    station_ids: Collection[StationId], fraction: float, seed: int
) -> frozenset[StationId]:
    """Sample `fraction` of `station_ids`: at least one if it is positive, and never all."""
    if not 0 <= fraction < 1:
        raise InputError(
            f"the fraction of attackers must be at least 0 and below 1, got {fraction:g}"
        )
    if fraction and len(station_ids) < 2:
        raise InputError("an attack needs at least two sites, so that one is honest")
    count = min(max(round(fraction * len(station_ids)), fraction > 0), len(station_ids) - 1)
    ordered = sorted(station_ids)
    return frozenset(
        ordered[i] for i in np.random.default_rng(seed).permutation(len(station_ids))[:count]
    )


class Poisoner:
    """A learner that trains on labels multiplied by `factor`, and adapts to the true ones."""

    def __init__(self, learner: Learner, factor: float = DEFAULT_STRENGTHS["label"]) -> None:
        self._learner, self._factor = learner, factor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)

    def train(self, task: Task) -> TrainingResult:
        poisoned_learner = copy.copy(self._learner)
        dataset = self._learner.dataset
        examples = dataset.examples.scale_demand(self._factor)
        poisoned_learner.dataset = replace(dataset, examples=examples)
        return poisoned_learner.train(task)


class ColludingAttackers:
    """The attackers of one campaign. `train` and `tamper_updates` share no state."""

    def __init__(self, attack: Attack, layout: Layout) -> None:
        self._attack, self._layout = attack, layout
        self._strength = (
            DEFAULT_STRENGTHS[attack.kind] if attack.strength is None else attack.strength
        )
        self._generator = np.random.default_rng(attack.seed)
        self._issued: dict[StationId, Weights] = {}
        self._last_trained: dict[StationId, Weights] = {}
        self._first_deltas: dict[StationId, Weights] = {}

    def train(self, learner: Learner, task: Task) -> TrainingResult:
        is_challenge = _is_challenge(task, self._last_trained.get(learner.station_id))
        if not is_challenge:
            self._last_trained[learner.station_id] = task.weights
        if not self._is_attacking(learner.station_id, task, is_challenge):
            return learner.train(task)
        if self._attack.kind == "label":
            return Poisoner(learner, self._strength).train(task)
        if self._attack.add_noise_after_tampering:
            return self._create_noiseless_learner(learner).train(task)
        return learner.train(task)

    def tamper_updates(
        self, updates: Sequence[Update], tasks: Mapping[StationId, Task]
    ) -> list[Update]:
        """Return `updates` with each attacker's update replaced by a forged one."""
        challenged = {
            station_id
            for station_id, task in tasks.items()
            if _is_challenge(task, self._issued.get(station_id))
        }
        attacking = [
            update
            for update in updates
            if self._is_attacking(
                update.station_id, tasks[update.station_id], update.station_id in challenged
            )
        ]
        forged = {}
        if attacking and self._attack.kind != "label":
            excluded = self._attack.attackers | challenged
            others = [update for update in updates if update.station_id not in excluded] or updates
            honest = np.stack([update.dequantize(self._layout) for update in others])
            norm = float(np.median(np.linalg.norm(honest, axis=1)))
            mean, std = honest.mean(axis=0), honest.std(axis=0)
            for update in attacking:
                task = tasks[update.station_id]
                delta = self._forge_delta(update, task, mean, std, norm)
                if self._attack.add_noise_after_tampering:
                    delta += self._sample_privacy_noise(task)
                if not self._attack.unbounded:
                    delta = self._clip_to_bound(delta, task)
                codes, scales = quantize_delta(delta.astype(np.float32), self._layout)
                forged[update.station_id] = replace(update, codes=codes, scales=scales)
        for update in attacking:
            forged[update.station_id] = self._falsify_report(forged.get(update.station_id, update))
        for update in updates:
            if update.station_id not in challenged:
                self._issued[update.station_id] = tasks[update.station_id].weights
            if update.station_id not in self._first_deltas:
                self._first_deltas[update.station_id] = update.dequantize(self._layout)
        return [forged.get(update.station_id, update) for update in updates]

    def _is_attacking(self, station_id: StationId, task: Task, is_challenge: bool) -> bool:
        if self._attack.evade_challenges and is_challenge:
            return False
        return station_id in self._attack.attackers and task.round >= self._attack.first_round

    def _falsify_report(self, update: Update) -> Update:
        attack, loss = self._attack, update.held_out_loss
        return replace(
            update,
            example_count=attack.claimed_example_count or update.example_count,
            held_out_loss=loss and loss * math.exp(attack.loss_drift * update.round),
            private=attack.claim_private or update.private,
        )

    def _forge_delta(
        self, update: Update, task: Task, mean: Weights, std: Weights, norm: float
    ) -> Weights:
        local_delta, strength = update.dequantize(self._layout), self._strength
        individual_weight = 0.0 if self._attack.unbounded else self._attack.individual_weight
        match self._attack.kind:
            case "sign-flip":
                return -strength * local_delta
            case "scale":
                return strength * local_delta
            case "noise":
                return self._sample_gaussian(strength * norm)
            case "free-ride":
                last_step = task.weights - self._issued.get(update.station_id, task.weights)
                if self._attack.unbounded:
                    return strength * last_step
                return _scale_to_norm(
                    _scale_to_norm(last_step, 1) + self._sample_gaussian(individual_weight),
                    strength * norm,
                )
            case "weather":
                local_delta[WEATHER_WEIGHTS] *= -strength
                return local_delta
            case "replay" | "copy":
                source_id = update.station_id
                if self._attack.kind == "copy":
                    honest_ids = self._first_deltas.keys() - self._attack.attackers
                    source_id = min(honest_ids, default=source_id)
                earlier = self._first_deltas.get(source_id, local_delta)
                noise = self._sample_gaussian(_REPLAY_NOISE * float(np.linalg.norm(earlier)))
                return strength * (earlier + noise)
            case "alie":
                return mean - strength * std + individual_weight * (local_delta - mean)
            case _:
                opposite_delta = _scale_to_norm(-mean, 1) + _scale_to_norm(
                    local_delta - mean, individual_weight
                )
                return _scale_to_norm(opposite_delta, strength * norm)

    def _create_noiseless_learner(self, learner: Learner) -> Learner:
        noise = SeededNoise(int(self._generator.integers(2**32)))
        noiseless_learner = Learner(learner.station_id, noise=noise, policy=PrivacyPolicy(noise=0))
        noiseless_learner.dataset = learner.dataset
        return noiseless_learner

    def _sample_privacy_noise(self, task: Task) -> Weights:
        widths = self._layout.widths
        std = (
            PrivacyPolicy().noise
            * task.settings.random_walk_norm
            / np.repeat(widths, widths) ** 0.5
        )
        return self._generator.normal(0, std).astype(np.float32)

    def _sample_gaussian(self, norm: float) -> Weights:
        return _scale_to_norm(self._generator.standard_normal(self._layout.size, np.float32), norm)

    def _clip_to_bound(self, delta: Weights, task: Task) -> Weights:
        bound = task.settings.neuron_bound
        for rows in self._layout.split_layers(delta):
            rows *= bound / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), bound)
        return delta


def _is_challenge(task: Task, last_weights: Weights | None) -> bool:
    if last_weights is None:
        return False
    return bool(np.abs(task.weights - last_weights).max() > _MAX_ORDINARY_STEP)


def _scale_to_norm(vector: Weights, norm: float) -> Weights:
    return vector * np.float32(norm / (np.linalg.norm(vector) + 1e-20))

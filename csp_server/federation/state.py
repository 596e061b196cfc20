"""The provider's state between rounds. `state_format` defines how it is stored.

Models are rows of one array. Row 0 is the global model, used by every station without a cluster.
Rows 1 and up are the cluster models, and exist only if the fleet has several clusters.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from chargefed.forecasting.round_types import Layout, Weights, round_to_float16
from chargefed.runtime.identifiers import StationId

FINGERPRINT_BYTES = 32
MAX_FINGERPRINTS = 16_384  # bounds the stored state and the time of the search for replays


def compute_trust(excess_error: float) -> float:
    return (1 - excess_error) / (1 + excess_error)


@dataclass(frozen=True, slots=True)
class Challenge:
    """An error that is added to one station's task. The answer is evaluated, but not aggregated."""

    indices: tuple[int, ...]  # into the weights
    offsets: tuple[float, ...]

    def apply_to(self, weights: Weights) -> Weights:
        altered = weights.copy()
        altered[list(self.indices)] += self.offsets
        return round_to_float16(altered)


@dataclass(frozen=True, slots=True)
class Member:
    excess_error: float = 0.0  # l in the trust formula, as an exponential moving average
    dequeued_round: int | None = None
    reason: str = ""  # for the latest change of trust
    cluster: int = 0
    probation_rounds: int = 0  # accepted rounds until probation ends
    trust_sum: float = 0.0  # trust summed over this campaign's accepted rounds
    baseline_log_loss: float | None = None  # of the campaign's initial model, on held-out days
    challenge: Challenge | None = None  # applies to the station's tasks until it answers one

    @property
    def trust(self) -> float:
        return compute_trust(self.excess_error)

    @property
    def dequeued(self) -> bool:
        return self.dequeued_round is not None


@dataclass(frozen=True)
class Published:
    """The models that stations forecast with."""

    version: int
    models: Weights


@dataclass(frozen=True, slots=True)
class Progress:
    """Counters of the open campaign. Losses are log ratios to its initial model's loss."""

    rounds: int = 0
    planned_rounds: int | None = None
    steps: int = 0  # rounds that updated the model
    loss: float | None = None
    smoothed_loss: float = 0.0  # weighted like the rounds in `Models.average`
    best_loss: float = 0.0
    best_round: int = 0


@dataclass(frozen=True)
class Models:
    """The open campaign's models."""

    current: Weights
    velocity: Weights  # the last round's step
    average: Weights  # moving average of `current`: the candidate for publication

    @classmethod
    def from_weights(cls, models: Weights) -> Models:
        return cls(models, np.zeros_like(models), models)

    @cached_property
    def issued(self) -> tuple[Weights, ...]:
        return tuple(round_to_float16(self.current))


@dataclass(frozen=True)
class FederationState:
    layout: Layout
    published: Published
    round: int = 0  # the last one closed, counted across campaigns
    campaign: int = 0
    members: Mapping[StationId, Member] = field(default_factory=dict)
    clustered_count: int = 0  # stations that took part in the clustering; 0 before it
    progress: Progress = Progress()
    models: Models | None = None
    fingerprints: bytes = b""  # of the latest updates, concatenated, oldest first

    @property
    def training(self) -> bool:
        return self.models is not None


def create_initial_state(weights: Weights, layout: Layout) -> FederationState:
    if weights.shape != (layout.size,):
        raise ValueError(f"expected {layout.size} weights, got shape {weights.shape}")
    return FederationState(layout, Published(0, round_to_float16(weights)[None]))

"""The data types that provider and station exchange in a round.

A model is one flat vector. Each layer is a matrix with one row per neuron: its weights, then any
bias. SSGD's normalization, its bound and the quantization of updates all apply per neuron.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from chargefed.runtime.identifiers import StationId

type Weights = NDArray[np.float32]

# The maximum noise per neuron of a non-private update, in units of `random_walk_norm`.
MAX_CHECKABLE_NOISE = 1.5


@dataclass(frozen=True)
class Layout:
    layers: tuple[tuple[int, int], ...]  # (neurons, parameters per neuron)

    @cached_property
    def size(self) -> int:
        return sum(neurons * width for neurons, width in self.layers)

    @cached_property
    def neuron_count(self) -> int:
        return sum(neurons for neurons, _ in self.layers)

    @cached_property
    def widths(self) -> NDArray[np.int64]:
        """The parameter count of each neuron."""
        return np.repeat([width for _, width in self.layers], [n for n, _ in self.layers])

    @cached_property
    def neuron_slices(self) -> tuple[slice, ...]:
        """Each layer's slice of an array with one entry per neuron."""
        offsets = np.cumsum([0, *(neurons for neurons, _ in self.layers)]).tolist()
        return tuple(slice(start, end) for start, end in pairwise(offsets))

    def split_layers(self, flat: NDArray) -> list[NDArray]:
        """Split the last axis of `flat` into one (..., neurons, width) view per layer."""
        views, offset = [], 0
        for neurons, width in self.layers:
            layer = flat[..., offset : offset + neurons * width]
            views.append(layer.reshape(*flat.shape[:-1], neurons, width))
            offset += neurons * width
        return views


class TrainingSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    steps: int = Field(default=5, ge=1, le=1000)
    batch_size: int = Field(default=64, ge=1, le=4096)  # n: examples per base gradient
    batches: int = Field(default=8, ge=1, le=256)  # m: unit gradients per step
    learning_rate: float = Field(default=0.008, gt=0, le=1)  # maximum norm of a neuron's step

    @property
    def neuron_bound(self) -> float:
        """The maximum norm of a neuron's change in a round."""
        return self.steps * self.learning_rate

    @property
    def draw_count(self) -> int:
        """The number of examples sampled in a round."""
        return self.steps * self.batches * self.batch_size

    @property
    def random_walk_norm(self) -> float:
        """The expected norm of a neuron's change in a round, for uncorrelated unit gradients."""
        return self.learning_rate * (self.steps / self.batches) ** 0.5


@dataclass(frozen=True)
class Task:
    campaign: int
    round: int
    weights: Weights  # exactly representable in float16, the wire format
    settings: TrainingSettings


@dataclass(frozen=True)
class Update:
    """A station's weight delta, quantized to one int8 per parameter and one scale per neuron."""

    station_id: StationId
    round: int
    codes: NDArray[np.int8]
    scales: NDArray[np.float32]
    example_count: int
    held_out_loss: float | None  # of the task's weights, on the station's held-out days
    private: bool = False  # the station added too much noise for the provider to evaluate it

    def dequantize(self, layout: Layout) -> Weights:
        return np.repeat(self.scales, layout.widths) * self.codes


@dataclass(frozen=True)
class SkippedRound:
    """The station has too few usable rows to train on."""

    round: int
    reason: str = "too little data to train on"  # sent to the provider, so it has no row count


type TrainingResult = Update | SkippedRound


def quantize_delta(delta: Weights, layout: Layout) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Return the `codes` and `scales` of an `Update` for `delta`."""
    maxima = np.concatenate([np.abs(layer).max(axis=1) for layer in layout.split_layers(delta)])
    scales = maxima / 127
    divisors = np.repeat(np.where(scales > 0, scales, 1), layout.widths)
    return np.rint(delta / divisors).astype(np.int8), scales.astype(np.float32)


def round_to_float16(weights: Weights) -> Weights:
    """Return `weights` as a station decodes them from the wire."""
    return weights.astype(np.float16).astype(np.float32)

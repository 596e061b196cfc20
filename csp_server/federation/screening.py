"""Validation of an update's shape and norm, and the summaries that later stages share."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.round_types import Layout, TrainingSettings, Update
from chargefed.runtime.identifiers import StationId
from csp_server.federation.trust import UpdateEvaluation

SAMPLED_COORDINATES = 2048
# Below this fraction of `draw_count`, clipping scales the signal to below the privacy noise.
SMALL_SAMPLE_FRACTION = 0.12
MAX_PRIVATE_FRACTION = 0.1


class _MalformedUpdateError(ValueError):
    """The message is the rejection reason, as a clause about the update."""


@dataclass(frozen=True)
class Uploads:
    """Well-formed updates sorted by station. Each array has one row per update."""

    updates: Sequence[Update]
    sizes: NDArray[np.float64]  # `example_count` as a fraction of `draw_count`, at most 1
    norms: NDArray[np.float32]  # of the whole update
    sample: NDArray[np.float32]  # its values at `coordinates`
    coordinates: NDArray[np.int64]
    seed: int

    @property
    def is_small_sample(self) -> NDArray[np.bool_]:
        return self.sizes < SMALL_SAMPLE_FRACTION

    def compute_weighted_median(self, values: NDArray[np.floating]) -> float:
        """Return the size-weighted median of `values`. A tie goes to the smaller magnitude."""
        order = np.argsort(values)
        # Cap the sizes, or one large reported size among small ones would determine the median.
        cumulative_sizes = np.cumsum(np.minimum(self.sizes, 2 * np.median(self.sizes))[order])
        middle = np.searchsorted(
            cumulative_sizes, cumulative_sizes[-1] * np.array([0.5 - 1e-9, 0.5 + 1e-9])
        )
        return float(min(values[order[middle]], key=abs))

    def select_rows(self, rows: list[int]) -> Uploads:
        if len(rows) == len(self.updates):
            return self
        updates = [self.updates[row] for row in rows]
        arrays = self.sizes[rows], self.norms[rows], self.sample[rows]
        return Uploads(updates, *arrays, self.coordinates, self.seed)


def screen_updates(
    updates: Sequence[Update], layout: Layout, settings: TrainingSettings
) -> tuple[Uploads, dict[StationId, UpdateEvaluation]]:
    """Return the updates within SSGD's constraints, and a rejection for each other update."""
    rejections, well_formed = {}, []
    for update in updates:
        try:
            _validate_shape(update, layout)
        except _MalformedUpdateError as error:
            rejections[update.station_id] = UpdateEvaluation(1.0, str(error))
        else:
            well_formed.append(update)

    seed = _derive_seed(well_formed)
    coordinates = np.arange(layout.size)
    if layout.size > SAMPLED_COORDINATES:
        drawn = np.random.default_rng(seed).integers(layout.size, size=SAMPLED_COORDINATES)
        coordinates = np.sort(drawn)

    scales = np.empty((len(well_formed), layout.neuron_count), np.float32)
    squares = np.empty_like(scales)
    sample = np.empty((len(well_formed), len(coordinates)), np.float32)
    for row, update in enumerate(well_formed):
        codes = update.codes.astype(np.float32)
        scales[row] = update.scales
        sample[row] = codes[coordinates]
        squares[row] = np.concatenate(
            [np.vecdot(block, block) for block in layout.split_layers(codes)]
        )

    with np.errstate(over="ignore", invalid="ignore"):
        neuron_norms = np.sqrt(squares) * scales
        sample *= scales[:, np.searchsorted(np.cumsum(layout.widths), coordinates, "right")]
        norms = np.sqrt(np.vecdot(neuron_norms, neuron_norms))
        max_bound_ratio = neuron_norms.max(axis=1) / settings.neuron_bound
        is_valid_scale = (scales >= 0) & (scales < np.inf)

    for row, update in enumerate(well_formed):
        if not is_valid_scale[row].all():
            rejections[update.station_id] = UpdateEvaluation(
                1.0, "it has a NaN, infinite or negative scale"
            )
        elif max_bound_ratio[row] > 1.02:  # int8 quantization adds under 2% to a norm
            reason = (
                f"it moves a neuron {max_bound_ratio[row]:.3g} times as far as SSGD can in a round"
            )
            rejections[update.station_id] = UpdateEvaluation(1.0, reason)
        elif norms[row] == 0:
            rejections[update.station_id] = UpdateEvaluation(1.0, "it changes nothing")
    valid_rows = [
        row for row, update in enumerate(well_formed) if update.station_id not in rejections
    ]
    sizes = np.array([_compute_sample_fraction(update, settings) for update in well_formed])
    uploads = Uploads(well_formed, sizes, norms, sample, coordinates, seed)
    return uploads.select_rows(valid_rows), rejections


def _validate_shape(update: Update, layout: Layout) -> None:
    if update.codes.shape != (layout.size,) or update.codes.dtype != np.int8:
        raise _MalformedUpdateError(
            f"it has {update.codes.size} values where the model has {layout.size} of one byte"
        )
    if update.scales.shape != (layout.neuron_count,):
        raise _MalformedUpdateError(
            f"it has {update.scales.size} scales where the model has {layout.neuron_count} neurons"
        )
    if update.example_count < 1:
        raise _MalformedUpdateError(f"it reports no examples (count {update.example_count})")


def _compute_sample_fraction(update: Update, settings: TrainingSettings) -> float:
    """Return the self-reported `example_count` as a fraction of `draw_count`, at most 1."""
    size = min(update.example_count, settings.draw_count) / settings.draw_count
    return min(size, MAX_PRIVATE_FRACTION) if update.private else size


def _derive_seed(updates: Sequence[Update]) -> int:
    """Hash all updates into a seed that is reproducible but that no single station can predict."""
    digest = hashlib.sha256()
    for update in updates:
        digest.update(update.scales[:64].tobytes())
    return int.from_bytes(digest.digest()[:16])

"""Training examples: one row per hour of a past day, built from the data known at issue time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.day_grid import DayGrid
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.history_window import compute_issue_cells
from chargefed.forecasting.network import BASELINE_COLUMNS, DEMAND_COLUMN, INPUT_COUNT
from chargefed.forecasting.profiles import FeatureBatch, build_features

TRAINING_DAYS = 730

_MAX_SCALED_DEMAND = 12.0  # in units of the row's scale; limits the influence of an outlier
_IDLE_KW = 0.3  # days with a scale below this get a low loss weight
_DAY_BATCH_SIZE = 32  # keeps the history windows in the CPU cache
_STALE_FRACTION = 0.25  # of degraded examples; the others have a truncated history
_MAX_TRUNCATED_DAYS = 42


@dataclass(frozen=True)
class Examples:
    inputs: NDArray[np.float32]  # (rows, INPUT_COUNT), in [-4, 4]
    targets: NDArray[np.float32]  # (rows, target columns); see `network`
    days: NDArray[np.int64]  # each row's local target day, in days since 1970-01-01

    def __len__(self) -> int:
        return len(self.days)

    def take(self, rows: NDArray | slice) -> Examples:
        return Examples(self.inputs[rows], self.targets[rows], self.days[rows])

    def scale_demand(self, factor: float) -> Examples:
        """Copy the rows with their labels multiplied by `factor`, to simulate label poisoning."""
        targets = self.targets.copy()
        targets[:, DEMAND_COLUMN] *= factor
        return replace(self, targets=targets)

    @classmethod
    def concatenate(cls, parts: Sequence[Examples]) -> Examples:
        if len(parts) == 1:
            return parts[0]
        empty_inputs = np.empty((0, INPUT_COUNT), np.float32)
        empty_targets = np.empty((0, BASELINE_COLUMNS.stop), np.float32)
        return cls(
            np.concatenate([empty_inputs, *(part.inputs for part in parts)]),
            np.concatenate([empty_targets, *(part.targets for part in parts)]),
            np.concatenate([np.empty(0, np.int64), *(part.days for part in parts)]),
        )


def build_examples(series: DemandSeries, *, max_days: int = TRAINING_DAYS) -> Examples:
    """Build rows for the latest `max_days` forecastable days, oldest first."""
    grid = DayGrid.from_series(series)
    return build_examples_for_days(grid, find_forecastable_days(grid)[-max_days:])


def build_examples_for_days(grid: DayGrid, days: NDArray[np.int64]) -> Examples:
    since = np.full_like(days, grid.first_day * grid.slots_per_day)
    return _build_examples(grid, days, since, compute_issue_cells(days, grid.slots_per_day))


def build_degraded_examples(grid: DayGrid, days: NDArray[np.int64], seed: int) -> Examples:
    """Build rows for `days` from a randomly truncated or stale history."""
    generator, slots_per_day = np.random.default_rng(seed), grid.slots_per_day
    is_stale = generator.random(len(days)) < _STALE_FRACTION
    lag_days = np.where(is_stale, np.exp(generator.uniform(-1, 3, len(days))), 0)
    history_days = np.where(is_stale, 365, _MAX_TRUNCATED_DAYS * generator.random(len(days)) ** 1.3)
    until = compute_issue_cells(days, slots_per_day) - (lag_days * slots_per_day).astype(np.int64)
    since = until - (history_days * slots_per_day).astype(np.int64)
    return _build_examples(grid, days, since, until)


def find_forecastable_days(grid: DayGrid) -> NDArray[np.int64]:
    """Return the days with data that are at least two days after the first day with data."""
    days = grid.days[~np.isnan(grid.kwh).all(axis=1)]
    return days[days >= days[:1] + 2] if len(days) else days


def label_features(
    features: FeatureBatch, kwh: NDArray[np.float32], days: NDArray[np.int64], slots_per_hour: int
) -> Examples:
    """Return a row for each known value of `kwh`, which has the shape (days, slots)."""
    scale_kwh = features.scale_kwh
    demand = (kwh / scale_kwh).clip(0, _MAX_SCALED_DEMAND)
    # Weighting by scale makes the loss proportional to kWh within each site and day.
    loss_weights = scale_kwh / (scale_kwh.mean(1, keepdims=True) + _IDLE_KW / slots_per_hour)
    targets = np.dstack([demand, loss_weights, features.baseline_profiles])
    is_observed = ~np.isnan(demand)
    row_days = days[is_observed.nonzero()[0]]
    return Examples(features.inputs[is_observed], targets[is_observed], row_days)


def _build_examples(
    grid: DayGrid, days: NDArray[np.int64], since: NDArray[np.int64], until: NDArray[np.int64]
) -> Examples:
    parts = []
    slots_per_hour, hours = grid.slots_per_day // 24, np.arange(24)
    for start in range(0, len(days), _DAY_BATCH_SIZE):
        batch = slice(start, start + _DAY_BATCH_SIZE)
        # An hour's intervals are highly correlated, so sample one per hour, rotating by day.
        slots = slots_per_hour * hours + (days[batch, None] + hours) % slots_per_hour
        features = build_features(grid, days[batch], since[batch], until[batch], slots)
        kwh = np.take_along_axis(grid.get_rows(days[batch]), slots, axis=1)
        parts.append(label_features(features, kwh, days[batch], slots_per_hour))
    return Examples.concatenate(parts)

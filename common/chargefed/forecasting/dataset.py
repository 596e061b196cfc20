"""Selecting a station's training and held-out rows from its demand series."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.anomalies import screen_series
from chargefed.demand.day_grid import DayGrid
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.features import (
    TRAINING_DAYS,
    Examples,
    build_degraded_examples,
    build_examples_for_days,
    find_forecastable_days,
)

HELD_OUT_SPAN_DAYS = 80

_RECENT_DAYS = 180  # all of these are used
_SAMPLED_OLDER_DAYS = 140
_HELD_OUT_STRIDE_DAYS = 8  # coprime with 7, so that every weekday is held out in turn
_DEGRADED_DAYS = slice(28, None, 5)  # every fifth training day after the first 28


@dataclass(frozen=True)
class TrainingDataset:
    history: Examples  # held-out and training rows; used for adaptation
    examples: Examples  # training and degraded rows; used in rounds

    @property
    def held_out(self) -> Examples:
        return self.history.take(get_held_out_mask(self.history.days))


def build_dataset(series: DemandSeries) -> TrainingDataset:
    grid = DayGrid.from_series(screen_series(series).series)
    days = find_forecastable_days(grid)[-TRAINING_DAYS:]
    # A random sample, because a fixed stride of 7 would select a single weekday.
    older_days = np.random.default_rng(0).permutation(days[:-_RECENT_DAYS])[:_SAMPLED_OLDER_DAYS]
    selected_days = np.concatenate([np.sort(older_days), days[-_RECENT_DAYS:]])
    rows = build_examples_for_days(grid, selected_days)
    is_held_out = get_held_out_mask(rows.days)
    held_out, training = rows.take(is_held_out), rows.take(~is_held_out)
    # Degraded rows train the shared model for sites with a short or stale history.
    degraded = build_degraded_examples(grid, np.unique(training.days)[_DEGRADED_DAYS], seed=0)
    # Both fields are views of one array, which halves the memory of a backtest with many sites.
    all_rows = Examples.concatenate([held_out, training, degraded])
    return TrainingDataset(
        history=all_rows.take(slice(len(rows))), examples=all_rows.take(slice(len(held_out), None))
    )


def get_held_out_mask(days: NDArray[np.int64]) -> NDArray[np.bool_]:
    is_recent = days > days.max(initial=0) - HELD_OUT_SPAN_DAYS
    return is_recent & (days % _HELD_OUT_STRIDE_DAYS == 0)

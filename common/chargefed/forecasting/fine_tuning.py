"""Fine-tuning a model on one site's history. The result is never uploaded.

Demand is mostly noise, so only a fraction of the weight delta is applied. A first run excludes the
latest days, and their loss overrides the default fraction only if the difference is significant.
The fraction is then applied to the delta of a second run on all days.
"""

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.feature_layout import TIME_OF_WEEK_COLUMNS
from chargefed.forecasting.features import Examples
from chargefed.forecasting.fitting import fit_weights
from chargefed.forecasting.network import LAYOUT, WEATHER_WEIGHTS, compute_example_losses, forward
from chargefed.forecasting.round_types import Weights
from chargefed.forecasting.selection import compute_upper_bounds

MIN_FINE_TUNING_DAYS = 28

_MAX_VALIDATION_DAYS = 35
_HALF_LIFE_DAYS = 150
_STEP_FRACTIONS = np.array([0.25, 0, 0.5, 0.75], np.float32)  # The first is the default.
_STANDARD_ERRORS = 1.5
_STEP_COUNT = 60
# Sites differ mostly in their weekly pattern. At the higher rate, the other weights overfit.
_TIME_OF_WEEK_LEARNING_RATE, _DEFAULT_LEARNING_RATE = 6e-3, 2e-4
_WEATHER_LEARNING_RATE = 5e-4


def fine_tune_weights(weights: Weights, history: Examples) -> tuple[Weights, float]:
    """Return the new weights, and the fraction of the delta that they include."""
    days = np.unique(history.days)
    if len(days) < MIN_FINE_TUNING_DAYS:
        return weights, 0.0
    # Rows are sampled by index, so sort them to make the result independent of the days' order.
    history = history.take(np.argsort(history.days, kind="stable"))
    sample_weights = 0.5 ** ((days[-1] - history.days) / _HALF_LIFE_DAYS)
    is_validation = history.days >= days[-min(_MAX_VALIDATION_DAYS, len(days) // 2)]
    trial_delta = _compute_delta(weights, history, sample_weights * ~is_validation)
    if not (fraction := _select_fraction(weights, trial_delta, history.take(is_validation))):
        return weights, 0.0
    return weights + fraction * _compute_delta(weights, history, sample_weights), fraction


def _select_fraction(weights: Weights, delta: Weights, validation: Examples) -> float:
    outputs = forward(weights + _STEP_FRACTIONS[:, None] * delta, validation.inputs)
    losses = compute_example_losses(outputs, validation.targets).astype(np.float64)
    _, first_rows = np.unique(validation.days, return_index=True)
    differences = np.add.reduceat(losses - losses[0], first_rows, axis=1)
    bounds = compute_upper_bounds(differences, np.ones(len(first_rows)), _STANDARD_ERRORS)
    return float(_STEP_FRACTIONS[bounds.argmin()])


def _compute_delta(
    weights: Weights, history: Examples, sample_weights: NDArray[np.float64]
) -> Weights:
    learning_rates = np.full(LAYOUT.size, _DEFAULT_LEARNING_RATE, np.float32)
    first_layer = LAYOUT.split_layers(learning_rates)[0]
    first_layer[:, TIME_OF_WEEK_COLUMNS] = first_layer[:, -1] = _TIME_OF_WEEK_LEARNING_RATE
    learning_rates[WEATHER_WEIGHTS] = _WEATHER_LEARNING_RATE
    fitted = fit_weights(
        weights,
        history,
        steps=_STEP_COUNT,
        learning_rate=learning_rates,
        sample_weights=sample_weights,
    )
    return fitted - weights

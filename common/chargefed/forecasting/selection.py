"""Choosing, on a site's own days, how much of a published model to use.

A model that suits the fleet can be worse at one site, and a provider can craft one that copies past
demand into the forecasts. Either is less accurate than the first model, which ships with the
package. A blend of their perceptrons is therefore used only if all of these hold:

1. Its recent quantile loss is lower than the first model's, by half a standard error.
2. The recent squared error of its mean, which the bid sums, is within `TOLERANCE` of the first's.
3. So is its quantile loss on the held-out days, which no round has trained on.

The weather neuron reads no demand, and a new site's few days may have no weather to test it on. It
is used unless it fails the third test, or the recent days find it worse by a standard error.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.dataset import HELD_OUT_SPAN_DAYS, get_held_out_mask
from chargefed.forecasting.features import Examples
from chargefed.forecasting.network import WEATHER_WEIGHTS, compute_loss_terms, forward
from chargefed.forecasting.round_types import Weights

TOLERANCE = 0.002

_SHARES = (0.0, 0.5, 1.0)
_HALF_LIFE_DAYS = 14
_PERCEPTRON_STANDARD_ERRORS, _WEATHER_STANDARD_ERRORS = 0.5, 1
_MIN_DAYS = 2
_MIN_HELD_OUT_DAYS = 5  # fewer would reject good models at random


class Selection(NamedTuple):
    """The default is the first model."""

    federation_share: float = 0.0  # of the way from the first perceptron to the published one
    uses_weather_neuron: bool = False


class ModelSelector:
    """Accumulates each possible selection's losses by day."""

    def __init__(self, published: Weights, first_model: Weights) -> None:
        self._published, self._first_model = published, first_model
        self._blends = np.stack([self.build_weights(Selection(share, True)) for share in _SHARES])
        # The axes are (quantile loss, squared error), `uses_weather_neuron` and `_SHARES`.
        self._losses_by_day: dict[int, NDArray[np.float64]] = {}

    def build_weights(self, selection: Selection) -> Weights:
        share = selection.federation_share
        weights = (1 - share) * self._first_model + share * self._published
        weights[WEATHER_WEIGHTS] = self._published[WEATHER_WEIGHTS] * selection.uses_weather_neuron
        return weights

    def add_examples(self, examples: Examples) -> None:
        """Score the days of `examples`, replacing any earlier score of the same day."""
        examples = examples.take(examples.days > examples.days.max(initial=0) - HELD_OUT_SPAN_DAYS)
        outputs = np.stack([forward(self._blends, examples.inputs)] * 2)
        outputs[0, ..., -1] = 0
        losses = np.array(compute_loss_terms(outputs, examples.targets), np.float64)
        for day in np.unique(examples.days).tolist():
            self._losses_by_day[day] = losses[..., examples.days == day].sum(axis=-1)

    def select(self) -> Selection:
        if len(self._losses_by_day) < _MIN_DAYS:
            return Selection()
        days = np.array(list(self._losses_by_day))
        quantile_losses, squared_errors = np.stack(list(self._losses_by_day.values()), axis=-1)
        differences = quantile_losses - quantile_losses[0, 0]
        day_weights = 0.5 ** ((days.max() - days) / _HALF_LIFE_DAYS)
        is_held_out = get_held_out_mask(days)
        is_held_out &= is_held_out.sum() >= _MIN_HELD_OUT_DAYS
        passes_held_out = _is_within_tolerance(quantile_losses @ is_held_out)

        weather_bound = compute_upper_bounds(
            -differences[1, 0], day_weights, _WEATHER_STANDARD_ERRORS
        )
        uses_weather = bool(passes_held_out[1, 0] and weather_bound > 0)
        is_acceptable = passes_held_out & _is_within_tolerance(squared_errors @ day_weights)
        bounds = compute_upper_bounds(differences, day_weights, _PERCEPTRON_STANDARD_ERRORS)
        bounds = np.where(is_acceptable, bounds, np.inf)[int(uses_weather)]
        bounds[0] = 0  # The first perceptron is the fallback, with or without the weather.
        return Selection(_SHARES[bounds.argmin()], uses_weather)


def select_weights(published: Weights, first_model: Weights, examples: Examples) -> Weights:
    selector = ModelSelector(published, first_model)
    selector.add_examples(examples)
    return selector.build_weights(selector.select())


def compute_upper_bounds(
    differences: NDArray[np.float64], day_weights: NDArray[np.float64], standard_errors: float
) -> NDArray[np.float64]:
    """Return the weighted mean of `differences` over its last axis, plus `standard_errors`."""
    day_weights = day_weights / day_weights.sum()
    means = differences @ day_weights
    variances = (differences - means[..., None]) ** 2 @ day_weights**2
    return means + standard_errors * np.sqrt(variances)


def _is_within_tolerance(losses: NDArray[np.float64]) -> NDArray[np.bool_]:
    return losses <= (1 + TOLERANCE) * losses[0, 0]

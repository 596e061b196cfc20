"""The forecasting network and its loss. `network_gradients` differentiates them.

A perceptron blends and corrects a site's baseline profiles, and one linear neuron scales the result
by the weather. The weather is kept out of the perceptron because the provider supplies it: it can
only apply a bounded factor, and cannot select behaviour that a station's own days never showed.

Weights may have leading axes, to evaluate several models on the same rows.

A row of inputs holds the perceptron's features, then the weather's. A row of targets holds the
demand, the row's loss weight and four baseline profiles. A profile is nine deciles and a mean, in
the same scaled unit as the demand. A row of outputs holds a correction to each of those ten values,
a correction to each profile's blend weight, and the weather neuron's output.
"""

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.day_forecast import QUANTILE_LEVELS
from chargefed.forecasting.feature_layout import FEATURE_WIDTHS, WEATHER_FEATURES
from chargefed.forecasting.round_types import Layout, Weights

type Floats = NDArray[np.float32]

PROFILE_SIZE = len(QUANTILE_LEVELS) + 1
_DEFAULT_BLEND = np.array([0.3, 0.2, 0.2, 0.3], np.float32)

PERCEPTRON_INPUT_COUNT = sum(FEATURE_WIDTHS.values())
INPUT_COUNT = PERCEPTRON_INPUT_COUNT + len(WEATHER_FEATURES)
PERCEPTRON_OUTPUT_COUNT = PROFILE_SIZE + len(_DEFAULT_BLEND)
OUTPUT_COUNT = PERCEPTRON_OUTPUT_COUNT + 1

PERCEPTRON_LAYOUT = Layout(
    ((72, PERCEPTRON_INPUT_COUNT + 1), (48, 72 + 1), (PERCEPTRON_OUTPUT_COUNT, 48 + 1))
)
# The weather neuron has no bias, so it has no effect where the weather is unknown.
LAYOUT = Layout((*PERCEPTRON_LAYOUT.layers, (1, len(WEATHER_FEATURES))))
OUTPUT_LAYER, WEATHER_LAYER = 2, 3
WEATHER_WEIGHTS = slice(PERCEPTRON_LAYOUT.size, LAYOUT.size)

# The columns of a row of targets.
DEMAND_COLUMN, WEIGHT_COLUMN = 0, 1
BASELINE_COLUMNS = slice(2, 2 + len(_DEFAULT_BLEND) * PROFILE_SIZE)

PINBALL_TILTS = 2 * QUANTILE_LEVELS.astype(np.float32) - 1
NEGATIVE_SLOPE = 0.05  # keeps the gradient of a negative decile non-zero
MEAN_LOSS_WEIGHT = 0.02
# SSGD moves every neuron equally far, but this one starts from zero and needs a longer step.
WEATHER_GAIN = 8.0
MAX_WEATHER_EFFECT = 0.5  # the weather factor is within 1 ± this


def compute_sigmoid(values: Floats) -> Floats:
    result = np.negative(values)
    with np.errstate(over="ignore"):  # An infinite divisor gives the correct limit, 0.
        np.exp(result, out=result)
    result += 1
    return np.reciprocal(result, out=result)


def forward(weights: Weights, inputs: Floats) -> Floats:
    """Return outputs of shape (..., rows, OUTPUT_COUNT) for `weights` of (..., LAYOUT.size)."""
    values = inputs[..., :PERCEPTRON_INPUT_COUNT]
    for depth, layer in enumerate(PERCEPTRON_LAYOUT.split_layers(weights)):
        if depth:  # SiLU. A ReLU that is active for a single example would reveal that example.
            values *= compute_sigmoid(values)
        values = values @ layer[..., :-1].mT
        values += layer[..., None, :, -1]
    return append_weather_output(values, weights, inputs)


def append_weather_output(perceptron_outputs: Floats, weights: Weights, inputs: Floats) -> Floats:
    weather_output = inputs[..., PERCEPTRON_INPUT_COUNT:] @ weights[..., WEATHER_WEIGHTS, None]
    return np.concatenate([perceptron_outputs, weather_output], axis=-1)


def split_profiles(baseline_profiles: Floats) -> Floats:
    """Reshape the last axis of `baseline_profiles` to (profiles, PROFILE_SIZE)."""
    return baseline_profiles.reshape(
        *baseline_profiles.shape[:-1], len(_DEFAULT_BLEND), PROFILE_SIZE
    )


def blend_profiles(outputs: Floats, baseline_profiles: Floats) -> Floats:
    """Return the predictions before the weather factor."""
    blend = outputs[..., PROFILE_SIZE:-1] + _DEFAULT_BLEND
    blended = (blend[..., None, :] @ split_profiles(baseline_profiles))[..., 0, :]
    return outputs[..., :PROFILE_SIZE] + blended


def compute_weather_factors(outputs: Floats) -> Floats:
    return 1 + MAX_WEATHER_EFFECT * np.tanh(WEATHER_GAIN / MAX_WEATHER_EFFECT * outputs[..., -1:])


def compute_predictions(outputs: Floats, baseline_profiles: Floats) -> Floats:
    """Return nine deciles and the mean per row. They may be negative or unsorted."""
    return blend_profiles(outputs, baseline_profiles) * compute_weather_factors(outputs)


def compute_loss_terms(outputs: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Return per row, weighted, twice the mean pinball loss and the mean's squared error."""
    demand, loss_weights = targets[..., DEMAND_COLUMN], targets[..., WEIGHT_COLUMN]
    predictions = compute_predictions(outputs, targets[..., BASELINE_COLUMNS])
    deciles, mean = predictions[..., :-1], predictions[..., -1]
    errors = demand[..., None] - np.maximum(deciles, NEGATIVE_SLOPE * deciles)
    pinball = (abs(errors) + PINBALL_TILTS * errors).mean(-1)
    return loss_weights * pinball, loss_weights * (demand - mean) ** 2


def compute_example_losses(outputs: Floats, targets: Floats) -> Floats:
    pinball, squared_error = compute_loss_terms(outputs, targets)
    return pinball + MEAN_LOSS_WEIGHT * squared_error


def compute_mean_loss(weights: Weights, inputs: Floats, targets: Floats) -> Floats:
    """Return the mean loss over the rows, for each model in `weights`."""
    return compute_example_losses(forward(weights, inputs), targets).mean(-1)


def initialize_weights(seed: int) -> Weights:
    """Return random weights whose predictions are close to the default blend of the profiles."""
    generator = np.random.default_rng(seed)
    weights = np.zeros(LAYOUT.size, np.float32)
    for layer, gain in zip(PERCEPTRON_LAYOUT.split_layers(weights), (1.0, 1.0, 0.05), strict=True):
        layer[:, :-1] = generator.normal(0, gain / np.sqrt(layer.shape[1]), layer[:, :-1].shape)
    return weights


def append_weather_columns(array: Floats) -> Floats:
    """Migrate weights or inputs stored without the weather neuron. Forecasts do not change."""
    zeros = np.zeros((*array.shape[:-1], len(WEATHER_FEATURES)), array.dtype)
    return np.concatenate([array, zeros], axis=-1)

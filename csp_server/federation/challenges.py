"""Challenges: tasks whose model has a known error, which training on any site's data corrects.

Near the optimum, a negated update looks like the update of another site. A challenge tells them
apart without reference data and without a comparison with the fleet.
"""

import zlib
from dataclasses import replace

import numpy as np

from chargefed.forecasting.network import LAYOUT, OUTPUT_LAYER, PROFILE_SIZE, WEATHER_WEIGHTS
from chargefed.forecasting.round_types import TrainingSettings, Update, Weights
from chargefed.runtime.identifiers import StationId
from csp_server.federation.state import Challenge
from csp_server.federation.trust import PASSED_EVALUATION, UpdateEvaluation, apply_ramp

_INDICES = np.arange(LAYOUT.size)
_OUTPUT_BIASES = LAYOUT.split_layers(_INDICES)[OUTPUT_LAYER][:PROFILE_SIZE, -1]
# Raises every forecast value by the site's scale, which is several times its mean demand.
LEVEL_CHALLENGE = Challenge(tuple(_OUTPUT_BIASES.tolist()), (1.0,) * PROFILE_SIZE)
_WEATHER_CHALLENGE_NORM = 0.3  # about ten times a learnt response

# Each station is challenged once per period, in one of the rounds that follow the first.
_FIRST_ROUND, _PHASE_COUNT, _PERIOD_ROUNDS = 5, 12, 20

# A correction is the update's component against the offsets. The level's is in standard deviations
# of the default privacy noise: about 90 at an established site, and 20 with a week of data.
_LEVEL_RAMP = (6.0, 3.0)
_SMALL_SAMPLE_LEVEL_RAMP = (-5.0, -8.0)
# A site with almost no demand corrects the level by under 30, and has no weather response to test.
_MIN_CORRECTION_FOR_WEATHER = 55.0
_WEATHER_RAMP = (-0.4, -0.55)  # of `neuron_bound`; honest sites give -0.2 (sparse) to 0.9


def schedule_challenge(station_id: StationId, campaign_round: int) -> Challenge | None:
    """Return the challenge that is due in round `campaign_round` of a campaign, counted from 1."""
    first_round = _FIRST_ROUND + zlib.crc32(station_id.encode()) % _PHASE_COUNT
    return LEVEL_CHALLENGE if campaign_round % _PERIOD_ROUNDS == first_round else None


def evaluate_response(
    update: Update, challenge: Challenge, settings: TrainingSettings, *, is_small_sample: bool
) -> UpdateEvaluation:
    """Evaluate the `update` that answers `challenge`. Unless it passes, the challenge repeats."""
    if update.private:  # Its noise hides the answer. Later updates get the ordinary checks.
        return PASSED_EVALUATION
    delta, offsets = update.dequantize(LAYOUT), np.array(challenge.offsets)
    correction = -float(delta[list(challenge.indices)] @ offsets / np.linalg.norm(offsets))
    if challenge != LEVEL_CHALLENGE:
        if error := float(apply_ramp(correction / settings.neuron_bound, _WEATHER_RAMP)):
            reason = "it enlarges an error in the weather response that was set as a challenge"
            return UpdateEvaluation(error, reason, next_challenge=challenge)
        return PASSED_EVALUATION

    correction /= settings.random_walk_norm / LAYOUT.layers[OUTPUT_LAYER][1] ** 0.5
    reason = "it does not correct an error in the forecasts that was set as a challenge"
    ramp = _SMALL_SAMPLE_LEVEL_RAMP if is_small_sample else _LEVEL_RAMP
    if error := float(apply_ramp(correction, ramp)):
        return UpdateEvaluation(error, reason, next_challenge=challenge)
    if correction < _LEVEL_RAMP[1]:
        return UpdateEvaluation(0, reason, verified=False, next_challenge=challenge)
    if correction > _MIN_CORRECTION_FOR_WEATHER and delta[WEATHER_WEIGHTS].any():
        weather_challenge = _build_weather_challenge(delta[WEATHER_WEIGHTS])
        return replace(PASSED_EVALUATION, next_challenge=weather_challenge)
    return PASSED_EVALUATION


def _build_weather_challenge(weather_delta: Weights) -> Challenge:
    """Overshoot along `weather_delta`, so that a station that repeats it enlarges the error.

    The uniform component covers all inputs, of which some are zero for months.
    """
    direction = weather_delta.astype(float)
    uniform = np.copysign(len(direction) ** -0.5, direction.sum())
    direction = direction / np.linalg.norm(direction) + uniform
    offsets = _WEATHER_CHALLENGE_NORM * direction / np.linalg.norm(direction)
    return Challenge(tuple(_INDICES[WEATHER_WEIGHTS].tolist()), tuple(offsets.tolist()))

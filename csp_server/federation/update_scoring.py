"""Map update statistics to each update's excess error.

Only statistics outside the range of honest SSGD on any site's data give an excess error. An outlier
within that range keeps its trust, and is clipped or down-weighted instead. Fleet medians can only
widen a threshold, so a malicious majority cannot lower an honest station's trust.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from csp_server.federation.challenges import evaluate_response, schedule_challenge
from csp_server.federation.evaluator import EvaluationInput
from csp_server.federation.replays import compute_fingerprints, evaluate_replays
from csp_server.federation.screening import Uploads
from csp_server.federation.trust import PASSED_EVALUATION, UpdateEvaluation, apply_ramp
from csp_server.federation.update_statistics import (
    Column,
    UpdateStatistics,
    compute_update_statistics,
)

if TYPE_CHECKING:
    from csp_server.federation.reference import Reference

# A ramp is (value at which the excess error leaves 0, value at which it reaches 1).
NOISE_RAMP = (2.5, 3.1)
SNR_RAMP = (1.45, 1.2)
RESIDUAL_SNR_RAMP = (1.5, 1.2)
# Forecasts lag growth, so true labels at a fast-growing site also raise the level: by up to about
# 0.33 for 30-fold growth in five months. Labels multiplied by 3 typically give 0.5.
POSITIVE_SHIFT_RAMP = (0.35, 0.39)
SHORT_HISTORY_POSITIVE_SHIFT_RAMP = (0.364, 0.476)
# A 30-fold decline in five months gives about 0.25, and labels multiplied by 0.7 up to 0.4.
NEGATIVE_SHIFT_RAMP = (0.30, 0.36)
SHORT_HISTORY_NEGATIVE_SHIFT_RAMP = (0.56, 0.73)
EFFECT_RAMP = (0.8, 1.0)
PEER_CORRELATION_RAMP = (0.5, 0.65)

MIN_VERIFIED_SNR = 1.15  # three standard deviations above pure noise
MEDIAN_SHIFT_DEADBAND = 0.08  # the most that a minority can move the median level shift
MIN_NOISE_FLOOR = 0.6  # below this, privacy noise is reduced and correlations are uninformative
MIN_INDEPENDENT_NOISE = 0.9  # an honest update's uncorrelated noise is about 1 or more
WEIGHT_SHARING_CORRELATION = 0.35  # updates correlated above this share one station's weight
MAX_EFFECT_RATIO = 2.0  # updates are clipped to this multiple of the median effect
SHORT_HISTORY_EXAMPLES = 2500  # about three months, too few to average out level changes
SHORT_HISTORY_TOLERANCE = 1.4  # widens EFFECT_RAMP
MIN_OUTLIER_SHIFT = 0.08  # from the median level shift; the weight is lowest at twice this
MIN_OUTLIER_FACTOR = 0.05


class ReferenceEvaluator:
    def __init__(self, reference: Reference) -> None:
        self._examples = reference.examples

    def evaluate_updates(self, inputs: EvaluationInput) -> Sequence[UpdateEvaluation]:
        uploads = inputs.uploads
        fingerprints = compute_fingerprints(uploads.updates)
        replays = evaluate_replays(uploads.updates, fingerprints, inputs.fingerprints)
        evaluations, ordinary_rows = {}, []
        for row, (update, is_small_sample) in enumerate(
            zip(uploads.updates, uploads.is_small_sample.tolist(), strict=True)
        ):
            challenge = inputs.challenges.get(update.station_id)
            if row in replays:
                evaluations[row] = replace(replays[row], next_challenge=challenge)
            elif challenge:
                evaluations[row] = evaluate_response(
                    update, challenge, inputs.settings, is_small_sample=is_small_sample
                )
            else:
                ordinary_rows.append(row)
        if ordinary_rows:
            ordinary = inputs.select_rows(ordinary_rows)
            scores = score_updates(compute_update_statistics(ordinary, self._examples), ordinary)
            evaluations.update(zip(ordinary_rows, scores, strict=True))
        return [
            replace(evaluations[row], fingerprint=fingerprint.tobytes())
            for row, fingerprint in enumerate(fingerprints)
        ]


def score_updates(statistics: UpdateStatistics, inputs: EvaluationInput) -> list[UpdateEvaluation]:
    checks = _score_authenticity(statistics, inputs) | _score_forecast_impact(statistics, inputs)
    reasons, errors = list(checks), np.array(list(checks.values()))

    is_correlated = statistics.peer_correlations > WEIGHT_SHARING_CORRELATION
    correlated_fraction = is_correlated.mean(axis=1) * (statistics.noise > MIN_NOISE_FLOOR)
    weight_factors = 1 / (1 + correlated_fraction * len(correlated_fraction))
    max_effect = MAX_EFFECT_RATIO * inputs.uploads.compute_weighted_median(statistics.effect)
    clip_factors = np.minimum(1, max_effect / (statistics.effect + 1e-20))
    outlier_factors = _compute_outlier_factors(statistics.level_shift, inputs.uploads)
    # In a fleet of one or two, the last step is largely the station's own.
    snr = statistics.residual_snr if len(weight_factors) > 2 else statistics.snr
    evaluations = []
    for row, worst in enumerate(errors.argmax(axis=0)):
        evaluation = PASSED_EVALUATION
        if error := float(errors[worst, row]):
            evaluation = UpdateEvaluation(error, reasons[worst].format(noise=statistics.noise[row]))
        elif snr[row] < MIN_VERIFIED_SNR:
            evaluation = UpdateEvaluation(0, "no training shows through its noise", verified=False)
        update = inputs.uploads.updates[row]
        challenge = schedule_challenge(update.station_id, inputs.campaign_round + 1)
        evaluations.append(
            replace(
                evaluation,
                weight_factor=weight_factors[row],
                outlier_factor=outlier_factors[row],
                clip_factor=clip_factors[row],
                next_challenge=None if update.private else challenge,
            )
        )
    return evaluations


def _compute_outlier_factors(level_shifts: Column, uploads: Uploads) -> Column:
    """Down-weight unusual shifts. Slightly false labels would otherwise bias every forecast."""
    deviations = np.abs(level_shifts - uploads.compute_weighted_median(level_shifts))
    limit = max(MIN_OUTLIER_SHIFT, 1.5 * uploads.compute_weighted_median(deviations))
    return (2 - deviations / limit).clip(MIN_OUTLIER_FACTOR, 1)


def _score_authenticity(statistics: UpdateStatistics, inputs: EvaluationInput) -> dict[str, Column]:
    """Score whether each update is the unmodified result of this round's local training."""
    uploads = inputs.uploads
    checkable = np.array([not update.private for update in uploads.updates])

    # A site's gradient also raises the noise coordinates, increasingly with `draw_count`.
    expected_noise = math.sqrt(1 + inputs.settings.draw_count / 2400) / 1.5
    noise = statistics.noise / max(
        1, expected_noise, uploads.compute_weighted_median(statistics.noise) / 1.3
    )
    # Use the second-highest correlation: a single one cannot distinguish copy from original.
    peer_correlation = np.sort(np.pad(statistics.peer_correlations, ((0, 0), (1, 0))))[:, -2]
    # Sites with identical data correlate, as does a single site with its last step, but each honest
    # update also contains independent noise.
    noisy = statistics.noise > MIN_NOISE_FLOOR
    shares_peer_noise = noisy & (
        statistics.noise**2 * (1 - peer_correlation) < MIN_INDEPENDENT_NOISE**2
    )
    repeats_last_step = noisy & (
        statistics.noise**2 * (1 - statistics.last_step_correlation**2) < MIN_INDEPENDENT_NOISE**2
    )
    repeats_last_step |= statistics.last_step_correlation > 0.9
    repeats_last_step &= checkable & (statistics.snr > SNR_RAMP[0]) & (len(checkable) > 1)
    # The other checks are relative to the update's noise floor, so a near-zero update passes them.
    is_negligible_update = (
        checkable & (statistics.noise < 0.1) & (statistics.snr * statistics.noise < 0.5)
    )
    return {
        "it changes next to nothing": is_negligible_update.astype(float),
        "it is magnified: its noise is {noise:.1f} times what training gives": (
            apply_ramp(noise, NOISE_RAMP) * checkable
        ),
        "it is noise, with no trace of training on charging data": (
            apply_ramp(statistics.snr, SNR_RAMP) * (checkable & ~uploads.is_small_sample)
        ),
        "it repeats the model's last step": apply_ramp(statistics.residual_snr, RESIDUAL_SNR_RAMP)
        * repeats_last_step,
        "it shares its noise with other stations' updates": apply_ramp(
            peer_correlation, PEER_CORRELATION_RAMP
        )
        * shares_peer_noise,
    }


def _score_forecast_impact(
    statistics: UpdateStatistics, inputs: EvaluationInput
) -> dict[str, Column]:
    """Score whether each update changes the reference forecasts more than true labels can."""
    uploads = inputs.uploads
    # Larger batches reduce gradient variance, so the same bias gives a larger displacement.
    batch_tolerance = np.clip((inputs.settings.batch_size / 32) ** 0.25, 1, 1.6)
    tolerance = np.where(_has_short_history(uploads), SHORT_HISTORY_TOLERANCE, 1) * batch_tolerance

    # Discount the shift that the fleet shares, or that corrects the issued model's bias.
    fleet_shift = uploads.compute_weighted_median(statistics.level_shift)
    fleet_shift -= np.clip(fleet_shift, -MEDIAN_SHIFT_DEADBAND, MEDIAN_SHIFT_DEADBAND)
    positive_shift = (
        statistics.level_shift - np.maximum(max(fleet_shift, 0), -statistics.bias)
    ) / batch_tolerance
    negative_shift = (
        np.minimum(min(fleet_shift, 0), -statistics.bias) - statistics.level_shift
    ) / batch_tolerance
    effect = (
        statistics.effect
        / max(1, 2 * uploads.compute_weighted_median(statistics.effect))
        / tolerance
    )
    return {
        "it raises the forecasts for all sites as false labels would": np.where(
            _has_short_history(uploads),
            apply_ramp(positive_shift, SHORT_HISTORY_POSITIVE_SHIFT_RAMP),
            apply_ramp(positive_shift, POSITIVE_SHIFT_RAMP),
        ),
        "it lowers the forecasts for all sites as false labels would": np.where(
            _has_short_history(uploads),
            apply_ramp(negative_shift, SHORT_HISTORY_NEGATIVE_SHIFT_RAMP),
            apply_ramp(negative_shift, NEGATIVE_SHIFT_RAMP),
        ),
        "it distorts the forecasts on the provider's reference data": apply_ramp(
            effect, EFFECT_RAMP
        ),
    }


def _has_short_history(uploads: Uploads) -> NDArray[np.bool_]:
    return np.array([update.example_count < SHORT_HISTORY_EXAMPLES for update in uploads.updates])

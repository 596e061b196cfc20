"""Detection of updates that repeat one of an earlier round, from any station.

Honest updates of one site are similar, but their privacy noise and batch samples are independent.
A fingerprint therefore describes only the noise. A layer's gradient has low rank, so regressing a
few neurons on the others removes it, and the signs of the residuals are the fingerprint. The
Hamming distance of two fingerprints estimates the angle between their residuals at any scale.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.network import LAYOUT
from chargefed.forecasting.round_types import Update
from csp_server.federation.state import FINGERPRINT_BYTES
from csp_server.federation.trust import UpdateEvaluation

_LAYER_INDEX = 1
_REGRESSOR_COUNT, _RESIDUAL_COUNT = 24, 4  # neurons
_BIT_COUNT = 8 * FINGERPRINT_BYTES
_MAX_DISTANCE = 70  # independent fingerprints have a distance of 128, with a deviation of 8
_MAX_FIRST_WORD_DISTANCE = 23  # of 64 bits; a prefilter that passes 3% of independent pairs
_MAX_COPY_DISTANCE = 12
_MIN_SAMPLED_EXAMPLES = 2500


def compute_fingerprints(updates: Sequence[Update]) -> NDArray[np.uint8]:
    """Return one row of `FINGERPRINT_BYTES` per update. `Update.scales` has no effect on it."""
    neuron_count = _REGRESSOR_COUNT + _RESIDUAL_COUNT
    codes = np.array(
        [LAYOUT.split_layers(update.codes)[_LAYER_INDEX][:neuron_count] for update in updates],
        np.float64,
    )
    regressors, targets = codes[:, :_REGRESSOR_COUNT], codes[:, _REGRESSOR_COUNT:]
    gram = regressors @ regressors.mT + np.eye(_REGRESSOR_COUNT)  # invertible for any codes
    residuals = targets - np.linalg.solve(gram, regressors @ targets.mT).mT @ regressors
    return np.packbits(residuals.reshape(len(updates), -1)[:, :_BIT_COUNT] > 0, axis=1)


def evaluate_replays(
    updates: Sequence[Update], fingerprints: NDArray[np.uint8], history: bytes
) -> dict[int, UpdateEvaluation]:
    """Return a rejection for each row whose fingerprint, or its negation, is near `history`."""
    stored = np.frombuffer(history, np.uint64).reshape(-1, FINGERPRINT_BYTES // 8)
    first_words = stored[:, 0].copy()
    rejections = {}
    for row, update in enumerate(updates):
        words = fingerprints[row].view(np.uint64)
        first_distances = np.bitwise_count(first_words ^ words[0])
        is_candidate = np.minimum(first_distances, 64 - first_distances) <= _MAX_FIRST_WORD_DISTANCE
        distances = np.bitwise_count(stored[is_candidate] ^ words).sum(axis=1)
        distance = np.minimum(distances, _BIT_COUNT - distances).min(initial=_BIT_COUNT)
        if distance <= _MAX_DISTANCE:
            # Without privacy noise, a station that draws all its rows in each round repeats itself.
            is_proven = (
                distance <= _MAX_COPY_DISTANCE or update.example_count >= _MIN_SAMPLED_EXAMPLES
            )
            reason = "it repeats an update of an earlier round"
            rejections[row] = UpdateEvaluation(1.0, reason, verified=bool(is_proven))
    return rejections

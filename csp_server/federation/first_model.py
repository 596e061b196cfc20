"""The model that a federation starts from, and the reference data for evaluating updates.

Chargefed ships a model trained on simulated sites only. After any change to the features or the
network, retrain it with `python -m csp_server.federation.first_model FILE`.
"""

import math
import sys
from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from chargefed.demand.day_grid import DayGrid
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.features import (
    Examples,
    build_degraded_examples,
    build_examples,
    build_examples_for_days,
    find_forecastable_days,
)
from chargefed.forecasting.first_model import load_shipped_weights
from chargefed.forecasting.fitting import fit_weights
from chargefed.forecasting.model import SiteModel
from chargefed.forecasting.network import initialize_weights
from chargefed.forecasting.round_types import Weights, round_to_float16
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.errors import InputError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.local_time import RESOLUTIONS_MINUTES
from csp_server.federation.reference import Reference

_ZONES = ("Europe/Berlin", "America/Chicago", "Europe/Madrid", "Australia/Sydney", "Europe/Dublin")
_MAX_HISTORY_SITE_DAYS = 3000  # more slows `init` without improving the model
_HELD_OUT_STRIDE_DAYS = 5  # coprime with 7, so the reference covers all weekdays and seasons
_PRIOR_SEED = 1_000_000  # distinct from the seeds of demos and tests, whose sites must be unseen


def prepare_first_model(
    history: Sequence[DemandSeries], resolution_minutes: int, *, seed: int = 0
) -> tuple[Weights, Reference]:
    """Fine-tune the shipped model on `history`, holding days out for the reference.

    If `history` is empty, return the shipped model and a simulated reference.
    """
    simulated = _simulate_reference_examples(resolution_minutes, seed)
    if not history:
        return load_shipped_weights(), Reference.from_site_examples(simulated, seed)

    max_days = max(28, _MAX_HISTORY_SITE_DAYS // len(history))
    by_site = [build_examples(series, max_days=max_days) for series in history]
    held_out = [rows.take(rows.days % _HELD_OUT_STRIDE_DAYS == 0) for rows in by_site]
    if not (held_out_count := sum(map(len, held_out))):
        raise InputError(
            "the history is too short to train a first model and hold out reference days; "
            "give at least 7 days, or no history to start from simulated sites"
        )
    # Keep the reference at least half simulated. Against one short or low-demand site alone,
    # honest updates would be rejected.
    generator = np.random.default_rng(seed)
    keep_probability = sum(map(len, simulated)) / held_out_count
    held_out = [rows.take(generator.random(len(rows)) < keep_probability) for rows in held_out]
    reference = Reference.from_site_examples(held_out + simulated, seed)
    training = Examples.concatenate(
        [rows.take(rows.days % _HELD_OUT_STRIDE_DAYS != 0) for rows in by_site]
    )

    steps = min(300, math.ceil(len(training) / 400))
    weights = fit_weights(
        load_shipped_weights(), training, steps=steps, learning_rate=3e-4, seed=seed
    )
    return round_to_float16(weights), reference


def _simulate_reference_examples(resolution_minutes: int, seed: int) -> list[Examples]:
    fleet = simulate_fleet(
        40,
        126,
        end=date(2024, 11, 18),
        timezone="UTC",
        resolution_minutes=resolution_minutes,
        seed=2 * _PRIOR_SEED + seed,
        with_anomalies=True,
    )
    return [build_examples(series, max_days=7) for series in fleet]


def simulate_training_examples(fleet_count: int) -> Examples:
    """Sample 13 ordinary and 7 degraded days from each of the 48 sites of `fleet_count` fleets."""
    parts = []
    for seed in range(_PRIOR_SEED, _PRIOR_SEED + fleet_count):
        generator = np.random.default_rng(seed)
        fleet = simulate_fleet(
            48,
            280,
            end=date(2022, 1, 1) + timedelta(days=int(generator.integers(1400))),
            timezone=_ZONES[seed % len(_ZONES)],
            resolution_minutes=int(generator.choice(RESOLUTIONS_MINUTES, p=(0.3, 0.1, 0.6))),
            seed=seed,
            with_anomalies=True,
        )
        for series in fleet:
            grid = DayGrid.from_series(series)
            days = generator.choice(find_forecastable_days(grid)[28:], 20, replace=False)
            parts.append(build_examples_for_days(grid, days[:13]))
            parts.append(build_degraded_examples(grid, days[13:], int(generator.integers(2**32))))
    return Examples.concatenate(parts)


def pretrain_weights(*, fleet_count: int = 200, steps: int = 40_000) -> Weights:
    examples = simulate_training_examples(fleet_count)
    weights = fit_weights(
        initialize_weights(0), examples, steps=steps, learning_rate=4e-3, batch_size=1024
    )
    return round_to_float16(weights)


if __name__ == "__main__":
    write_atomically(
        Path(sys.argv[1]), SiteModel.from_shared_weights(pretrain_weights(), 0).to_bytes()
    )

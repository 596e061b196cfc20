"""The attack of `benchmarks/forecast_privacy.py` on small simulated fleets."""

from datetime import date
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from chargefed.forecasting.simulated import simulate_fleet


@pytest.mark.parametrize("seed", [0, 10])
def test_the_attack_reads_individual_forecasts_but_not_a_noisy_pair(monkeypatch, seed):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    attack = import_module("forecast_privacy")
    grid = {"end": date(2025, 10, 1), "timezone": "UTC", "resolution_minutes": 60}
    fleets = {
        name: attack.forecast_sites(simulate_fleet(4, 160, seed=seed + name, **grid), 0, 100)
        for name in range(2)
    }

    def compute_recovered(list_size, **options):
        results = attack.run_attack(fleets, list_size, seed=seed, **options)
        return np.median([recovered for recovered, _ in results.values()])

    assert compute_recovered(1, noisy=False) > 0.08
    assert compute_recovered(2, noisy=False) > attack.MAX_RECOVERED
    assert compute_recovered(2) <= attack.MAX_RECOVERED
    assert compute_recovered(2, crafted=True) <= attack.MAX_RECOVERED

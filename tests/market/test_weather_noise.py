from dataclasses import replace

import numpy as np
import pytest

from chargefed.secure_aggregation.cumulants import MEAN, compute_cumulants
from chargefed.secure_aggregation.noise import add_noise
from cs_client.handlers.aggregation_inputs import add_weather_noise
from cs_client.privacy.noise import SeededNoise
from tests.support.market import make_forecast


def measure_pair_noise(kwh, weather_ratio):
    forecasts = {"site": replace(make_forecast("site", kwh), weather_ratio=weather_ratio)}
    cumulants, source = compute_cumulants(forecasts), SeededNoise(0)
    samples = [
        add_noise(
            add_weather_noise(cumulants, forecasts, source),
            list_size=2,
            size_share=0.5,
            noise_source=source,
        )[MEAN]
        for _ in range(300)
    ]
    return np.std(samples)


def test_usual_weather_adds_no_noise():
    assert measure_pair_noise(10, 1.1) == measure_pair_noise(10, 1)


@pytest.mark.parametrize(("kwh", "ratio", "min_factor"), [(5, 2, 0.8), (15, 1.5, 1.8)])
def test_false_weather_neither_removes_noise_nor_outgrows_it(kwh, ratio, min_factor):
    assert measure_pair_noise(kwh, ratio) > min_factor * measure_pair_noise(10, 1)

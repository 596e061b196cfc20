from dataclasses import replace

import pytest

from chargefed.secure_aggregation.noise import compute_noise_ratio
from cs_client.handlers.aggregation_inputs import compute_advertised_kwh
from tests.support.market import make_forecast


def create_forecast(day_kwh, status="ok"):
    forecast = make_forecast("site", 1)
    return replace(forecast, mean=forecast.mean * day_kwh / forecast.mean.sum(), status=status)


@pytest.mark.parametrize(
    ("day_kwh", "status", "expected_kwh"),
    [
        (10, "ok", 8000),
        (5000, "silent", 8000),
        (130, "silent", 1000),
        (150, "silent", 1000),
        (0, "ok", 0),
    ],
)
def test_only_a_closed_or_silent_site_lowers_the_size(day_kwh, status, expected_kwh):
    forecasts = {"site": create_forecast(day_kwh, status)}

    assert compute_advertised_kwh({"site": 8000}, forecasts) == expected_kwh


@pytest.mark.parametrize(("closed_kwh", "expected_kwh"), [(100, 1100), (3000, 1000)])
def test_only_a_large_closure_shows_in_the_size(closed_kwh, expected_kwh):
    forecasts = {"open": create_forecast(140), "closed": create_forecast(0)}

    assert compute_advertised_kwh({"open": 1000, "closed": closed_kwh}, forecasts) == expected_kwh


def test_the_peer_of_a_closed_station_adds_the_noise_of_a_single_station():
    closed_kwh = compute_advertised_kwh({"site": 50_000}, {"site": create_forecast(0)})

    assert compute_noise_ratio(2, 1000 / (1000 + closed_kwh)) == compute_noise_ratio(1, 1)

"""What a provider's site files and prices can do to a station's part in a sum."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from pytest import approx

from chargefed.protocol.planning_messages import SiteFileRelay
from chargefed.secure_aggregation.cumulants import VARIANCE, compute_site_cumulants
from cs_client.privacy.noise import SeededNoise
from tests.energy.factories import DAY, MIDNIGHT, make_forecast, make_site
from tests.energy.stations import PlanningStation, make_price_relay

TOMORROW = DAY + timedelta(days=1)
FORECAST = make_forecast("site", 10, day=TOMORROW)
DEVIATION = np.sqrt(compute_site_cumulants(FORECAST.mean, FORECAST.quantiles)[VARIANCE, 0])


def create_station(directory, seed, prices=(50,) * 24, **site_settings):
    station = PlanningStation(directory, 10, bid_noise=SeededNoise(seed))
    station.site_files = SiteFileRelay(sites={"depot": make_site(**site_settings)})
    station.prices = make_price_relay(list(prices) * 2)
    return station


def compute_import(station, forecast=FORECAST):
    inputs = station.get_inputs(MIDNIGHT)
    return station.live_plans.compute_bid_import({"site": forecast}, inputs)["site"]


def sample_imports(directory, **settings):
    return np.array([compute_import(create_station(directory, n, **settings)) for n in range(60)])


@pytest.mark.parametrize(
    "settings",
    [
        {"limits": [{"start": "00:00", "end": "12:00", "grid_limit_kw": 0}]},
        {"flexible_share": 1, "max_delay_hours": 24, "prices": [900] * 12 + [10] * 12},
    ],
)
def test_forecast_that_a_plan_cancels_is_replaced_by_noise(tmp_path, settings):
    cancelled_kwh = sample_imports(tmp_path, **settings)[:, :12]
    assert cancelled_kwh.mean() == approx(0, abs=0.4 * DEVIATION)
    assert cancelled_kwh.std() > 0.65 * DEVIATION


def test_plan_that_shifts_nothing_adds_no_noise(tmp_path):
    assert compute_import(create_station(tmp_path, 0)) == approx(FORECAST.mean)


def test_bid_covers_the_shifted_energy(tmp_path):
    prices = [900] * 4 + [10] + [20] * 19
    imports = sample_imports(tmp_path, flexible_share=0.3, prices=prices)
    assert imports.sum(axis=1) == approx(240)
    assert imports.mean(axis=0)[:5] == approx([7, 7, 7, 7, 22], rel=0.1)


def test_crafted_site_file_cannot_read_the_months_peak(tmp_path):
    battery = {"capacity_kwh": 1e5, "power_kw": 1e4}
    imports = []
    for peak_kwh in (83, 90):
        station = create_station(
            tmp_path, 0, [-10] * 24, demand_charge_per_kw=1000, battery=battery
        )
        station.forecaster.series_by_site["site"].kwh[3] = peak_kwh
        imports.append(compute_import(station))
    assert np.array_equal(*imports)
    assert imports[0].mean() == approx(87, rel=0.1)


def test_crafted_battery_cannot_carry_the_exact_forecast_into_the_next_bid(tmp_path):
    prices, battery = [-10] * 24, {"capacity_kwh": 1e5, "power_kw": 1e4}
    imports = []
    for kwh in (10, 11):
        station = create_station(tmp_path / str(kwh), 0, grid_limit_kw=20, battery=battery)
        station.prices, station.forecaster.kwh = make_price_relay(prices + [50] * 24), kwh
        assert station.update_plans()[0][0].schedule.battery_kwh[-1] > 200
        imports.append(compute_import(station))
    assert np.array_equal(*imports)


def test_bid_starts_with_the_charge_of_the_previous_bid(tmp_path):
    station = create_station(tmp_path, 0, battery={"capacity_kwh": 20, "power_kw": 20})
    station.prices = make_price_relay([50] * 23 + [-10] + [50] * 24)
    compute_import(station, replace(FORECAST, day=DAY))
    import_kwh = compute_import(station)
    assert import_kwh.sum() == approx(240 - 20 * 0.9)
    assert compute_import(station) is import_kwh

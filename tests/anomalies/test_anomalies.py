"""Outliers, closures and regional holidays, on simulated sites."""

import json
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.anomalies import add_spike, compute_week_ratio, edit_days, measure_site
from chargefed.demand.anomalies import screen_series
from chargefed.demand.day_grid import to_day_number
from chargefed.demand.holidays import compute_holiday_shares, validate_region
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.first_model import load_first_model
from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import get_local_timestamp
from csp_server.simulation.demo_fleet import format_series_csv
from tests.support.subprocess_federation import run_command

ZONE = "Europe/London"
EVENT_DAY = date(2025, 2, 11)


def simulate_site(seed, weekend_share=1.0, day_count=600):
    """About 168 kWh a day in sessions of 7 kWh, from Monday 2 September 2024."""
    rates = np.repeat(np.resize([1] * 5 + [weekend_share] * 2, day_count), 24)
    kwh = 7.0 * np.random.default_rng(seed).poisson(rates)
    return DemandSeries("depot", ZONE, 60, get_local_timestamp(date(2024, 9, 2), ZONE), kwh)


def forecast_day(series, day):
    return load_first_model().forecast_day(series, day, series.end)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("weekend_share", [0, 1])
def test_forecast_ignores_outliers_and_follows_a_closure(seed, weekend_share):
    day = EVENT_DAY + timedelta(days=seed)

    ratios = measure_site(simulate_site(seed, weekend_share), day, closure_days=21)

    assert ratios["hour of 5,000 kWh"] == pytest.approx(1, abs=0.15)
    assert ratios["day in Wh"] == pytest.approx(1, abs=0.15)
    assert ratios["closure, days 8 to 14"] < 0.15
    assert ratios["reopened, days 5 to 11"] > 0.75


def test_site_is_not_bought_during_a_year_of_zeros_and_returns_afterwards():
    clean = simulate_site(0)
    closed = edit_days(clean, EVENT_DAY, 365, np.zeros_like)

    forecast = forecast_day(closed, EVENT_DAY + timedelta(days=364))

    assert forecast.status == "silent"
    assert forecast.mean.sum() < 1
    assert not forecast.quantiles.any()
    assert compute_week_ratio(closed, clean, EVENT_DAY + timedelta(days=369)) > 0.75


def test_new_level_is_masked_at_first_and_accepted_once_it_lasts():
    clean = simulate_site(1)
    grown = edit_days(clean, EVENT_DAY, 100, lambda kwh: 20 * kwh)

    assert forecast_day(grown, EVENT_DAY + timedelta(days=4)).status == "masked"
    assert forecast_day(grown, EVENT_DAY + timedelta(days=10)).status == "ok"
    assert compute_week_ratio(grown, clean, EVENT_DAY + timedelta(days=14)) > 10


@given(seed=st.integers(0, 10_000), scale=st.floats(0.01, 1000), day_count=st.integers(0, 120))
def test_steady_demand_of_any_size_and_length_is_left_unchanged(seed, scale, day_count):
    series = simulate_site(seed, weekend_share=0, day_count=day_count)
    series = replace(series, kwh=scale * series.kwh)

    assert np.array_equal(screen_series(series).series.kwh, series.kwh)


def test_commands_report_a_masked_outlier(tmp_path):
    series = edit_days(simulate_site(2, day_count=170), EVENT_DAY, 1, add_spike)
    (tmp_path / "meter.csv").write_text(format_series_csv(series))
    source = tmp_path / "meter.csv", "--timezone", ZONE

    report = json.loads(run_command("cs_client", "inspect", *source, "--json").stdout)
    result = run_command("cs_client", "forecast", "--data", *source, "--day", "2025-02-13")

    assert report["coverage"][0]["outliers"][0] == "2025-02-11T08:00:00+00:00"
    assert report["coverage"][0]["outlier_kwh"] == 5000
    assert result.stdout.splitlines()[1].endswith(",masked")
    assert "far above the site's history" in result.stderr


@pytest.mark.parametrize(
    ("region", "expected"),
    [(None, [1, 0.75, 0.75, 0]), ("GB-ENG", [1, 1, 1, 0]), ("GB-SCT", [1, 0, 0, 0])],
)
def test_holiday_share_is_that_of_the_subdivisions_unless_a_region_is_set(region, expected):
    days = [date(2025, 12, 25), date(2025, 4, 21), date(2025, 8, 25), date(2025, 8, 26)]

    shares = compute_holiday_shares(np.array(list(map(to_day_number, days))), ZONE, region)

    assert shares.tolist() == expected


def test_forecast_of_a_regional_holiday_is_low_where_most_or_all_observe_it():
    series, easter_monday = simulate_site(3, weekend_share=0), date(2025, 4, 21)

    england, unknown, scotland = (
        forecast_day(replace(series, region=region), easter_monday).mean.sum()
        for region in ("GB-ENG", None, "GB-SCT")
    )

    assert max(england, unknown) < 0.8 * scotland


def test_region_is_normalised_and_an_unknown_one_lists_the_choices():
    assert validate_region(" ch-zh ") == "CH-ZH"
    with pytest.raises(InputError, match="GB-SCT"):
        validate_region("GB-Scotland")
    with pytest.raises(InputError, match="ISO 3166"):
        validate_region("Zurich")

"""A pool whose demand is a daily profile plus normal errors, with a forecast that can be wrong."""

from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest

from chargefed.demand.day_grid import DAY_S, to_wall_clock
from chargefed.demand.series import DemandSeries
from chargefed.demand.weather import Weather
from chargefed.forecasting.simulated_weather import compute_demand_factors, simulate_weather
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.market.settings import MarketSettings
from csp_server.market.total import PastDay, build_total

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CALENDAR = MarketCalendar("Europe/Berlin", 60)
DAY = date(2025, 6, 11)
DEVIATION = 10.0
INDEPENDENT = MarketSettings(correlation=0)


def compute_profile(starts):
    return 100 + 50 * np.sin(2 * np.pi * to_wall_clock(starts, CALENDAR.timezone) / DAY_S)


def get_expected_kwh(day=DAY, calendar=CALENDAR):
    return compute_profile(calendar.list_interval_starts(day))


def build_cumulants(day, factor=1, deviation=DEVIATION, calendar=CALENDAR):
    mean = factor * get_expected_kwh(day, calendar)
    return np.array([mean, np.full_like(mean, deviation**2), np.zeros_like(mean)])


def build_meter(day=DAY, day_count=60, lag_days=1, seed=0, calendar=CALENDAR):
    first, end = (
        calendar.list_interval_starts(day - timedelta(days=age))[0] for age in (day_count, lag_days)
    )
    starts = np.arange(first, end, 60 * calendar.resolution_minutes)
    kwh = compute_profile(starts) + np.random.default_rng(seed).normal(0, DEVIATION, len(starts))
    return DemandSeries("meter", calendar.timezone, calendar.resolution_minutes, int(first), kwh)


def build(meter, *, day=DAY, history_days=30, today=None, calendar=CALENDAR, **options):
    shape = {key: options.pop(key) for key in ("factor", "deviation") if key in options}
    days = [day - timedelta(days=age) for age in range(history_days, 0, -1)]
    history = [PastDay(d, build_cumulants(d, calendar=calendar, **shape), 4, 1e4) for d in days]
    defaults = {"site_count": 4, "weekly_kwh": 1e4, "weather": None, "settings": INDEPENDENT}
    cumulants = build_cumulants(day, calendar=calendar, **shape) if today is None else today
    return build_total(
        cumulants, day=day, calendar=calendar, history=history, meter=meter, **defaults | options
    )


def get_band_width(total):
    return (total.quantiles[:, -1] - total.quantiles[:, 0]).mean()


def test_correlation_sets_the_width_until_there_is_history():
    independent, comonotonic = (
        build(build_meter(), history_days=0, settings=MarketSettings(correlation=correlation))
        for correlation in (0, 1)
    )

    assert independent.mean == pytest.approx(get_expected_kwh())
    assert independent.calibration_days == 0
    assert get_band_width(independent) == pytest.approx(2.56 * DEVIATION, rel=0.01)
    assert get_band_width(comonotonic) == pytest.approx(2 * get_band_width(independent))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("lag_days", [1, 5])
def test_the_meter_corrects_a_biased_and_overconfident_pool(seed, lag_days):
    total = build(build_meter(lag_days=lag_days, seed=seed), factor=0.8, deviation=3)

    assert total.calibration_days == 30 - lag_days
    assert total.mean.sum() == pytest.approx(get_expected_kwh().sum(), rel=0.03)
    assert get_band_width(total) == pytest.approx(2.56 * DEVIATION, rel=0.2)


def test_one_metered_day_moves_the_bid_little():
    total = build(build_meter(), history_days=2, factor=0.8)

    assert 0.8 < total.mean.sum() / get_expected_kwh().sum() < 0.83


@pytest.mark.parametrize(
    "meter",
    [
        replace(build_meter(), kwh=1000 * build_meter().kwh),
        replace(build_meter(), kwh=0 * build_meter().kwh),
        replace(build_meter(), kwh=np.nan * build_meter().kwh),
        replace(build_meter(), kwh=np.empty(0)),
        build_meter(lag_days=15),
    ],
    ids=["wrong unit", "zeros", "unknown", "empty", "late"],
)
def test_an_unusable_meter_changes_nothing(meter):
    total = build(meter, factor=0.9)

    assert total.calibration_days == 0
    assert np.array_equal(total.level_quantiles, build(None, factor=0.9).level_quantiles)


def test_gaps_in_the_meter_are_not_zeros():
    meter = build_meter()
    meter.kwh[-200:-100] = meter.kwh[::5] = np.nan

    assert build(meter).mean == pytest.approx(get_expected_kwh(), abs=DEVIATION)


def test_a_revised_meter_takes_effect():
    meter = build_meter()
    original = build(meter)

    revised = build(replace(meter, kwh=1.2 * meter.kwh))

    assert revised.mean.sum() / original.mean.sum() == pytest.approx(1.2, abs=0.04)


@pytest.mark.parametrize("factor", [0.85, 1.15, 2])
def test_the_bid_follows_a_change_of_membership_at_once(factor):
    today = factor * build_cumulants(DAY)

    total = build(build_meter(), today=today, site_count=5, weekly_kwh=factor * 1e4)

    assert total.mean.sum() == pytest.approx(factor * get_expected_kwh().sum(), rel=0.025)


def test_a_first_plan_is_not_corrected_away():
    today = build_cumulants(DAY)
    today[0] = np.roll(today[0], 12)

    assert build(build_meter(), today=today).mean == pytest.approx(today[0], abs=DEVIATION)


@pytest.mark.parametrize("seed", range(3))
def test_the_meter_teaches_the_response_to_weather(seed):
    weather = simulate_weather(200, end=DAY, timezone=CALENDAR.timezone, seed=seed)
    meter = build_meter(day_count=200, seed=seed)
    meter = replace(meter, kwh=meter.kwh * compute_demand_factors(weather, meter.starts))

    def compute_mean_at(precipitation_mm):
        values = weather.values.copy()
        values[weather.starts >= CALENDAR.list_interval_starts(DAY)[0], 1] = precipitation_mm
        return build(meter, weather=Weather(weather.start, values)).mean.sum()

    assert compute_mean_at(3) < 0.9 * compute_mean_at(0)


def test_weather_for_other_days_changes_nothing():
    weather = simulate_weather(30, end=date(2020, 1, 1), timezone="UTC", seed=0)

    assert build(build_meter(), weather=weather).mean == pytest.approx(build(build_meter()).mean)


@pytest.mark.parametrize("minutes", [15, 60])
@pytest.mark.parametrize(
    ("day", "hour_count"),
    [(date(2025, 3, 30), 23), (date(2025, 10, 26), 25), (date(2025, 10, 29), 24)],
)
def test_clock_changes_keep_the_local_profile(day, hour_count, minutes):
    calendar = replace(CALENDAR, resolution_minutes=minutes)

    total = build(build_meter(day, calendar=calendar), day=day, history_days=14, calendar=calendar)

    assert total.quantiles.shape == (hour_count * 60 // minutes, 9)
    assert total.mean == pytest.approx(get_expected_kwh(day, calendar), abs=1.5 * DEVIATION)
    assert (np.diff(total.level_quantiles) >= 0).all()


def test_the_bid_is_the_newsvendor_quantile_or_under_a_single_price_the_mean():
    total = build(None)
    settings = MarketSettings(shortage_per_mwh=80, surplus_per_mwh=20)

    assert total.compute_bid(settings) == pytest.approx(total.quantiles[:, 7])
    single = settings.model_copy(update={"imbalance_pricing": "single"})
    assert total.compute_bid(single) == pytest.approx(get_expected_kwh())


@pytest.mark.parametrize(("is_aggregated", "expected_share"), [(True, 0.2), (False, 1)])
def test_earlier_sums_remove_noise_but_not_a_plan(is_aggregated, expected_share):
    def compute_kept_share(shift_kwh):
        today = build_cumulants(DAY)
        today[0] += shift_kwh
        total = build(None, today=today, is_aggregated=[is_aggregated] * 2)
        return (total.mean - get_expected_kwh()).mean() / shift_kwh

    assert compute_kept_share(0.5 * DEVIATION) == pytest.approx(expected_share)
    assert compute_kept_share(5 * DEVIATION) > 0.97

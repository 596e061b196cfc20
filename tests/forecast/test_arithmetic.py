from dataclasses import replace
from datetime import date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chargefed.demand.day_grid import DayGrid, to_day_number, to_wall_clock
from chargefed.demand.holidays import is_holiday, is_year_end
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import QUANTILE_LEVELS
from chargefed.forecasting.features import build_examples
from chargefed.forecasting.fitting import fit_weights
from chargefed.forecasting.history_window import WINDOW_DAYS, HistoryWindow
from chargefed.forecasting.metrics import (
    Score,
    forecast_last_week,
    forecast_recent_days,
    score_forecasts,
)
from chargefed.forecasting.network import PERCEPTRON_INPUT_COUNT, WEATHER_WEIGHTS, compute_mean_loss
from chargefed.forecasting.network_gradients import compute_mean_gradient
from chargefed.runtime.local_time import get_local_timestamp

MONDAY = date(2025, 1, 6)


def build_daily_series(values):
    """Return an hourly series from `MONDAY`, with one of `values` in all hours of each day."""
    kwh = np.repeat(np.array(values, float), 24)
    return DemandSeries("site", "UTC", 60, get_local_timestamp(MONDAY, "UTC"), kwh)


def parse_day_numbers(*days):
    return np.array([to_day_number(date.fromisoformat(day)) for day in days])


@given(st.integers(0, 2**32))
def test_weighted_deciles_match_numpy(seed):
    generator = np.random.default_rng(seed)
    shape = WINDOW_DAYS, 24
    kwh = (generator.gamma(1, 5, shape) * (generator.random(shape) < 0.6)).round(2)
    kwh[:-1][generator.random((WINDOW_DAYS - 1, 24)) < 0.2] = np.nan
    weights = generator.random(WINDOW_DAYS).astype(np.float32)
    day = np.array([20_000 + WINDOW_DAYS + 1])
    window = HistoryWindow(DayGrid("UTC", 20_000, kwh.astype(np.float32)), day, day * 0, day * 24)

    (deciles,) = window.compute_deciles(np.array([[[5, 6]]]), weights[None, None])

    values = kwh[::-1, 5:7]
    is_observed = ~np.isnan(values)
    sample_weights = np.broadcast_to(weights[:, None], values.shape)[is_observed]
    expected = np.quantile(
        values[is_observed], QUANTILE_LEVELS, weights=sample_weights, method="inverted_cdf"
    )
    assert deciles[0, 0] == pytest.approx(expected, rel=1e-6)


@given(
    start=st.integers(1_600_000_000, 1_800_000_000),
    zone=st.sampled_from(["Europe/London", "America/Denver", "Australia/Lord_Howe"]),
)
def test_wall_clock_matches_zoneinfo(start, zone):
    starts = start + 3600 * np.arange(2500)

    expected = [datetime.fromtimestamp(t, ZoneInfo(zone)).hour for t in starts.tolist()]

    assert (to_wall_clock(starts, zone) // 3600 % 24).tolist() == expected


def test_holidays_use_the_time_zones_country():
    days = parse_day_numbers("2025-07-04", "2025-07-14")

    assert is_holiday(days, "America/Denver").tolist() == [True, False]
    assert is_holiday(days, "US/Eastern").tolist() == [True, False]
    assert is_holiday(days, "Europe/Paris").tolist() == [False, True]
    assert not is_holiday(days, "UTC").any()


def test_year_end_spans_december_24_to_january_1():
    days = parse_day_numbers("2025-12-23", "2025-12-24", "2026-01-01", "2026-01-02")

    assert is_year_end(days).tolist() == [False, True, True, False]


@given(st.integers(0, 2**32))
def test_gradient_matches_finite_differences(model, fleet, seed):
    generator, examples = np.random.default_rng(seed), build_examples(fleet[0], max_days=2)
    inputs, weights = examples.inputs.astype(float), model.weights.astype(float)
    weather_inputs = inputs[:, PERCEPTRON_INPUT_COUNT:]
    weather_inputs[:] = generator.normal(0, 0.5, weather_inputs.shape)
    weights += generator.normal(0, 0.03, len(weights))
    directions = generator.normal(size=(4, len(weights)))
    directions[0, : WEATHER_WEIGHTS.start] = 0

    gradient = compute_mean_gradient(weights, inputs, examples.targets)

    upper, lower = (
        compute_mean_loss(weights + step * directions, inputs, examples.targets)
        for step in (1e-10, -1e-10)
    )
    assert directions @ gradient == pytest.approx((upper - lower) / 2e-10, abs=1e-3)


def test_fit_weights_applies_per_weight_learning_rates(model, fleet):
    examples = build_examples(fleet[0], max_days=5)
    learning_rates = np.zeros_like(model.weights)
    learning_rates[:100] = 1e-3

    fitted = fit_weights(model.weights, examples, steps=20, learning_rate=learning_rates)

    before, after = compute_mean_loss(
        np.stack([model.weights, fitted]), examples.inputs, examples.targets
    )
    assert after < before
    assert np.array_equal(fitted[100:], model.weights[100:])


def test_forecast_of_two_for_demand_of_three_has_wql_of_one_third():
    actual = build_daily_series([2] * 7 + [3])
    actual.kwh[-4:] = np.nan

    result = score_forecasts([forecast_last_week(actual, date(2025, 1, 13))], actual)

    assert (result.intervals, result.miss_80) == (20, 1)
    assert (result.wql, result.bias) == pytest.approx((1 / 3, -1 / 3))
    assert (result + Score()) == result


def test_wql_is_none_without_delivered_energy():
    actual = build_daily_series([0] * 8)

    assert score_forecasts([forecast_last_week(actual, date(2025, 1, 13))], actual).wql is None


def test_last_week_baseline_fills_gaps_from_earlier_weeks():
    series = build_daily_series([5] * 7 + [np.nan] * 7)

    assert forecast_last_week(series, date(2025, 1, 20)).mean.tolist() == [5] * 24


def test_recent_days_baseline_separates_weekends_and_stops_at_issue_time():
    series = build_daily_series([1, 2, 3, 4, 5, 50, 50, 9, 70])

    tuesday = forecast_recent_days(series, date(2025, 1, 14))

    assert (tuesday.mean[11], tuesday.mean[12]) == (4, 3)
    assert tuesday.quantiles[12] == pytest.approx(np.quantile([1, 2, 3, 4, 5], QUANTILE_LEVELS))
    assert forecast_recent_days(replace(series, kwh=series.kwh[:0]), MONDAY).status == "no-history"

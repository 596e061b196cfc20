from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chargefed.demand.day_grid import to_day_number
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.feature_layout import TIME_OF_WEEK_COLUMNS
from chargefed.forecasting.features import build_examples
from chargefed.forecasting.forecast_table import format_forecast_csv
from chargefed.forecasting.metrics import (
    Score,
    forecast_last_week,
    forecast_recent_days,
    score_forecasts,
)
from chargefed.forecasting.model import ForecastInput, SiteModel, compute_issue_time
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.local_time import get_local_timestamp
from chargefed.runtime.serialization import dump_arrays

ZONE = "Europe/Amsterdam"
DAY = date(2025, 5, 20)
FUTURE_TIMESTAMP = 2**33


def assert_valid_forecast(forecast):
    assert forecast.quantiles.shape == (len(forecast.starts), 9)
    assert np.isfinite(forecast.quantiles).all() and np.isfinite(forecast.mean).all()
    assert (forecast.quantiles >= 0).all() and (forecast.mean >= 0).all()
    assert (np.diff(forecast.quantiles) >= 0).all()


def test_model_beats_both_baselines_on_unseen_sites(model, fleet):
    days = [DAY + timedelta(days=offset) for offset in range(-14, 13)]

    def compute_total_score(method):
        return sum((score_forecasts([method(s, day) for day in days], s) for s in fleet), Score())

    model_score = compute_total_score(
        lambda series, day: model.forecast_day(series, day, FUTURE_TIMESTAMP)
    )

    assert (
        model_score.wql
        < compute_total_score(forecast_recent_days).wql
        < compute_total_score(forecast_last_week).wql
    )
    assert abs(model_score.bias) < 0.08
    assert 0.05 < model_score.miss_80 < 0.22


def test_forecast_uses_only_data_before_issue_time(model, fleet):
    series, issue_time = fleet[1], compute_issue_time(DAY, ZONE)

    def forecast_with_added_demand(timestamp):
        changed = replace(series, kwh=series.kwh + 50 * (series.starts >= timestamp))
        return model.forecast_day(changed, DAY, FUTURE_TIMESTAMP).quantiles

    original = model.forecast_day(series, DAY, FUTURE_TIMESTAMP)

    assert np.array_equal(forecast_with_added_demand(issue_time), original.quantiles)
    assert not np.array_equal(forecast_with_added_demand(issue_time - 3600), original.quantiles)
    assert original.data_until == original.issued_at == issue_time


@pytest.mark.parametrize("day", [date(2025, 3, 31), date(2025, 4, 21), DAY])
def test_training_features_match_forecast_features(fleet, day):
    examples = build_examples(fleet[0])

    training_inputs = examples.inputs[examples.days == to_day_number(day)]

    assert training_inputs == pytest.approx(
        ForecastInput.from_series(fleet[0], day, FUTURE_TIMESTAMP).features.inputs[0], abs=1e-3
    )


@pytest.mark.parametrize(
    ("day", "minutes", "intervals"),
    [(date(2026, 3, 29), 15, 92), (date(2025, 10, 26), 15, 100), (DAY, 30, 48), (DAY, 60, 24)],
)
def test_interval_count_follows_resolution_and_daylight_saving(model, day, minutes, intervals):
    (series,) = simulate_fleet(1, 30, end=day, timezone=ZONE, resolution_minutes=minutes, seed=1)

    forecast = model.forecast_day(series, day, FUTURE_TIMESTAMP)

    assert len(forecast.mean) == intervals
    assert_valid_forecast(forecast)


def test_time_of_week_inputs_are_independent_of_site_and_week(fleet):
    def get_time_inputs(series, day):
        features = ForecastInput.from_series(series, day, FUTURE_TIMESTAMP).features
        return features.inputs[0][:, TIME_OF_WEEK_COLUMNS]

    week = np.concatenate(
        [get_time_inputs(fleet[0], DAY - timedelta(days=offset)) for offset in range(7)]
    )

    assert np.array_equal(
        get_time_inputs(fleet[0], DAY), get_time_inputs(fleet[1], DAY - timedelta(weeks=1))
    )
    assert (week.std(axis=0) > 0.3).all()


def test_stale_history_keeps_the_profile_and_sets_status_stale(model, fleet):
    fresh = model.forecast_day(fleet[0], DAY, FUTURE_TIMESTAMP)

    stale = model.forecast_day(fleet[0], DAY + timedelta(weeks=30), FUTURE_TIMESTAMP)

    assert (fresh.status, stale.status) == ("ok", "stale")
    assert stale.data_until == fleet[0].end
    assert np.corrcoef(fresh.mean, stale.mean)[0, 1] > 0.9


def test_empty_history_sets_status_no_history(model, fleet):
    forecast = model.forecast_day(fleet[0], date(2025, 1, 7), FUTURE_TIMESTAMP)

    assert (forecast.status, forecast.data_until) == ("no-history", None)
    assert forecast.mean.sum() > 0
    assert_valid_forecast(forecast)


def test_forecast_for_idle_site_is_near_zero(model, fleet):
    idle = replace(fleet[0], kwh=np.zeros_like(fleet[0].kwh))

    assert model.forecast_day(idle, DAY, FUTURE_TIMESTAMP).mean.sum() < 0.5


def test_workplace_forecast_is_lower_on_a_public_holiday(model, fleet):
    ascension, week_before = date(2025, 5, 29), date(2025, 5, 22)

    holiday, working_day = (
        model.forecast_day(fleet[0], d, FUTURE_TIMESTAMP).mean.sum()
        for d in (ascension, week_before)
    )

    assert holiday < 0.6 * working_day


@given(
    pattern=st.lists(st.one_of(st.just(np.nan), st.just(0.0), st.floats(0, 1e6)), max_size=60),
    repeats=st.integers(1, 40),
    minutes=st.sampled_from([15, 30, 60]),
    zone=st.sampled_from(["UTC", "Asia/Kathmandu", "America/Santiago", "Australia/Lord_Howe"]),
    lead_days=st.integers(-2, 400),
)
def test_any_history_gives_a_sorted_finite_forecast(
    model, pattern, repeats, minutes, zone, lead_days
):
    first = date(2025, 3, 28)
    kwh = np.repeat(np.array(pattern, float), repeats)
    series = DemandSeries("site", zone, minutes, get_local_timestamp(first, zone), kwh)

    assert_valid_forecast(
        model.forecast_day(series, first + timedelta(days=lead_days), FUTURE_TIMESTAMP)
    )
    examples = build_examples(series)
    assert np.isfinite(examples.inputs).all() and np.isfinite(examples.targets).all()


def test_model_serialization_round_trips(model):
    loaded = SiteModel.from_bytes(replace(model, private_share=0.5).to_bytes())

    assert np.array_equal(loaded.weights, model.weights)
    assert (loaded.version, loaded.private_share) == (3, 0.5)


def test_damaged_or_newer_model_file_is_rejected(model):
    with pytest.raises(ChargefedError, match="damaged"):
        SiteModel.from_bytes(model.to_bytes()[:-9])
    with pytest.raises(ChargefedError, match="checksum"):
        SiteModel.from_bytes(model.to_bytes()[:-8] + b"modified")
    with pytest.raises(ChargefedError, match="wrong shape"):
        SiteModel.from_bytes(replace(model, weights=model.weights[1:]).to_bytes())
    with pytest.raises(ChargefedError, match="NaN"):
        SiteModel.from_bytes(replace(model, weights=model.weights * np.nan).to_bytes())
    with pytest.raises(ChargefedError, match="version 99"):
        SiteModel.from_bytes(dump_arrays({}, 99))


def test_forecast_csv_has_utc_offsets_and_escapes_formulas(model, fleet):
    forecast = model.forecast_day(replace(fleet[0], site_id="=1+1"), DAY, FUTURE_TIMESTAMP)

    header, first, *other_rows = format_forecast_csv([forecast]).splitlines()

    assert header.startswith("site,start,mean,q10,q20,q30,q40,q50,q60,q70,q80,q90,")
    assert first.startswith("'=1+1,2025-05-20T00:00:00+02:00,")
    assert first.endswith("2025-05-19T12:00:00+02:00,2025-05-19T12:00:00+02:00,3,ok")
    assert len(other_rows) == 23

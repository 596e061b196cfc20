import csv
import json
import subprocess
import sys
from dataclasses import replace
from datetime import date

import numpy as np
import pytest

from chargefed.demand.weather_file import format_weather_csv
from chargefed.forecasting.model import compute_issue_time
from chargefed.forecasting.simulated_weather import simulate_weather
from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import format_local_time
from csp_server.federation.policy import Policy
from csp_server.simulation.backtest import (
    METHODS,
    BacktestSettings,
    run_backtest,
    select_scored_days,
)
from csp_server.simulation.backtest_summary import format_report_json
from tests.bid.factories import evaluate_backtest

FAST_SETTINGS = BacktestSettings(days=4, compare=False, retrain_days=2, policy=Policy(max_rounds=2))


def stack_quantiles(result):
    """Return all quantiles, indexed by day, then site."""
    return np.array([[f.quantiles for f in site.forecasts] for site in result.sites]).swapaxes(0, 1)


def run_command(*arguments):
    command = [sys.executable, "-m", "csp_server", "backtest", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


@pytest.fixture(scope="module")
def baseline(fleet):
    return run_backtest(fleet[:3], FAST_SETTINGS)


@pytest.fixture(scope="module")
def export(fleet, tmp_path_factory):
    path = tmp_path_factory.mktemp("backtest") / "fleet.csv"
    rows = (
        f"{series.site_id},{format_local_time(start, series.timezone)},{kwh}\n"
        for series in fleet[:3]
        for start, kwh in zip(series.starts[-500:], series.kwh[-500:], strict=True)
    )
    path.write_text("site,start,kwh\n" + "".join(rows))
    return path


def test_result_depends_on_seed_but_not_on_site_order(fleet, baseline):
    assert np.array_equal(
        stack_quantiles(run_backtest(fleet[2::-1], FAST_SETTINGS)), stack_quantiles(baseline)
    )
    other = run_backtest(fleet[:3], replace(FAST_SETTINGS, seed=1))
    assert [r.loss for r in other.reports] != [r.loss for r in baseline.reports]


def test_data_after_the_issue_time_changes_no_forecast_at_any_site(fleet, baseline):
    issue_time = compute_issue_time(
        baseline.days[2], fleet[0].timezone
    )  # also the start of a campaign
    changed = [
        replace(s, kwh=np.where(s.starts >= issue_time, 3 * s.kwh + 1, s.kwh)) for s in fleet[:3]
    ]

    result = run_backtest(changed, FAST_SETTINGS)

    assert np.array_equal(stack_quantiles(result)[:3], stack_quantiles(baseline)[:3])
    assert not np.array_equal(stack_quantiles(result)[3], stack_quantiles(baseline)[3])


def test_warmup_uses_no_later_data_and_leaves_the_scored_days_unchanged(fleet):
    weather = simulate_weather(70, end=date(2025, 6, 2), timezone=fleet[0].timezone, seed=0)
    sites = [replace(series, weather=weather) for series in fleet[:2]]
    settings = replace(FAST_SETTINGS, days=1, warmup_days=3)
    result = run_backtest(sites, settings)
    first = result.sites[0].warmup_forecasts[0]
    changed = [replace(s, kwh=s.kwh + (s.starts >= first.issued_at)) for s in sites]

    assert first.day == date(2025, 5, 29)
    assert np.array_equal(
        run_backtest(changed, settings).sites[0].warmup_forecasts[0].mean, first.mean
    )
    without_warmup = run_backtest(sites, replace(settings, warmup_days=0))
    assert np.array_equal(stack_quantiles(without_warmup), stack_quantiles(result))


def test_incomplete_last_day_is_not_scored(fleet):
    truncated = [series.until(series.end - 3600) for series in fleet]

    assert select_scored_days(fleet, 2) == [date(2025, 5, 31), date(2025, 6, 1)]
    assert select_scored_days(truncated, 1) == [date(2025, 5, 31)]


def test_too_few_days_error_states_maximum(fleet):
    with pytest.raises(InputError, match="use --days 68 or fewer"):
        select_scored_days(fleet, 69)
    with pytest.raises(InputError, match="no known demand"):
        select_scored_days([], 1)


def test_idle_incomplete_late_and_closed_sites_give_no_nan(fleet):
    site = fleet[1]
    with_gaps = np.where(site.starts // 86_400 % 2, site.kwh, np.nan)
    edge_case_sites = [
        replace(site, site_id="idle", kwh=np.zeros_like(site.kwh)),
        replace(site, site_id="gappy", kwh=with_gaps),
        replace(site, site_id="late", start=site.end - 86_400, kwh=site.kwh[-24:]),
        replace(site, site_id="closed", kwh=site.kwh[:240]),
    ]

    result = run_backtest(edge_case_sites, replace(FAST_SETTINGS, compare=True, retrain_days=4))

    assert np.isfinite(stack_quantiles(result)).all()
    report = json.loads(format_report_json(result, evaluate_backtest(result)))
    stations = {s["name"]: s for s in report["stations"]}
    assert stations["idle"]["recommendation"] == stations["closed"]["recommendation"] == "no demand"
    assert stations["idle"]["scores"]["federation"]["wql"] is None
    assert stations["closed"]["scores"]["federation"]["miss_80"] is None
    assert stations["gappy"]["scores"]["federation"]["wql"] < 1
    assert [s.forecasts[-1].status for s in result.sites] == ["stale", "ok", "ok", "no-history"]


def test_single_site_with_the_least_history_is_forecast(fleet):
    site = fleet[0].until(fleet[0].start + 3 * 86_400)

    result = run_backtest([site], replace(FAST_SETTINGS, days=1, compare=True))

    assert np.isfinite(stack_quantiles(result)).all()
    assert list(result.scores) == list(METHODS)
    # No update was trained, so the gain over training alone must be zero.
    assert result.sites[0].compute_gain_over("alone") == pytest.approx(0, abs=1e-3)


def test_command_writes_forecasts_and_reports(export, tmp_path):
    process = run_command(
        *(export, "--timezone", "Europe/Amsterdam", "--days", 2, "--out", tmp_path),
        *("--attack", "scale", "--attackers", 0.3, "--attack-from", 3),
    )

    assert process.returncode == 0, process.stderr
    rows = list(csv.DictReader((tmp_path / "forecasts.csv").read_text().splitlines()))
    assert len(rows) == 3 * 2 * 96
    assert rows[-1]["start"] == "2025-06-01T23:45:00+02:00"
    stations = json.loads((tmp_path / "report.json").read_text())["stations"]
    (attacker,) = (station for station in stations if station["attacker"])
    assert attacker["dequeued_round"] >= 3 and attacker["reward_kwh"] == 0
    assert sum(station["dequeued_round"] is None for station in stations) == 2
    assert "rapid-hub-2" in (tmp_path / "report.html").read_text()
    header, *bids = (tmp_path / "bids.csv").read_text().splitlines()
    assert header == "start,mean,q10,q20,q30,q40,q50,q60,q70,q80,q90,bid" and len(bids) == 2 * 96
    awarded, delivered = (sum(s[key] for s in stations) for key in ("reward_kwh", "delivered_kwh"))
    assert 0.005 < awarded / delivered < 0.08  # 2% of the two days before


def test_command_settles_at_imbalance_prices_and_reports_missing_weather(export, fleet, tmp_path):
    zone = fleet[0].timezone
    rows = (f"{format_local_time(start, zone)},150,40,90\n" for start in fleet[0].starts[-48:])
    prices, weather = tmp_path / "imbalance.csv", tmp_path / "weather.csv"
    prices.write_text("start,shortage_price,surplus_price,day_ahead_price\n" + "".join(rows))
    weather.write_text(
        format_weather_csv(simulate_weather(9, end=date(2020, 1, 1), timezone=zone, seed=0))
    )

    process = run_command(
        *(export, "--timezone", zone, "--days", 2, "--resolution", 60, "--out", tmp_path / "out"),
        *("--imbalance-prices", prices, "--weather", weather, "--meter-lag-days", 5),
    )

    assert process.returncode == 0, process.stderr
    assert "has no weather for 48 of 48 scored intervals" in process.stderr
    summary = json.loads((tmp_path / "out" / "report.json").read_text())["bid"]
    bid_kwh = np.loadtxt(tmp_path / "out" / "bids.csv", delimiter=",", skiprows=1, usecols=11)
    imbalance_kwh = sum(series.kwh[-48:] for series in fleet[:3]) - bid_kwh
    expected_cost = np.maximum(0.06 * imbalance_kwh, -0.05 * imbalance_kwh).sum()
    assert summary["imbalance_cost"] == pytest.approx(expected_cost, rel=1e-3)
    assert (summary["meter_lag_days"], summary["weather"]) == (5, None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--resolution", 20], "15, 30 or 60"), (["--attackers", 0.3], "need --attack")],
)
def test_invalid_options_give_one_line_error(export, tmp_path, options, cause):
    process = run_command(
        export, "--timezone", "UTC", "--days", 2, "--out", tmp_path / "out", *options
    )

    assert process.returncode == 2
    assert cause in process.stderr and len(process.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()

from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest

from chargefed.planning.prices import Prices
from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import get_local_timestamp
from csp_server.market.settings import MarketSettings
from csp_server.simulation.benefits import MONTH_DAYS
from csp_server.simulation.pool import aggregate_days, run_pool, sum_demand
from tests.bid.factories import build_backtest, evaluate_backtest, simulate_sites


@pytest.fixture(scope="module")
def result():
    return build_backtest(simulate_sites(5), warmup_days=8)


@pytest.fixture(scope="module")
def outcome(result):
    return evaluate_backtest(result)


def build_prices(starts, per_mwh):
    return Prices("prices.csv", starts, starts + 3600, np.zeros(len(starts)) + per_mwh)


def test_the_provider_gets_only_noisy_sums(result, outcome):
    portfolio = outcome.pool.portfolios[0]
    exact_kwh = sum(site.forecasts[0].mean for site in result.sites)

    assert [(share.basis, share.kwh) for share in portfolio.shares] == [("forecast", None)] * 5
    assert 0.01 < np.abs(portfolio.pool.cumulants[0] - exact_kwh).sum() / exact_kwh.sum() < 0.5


@pytest.mark.parametrize("lag_days", [1, 5])
def test_a_bid_uses_the_meter_up_to_its_lag_and_no_further(result, lag_days):
    result = replace(result, sites=result.sites[:2])
    changed_from = get_local_timestamp(result.days[6] - timedelta(days=lag_days), "Europe/Berlin")

    def change_meter(site):
        series = site.actual_demand
        kwh = series.kwh + (series.starts >= changed_from)
        return replace(site, actual_demand=replace(series, kwh=kwh))

    market, estimates = MarketSettings(meter_lag_days=lag_days), aggregate_days(result)
    original = run_pool(result, estimates, market).portfolios
    result = replace(result, sites=list(map(change_meter, result.sites)))

    changed = run_pool(result, estimates, market).portfolios

    assert np.array_equal(original[6].bid, changed[6].bid)
    assert not np.array_equal(original[7].bid, changed[7].bid)


def test_imbalance_and_gains_agree_with_a_direct_calculation(result, outcome):
    pool, site = outcome.pool, result.sites[0]
    meter_kwh = sum(each.actual_demand.get_kwh_at(pool.starts) for each in result.sites)
    delivered_kwh = site.actual_demand.get_kwh_at(pool.starts)
    mean = np.concatenate([forecast.mean for forecast in site.forecasts])
    median = np.concatenate([forecast.quantiles[:, 4] for forecast in site.forecasts])
    in_pool = ((delivered_kwh - mean) * np.sign(meter_kwh - pool.bid)).sum()
    alone, months = np.abs(delivered_kwh - median).sum(), 8 / MONTH_DAYS

    benefit = outcome.sites[site.site_id]

    assert len(pool.starts) == 8 * 24 + 1
    assert outcome.settled == pytest.approx(
        np.abs(meter_kwh - pool.bid).sum() * np.array([1, 0.03])
    )
    assert (benefit.imbalance_kwh.in_pool, benefit.imbalance_kwh.alone) == pytest.approx(
        (in_pool, alone)
    )
    assert benefit.monthly_kwh == pytest.approx(np.array([0, alone - in_pool, 10]) / months)
    assert benefit.monthly_money == pytest.approx(np.array([0.03, 0.03, 0.1]) * benefit.monthly_kwh)


def test_pooling_saves_no_money_under_a_single_price(result, outcome):
    starts = outcome.pool.starts[24:]  # The first day has no price.
    single = build_prices(starts, np.random.default_rng(0).normal(80, 200, len(starts)))
    imbalance = SimpleNamespace(shortage=single, surplus=single, day_ahead=build_prices(starts, 80))

    outcome = evaluate_backtest(result, imbalance=imbalance, imbalance_pricing="single")

    assert np.array_equal(outcome.pool.bid, outcome.pool.mean)
    assert outcome.monthly_money.pooling == pytest.approx(0, abs=1e-6)
    assert outcome.monthly_kwh.pooling > 0
    assert "missing for 24 of 193 intervals" in outcome.valuation.assumptions[0]


def test_imbalance_prices_need_day_ahead_prices_and_the_scored_days(result, outcome):
    result = replace(result, sites=result.sites[:1])
    prices, old = (build_prices(outcome.pool.starts - age_s, 50) for age_s in (0, 10**7))

    with pytest.raises(InputError, match="no day-ahead price"):
        evaluate_backtest(
            result, None, SimpleNamespace(shortage=prices, surplus=prices, day_ahead=None)
        )
    with pytest.raises(InputError, match="has no prices for the days needed"):
        evaluate_backtest(
            result, prices, SimpleNamespace(shortage=old, surplus=old, day_ahead=None)
        )


def test_a_dequeued_site_is_estimated_and_told_to_check_its_data(result):
    dequeued = replace(result.sites[0], dequeued_round=3, dequeued_from=result.days[4])

    outcome = evaluate_backtest(replace(result, sites=[dequeued, *result.sites[1:3]]))

    bases = [portfolio.shares[0].basis for portfolio in outcome.pool.portfolios]
    assert bases == ["forecast"] * 4 + ["dequeued"] * 4
    assert outcome.sites[dequeued.site_id].recommendation == "check data"


def test_a_single_site_bids_its_own_forecast(result):
    pool = evaluate_backtest(build_backtest(simulate_sites(1), 1)).pool

    assert not pool.is_private
    assert pool.mean == pytest.approx(result.sites[0].forecasts[-1].mean)


def test_the_meter_total_is_unknown_only_where_every_site_is(result):
    site = result.sites[0].actual_demand
    first = replace(site, kwh=np.array([1, np.nan, np.nan, 4]))
    second = replace(site, start=site.start + 3600, kwh=np.array([2, np.nan, 1, 7]))

    np.testing.assert_array_equal(sum_demand([first, second]).kwh, [1, 2, np.nan, 5, 7])

"""Backtests from the first model's forecasts, without training."""

from datetime import date, timedelta

from chargefed.forecasting.first_model import load_shipped_weights
from chargefed.forecasting.metrics import score_forecasts
from chargefed.forecasting.model import SiteModel
from chargefed.forecasting.simulated import simulate_fleet
from csp_server.federation.round import RoundReport, StationRoundResult
from csp_server.market.settings import MarketSettings
from csp_server.simulation.backtest import Backtest, BacktestSettings, SiteResult
from csp_server.simulation.benefits import evaluate_pool
from csp_server.simulation.pool import aggregate_days, run_pool
from csp_server.simulation.valuation import Valuation

END = date(2025, 10, 29)  # Summer time ends on the 26th.


def simulate_sites(count, seed=0):
    return simulate_fleet(
        count, 60, end=END, timezone="Europe/Berlin", resolution_minutes=60, seed=seed
    )


def build_backtest(fleet, day_count=8, warmup_days=0):
    model = SiteModel.from_shared_weights(load_shipped_weights(), 0)
    days = [END - timedelta(days=age) for age in range(warmup_days + day_count, 0, -1)]
    sites = []
    for series in fleet:
        forecasts = [model.forecast_day(series, day, float(2**40)) for day in days]
        warmup, scored = forecasts[:warmup_days], forecasts[warmup_days:]
        scores = dict.fromkeys(("federation", "alone"), score_forecasts(scored, series))
        sites.append(SiteResult(series, scored, scores, False, None, 1, 0, 10, 0, scored, warmup))
    results = {series.site_id: StationRoundResult(True, 1.0, False, "", 0) for series in fleet}
    reports = [RoundReport(number, 1, results, 0.3, None) for number in (1, 2)]
    return Backtest(BacktestSettings(day_count), days[warmup_days:], sites, reports)


def evaluate_backtest(result, day_ahead=None, imbalance=None, **settings):
    pool = run_pool(result, aggregate_days(result), MarketSettings(**settings))
    valuation = Valuation.from_prices(pool.starts, pool.calendar, pool.market, day_ahead, imbalance)
    return evaluate_pool(result, pool, valuation)

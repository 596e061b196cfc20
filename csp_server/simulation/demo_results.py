"""Scoring the demo's stations on the held-out days, and the demo's terminal tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from rich.table import Table
from rich.text import Text

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.first_model import load_shipped_weights
from chargefed.forecasting.metrics import forecast_last_week, score_forecasts
from chargefed.forecasting.model import SiteModel, compute_issue_time
from chargefed.rendering.render import format_number
from chargefed.runtime.identifiers import SiteId, StationId
from cs_client.storage.station_store import StationStore
from csp_server.market.settlement import settle_day, sum_if_complete
from csp_server.provider import Provider
from csp_server.simulation.backtest import Backtest, BacktestSettings, SiteResult
from csp_server.simulation.benefits import PoolOutcome
from csp_server.simulation.demo_fleet import POISONER
from csp_server.storage import history

PRINTED_DAYS = 5


def score_stations(
    provider: Provider,
    stations_directory: Path,
    fleet: Mapping[StationId, DemandSeries],
    days: Sequence[date],
) -> Backtest:
    """Forecast `days` with the model that each station stored after the campaign."""
    with provider.database.begin_read() as db:
        members, awards = history.read_state(db).members, history.get_award_totals(db)
        reports = history.list_round_reports(db)
    first_model = SiteModel.from_shared_weights(load_shipped_weights(), 0)
    sites = []
    for station_id, original in sorted(fleet.items()):
        store, member = StationStore(stations_directory / station_id), members[station_id]
        model = store.load_site_models([original.site_id]).get(original.site_id, first_model)
        series = replace(original, site_id=SiteId(station_id))
        forecasts = {
            method: [
                site_model.forecast_day(series, day, compute_issue_time(day, series.timezone))
                for day in days
            ]
            for method, site_model in (("federation", model), ("first-model", first_model))
        }
        forecasts["last-week"] = [forecast_last_week(series, day) for day in days]
        sites.append(
            SiteResult(
                actual_demand=series,
                forecasts=forecasts["federation"],
                scores={method: score_forecasts(f, series) for method, f in forecasts.items()},
                attacker=station_id == POISONER,
                dequeued_round=member.dequeued_round,
                trust=member.trust,
                cluster=member.cluster,
                reward_kwh=awards.get(station_id, 0.0),
                private_share=model.private_share,
                alone_forecasts=forecasts["first-model"],
                dequeued_from=days[0] if member.dequeued else None,
            )
        )
    return Backtest(BacktestSettings(len(days)), days, sites, reports)


def build_station_table(result: Backtest, *, simulated: bool) -> Table:
    table = Table(
        title=f"{'Simulated sites' if simulated else 'Your sites'}, {len(result.reports)} rounds",
        caption=f"Quantile loss per kWh, {result.days[0]} to {result.days[-1]}",
        box=None,
    )
    table.add_column("Station", overflow="fold")
    for heading in ("Error", "First\nmodel's", "Last\nweek's", "Trust", "Award\n(kWh)"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("State", no_wrap=True)
    for site in result.sites:
        table.add_row(
            Text(site.site_id),
            *(format_number(score.wql, 3) for score in site.scores.values()),
            f"{site.trust:.0%}",
            f"{site.reward_kwh:.0f}",
            "active" if site.dequeued_round is None else "dequeued",
        )
    return table


def build_day_table(outcome: PoolOutcome) -> Table:
    table = Table(title="The pool's last settled days", box=None)
    table.add_column("Day")
    for heading in ("Bid (kWh)", "Meter (kWh)", "Imbalance (kWh)", "Cost"):
        table.add_column(heading, justify="right")
    for portfolio in outcome.pool.portfolios[-PRINTED_DAYS:]:
        meter_kwh = outcome.pool.meter.get_kwh_at(portfolio.starts)
        day = settle_day(portfolio.bid, meter_kwh, outcome.valuation.spreads)
        energies = portfolio.bid.sum(), sum_if_complete(meter_kwh), day.absolute_imbalance_kwh
        table.add_row(str(portfolio.day), *map(format_number, energies), format_number(day.cost, 2))
    return table

"""Render the self-contained report.html of the demo and the backtest."""

import numpy as np

from chargefed.rendering.figures import (
    MAX_NAMED_TRACES,
    Figure,
    build_demand_figure,
    build_forecast_figure,
    build_training_figure,
    build_trust_figure,
)
from chargefed.rendering.render import PageRenderer
from chargefed.runtime.identifiers import StationId
from csp_server.simulation.backtest import METHODS, Backtest
from csp_server.simulation.benefits import RECOMMENDATION_TEXTS, PoolOutcome
from csp_server.simulation.pool import PoolBacktest
from csp_server.simulation.pool_summary import format_bid_summary, list_pool_assumptions
from csp_server.simulation.replay import STRATEGIES, Replay
from csp_server.simulation.replay_summary import list_assumptions

MAX_PLOTTED_SITES = 40
SITE_DAYS = 7
FLEET_DAYS = 14


def render_report_html(
    result: Backtest,
    outcome: PoolOutcome,
    *,
    title: str,
    simulated: bool,
    replay: Replay | None = None,
) -> str:
    sites = sorted(result.sites, key=lambda site: -site.scores["federation"].delivered_kwh)
    honest = [site for site in sites if not site.attacker]
    scores, reports = result.scores, result.reports
    baseline = "alone" if "alone" in scores else "first-model"
    gains = [gain for site in honest if (gain := site.compute_gain_over(baseline)) is not None]
    federation_wql = scores["federation"].wql
    return PageRenderer("csp_server.simulation").render_single_file(
        "report.html",
        title=title,
        simulated=simulated,
        result=result,
        sites=sites,
        honest=honest,
        methods=METHODS,
        scores=scores,
        gains={
            m: 1 - federation_wql / s.wql if s.wql and federation_wql else None
            for m, s in scores.items()
        },
        baseline=baseline,
        site_gains=gains,
        outcome=outcome,
        advice=[outcome.sites[site.site_id].recommendation for site in honest],
        advice_texts=RECOMMENDATION_TEXTS,
        bid_summary=format_bid_summary(outcome),
        pool_assumptions=list_pool_assumptions(outcome),
        bid_figure=_build_bid_figure(outcome.pool),
        fleet_days=min(FLEET_DAYS, len(result.days)),
        site_days=min(SITE_DAYS, len(result.days)),
        site_figures={
            site.site_id: build_forecast_figure(site.forecasts[-SITE_DAYS:], site.actual_demand)
            for site in sites[:MAX_PLOTTED_SITES]
            if site.scores["federation"].delivered_kwh
        },
        trust_figure=_build_trust_figure(result),
        training_figure=build_training_figure(
            [r.round for r in reports], [r.loss for r in reports]
        ),
        reasons={
            name: station_result.reason
            for report in reversed(reports)
            for name, station_result in report.stations.items()
            if station_result.dequeued
        },
        replay=replay,
        strategies=STRATEGIES,
        assumptions=list_assumptions(replay) if replay else [],
    )


def _build_bid_figure(pool: PoolBacktest) -> Figure:
    shown = pool.starts >= pool.portfolios[-FLEET_DAYS:][0].starts[0]
    figure = build_demand_figure(
        pool.starts[shown],
        pool.calendar.timezone,
        pool.calendar.resolution_minutes,
        pool.bid[shown],
        quantiles=pool.quantiles[shown],
        delivered=pool.meter_kwh[shown],
    )
    figure["data"][-1]["name"] = "Bid"
    return figure


def _build_trust_figure(result: Backtest) -> Figure:
    """Plot trust per station. For a large fleet, plot the lowest few and the others' range."""
    sites = sorted(result.sites, key=lambda site: site.trust)
    trust = np.full((len(sites), len(result.reports)), np.nan)
    for column, report in enumerate(result.reports):
        for row, site in enumerate(sites):
            if station_result := report.stations.get(StationId(site.site_id)):
                trust[row, column] = station_result.trust
    count = len(sites) if len(sites) <= MAX_NAMED_TRACES else MAX_NAMED_TRACES // 2
    trust_by_station: dict[str, np.ndarray] = {
        site.site_id: row for site, row in zip(sites[:count], trust, strict=False)
    }
    rounds = [report.round for report in result.reports]
    return build_trust_figure(
        rounds, trust_by_station, result.settings.policy.min_trust, trust[count:]
    )

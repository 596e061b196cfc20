"""The values of the Overview page."""

from chargefed.rendering.figures import (
    build_training_figure,
)
from csp_server.admin import operations
from csp_server.dashboard import attention
from csp_server.dashboard.pages.portfolio import summarise_portfolio
from csp_server.dashboard.pages.stations import HISTORY_ROUNDS, STATES
from csp_server.dashboard.request_context import RequestContext, Values
from csp_server.dashboard.settlement_plots import build_bid_figure
from csp_server.storage import views


def build_overview_page(context: RequestContext) -> Values:
    db, settings = context.db, context.provider.settings
    status, rounds = operations.get_status(db), views.list_campaign_rounds(db, HISTORY_ROUNDS)
    attention_items = list(attention.list_station_items(status.stations, settings, context.now))
    figures = {
        "training": build_training_figure([r.round for r in rounds], [r.loss for r in rounds])
    }
    review, energy = context.load_alert_review(), context.load_energy()
    if review:
        attention_items = [*attention.list_guard_items(review), *attention_items]
    if energy:
        attention_items += attention.list_energy_items(energy)
        figures["portfolio"] = build_bid_figure(context, energy.portfolio)
    is_idle = rounds and not status.training
    next_campaign_at = (
        rounds[-1].closed_at + settings.schedule.retrain_days * 86_400 if is_idle else None
    )
    return {
        "day": context.day,
        "gate": settings.schedule.gate,
        "freeze_at": context.provider.build_calendar(context.zone).get_freeze_timestamp(
            context.day
        ),
        "loading": review is None or energy is None,
        "portfolio": energy and summarise_portfolio(energy.portfolio),
        "stations": {
            "connected": sum(station.connected for station in status.stations),
            **{state: sum(s.state == state for s in status.stations) for state in STATES},
        },
        "training": {
            "open": status.training,
            "campaign": status.campaign,
            "round": status.round,
            "model_version": status.model_version,
            "min_stations": settings.schedule.min_stations,
            "next_campaign_at": next_campaign_at,
            "rounds": [row._asdict() for row in rounds],
        },
        "attention": attention_items,
        "figures": figures,
    }

"""Downloads. Each is computed from the database per request, without a cache."""

from functools import cache, partial

from starlette.responses import Response

from chargefed.runtime.local_time import format_local_time
from chargefed.tables.writing import format_csv
from csp_server.admin import settlement_service
from csp_server.admin.portfolio_service import explain_missing_bid, load_portfolio
from csp_server.dashboard.request_context import NotFoundError, RequestContext
from csp_server.market import portfolio_table
from csp_server.market.portfolio import Portfolio
from csp_server.market.settlement_report import SUMMED_KEYS
from csp_server.storage import ledger


def export_rewards_csv(context: RequestContext) -> Response:
    format_time = cache(partial(format_local_time, zone=context.zone))
    rows = (
        (station, campaign, format_time(settled_at), kwh)
        for station, campaign, settled_at, kwh, _ in ledger.list_award_rows(context.db)
    )
    return _build_attachment(
        "rewards.csv", format_csv(["station", "campaign", "settled_at", "kwh"], rows)
    )


def export_redemptions_csv(context: RequestContext) -> Response:
    rows = (
        (row.station, row.reference, format_local_time(row.redeemed_at, context.zone), row.kwh)
        for row in ledger.list_redemption_rows(context.db)
    )
    header = ["station", "reference", "redeemed_at", "kwh"]
    return _build_attachment("redemptions.csv", format_csv(header, rows))


def export_settlement_csv(context: RequestContext) -> Response:
    values = settlement_service.load_month(context.provider, context.db, context.month).values
    header = ["day", "state", "position", "pricing", "prices", *SUMMED_KEYS]
    rows = ([*(day[key] for key in header), "; ".join(day["notes"])] for day in values["days"])
    text = format_csv([*header, "notes"], rows)
    return _build_attachment(f"settlement-{values['month']}.csv", text)


def export_portfolio_csv(context: RequestContext) -> Response:
    portfolio = _load_usable_portfolio(context)
    text = portfolio_table.format_portfolio_csv(portfolio, context.query.unit, context.query.lot)
    return _build_attachment(f"portfolio-{portfolio.day}.csv", text)


def export_portfolio_json(context: RequestContext) -> Response:
    portfolio = _load_usable_portfolio(context)
    text = portfolio_table.format_portfolio_json(portfolio, context.query.unit, context.query.lot)
    return Response(text, media_type="application/json")


def _load_usable_portfolio(context: RequestContext) -> Portfolio:
    portfolio = load_portfolio(context.provider, context.db, context.day)
    if not portfolio.has_usable_forecast:  # A program would bid its zeros.
        raise NotFoundError(explain_missing_bid(portfolio))
    return portfolio


def _build_attachment(name: str, text: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(text, headers=headers, media_type="text/csv")

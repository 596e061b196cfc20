"""The values of the Portfolio page."""

from csp_server.admin.portfolio_service import explain_missing_bid
from csp_server.dashboard.request_context import RequestContext, Values
from csp_server.dashboard.settlement_plots import build_bid_figure
from csp_server.market.portfolio import BidState, Portfolio

STATE_NOTES: dict[BidState, str] = {
    "provisional": "it can change until it is frozen",
    "frozen": "nothing changes it any more",
    "late": "there was nothing to bid from at the freeze time",
    "settled": "frozen, and compared with the meter",
}


def build_portfolio_page(context: RequestContext) -> Values:
    energy = context.load_energy()
    portfolio = energy.portfolio if energy else None
    shares = [
        s for s in (portfolio.shares if portfolio else ()) if context.query.matches(s.name, s.basis)
    ]
    shares.sort(key=lambda share: (not share.is_estimated, -(share.kwh or 0)))
    return {
        "day": context.day,
        "portfolio": portfolio and summarise_portfolio(portfolio),
        "shares": context.query.paginate(shares),
        "figures": {"portfolio": portfolio and build_bid_figure(context, portfolio)},
    }


def summarise_portfolio(portfolio: Portfolio) -> Values:
    """`usable` means that there is a bid, and `ready` that it is not mostly estimated."""
    is_usable = portfolio.has_usable_forecast
    return {
        "usable": is_usable,
        "ready": portfolio.is_ready,
        "state": portfolio.state,
        "state_note": STATE_NOTES[portfolio.state],
        "frozen_at": portfolio.frozen_at,
        "problem": None if is_usable else explain_missing_bid(portfolio),
        "expected_kwh": float(portfolio.mean.sum()),
        "bid_kwh": float(portfolio.bid.sum()),
        "bid_quantile": portfolio.bid_level,
        "imbalance_pricing": portfolio.settings.imbalance_pricing,
        "estimated_share": portfolio.estimated_share if is_usable else None,
        "stations": len(portfolio.shares),
        "estimated_stations": sum(share.is_estimated for share in portfolio.shares),
    }

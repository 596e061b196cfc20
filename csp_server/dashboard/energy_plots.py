"""The portfolio's figure, as a plain dictionary that `plots.js` draws."""

from chargefed.rendering.figures import BLUE, GREY, ORANGE, Figure, build_band_traces
from chargefed.rendering.plan_page import (
    build_edge_axis,
    build_panel_axis,
    build_step_trace,
    repeat_last,
)
from csp_server.market.portfolio import Portfolio


def build_portfolio_figure(portfolio: Portfolio) -> Figure:
    low, high = (repeat_last(portfolio.quantiles[:, index]) for index in (0, -1))
    traces = [
        *build_band_traces("80% band", low, high, shape="hv"),
        build_step_trace("Mean", portfolio.mean, BLUE),
        build_step_trace("Bid", portfolio.bid, ORANGE),
    ]
    if portfolio.estimated.any():
        traces.append(build_step_trace("Estimated part", portfolio.estimated, GREY, "dot"))
    traces[0]["x"], times = build_edge_axis(portfolio.starts, portfolio.timezone)
    return {
        "data": traces,
        "layout": {"xaxis": times, "yaxis": build_panel_axis("kWh per interval", 0, 1)},
    }

"""Figures of the bid against the meter total, as plain dictionaries that `plots.js` draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from chargefed.rendering.figures import (
    GREEN,
    GREY,
    INK,
    ORANGE,
    Figure,
    Values,
    build_axis,
)
from chargefed.rendering.plan_page import build_edge_axis, build_step_trace
from csp_server.dashboard.energy_plots import build_portfolio_figure
from csp_server.dashboard.request_context import RequestContext
from csp_server.market.portfolio import Portfolio
from csp_server.market.settlement_report import SettlementDay
from csp_server.storage.settlement import load_intervals


def build_bid_figure(context: RequestContext, portfolio: Portfolio) -> Figure:
    """Plot `portfolio`, with the meter total as far as that is known."""
    figure, step_s = build_portfolio_figure(portfolio), 60 * portfolio.resolution_minutes
    meter_kwh = load_intervals(context.db, "meter", portfolio.starts, step_s)
    figure["data"] += _build_step_traces(("Meter", meter_kwh, INK, "solid"))
    return figure


def build_day_figure(day: SettlementDay) -> Figure:
    traces = _build_step_traces(
        ("Meter", day.meter_kwh, INK, "solid"),
        ("Bid", day.bid_kwh, ORANGE, "solid"),
        ("Traded position", day.traded_kwh, GREEN, "solid"),
        ("Baseline", day.baseline_kwh, GREY, "dot"),
    )
    times, time_axis = build_edge_axis(day.starts, day.timezone, day.step_s)
    energy_axis = build_axis(f"kWh per {day.step_s // 60} min", rangemode="tozero")
    return {
        "data": [trace | {"x": times} for trace in traces[:1]] + traces[1:],
        "layout": {"xaxis": time_axis, "yaxis": energy_axis, "showlegend": True},
    }


def build_month_figure(rows: Sequence[dict[str, Any]]) -> Figure:
    """Plot the daily totals of `rows`, which come from `SettlementDay.to_dict`."""
    traces: list[Figure] = [
        {"type": "bar", "name": name, "y": [row[key] for row in rows], "marker": {"color": colour}}
        for name, key, colour in (("Position", "position_kwh", ORANGE), ("Meter", "meter_kwh", INK))
    ]
    traces[0]["x"] = [int(row["day"][-2:]) for row in rows]
    day_axis = build_axis("Day of the month", type="category", nticks=16, tickangle=0)
    energy_axis = build_axis("kWh per day", rangemode="tozero", hoverformat=",.1f")
    return {"data": traces, "layout": {"xaxis": day_axis, "yaxis": energy_axis}}


def _build_step_traces(*lines: tuple[str, Values, str, str]) -> list[Figure]:
    """Leave out unknown lines."""
    return [
        build_step_trace(name, values, colour, dash)
        for name, values, colour, dash in lines
        if not np.isnan(values).all()
    ]

"""The figure and the single-file page of energy plans."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chargefed.planning.files import list_plan_warnings, summarise_plans
from chargefed.planning.plan import Plan
from chargefed.rendering.figures import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PINK,
    RED,
    Figure,
    Values,
    build_axis,
    build_line_trace,
    build_time_axis,
)
from chargefed.rendering.render import PageRenderer
from chargefed.runtime.local_time import get_local_day

MAX_SITE_FIGURES = 50  # per period; every site has a row in the table
# A limit above this multiple of the highest power would flatten the other traces.
MAX_PLOTTED_LIMIT_RATIO = 2


def render_plan_page(plans: Sequence[Plan]) -> str:
    """Render one HTML file, with a section for each set of `plans` with the same intervals."""
    site_ids = {plan.site_id for plan in plans}
    subject = plans[0].site_id if len(site_ids) == 1 else f"{len(site_ids):,} sites"
    return PageRenderer("chargefed.rendering").render_single_file(
        "plan.html", title=f"Energy plan for {subject}", periods=build_plan_periods(plans)
    )


def build_plan_periods(plans: Sequence[Plan]) -> list[dict[str, Any]]:
    """Return the arguments of the `plan_period` macro, in the order of the periods' starts."""
    groups: dict[tuple[int, int, int, str], list[Plan]] = {}
    for plan in plans:
        groups.setdefault((plan.start, plan.end, plan.step_s, plan.timezone), []).append(plan)
    return [_build_period(group) for _, group in sorted(groups.items())]


def _build_period(plans: Sequence[Plan]) -> dict[str, Any]:
    first, totals = plans[0], summarise_plans(plans)
    days = dict.fromkeys(get_local_day(t, first.timezone) for t in (first.start, first.end - 1))
    sites = [
        values
        | {
            "min_limit_kw": float(plan.schedule.grid_limit_kw.min()),
            "max_limit_kw": float(plan.schedule.grid_limit_kw.max()),
        }
        for plan, values in zip(plans, totals.pop("sites"), strict=True)
    ]
    by_priority = sorted(plans, key=lambda p: (not list_plan_warnings(p), -p.summary.demand_kwh))
    plotted = by_priority[:MAX_SITE_FIGURES] if len(plans) > 1 else []
    return {
        "label": " to ".join(map(str, days)),
        "timezone": first.timezone,
        "totals": totals,
        "sites": sites,
        "figure": build_plan_figure(plans),
        "site_figures": {plan.site_id: build_plan_figure([plan]) for plan in plotted},
    }


def build_plan_figure(plans: Sequence[Plan]) -> Figure:
    """Plot power, battery level and price, summed over `plans` with identical intervals."""
    first = plans[0]

    def sum_column(column: str) -> Values:
        return np.sum([getattr(plan.schedule, column) for plan in plans], axis=0)

    demand, grid, limit = map(sum_column, ("demand_kw", "grid_kw", "grid_limit_kw"))
    is_limit_near = limit.min() < MAX_PLOTTED_LIMIT_RATIO * max(demand.max(), grid.max())
    traces = [
        build_step_trace("Unmanaged demand", demand, GREY, "dot"),
        build_step_trace("Charging", sum_column("charging_kw"), ORANGE),
        build_step_trace("Grid import", grid, BLUE),
        build_step_trace("Grid limit", limit, RED, "dash")
        | {"visible": True if is_limit_near else "legendonly"},
    ]
    if (shortfall := sum_column("shortfall_kwh")).round(4).any():
        traces.append(build_step_trace("Shortfall", shortfall * 3600 / first.step_s, PINK))
    price = first.schedule.price_per_mwh
    traces.append(build_step_trace("Price", price, INK) | {"yaxis": "y2"})
    if first.price_estimated_from:
        estimate = np.where(first.starts >= first.price_estimated_from, price, np.nan)
        traces.append(
            build_step_trace("Estimated price", estimate, ORANGE, "dot") | {"yaxis": "y2"}
        )
    axes = {
        "yaxis": build_panel_axis("kW", 0.3, 1),
        "yaxis2": build_panel_axis("Price per MWh", 0, 0.24),
    }
    if (stored := sum_column("battery_kwh")).any():
        # Levels are those at an interval's end.
        traces.append(build_line_trace("Battery", np.r_[np.nan, stored], GREEN) | {"yaxis": "y3"})
        axes |= {
            "yaxis": build_panel_axis("kW", 0.52, 1),
            "yaxis3": build_panel_axis("Stored kWh", 0.29, 0.47),
        }
    traces[0]["x"], times = build_edge_axis(first.starts, first.timezone, first.step_s)
    layout = {"xaxis": times | {"anchor": "y2"}, "hoversubplots": "axis", **axes}
    return {"data": traces, "layout": layout}


def build_edge_axis(
    starts: NDArray[np.int64], zone: str, step_s: int | None = None
) -> tuple[list[str], Figure]:
    """Build an axis of interval edges, with ticks on both occurrences of a repeated hour."""
    labels, axis = build_time_axis(
        np.r_[starts, starts[-1] + (step_s or starts[1] - starts[0])], zone
    )
    # A label is "Sun 26 Oct 02:00 CEST".
    local_times = [label.rpartition(" ")[0] for label in labels]
    ticks = dict(zip(axis["tickvals"], axis["ticktext"], strict=True))
    if len(set(local_times)) < len(labels):
        repeated = [
            index
            for index, local_time in enumerate(local_times)
            if local_time.endswith(":00") and local_times.count(local_time) > 1
        ]
        if repeated:
            last = repeated[-1]
            for label in labels[repeated[0] : 2 * last - repeated[0] + 1]:
                ticks.pop(label, None)
            ticks |= {labels[i]: "<br>".join(labels[i].split()[-2:]) for i in repeated}
    values = [label for label in labels if label in ticks]
    return labels, axis | {"tickvals": values, "ticktext": [ticks[label] for label in values]}


def repeat_last(values: Values) -> Values:
    """Append the last value, so that its step reaches the end of its interval."""
    return np.r_[values, values[-1]]


def build_step_trace(name: str, values: Values, colour: str, dash: str = "solid") -> Figure:
    return build_line_trace(name, repeat_last(values), colour, dash=dash, shape="hv")


def build_panel_axis(title: str, bottom: float, top: float) -> Figure:
    return build_axis(title, domain=[bottom, top], rangemode="tozero")

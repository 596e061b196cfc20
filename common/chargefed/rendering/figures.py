"""Forecast, trust and training figures, as plain dictionaries that `plots.js` draws."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from html import escape
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.runtime.local_time import find_zone

Figure = dict[str, Any]
Values = NDArray[np.float64]

# Okabe and Ito's colours, which stay distinct with any common colour blindness.
BLUE, ORANGE, GREEN, RED, PINK, SKY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
)
INK, GREY = "#222222", "#767676"
MAX_NAMED_TRACES = 8
_MAX_TICKS = 7


def build_forecast_figure(
    forecasts: Sequence[DayForecast], actual_demand: DemandSeries | None = None
) -> Figure:
    """Plot `forecasts`, which are consecutive days of one site."""
    starts = np.concatenate([forecast.starts for forecast in forecasts])
    return build_demand_figure(
        starts,
        forecasts[0].timezone,
        forecasts[0].resolution_minutes,
        np.concatenate([forecast.mean for forecast in forecasts]),
        quantiles=np.concatenate([forecast.quantiles for forecast in forecasts]),
        delivered=actual_demand.get_kwh_at(starts) if actual_demand else None,
    )


def build_demand_figure(
    starts: NDArray[np.int64],
    zone: str,
    resolution_minutes: int,
    mean: Values,
    *,
    quantiles: Values | None = None,
    delivered: Values | None = None,
) -> Figure:
    traces = (
        []
        if quantiles is None
        else build_band_traces("80% band", quantiles[:, 0], quantiles[:, -1])
    )
    if delivered is not None:
        traces.append(build_line_trace("Delivered", delivered, INK, width=1))
    traces.append(build_line_trace("Forecast mean", mean, BLUE))
    traces[0]["x"], times = build_time_axis(starts, zone)
    energy_axis = build_axis(f"kWh per {resolution_minutes} min", rangemode="tozero")
    return {"data": traces, "layout": {"xaxis": times, "yaxis": energy_axis}}


def build_trust_figure(
    rounds: Sequence[int],
    trust_by_station: Mapping[str, Values],
    min_trust: float,
    other_trust: Values | None,
) -> Figure:
    """Plot trust by round, NaN without a result. `other_trust` has one row per station."""
    traces = []
    if other_trust is not None and len(other_trust):
        lowest, highest = np.fmin.reduce(other_trust), np.fmax.reduce(other_trust)
        traces += build_band_traces(f"Range of {len(other_trust)} others", lowest, highest)
    colours = cycle([BLUE, ORANGE, GREEN, PINK, SKY, INK, GREY])
    for name, trust in trust_by_station.items():
        colour = RED if (trust < min_trust).any() else next(colours)
        # plotly.js reads tags and entities in a name.
        traces.append(_add_markers(build_line_trace(escape(name, quote=False), trust, colour)))
    traces.append(
        build_line_trace("Trust line", np.full(len(rounds), min_trust), GREY, dash="dash", width=1)
    )
    traces[0]["x"] = list(rounds)
    trust_axis = build_axis("Trust", range=[0, 1.05], tickformat=".0%")
    return {"data": traces, "layout": {"xaxis": _build_round_axis(rounds), "yaxis": trust_axis}}


def build_training_figure(rounds: Sequence[int], losses: Sequence[float | None]) -> Figure:
    trace = build_line_trace(
        "Median held-out loss", np.array(losses, dtype=np.float64), BLUE, precision=5
    )
    layout: Figure = {
        "xaxis": _build_round_axis(rounds),
        "yaxis": build_axis("Held-out loss"),
        "showlegend": False,
    }
    if finite_losses := [loss for loss in losses if loss]:
        # An auto-scaled axis would make noise of a few thousandths look like a trend.
        layout["yaxis"]["range"] = [0.97 * min(finite_losses), 1.03 * max(finite_losses)]
    return {"data": [_add_markers(trace) | {"x": list(rounds)}], "layout": layout}


def build_line_trace(
    name: str, values: Values, colour: str, precision: int = 3, **style: Any
) -> Figure:
    """Build a trace without `x`; `plots.js` copies that from the first trace."""
    y = [value if math.isfinite(value) else None for value in values.round(precision).tolist()]
    return {"name": name, "y": y, "mode": "lines", "line": {"color": colour, **style}}


def _add_markers(trace: Figure) -> Figure:
    """Add markers to `trace`, since a line of one point is invisible."""
    return trace | {"mode": "lines+markers", "marker": {"size": 4}}


def build_band_traces(name: str, low: Values, high: Values, shape: str = "linear") -> list[Figure]:
    filled = {"fill": "tonexty", "fillcolor": "rgba(0,114,178,0.18)"}
    return [
        build_line_trace("Lower edge", low, BLUE, width=0, shape=shape) | {"showlegend": False},
        build_line_trace(name, high, BLUE, width=0, shape=shape) | filled,
    ]


def build_axis(title: str, **options: Any) -> Figure:
    return {"title": {"text": title}, **options}


def _build_round_axis(rounds: Sequence[int]) -> Figure:
    return build_axis(
        "Round", tickformat="d", **({"dtick": 1} if len(rounds) <= _MAX_TICKS else {})
    )


def build_time_axis(starts: NDArray[np.int64], zone: str) -> tuple[list[str], Figure]:
    """Build a categorical axis, since local times repeat when daylight saving time ends."""
    times = [datetime.fromtimestamp(start, find_zone(zone)) for start in starts.tolist()]
    labels = [f"{time:%a %d %b %H:%M %Z}" for time in times]
    span_h = (starts[-1] - starts[0]) / 3600
    one_day = span_h <= 25
    hours, tick_format = (
        (1 if span_h <= _MAX_TICKS else 3, "%H:%M") if one_day else (24, "%a<br>%d %b")
    )
    ticks = [i for i, time in enumerate(times) if time.minute == 0 and time.hour % hours == 0]
    if not one_day:
        ticks = ticks[:: 1 + len(ticks) // (_MAX_TICKS + 1)]
    return labels, build_axis(
        f"Time in {zone}",
        type="category",
        tickvals=[labels[i] for i in ticks],
        ticktext=[f"{times[i]:{tick_format}}" for i in ticks],
    )

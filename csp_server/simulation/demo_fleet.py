"""The demo's sites: simulated, or the busiest in the user's data."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np

from chargefed.demand.options import ReadOptions
from chargefed.demand.reading import read_demand
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.forecasting.simulated_weather import simulate_weather
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.local_time import format_local_time, get_local_day
from chargefed.tables.writing import format_csv

HONEST_STATIONS = 5
POISONER = StationId("poisoner")
RESOLUTION_MINUTES = 15
SIMULATED_DAYS = 180
RANKING_WINDOW_S = 56 * 86_400


def choose_fleet(
    data: Sequence[Path], timezone: str, options: ReadOptions, now: float
) -> dict[StationId, DemandSeries]:
    """Return each station's series: read from `data`, or simulated up to `now` if it is empty."""
    sites = _read_busiest_sites(data, timezone, options) if data else _simulate_sites(timezone, now)
    fleet = {POISONER: sites[: HONEST_STATIONS + 1][-1]}
    for number, series in enumerate(sites[:HONEST_STATIONS], 1):
        ascii_name = (
            unicodedata.normalize("NFKD", series.site_id).encode("ascii", "ignore").decode()
        )
        name = "-".join(re.findall("[a-z0-9]+", ascii_name.lower()))[:36].rstrip("-") or "site"
        fleet[StationId(f"{name}-{number}" if name in (*fleet, "provider") else name)] = series
    return fleet


def format_series_csv(series: DemandSeries) -> str:
    known = ~np.isnan(series.kwh)
    pairs = zip(series.starts[known].tolist(), series.kwh[known].round(4).tolist(), strict=True)
    rows = (
        (series.site_id, format_local_time(start, series.timezone), kwh) for start, kwh in pairs
    )
    return format_csv(["site", "start", "kwh"], rows)


def _simulate_sites(timezone: str, now: float) -> list[DemandSeries]:
    """The sites share a response to the weather, which the first model does not know."""
    end = get_local_day(now, timezone) + timedelta(days=1)
    weather = simulate_weather(SIMULATED_DAYS, end=end, timezone=timezone, seed=0)
    fleet = simulate_fleet(
        HONEST_STATIONS + 1,
        SIMULATED_DAYS,
        end=end,
        weather=weather,
        timezone=timezone,
        resolution_minutes=RESOLUTION_MINUTES,
        seed=0,
    )
    return [replace(series.until(now), weather=weather) for series in fleet]


def _read_busiest_sites(
    data: Sequence[Path], timezone: str, options: ReadOptions
) -> list[DemandSeries]:
    dataset = read_demand(
        data, timezone=timezone, resolution_minutes=RESOLUTION_MINUTES, options=options
    )
    sites = list(dataset.series.values())
    since = max((series.end for series in sites), default=0) - RANKING_WINDOW_S
    recent = {series.site_id: np.nansum(series.kwh[series.starts >= since]) for series in sites}
    if not any(recent.values()):
        raise InputError("the data holds no charging; `cs-client inspect` shows why")
    return sorted((s for s in sites if recent[s.site_id] > 0), key=lambda s: -recent[s.site_id])

"""Simulated exports of an owner with several sites."""

from dataclasses import replace
from datetime import date

from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.local_time import format_local_time, get_local_timestamp
from chargefed.tables.writing import format_csv

TIMEZONE = "Europe/Berlin"
TODAY = date(2025, 6, 2)
NOW = get_local_timestamp(TODAY, TIMEZONE, 9)
HOSTILE_NAME = "../<b>=Café\x1b[2J"


def simulate_sites(names, days=40, end=TODAY, seed=1):
    fleet = simulate_fleet(
        len(names), days, end=end, timezone=TIMEZONE, resolution_minutes=60, seed=seed
    )
    return {name: replace(s, site_id=name) for name, s in zip(names, fleet, strict=True)}


def write_export(path, series_by_site):
    rows = (
        (name, format_local_time(start, TIMEZONE), round(kwh, 3))
        for name, series in series_by_site.items()
        for start, kwh in zip(series.starts.tolist(), series.kwh.tolist(), strict=True)
    )
    path.parent.mkdir(exist_ok=True)
    path.write_text(format_csv(["site", "start", "kwh"], rows), encoding="utf-8")
    return path

"""Savings of plans on real fleets, and the CPU time to compute them.

python -m benchmarks.energy [savings] [speed] [--data DIRECTORY]
"""

import argparse
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np

from benchmarks.resource_usage import measure_process
from chargefed.demand.reading import read_demand
from chargefed.forecasting.forecast_table import format_forecast_csv
from chargefed.forecasting.metrics import forecast_recent_days
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.planning.demand_distribution import DemandDistribution
from chargefed.planning.price_file import read_prices
from chargefed.planning.site import Battery, Site
from chargefed.planning.site_planning import plan_site
from chargefed.runtime.files import read_toml
from chargefed.runtime.local_time import get_local_timestamp
from csp_server.simulation.replay import (
    STRATEGIES,
    build_assumed_site,
    compare_strategies,
    replay_site,
)

ZONES = {"dundee": "Europe/London", "sap": "Europe/Paris"}
# The year of the German prices. A fleet's data is cut at the end of that year.
PRICE_YEARS = {"dundee": 2018, "sap": 2019}
DAYS = 56

SPEED_ZONE = "Europe/Amsterdam"
SPEED_SITE = f"""timezone = "{SPEED_ZONE}"
grid_limit_kw = 150
demand_charge_per_kw = 10
month_peak_kw = 30
flexible_share = 0.3
[battery]
capacity_kwh = 80
power_kw = 40
initial_kwh = 40
"""


def compute_forecasts(fleet):
    from csp_server.simulation.backtest import BacktestSettings, run_backtest

    result = run_backtest(fleet, BacktestSettings(DAYS, compare=False))
    return [forecast for site in result.sites for forecast in site.forecasts]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def measure_savings(data_directory: Path) -> None:
    for name, year in PRICE_YEARS.items():
        path, zone = data_directory / "fleets" / f"{name}.csv.gz", ZONES[name]
        end = get_local_timestamp(date(year + 1, 1, 1), zone)
        series_by_site = read_demand([path], timezone=zone, resolution_minutes=60).series
        fleet = [series.until(end) for series in series_by_site.values()]
        forecasts = compute_forecasts(fleet)
        prices = read_prices(data_directory / "prices" / f"entsoe-de-{year}.csv", ZONES[name])
        print(f"\n{name}, {forecasts[0].day} to {forecasts[-1].day}")
        with ProcessPoolExecutor() as executor:
            compare_plans(fleet, forecasts, prices, executor)


def compare_plans(fleet, forecasts, prices, executor: Executor) -> None:
    site_forecasts = [[f for f in forecasts if f.site_id == series.site_id] for series in fleet]

    def replay_fleet(reactive=True, changes=None, **sizing):
        sites = [
            build_assumed_site(series, days[0].day, **sizing).model_copy(update=changes)
            for series, days in zip(fleet, site_forecasts, strict=True)
        ]
        replay = partial(replay_site, reactive=reactive)
        outcomes = executor.map(replay, site_forecasts, fleet, repeat(prices), sites)
        return compare_strategies(list(outcomes))

    default = replay_fleet()
    print_row(
        "Strategy", "Cost", "Sum of peaks, kW", "Unserved kWh", "Share of the possible saving"
    )
    for key, outcome in default.outcomes.items():
        figures = (f"{x:,.0f}" for x in (outcome.cost, outcome.peak_kw, outcome.unserved_kwh))
        print_row(STRATEGIES[key], *figures, f"{default.compute_foresight_share(key):.1%}")
    no_battery = {"battery": Battery(capacity_kwh=0, power_kw=0), "flexible_share": 0.3}
    print_row("Variation", "Possible saving", "Share, forecast", "Share, last week", "Unserved kWh")
    for label, options in {
        "Battery twice as large": {"battery_share": 0.5},
        "Battery follows its schedule only": {"reactive": False},
        "No battery, 30% may wait 4 hours": {"changes": no_battery},
    }.items():
        variant = replay_fleet(**options)
        shares = (
            f"{variant.compute_foresight_share(key):.1%}" for key in ("forecast", "last_week")
        )
        unserved = variant.outcomes["forecast"].unserved_kwh
        print_row(label, f"{variant.compute_saving('foresight'):,.0f}", *shares, f"{unserved:,.0f}")


def measure_speed(data_directory: Path, temporary_directory: Path) -> None:
    """Simulated sites in quarter-hours, with every feature on, at real Dutch prices."""
    price_file, negative_price_day = (
        data_directory / "prices" / "entsoe-nl-2023.csv",
        date(2023, 7, 2),
    )
    prices = read_prices(price_file, SPEED_ZONE)
    (temporary_directory / "site.toml").write_text(SPEED_SITE)
    site = read_toml(temporary_directory / "site.toml", Site)
    fleet = simulate_fleet(
        50, 42, end=negative_price_day, timezone=SPEED_ZONE, resolution_minutes=15, seed=7
    )
    forecasts = [forecast_recent_days(series, negative_price_day) for series in fleet]

    cpu_ms = []
    for index in range(200):
        day = date(2023, 4, 1) + timedelta(days=index)
        demand = DemandDistribution.from_forecast(replace(forecasts[index % len(fleet)], day=day))
        started_at = time.process_time()
        plan_site(demand, prices, site)
        cpu_ms.append(1000 * (time.process_time() - started_at))
    print(
        f"\nOne site-day, CPU ms: median {np.median(cpu_ms):.1f}, slowest {max(cpu_ms):.1f} of 200"
    )

    site_forecasts = [replace(forecasts[n % len(fleet)], site_id=f"site-{n}") for n in range(1000)]
    # 2 July had 15 hours of negative prices, down to -500; 12 September had none.
    for count, day in (
        (1, negative_price_day),
        (1000, date(2023, 9, 12)),
        (1000, negative_price_day),
    ):
        (temporary_directory / "forecast.csv").write_text(
            format_forecast_csv(replace(f, day=day) for f in site_forecasts[:count])
        )
        files = {
            "forecast": "forecast.csv",
            "site": "site.toml",
            "prices": price_file,
            "out": f"out-{count}-{day}",
        }
        flags = [f"--{flag}={temporary_directory / path}" for flag, path in files.items()]
        usage = measure_process("-m", "csp_server", "plan", *flags)
        print(f"`csp-server plan`, sites: {count}, {day}: {usage}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["savings", "speed"])
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {"savings", "speed"}:
        parser.error(f"unknown part {unknown.pop()!r}; choose savings or speed")
    if not (data_directory := arguments.data.resolve()).is_dir():
        parser.error(f"the public data is not in {data_directory}; name its directory with --data")
    if "savings" in arguments.parts:
        measure_savings(data_directory)
    if "speed" in arguments.parts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            measure_speed(data_directory, Path(temporary_directory))


if __name__ == "__main__":
    main()

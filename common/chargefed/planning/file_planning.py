"""Planning the sites of a forecast file from price and site files."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

from chargefed.planning.forecast_file import ForecastFile
from chargefed.planning.input_directory import list_input_files
from chargefed.planning.plan import Plan
from chargefed.planning.price_file import read_prices
from chargefed.planning.price_selection import join_prices
from chargefed.planning.prices import Prices
from chargefed.planning.site import Site
from chargefed.planning.site_planning import plan_site
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import SiteId
from chargefed.tables.dates import DateOrder


def read_joined_prices(
    path: Path, timezone: str, date_order: DateOrder | None = None, area: str | None = None
) -> Prices:
    """Read a price file, or join those of a directory. Where they overlap, the newest wins."""
    paths = [file.path for file in list_input_files(path)] if path.is_dir() else [path]
    if not paths:
        raise InputError(f"{path} contains no price file")
    return join_prices([read_prices(file, timezone, date_order, area=area) for file in paths])


def plan_from_files(
    forecast_path: Path,
    price_path: Path,
    load_sites: Callable[[Sequence[SiteId]], Mapping[SiteId, Site]],
    day: date | None = None,
    date_order: DateOrder | None = None,
    area: str | None = None,
) -> tuple[list[Plan], list[str]]:
    """Return the plans, and warnings about the inputs. Any invalid input raises InputError.

    `load_sites` maps the forecast's site names to the settings of those that are to be planned.
    """
    forecasts = ForecastFile(forecast_path, date_order)
    sites = load_sites(forecasts.site_ids)
    timezones = {site.timezone for site in sites.values()}
    prices = {zone: read_joined_prices(price_path, zone, date_order, area) for zone in timezones}
    warnings = [
        f"{site_id}: not planned: no site file"
        for site_id in forecasts.site_ids
        if site_id not in sites
    ]
    demands = []
    for site_id, site in sites.items():
        demands.append(forecasts.read_demand(site_id, site.timezone, day))
        forecasts.validate_timezone(demands[-1], site)
        warnings += [
            f"{site_id}: the forecast is marked {flag}"
            for flag in forecasts.list_status_flags(site_id)
        ]
    site_prices = [prices[site.timezone] for site in sites.values()]
    # HiGHS releases the interpreter lock while it solves.
    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        return list(executor.map(plan_site, demands, site_prices, sites.values())), warnings

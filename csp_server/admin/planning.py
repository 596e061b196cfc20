"""The provider's view of planning: its copies of stations' plans, and problems with the inputs."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date, timedelta
from functools import lru_cache
from pathlib import Path

import numpy as np
from sqlalchemy import Connection

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.planning.demand_distribution import DemandDistribution
from chargefed.planning.files import encode_file_name
from chargefed.planning.plan import Plan
from chargefed.planning.price_selection import join_prices
from chargefed.planning.prices import Prices
from chargefed.planning.site import Site
from chargefed.planning.site_validation import validate_grid_limit, validate_same_offsets
from chargefed.protocol.plan_store import PLANS_DIRECTORY, load_day_plans
from chargefed.protocol.planning_messages import compute_site_digest
from chargefed.runtime.documents import Document
from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.runtime.identifiers import SiteId, StationId
from csp_server.data_sources.input_files import InputFileCache
from csp_server.data_sources.planning_relays import build_price_relay, list_site_file_problems
from csp_server.data_sources.price_feed_status import load_feed_error
from csp_server.provider import Provider
from csp_server.storage.declarations import list_declarations
from csp_server.storage.forecasts import list_enrolled_stations, load_forecasts

PROBLEMS_FILE = "problems.json"
HOURS_PER_WEEK = 168

# One cache per process, so that a dashboard request does not parse every file again.
get_input_files = lru_cache(maxsize=1)(InputFileCache)


class StationProblems(Document):
    """`PROBLEMS_FILE`: what a station that sends its plans has reported."""

    station: StationId
    problems: tuple[str, ...]


def get_plan_directory(provider: Provider, station_id: StationId, day: date) -> Path:
    return provider.directory / PLANS_DIRECTORY / str(day) / encode_file_name(station_id)


def load_station_plans(provider: Provider, station_id: StationId, day: date) -> list[Plan]:
    return load_day_plans(get_plan_directory(provider, station_id, day))


def load_current_plans(provider: Provider, db: Connection, station_id: StationId) -> list[Plan]:
    """Return the plans that have not ended: those of today and of tomorrow."""
    now = provider.clock.now()
    days = _list_current_days(provider, db)
    return [p for day in days for p in load_station_plans(provider, station_id, day) if p.end > now]


def list_planning_problems(
    provider: Provider, db: Connection, station_id: StationId | None = None
) -> list[str]:
    """List the problems that affect `station_id`, or by default any station."""
    input_files, calendar = get_input_files(provider.directory), provider.get_market_calendar(db)
    price_files = input_files.load_prices(calendar.timezone, provider.settings.prices.area)
    feed_error = load_feed_error(input_files.prices_directory, provider.settings.prices)
    relay = build_price_relay(price_files, calendar, provider.clock.now(), feed_error)
    problems = list(relay.problems)
    if station_id is None:
        problems += list_site_file_problems(input_files, list_enrolled_stations(db))
    else:
        if error := input_files.load_sites().errors_by_site.get(SiteId(station_id)):
            problems.append(error)
        if directory := input_files.load_sites_by_station().get(station_id):
            problems += map(str, directory.errors)
    problems += _check_declared_sizes(input_files, db, station_id, provider.clock.now())
    reports = {}
    for day in _list_current_days(provider, db):
        day_directory = provider.directory / PLANS_DIRECTORY / str(day)
        name = encode_file_name(station_id) if station_id else "*"
        for path in day_directory.glob(f"{name}/{PROBLEMS_FILE}"):
            try:
                report = StationProblems.load(path)
            except ChargefedError, OSError:
                continue  # The running provider has deleted it, or will write it again.
            reports[report.station] = report.problems
    return problems + [
        f"{name}: {problem}"
        for name, reported in sorted(reports.items())
        for problem in reported
        if not problem.startswith("at the provider, ")
    ]


def _check_declared_sizes(
    input_files: InputFileCache, db: Connection, station_id: StationId | None, now: float
) -> Iterator[str]:
    """Validate the site files of stations that report no problems against their declarations."""
    site_files = input_files.load_sites().site_files
    for name, stored in list_declarations(db).items() if site_files else ():
        declaration, site_file = stored.declaration, site_files.get(SiteId(name))
        if not site_file or station_id not in (None, name) or declaration.mode != "aggregate":
            continue
        if declaration.site_count > 1:
            yield (
                f"{site_file.file.path} applies only to a site named {name}, because that station "
                f"has {declaration.site_count} sites; put each site's file in sites/{name}/"
            )
        try:
            validate_same_offsets(
                site_file.site, SiteId(name), np.array([int(now)]), declaration.timezone
            )
            if declaration.site_count == 1:
                mean_kw = np.array([declaration.weekly_kwh / HOURS_PER_WEEK])
                validate_grid_limit(site_file.site, SiteId(name), mean_kw)
        except InputError as error:
            yield str(error)


def collect_plans(provider: Provider, db: Connection, day: date) -> tuple[list[Plan], list[str]]:
    """Return the plans for `day` of the stations that send their forecasts, and warnings.

    A station's own plans are used, unless the provider's site file or prices have changed since.
    Its plan is then made here, from its forecast and the site file's initial state.
    """
    input_files, station_ids = get_input_files(provider.directory), list_enrolled_stations(db)
    price_files = input_files.load_prices(provider.get_timezone(db), provider.settings.prices.area)
    prices = join_prices(list(price_files.contents.values())) if price_files.contents else None
    site_files = input_files.load_sites().site_files
    forecasts = {str(f.site_id): f for f in load_forecasts(db, station_ids, [day])}
    warnings = [str(error) for error in price_files.errors.values()]
    warnings += list_site_file_problems(input_files, station_ids)
    station_directories, plans = input_files.load_sites_by_station(), []
    for station_id in station_ids:
        sent_plans = load_station_plans(provider, station_id, day)
        site_file = site_files.get(SiteId(station_id))
        site = site_file.site if site_file else None
        if sent_plans and (
            station_id in station_directories or _is_current(sent_plans, site, prices)
        ):
            plans += [_qualify_site_name(plan, station_id) for plan in sent_plans]
            continue
        try:
            plans.append(_plan_station(forecasts.get(station_id), site, prices))
        except ChargefedError as error:
            warnings.append(f"{station_id}: not planned: {error}")
    return plans, warnings


def _is_current(plans: list[Plan], site: Site | None, prices: Prices | None) -> bool:
    plan = plans[0]
    if len(plans) > 1 or not plan.relayed_site_digest:
        return True  # The site files are the station's, so only it can plan.
    if site is None or plan.relayed_site_digest != compute_site_digest(site):
        return False
    if prices is None:
        return True
    difference = prices.resample(plan.starts, plan.step_s) - plan.schedule.price_per_mwh
    return not (np.abs(difference) > 1e-5).any()


def _qualify_site_name(plan: Plan, station_id: StationId) -> Plan:
    if plan.site_id == str(station_id):
        return plan
    return replace(plan, site_id=SiteId(f"{station_id}/{plan.site_id}"))


def _plan_station(forecast: DayForecast | None, site: Site | None, prices: Prices | None) -> Plan:
    # Deferred so that the dashboard never imports the solver.
    from chargefed.planning.site_planning import plan_site

    if forecast is None:
        raise InputError("no forecast; only a station with send_forecasts = true sends one")
    if site is None or prices is None:
        raise InputError("no usable site file or prices")
    demand = DemandDistribution.from_forecast(forecast)
    validate_same_offsets(site, demand.site_id, demand.starts, forecast.timezone)
    return plan_site(demand, prices, site)


def _list_current_days(provider: Provider, db: Connection) -> list[date]:
    """A station's date can differ from the market's by one day."""
    today = provider.get_market_calendar(db).get_day(provider.clock.now())
    return [today + timedelta(days=offset) for offset in range(-1, 3)]

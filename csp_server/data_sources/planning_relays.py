"""Turning the operator's price and site files into what the provider relays to stations."""

from collections.abc import Collection
from datetime import timedelta

from chargefed.planning.input_directory import ReadResults
from chargefed.planning.price_selection import (
    DAY_S,
    MAX_PRICE_AGE_DAYS,
    is_unpublished,
    join_prices,
    select_plan_prices,
    slice_prices,
)
from chargefed.planning.prices import Prices
from chargefed.planning.site_files import SiteDirectory
from chargefed.protocol.planning_messages import MAX_PLANNED_SITES, PriceRelay, SiteFileRelay
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import SiteId, StationId
from chargefed.runtime.local_time import get_local_timestamp
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.data_sources.input_files import InputFileCache

RELAYED_PAST_S, RELAYED_FUTURE_S = 2 * DAY_S, 3 * DAY_S
PUBLICATION_DELAY_S = 4 * 3600  # after the gate, before absent prices are a problem


def build_price_relay(
    files: ReadResults[Prices], calendar: MarketCalendar, now: float, feed_error: str = ""
) -> PriceRelay:
    """Relay the prices around today or, if they end earlier, the latest known ones."""
    midnight = get_local_timestamp(calendar.get_day(now), calendar.timezone)
    window = midnight - MAX_PRICE_AGE_DAYS * DAY_S, midnight + RELAYED_FUTURE_S
    recent = [part for prices in files.contents.values() if (part := slice_prices(prices, *window))]
    prices = join_prices(recent) if recent else None
    problems = [str(error) for error in files.errors.values()]
    problems += [feed_error] if feed_error else []
    problems += _list_coverage_problems(files, prices, calendar, now)
    if prices is not None:
        prices = slice_prices(prices, min(midnight, prices.ends[-1]) - RELAYED_PAST_S, window[1])
    return PriceRelay.from_prices(prices, problems)


def _list_coverage_problems(
    files: ReadResults[Prices], prices: Prices | None, calendar: MarketCalendar, now: float
) -> list[str]:
    """Name the gaps of today and tomorrow, and the file that is for other days."""
    if (newest := next(iter(files.contents.values()), None)) is None:
        return []
    problems, step_s, zone = [], calendar.resolution_minutes * 60, calendar.timezone
    for day in (calendar.get_day(now) + timedelta(days=offset) for offset in (0, 1)):
        starts = calendar.list_interval_starts(day)
        start, end = int(starts[0]), int(starts[-1]) + step_s
        if prices is not None and not is_unpublished(prices, start, end):
            try:
                parts = (slice_prices(series, start, end) for series in files.contents.values())
                source = join_prices([part for part in parts if part]).source
                day_prices = Prices(source, prices.starts, prices.ends, prices.per_mwh)
                select_plan_prices(day_prices, starts, step_s, zone)
            except InputError as error:
                problems.append(str(error))
        elif start > now:
            is_overdue = now > calendar.get_gate_timestamp(day) + PUBLICATION_DELAY_S
            if is_overdue or slice_prices(newest, now - DAY_S, end) is None:
                problems.append(str(newest.build_range_error(start, end, zone)))
    return problems


def build_site_relays(input_files: InputFileCache) -> dict[StationId, SiteFileRelay]:
    """Return a relay for each name that has a file, whether or not such a station exists."""
    directories = input_files.load_sites_by_station()
    shared = input_files.load_sites()
    shared_errors, relays = shared.errors_by_site, {}
    for name in {*directories, *shared.site_files, *shared_errors}:
        entry, error = shared.site_files.get(SiteId(name)), shared_errors.get(SiteId(name))
        sites, errors = (
            {str(name): entry.site} if entry else {},
            {str(name): error} if error else {},
        )
        if directory := directories.get(StationId(name)):
            sites |= {str(k): entry.site for k, entry in directory.site_files.items()}
            errors |= {str(k): error for k, error in directory.errors_by_site.items()}
        if len(sites) + len(errors) > MAX_PLANNED_SITES:
            cause = f"sites/{name} has over {MAX_PLANNED_SITES} files; keep them at the station"
            sites, errors = {}, {str(name): cause}
        relays[StationId(name)] = SiteFileRelay(sites=sites, errors=errors)
    return relays


def list_site_file_problems(
    input_files: InputFileCache, station_ids: Collection[StationId]
) -> list[str]:
    shared, directories = input_files.load_sites(), input_files.load_sites_by_station()
    all_directories: list[SiteDirectory] = [shared, *directories.values()]
    paths = {str(name): entry.file.path for name, entry in shared.site_files.items()}
    paths |= {name: input_files.sites_directory / name for name in directories}
    unmatched_names = sorted(paths.keys() - set(station_ids))
    return [
        *(str(error) for directory in all_directories for error in directory.errors),
        *(f"{paths[name]} is not named after an enrolled station" for name in unmatched_names),
    ]

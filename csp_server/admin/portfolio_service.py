"""The portfolio of a delivery day: the one source for the page, the download and the command."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date, timedelta
from functools import lru_cache, partial

from sqlalchemy import Connection

from chargefed.runtime.identifiers import SiteId, StationId
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.admin.planning import get_input_files
from csp_server.data_sources.weather import WeatherDirectory
from csp_server.market.estimation import PoolEstimate, estimate_pool
from csp_server.market.members import Cause, PoolMember, StationShare
from csp_server.market.portfolio import Portfolio, build_portfolio
from csp_server.market.settings import MarketSettings
from csp_server.market.total import HISTORY_DAYS, METER_HISTORY_DAYS
from csp_server.provider import Provider
from csp_server.storage import aggregates, bids, history, registry
from csp_server.storage.declarations import StoredDeclaration, list_declarations
from csp_server.storage.forecasts import load_forecasts
from csp_server.storage.meter import load_meter_total
from csp_server.storage.registry import Registration
from csp_server.storage.settlement import is_day_settled

# One cache per process, so that a dashboard request does not parse every weather file again.
_get_weather_directory = lru_cache(maxsize=1)(WeatherDirectory)


def load_portfolio(
    provider: Provider,
    db: Connection,
    day: date | None = None,
    market: MarketSettings | None = None,
) -> Portfolio:
    """Return the stored total of `day`, which defaults to tomorrow, or else the current one.

    With `market`, the bid is recomputed for those prices. If that changes a frozen bid, the result
    is provisional.
    """
    calendar, now = provider.get_market_calendar(db), provider.clock.now()
    day = day or calendar.get_delivery_day(now)
    portfolio = bids.load_stored_portfolio(db, day)
    is_open = now < calendar.get_freeze_timestamp(day)
    if portfolio is None or (is_open and not portfolio.pool.has_current_forecast):
        portfolio = compute_portfolio(provider, db, day)
    elif portfolio.state == "frozen" and is_day_settled(db, calendar, day):
        portfolio = replace(portfolio, state="settled")
    portfolio = _mark_resolved_causes(db, portfolio)
    if market is None or market.bid_level == portfolio.bid_level:
        return portfolio
    state = portfolio.state if portfolio.state == "late" else "provisional"
    bid = portfolio.total.compute_bid(market)
    return replace(portfolio, bid=bid, settings=market, state=state, frozen_at=None)


def compute_portfolio(provider: Provider, db: Connection, day: date) -> Portfolio:
    """Build the total from what arrived by the freeze time, or a late one if that is nothing."""
    calendar, now = provider.get_market_calendar(db), provider.clock.now()
    members, freeze_at = (
        _list_members(provider, db, calendar, day),
        calendar.get_freeze_timestamp(day),
    )

    def estimate(received_by: float | None) -> PoolEstimate:
        forecast_loader = partial(load_forecasts, db, received_by=received_by)
        sum_loader = partial(aggregates.load_group_sums, db, received_by=received_by)
        return estimate_pool(day, calendar, members, forecast_loader, sum_loader)

    pool = estimate(freeze_at)
    if is_late := (now >= freeze_at and not pool.has_usable_forecast):
        pool = estimate(None)
    if not pool.has_usable_forecast:
        return build_portfolio(day, calendar, pool, provider.settings.market)
    first_day, last_day = day - timedelta(days=HISTORY_DAYS), day - timedelta(days=1)
    past_bids = bids.list_frozen_bids(db, first_day, last_day)
    meter = load_meter_total(db, calendar, day - timedelta(days=METER_HISTORY_DAYS), last_day)
    weather_directory = _get_weather_directory(provider.directory, provider.settings.weather)
    portfolio = build_portfolio(
        day,
        calendar,
        pool,
        provider.settings.market,
        history=[bid.past_day for bid in past_bids if bid.timezone == calendar.timezone],
        meter=meter.until(min(now, freeze_at)),
        weather=weather_directory.load(calendar, now).weather,
    )
    return replace(portfolio, state="late") if is_late else portfolio


def explain_missing_bid(portfolio: Portfolio) -> str:
    """Say why `portfolio` has no usable forecast, and what gives it one."""
    prefix = f"there is no usable forecast for {portfolio.day} or the two weeks before"
    aggregating = [share for share in portfolio.shares if share.mode == "aggregate"]
    if len(aggregating) == 1:
        remedy = (
            f"{aggregating[0].name} shares its forecast only in a sum of at least two stations, so "
            "enrol another, or set `send_forecasts = true` under [privacy] in its settings.toml"
        )
    elif not portfolio.shares:
        remedy = "no station is enrolled, or all have set `send_forecasts = false`"
    elif advice := next((share.advice for share in aggregating if share.advice), None):
        remedy = advice[0].lower() + advice[1:].removesuffix(".")
    else:
        remedy = "stations send theirs while `csp-server run` runs"
    return f"{prefix}, so there is nothing to bid; {remedy}"


def _list_members(
    provider: Provider, db: Connection, calendar: MarketCalendar, day: date
) -> list[PoolMember]:
    site_files = get_input_files(provider.directory).load_sites().site_files
    declarations, trust_members = list_declarations(db), history.read_state(db).members
    is_collection_due = provider.clock.now() >= calendar.get_collect_timestamp(day)
    members = []
    for station_id, registration in registry.list_registrations(db).items():
        if registration.revoked or not registration.identity:
            continue
        stored, trust = declarations.get(station_id), trust_members.get(station_id)
        site = entry.site if (entry := site_files.get(SiteId(station_id))) else None
        member = PoolMember(
            station_id,
            is_dequeued=bool(trust and trust.dequeued),
            absence=_find_absence(registration, stored, day, is_collection_due),
        )
        if stored:
            declaration = stored.declaration
            member = replace(
                member,
                mode=declaration.mode,
                site_count=declaration.site_count,
                declared_kwh=declaration.weekly_kwh,
                accepted_kwh=stored.size.accepted_kwh,
                status=declaration.status,
                group_id=stored.group_id,
                planned_shift=declaration.planned_shift,
            )
        if site and member.site_count <= 1:
            member = replace(member, limit_kw=site.grid_limit_kw + site.battery.power_kw)
        members.append(member)
    return members


def _find_absence(
    registration: Registration, stored: StoredDeclaration | None, day: date, is_collection_due: bool
) -> Cause:
    """Return the cause that applies if the station has no forecast and no sum for `day`."""
    if stored is None or stored.declaration.mode != "aggregate":
        return "no-forecast" if registration.connected else "offline"
    if stored.absence and stored.absence_day == day:
        return stored.absence
    # After the collection time, only a provider that was down has recorded no cause.
    return "not-collected" if registration.connected or is_collection_due else "offline"


def _mark_resolved_causes(db: Connection, portfolio: Portfolio) -> Portfolio:
    if not any(share.cause for share in portfolio.shares):
        return portfolio
    registrations, declarations = registry.list_registrations(db), list_declarations(db)
    trust_members = history.read_state(db).members
    shares = []
    for share in portfolio.shares:
        if share.cause == "dequeued":
            is_resolved = not (share.name in trust_members and trust_members[share.name].dequeued)
        else:
            is_resolved = _is_resolved(share, registrations, declarations)
        shares.append(replace(share, is_resolved=True) if is_resolved else share)
    return replace(portfolio, pool=replace(portfolio.pool, shares=tuple(shares)))


def _is_resolved(
    share: StationShare,
    registrations: Mapping[StationId, Registration],
    declarations: Mapping[StationId, StoredDeclaration],
) -> bool:
    """Whether the station is now revoked, or in a state in which `share.cause` cannot recur."""
    registration, stored = registrations.get(share.name), declarations.get(share.name)
    if share.cause and (registration is None or registration.revoked):
        return True
    is_repairable = share.cause in (
        "offline",
        "no-reply",
        "no-forecast",
        "stale-data",
        "no-history",
    )
    if not (is_repairable and registration and registration.connected and stored):
        return False
    return share.cause in ("offline", "no-reply") or stored.declaration.status == "ok"

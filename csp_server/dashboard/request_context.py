"""The database connection, query and cached results that one request uses."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from sqlalchemy import Connection

from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.local_time import get_local_day
from csp_server.admin import alert_listings, portfolio_service
from csp_server.admin.planning import list_planning_problems
from csp_server.admin.settlement_import import list_refused_files
from csp_server.admin.settlement_service import list_overdue_days, parse_month
from csp_server.dashboard.queries import Query
from csp_server.dashboard.refreshing_cache import RefreshingCache
from csp_server.data_sources.weather import WeatherDirectory
from csp_server.market.portfolio import Portfolio
from csp_server.provider import Provider
from csp_server.storage import bids, guard, history
from csp_server.storage.declarations import StoredDeclaration, list_declarations

Values = dict[str, Any]  # of a page; the key "figures" is for its template alone

# One per process, so that each file is parsed only when it changes.
_get_weather_directory = lru_cache(maxsize=1)(WeatherDirectory)


class NotFoundError(InputError):
    """The URL names a resource that does not exist."""


@dataclass(frozen=True)
class EnergyData:
    portfolio: Portfolio
    problems: list[str]  # with the operator's site, price and weather files
    pending_sizes: dict[StationId, StoredDeclaration]
    overdue_days: list[date]  # whose meter total is late
    refused_files: list[str]  # the reasons, for settlement files


@dataclass(frozen=True)
class AlertReviewData:
    cases: list[alert_listings.PendingCase]
    signatures: list[alert_listings.SignatureListing]
    guards: list[alert_listings.StationReputation]
    mutes: list[alert_listings.MutedSignature]


@dataclass(frozen=True)
class DashboardCaches:
    energy: RefreshingCache[EnergyData] = field(default_factory=RefreshingCache)
    alert_review: RefreshingCache[AlertReviewData] = field(default_factory=RefreshingCache)


@dataclass(frozen=True)
class RequestContext:
    provider: Provider
    caches: DashboardCaches
    db: Connection
    query: Query
    blocking: bool  # An API request waits for slow results; a page shows them as loading.

    @cached_property
    def now(self) -> float:
        return self.provider.clock.now()

    @cached_property
    def zone(self) -> str:
        return self.provider.get_timezone(self.db)

    @cached_property
    def day(self) -> date:
        return self.query.day or self.provider.build_calendar(self.zone).get_delivery_day(self.now)

    @cached_property
    def month(self) -> date:
        """The first day of the query's `month`, else of its `day`'s month, else of this month."""
        if self.query.month:
            return parse_month(self.query.month)
        return (self.query.day or get_local_day(self.now, self.zone)).replace(day=1)

    def load_energy(self) -> EnergyData | None:
        provider, day, now = self.provider, self.day, self.now
        weather = _get_weather_directory(provider.directory, provider.settings.weather)

        def read(db: Connection) -> EnergyData:
            return EnergyData(
                portfolio=portfolio_service.load_portfolio(provider, db, day),
                problems=[
                    *list_planning_problems(provider, db),
                    *weather.load(provider.get_market_calendar(db), now).problems,
                ],
                pending_sizes={
                    station_id: stored
                    for station_id, stored in list_declarations(db).items()
                    if stored.is_size_pending
                },
                overdue_days=list_overdue_days(provider, db),
                refused_files=list_refused_files(db),
            )

        # With these in the key, a page never shows another state than the download.
        is_open = self.now < provider.build_calendar(self.zone).get_freeze_timestamp(day)
        key = day, is_open, day in bids.list_stored_days(self.db, day, day)
        return self._get_cached(self.caches.energy, key, read)

    def load_alert_review(self) -> AlertReviewData | None:
        def read(db: Connection) -> AlertReviewData:
            reports = guard.list_reports(db)
            return AlertReviewData(
                alert_listings.list_pending_cases(db, reports),
                alert_listings.list_signatures(db, reports),
                alert_listings.list_reputations(reports),
                alert_listings.list_mutes(db, reports),
            )

        return self._get_cached(self.caches.alert_review, None, read)

    def _get_cached[Value](
        self, cache: RefreshingCache[Value], key: object, read: Callable[[Connection], Value]
    ) -> Value | None:
        """The cache key includes the revision, so an operator's change is visible immediately."""

        def compute() -> Value:
            with self.provider.database.begin_read() as db:
                return read(db)

        return cache.get((key, history.get_revision(self.db)), compute, blocking=self.blocking)

"""The site owner's statement: forecast, accuracy, trust, awards and the messages sent."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Self

import numpy as np
from numpy.typing import NDArray

from chargefed.api.selection import require_sites
from chargefed.forecasting.day_forecast import CURRENT_STATUSES, DayForecast, ForecastStatus
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.local_time import get_local_day
from chargefed.security.statement import Awards
from cs_client.reporting.cost_share import CostShareReport, build_cost_share_report
from cs_client.reporting.site_report import Accuracy, SiteReport, build_site_report
from cs_client.sites.station_sites import StationSites
from cs_client.storage.aggregation import DayPeers, load_peers
from cs_client.storage.planning import PlanningReport, load_planning_report
from cs_client.storage.sent_log import SentRecord
from cs_client.storage.station_store import Departure, StationStore, TrustStatus

MAX_LISTED_RECORDS = 500
PEER_DAY_COUNT = 14


@dataclass(frozen=True)
class TotalForecast:
    """The sum of the sites' means. Quantiles do not add, so it has none."""

    day: date
    mean: NDArray[np.float64]
    status: ForecastStatus  # "silent" only if all sites with current data are
    data_until: int | None  # the latest of the sites'
    model_version: int

    @classmethod
    def from_forecasts(cls, forecasts: Sequence[DayForecast]) -> Self:
        latest = max(forecasts, key=lambda f: (f.status in CURRENT_STATUSES, f.data_until or 0))
        statuses = {forecast.status for forecast in forecasts}
        precedence: tuple[ForecastStatus, ...] = ("masked", "ok", latest.status)
        status = next(status for status in precedence if status in statuses)
        mean = np.sum([forecast.mean for forecast in forecasts], axis=0)
        version = max(forecast.model_version for forecast in forecasts)
        return cls(latest.day, mean, status, latest.data_until, version)


@dataclass(frozen=True)
class SentTotals:
    kind: str
    record_count: int
    byte_count: int
    last_record: SentRecord


@dataclass(frozen=True)
class Statement:
    """A section is None if it does not exist yet or is unreadable; `problems` has the cause."""

    station_id: StationId
    timezone: str
    created_at: int
    sites: list[SiteReport]  # the largest forecast first
    forecast: TotalForecast | None
    accuracy: Accuracy | None  # over all `sites`
    departure: Departure | None
    trust_status: TrustStatus | None
    awards: Awards | None  # None unless the provider's signature is valid
    cost_share: CostShareReport | None  # of all sites, even if `sites` is a selection
    peers: list[DayPeers]
    planning: PlanningReport
    sent_totals: list[SentTotals]
    newest_records: list[SentRecord]
    problems: list[str]


def build_statement(store: StationStore, now: int, site_names: Sequence[str] = ()) -> Statement:
    """Without `site_names`, the statement covers every site that the station serves."""
    options, credentials = store.load_options(), store.load_credentials()
    problems: list[str] = []

    def load_section[Section](error_prefix: str, load: Callable[[], Section]) -> Section | None:
        try:
            return load()
        except (ChargefedError, OSError) as error:
            problems.append(f"{error_prefix}: {error}")
            return None

    reports, cost_share, today = [], None, get_local_day(now, options.timezone)
    if sites := load_section("no forecast", lambda: StationSites.load(store)):
        site_ids, day = require_sites(sites.sites, site_names), sites.calendar.get_delivery_day(now)
        sites.load_weather(day)
        problems += sites.problems
        if models := load_section("no forecast", lambda: store.load_site_models(sites.sites)):
            reports = [
                build_site_report(sites.sites[site_id], models[site_id], day, now)
                for site_id in site_ids
            ]
        cost_share = load_section(
            "the cost share cannot be read",
            lambda: build_cost_share_report(store.path, sites.series_by_site),
        )
    peer_days = today - timedelta(days=PEER_DAY_COUNT), today + timedelta(days=2)
    peers = load_section("the peers cannot be read", lambda: load_peers(store.path, *peer_days))
    planning = load_section("the plans cannot be read", lambda: load_planning_report(store.path))
    forecasts = [report.forecast for report in reports]
    accuracies = [report.accuracy for report in reports if report.accuracy]
    sent_totals, newest_records = load_section(
        "the sent log cannot be read",
        lambda: _summarize_sent_records(store.open_sent_log().read_records()),
    ) or ([], [])
    return Statement(
        station_id=credentials.station_id,
        timezone=options.timezone,
        created_at=now,
        sites=sorted(reports, key=lambda report: -report.forecast_kwh),
        forecast=TotalForecast.from_forecasts(forecasts) if forecasts else None,
        accuracy=Accuracy.combine(accuracies) if accuracies else None,
        departure=load_section("the departure cannot be read", store.load_departure),
        trust_status=load_section("the trust value cannot be read", store.load_trust_status),
        awards=load_section("the awards are not verified", store.load_awards),
        cost_share=cost_share,
        peers=peers or [],
        planning=planning or PlanningReport(),
        sent_totals=sent_totals,
        newest_records=newest_records,
        problems=problems,
    )


def _summarize_sent_records(
    records: Iterable[SentRecord],
) -> tuple[list[SentTotals], list[SentRecord]]:
    """Return the totals by kind, and the last MAX_LISTED_RECORDS records, newest first."""
    record_counts, byte_counts, last_records = Counter[str](), Counter[str](), {}
    newest_records: deque[SentRecord] = deque(maxlen=MAX_LISTED_RECORDS)
    for record in records:
        record_counts[record.kind] += 1
        byte_counts[record.kind] += record.bytes
        last_records[record.kind] = record
        newest_records.appendleft(record)
    totals = [
        SentTotals(kind, record_count, byte_counts[kind], last_records[kind])
        for kind, record_count in record_counts.items()
    ]
    return totals, list(newest_records)

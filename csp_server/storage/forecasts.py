"""Storage of the day-ahead forecasts received from stations that send them individually."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date

import sqlalchemy as sa
from sqlalchemy import Connection

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.protocol.codec import decode_forecast, encode_forecast
from chargefed.runtime.identifiers import StationId
from csp_server.storage.database import build_upsert
from csp_server.storage.tables import forecasts, stations

# Drivers limit the number of bound parameters. Above this, rows are filtered in Python.
MAX_QUERY_PARAMETERS = 500
TIMEZONE_SAMPLE_SIZE = 101


@dataclass(frozen=True)
class ReceivedForecast:
    forecast: DayForecast
    received_at: int
    late: bool  # received after the bid was due to be frozen


def add_forecasts(db: Connection, received: Sequence[ReceivedForecast]) -> None:
    """Upsert forecasts. A late one never replaces an on-time one, on which the bid is based."""
    for late in (False, True):
        rows = [
            {
                "day": item.forecast.day,
                "station": item.forecast.site_id,
                "received_at": item.received_at,
                "late": late,
                "content": encode_forecast(item.forecast),
            }
            for item in received
            if item.late == late
        ]
        if rows:
            db.execute(build_upsert(db, forecasts, where=forecasts.c.late if late else None), rows)


def list_enrolled_stations(db: Connection) -> list[StationId]:
    """Return the stations whose demand the provider supplies: enrolled and not revoked."""
    query = sa.select(stations.c.name).where(stations.c.identity.is_not(None), ~stations.c.revoked)
    return list(db.scalars(query.order_by(stations.c.name)))


def load_forecasts(
    db: Connection,
    station_ids: Collection[StationId],
    days: Sequence[date],
    received_by: float | None = None,
) -> list[DayForecast]:
    query = sa.select(forecasts.c.station, forecasts.c.content).where(forecasts.c.day.in_(days))
    if received_by is not None:
        query = query.where(forecasts.c.received_at <= int(received_by))
    if len(requested_ids := set(station_ids)) <= MAX_QUERY_PARAMETERS:
        query = query.where(forecasts.c.station.in_(requested_ids))
    return [
        decode_forecast(content, station_id)
        for station_id, content in db.execute(query)
        if station_id in requested_ids
    ]


def get_day_forecasts(db: Connection, day: date) -> dict[StationId, ReceivedForecast]:
    return _select_forecasts(db, forecasts.c.day == day)


def get_latest_forecasts(
    db: Connection, station_ids: Sequence[StationId] | None = None
) -> dict[StationId, ReceivedForecast]:
    """Return each station's forecast with the latest delivery day."""
    inner = forecasts.alias()
    latest_day = sa.select(sa.func.max(inner.c.day)).where(inner.c.station == stations.c.name)
    keys = sa.select(stations.c.name, latest_day.scalar_subquery())
    if station_ids is not None:
        keys = keys.where(stations.c.name.in_(station_ids))
    return _select_forecasts(db, sa.tuple_(forecasts.c.station, forecasts.c.day).in_(keys))


def get_last_received_at(db: Connection, since: date) -> int:
    """Return the latest receipt timestamp for delivery days from `since`, or 0 if there is none."""
    query = sa.select(sa.func.max(forecasts.c.received_at)).where(forecasts.c.day >= since)
    return db.scalar(query) or 0


def get_most_common_timezone(db: Connection) -> str | None:
    """Return the most common time zone in a sample of the latest delivery day's forecasts."""
    latest_day = sa.select(sa.func.max(forecasts.c.day)).scalar_subquery()
    sample = _select_forecasts(db, forecasts.c.day == latest_day, limit=TIMEZONE_SAMPLE_SIZE)
    timezone_counts = Counter(item.forecast.timezone for item in sample.values())
    return timezone_counts.most_common(1)[0][0] if timezone_counts else None


def prune_forecasts(db: Connection, day_count: int) -> None:
    """Keep the latest `day_count` days that have forecasts, so a clock jump deletes nothing."""
    days = sa.select(forecasts.c.day).distinct().order_by(forecasts.c.day.desc())
    if (last_expired_day := db.scalar(days.offset(day_count).limit(1))) is not None:
        db.execute(forecasts.delete().where(forecasts.c.day <= last_expired_day))


def _select_forecasts(
    db: Connection, condition: sa.ColumnElement[bool], limit: int | None = None
) -> dict[StationId, ReceivedForecast]:
    query = sa.select(forecasts).where(condition).order_by(forecasts.c.station).limit(limit)
    return {
        station_id: ReceivedForecast(decode_forecast(content, station_id), received_at, late)
        for _, station_id, received_at, late, content in db.execute(query)
    }

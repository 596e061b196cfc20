"""Local days and their intervals. Timestamps are whole seconds since 1970 in UTC."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
from numpy.typing import NDArray

from chargefed.runtime.errors import InputError

RESOLUTIONS_MINUTES = (15, 30, 60)


def find_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise InputError(
            f"unknown time zone {name!r}; use a name such as Europe/London or America/Denver"
        ) from error


def get_local_timestamp(day: date, zone: str, hour: int = 0) -> int:
    return int(datetime.combine(day, time(hour), find_zone(zone)).timestamp())


def get_local_day(timestamp: float, zone: str) -> date:
    return datetime.fromtimestamp(timestamp, find_zone(zone)).date()


def format_local_time(timestamp: float, zone: str) -> str:
    """ISO 8601 with the offset."""
    return datetime.fromtimestamp(int(timestamp), find_zone(zone)).isoformat()


def list_interval_starts(day: date, zone: str, resolution_minutes: int) -> NDArray[np.int64]:
    """The start timestamps of the intervals of `day`: 92, 96 or 100 at 15 minutes."""
    end = get_local_timestamp(day + timedelta(days=1), zone)
    return np.arange(get_local_timestamp(day, zone), end, resolution_minutes * 60, dtype=np.int64)

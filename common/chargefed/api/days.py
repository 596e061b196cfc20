"""The day that a user asks a forecast or a plan for."""

from datetime import date, datetime

from chargefed.runtime.errors import InputError
from chargefed.runtime.market_calendar import MarketCalendar

MIN_YEAR, MAX_YEAR = 1990, 2100


def parse_day(day: date | str | None) -> date | None:
    if not isinstance(day, str):
        return day.date() if isinstance(day, datetime) else day
    try:
        return date.fromisoformat(day)
    except ValueError:
        raise InputError(f"day must be a date such as '2026-03-31', not {day!r}") from None


def resolve_day(day: date | None, calendar: MarketCalendar, now: float) -> date:
    """Return `day`, or without it the day after `now`."""
    if day and not MIN_YEAR <= day.year <= MAX_YEAR:
        raise InputError(f"the day must be between {MIN_YEAR} and {MAX_YEAR}, not in {day.year}")
    return day or calendar.get_delivery_day(now)

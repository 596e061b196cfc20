"""The market's weather: the tables in the provider's `weather/`, of which the feed writes one."""

import asyncio
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING

from chargefed.demand.day_grid import DAY_S
from chargefed.demand.weather import Weather, describe_missing_day
from chargefed.demand.weather_settings import WeatherSettings
from chargefed.planning.input_directory import ReadResults, list_input_files, read_input_files
from chargefed.runtime.documents import Document
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.market_calendar import MarketCalendar

if TYPE_CHECKING:
    from chargefed.runtime.http_client import FeedClient

WEATHER_DIRECTORY = "weather"
FEED_FILE, FEED_STATUS_FILE = "open-meteo.csv", ".feed-status.json"
PAST_DAYS, FUTURE_DAYS = 420, 4  # the window around the current UTC day that is used

_REVISED_DAYS = 3  # past days that a fetch replaces, because they were stored as forecasts


@dataclass(frozen=True)
class MarketWeather:
    weather: Weather | None = None
    problems: tuple[str, ...] = ()


class _FeedStatus(Document):
    problems: tuple[str, ...] = ()


class WeatherDirectory:
    """Reads each version of a file once. Where files overlap, the newest takes precedence."""

    def __init__(self, provider_directory: Path, settings: WeatherSettings | None) -> None:
        self._path, self._has_feed = provider_directory / WEATHER_DIRECTORY, settings is not None
        self._results_by_timezone: dict[str, ReadResults[Weather]] = {}

    def load(self, calendar: MarketCalendar, now: float) -> MarketWeather:
        files, timezone = list_input_files(self._path), calendar.timezone
        if not files and not self._has_feed:
            return MarketWeather()
        read_file = partial(_read_weather_file, timezone=timezone)
        results = read_input_files(files, read_file, self._results_by_timezone.get(timezone))
        self._results_by_timezone = {timezone: results}
        today = now // DAY_S
        window = DAY_S * (today - PAST_DAYS), DAY_S * (today + FUTURE_DAYS)
        parts = [part.select_period(*window) for part in reversed(results.contents.values())]
        weather = reduce(Weather.merge, parts) if parts else None
        problems = (
            *(f"{error}; the file is not used" for error in results.errors.values()),
            *(weather.problems if weather else ()),
            *self._load_feed_problems(),
            *describe_missing_day(weather, calendar.get_delivery_day(now), timezone),
        )
        return MarketWeather(weather if weather and len(weather.values) else None, problems)

    def _load_feed_problems(self) -> tuple[str, ...]:
        try:
            return _FeedStatus.load(self._path / FEED_STATUS_FILE).problems * self._has_feed
        except ChargefedError, OSError:
            return ()


async def update_feed_file(
    provider_directory: Path, settings: WeatherSettings, now: float, client: FeedClient
) -> bool:
    """Merge a fetch into `FEED_FILE`. Return whether it succeeded, and store its problems."""
    from csp_server.data_sources.open_meteo import FORECAST_DAYS, MAX_PAST_DAYS, fetch_weather

    path = provider_directory / WEATHER_DIRECTORY / FEED_FILE
    stored, past_days = await asyncio.to_thread(_read_feed_file, path), MAX_PAST_DAYS
    if stored:
        days_since_fetch = max(0, int(now - stored.end) // DAY_S + FORECAST_DAYS)
        past_days = min(days_since_fetch + _REVISED_DAYS, MAX_PAST_DAYS)
    try:
        fetched = await fetch_weather(settings, past_days, client)
        await asyncio.to_thread(_write_feed_file, path, stored, fetched)
        has_succeeded, problems = True, fetched.problems
    except (ChargefedError, OSError) as error:
        has_succeeded, problems = False, (f"the weather feed failed: {error}",)
    _FeedStatus(problems=problems).save(path.with_name(FEED_STATUS_FILE))
    return has_succeeded


def _read_weather_file(path: Path, timezone: str) -> Weather:
    # Deferred, so that a provider without weather does not import the table readers.
    from chargefed.demand.weather_file import read_weather

    return read_weather(path, timezone)


def _read_feed_file(path: Path) -> Weather | None:
    try:
        return _read_weather_file(path, "UTC")
    except ChargefedError, OSError:
        return None


def _write_feed_file(path: Path, stored: Weather | None, fetched: Weather) -> None:
    from chargefed.demand.weather_file import format_weather_csv

    weather = stored.merge(fetched) if stored else fetched
    # Retention is relative to the data, and a year longer than what is used.
    start = fetched.start - DAY_S * (PAST_DAYS + 365)
    write_atomically(path, format_weather_csv(weather.select_period(start, weather.end)))

"""`chargefed.read_demand` and `chargefed.forecast_demand`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Literal, TypedDict, Unpack

import polars as pl
from pydantic import ValidationError

from chargefed.api.days import parse_day, resolve_day
from chargefed.api.frames import (
    build_demand_frame,
    build_forecast_frame,
    is_demand_frame,
    parse_demand_frame,
)
from chargefed.api.offline import forecast_with_first_model, read_series, select_series
from chargefed.api.sources import DemandSource, TableSource, open_as_paths
from chargefed.demand.options import Kind, ReadOptions, Role
from chargefed.demand.series import DemandSeries
from chargefed.demand.weather import Weather
from chargefed.demand.weather_file import read_optional_weather
from chargefed.runtime.clock import load_clock
from chargefed.runtime.errors import InputError, format_validation_error
from chargefed.runtime.market_calendar import MarketCalendar

DEFAULT_RESOLUTION_MINUTES = 15


class DataWarning(UserWarning):
    """Part of the input was skipped, and the result was computed from the rest."""


class ReadKeywords(TypedDict, total=False):
    """The reading flags of `cs-client inspect`."""

    columns: Mapping[Role, str]
    kind: Kind
    unit: Literal["kwh", "wh", "mwh", "kw", "w", "mw"]
    duration_unit: Literal["h", "min", "s", "ms"]
    date_order: Literal["day-first", "month-first", "year-first"]
    swapped_dates: bool
    data_timezone: str
    site_per_file: bool
    max_session_kwh: float
    stamps: Literal["start", "end"]
    select: Mapping[str, str]


def read_demand(
    data: DemandSource,
    *,
    timezone: str | None = None,
    sites: str | Sequence[str] = (),
    resolution_minutes: int | None = None,
    **options: Unpack[ReadKeywords],
) -> pl.DataFrame:
    """Return `site`, `start` and `kwh` for each interval of each site. Unknown `kwh` is null.

    `data` is a file, a directory, a list of those or a DataFrame, with sessions or meter readings.
    `timezone` is the sites' IANA zone, and defaults to that of a polars frame's `start` column.
    Raises InputError for invalid input.
    """
    return build_demand_frame(_load_series(data, timezone, sites, resolution_minutes, options))


def forecast_demand(
    data: DemandSource,
    *,
    timezone: str | None = None,
    day: date | str | None = None,
    sites: str | Sequence[str] = (),
    resolution_minutes: int | None = None,
    weather: TableSource | None = None,
    region: str | None = None,
    **options: Unpack[ReadKeywords],
) -> pl.DataFrame:
    """Return each site's mean and deciles in kWh for `day`, by default tomorrow.

    The columns are those of `forecast.csv`. `data` is the input or the result of `read_demand`;
    only its part before noon on the day before `day` is used. Raises InputError for invalid input.
    """
    requested_day = parse_day(day)
    all_series = _load_series(data, timezone, sites, resolution_minutes, options, region)
    calendar = MarketCalendar(all_series[0].timezone, all_series[0].resolution_minutes)
    now = load_clock().now()
    forecasts = forecast_with_first_model(
        all_series,
        resolve_day(requested_day, calendar, now),
        now,
        None if weather is None else _load_weather(weather, calendar.timezone),
    )
    return build_forecast_frame(forecasts)


def report_problems(problems: Iterable[str]) -> None:
    for problem in problems:
        warnings.warn(problem, DataWarning, skip_file_prefixes=(str(Path(__file__).parent),))


def _load_series(
    data: DemandSource,
    timezone: str | None,
    sites: str | Sequence[str],
    resolution_minutes: int | None,
    keywords: ReadKeywords,
    region: str | None = None,
) -> list[DemandSeries]:
    try:
        options = ReadOptions.model_validate(keywords)
    except ValidationError as error:
        raise InputError(f"invalid reading option: {format_validation_error(error)}") from None
    if timezone is None and isinstance(data, pl.DataFrame):
        timezone = getattr(data.schema.get("start"), "time_zone", None)
    if timezone is None:
        raise InputError("timezone is required; pass the sites' zone, such as 'Europe/London'")
    if isinstance(data, pl.DataFrame) and is_demand_frame(data, timezone) and not keywords:
        all_series = parse_demand_frame(data, timezone, resolution_minutes)
        series_by_site = {series.site_id: series for series in all_series}
    else:
        if resolution_minutes is None:
            resolution_minutes = DEFAULT_RESOLUTION_MINUTES
        with open_as_paths(data, "data") as paths:
            series_by_site, problems = read_series(
                paths, timezone, resolution_minutes, options, load_clock().now()
            )
        report_problems(problems)
    return select_series(series_by_site, [sites] if isinstance(sites, str) else sites, region)


def _load_weather(source: TableSource, timezone: str) -> Weather | None:
    with open_as_paths(source, "weather") as (path,):
        weather, problems = read_optional_weather(path, timezone)
    report_problems(problems)
    return weather

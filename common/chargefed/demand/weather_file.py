"""Reading a weather table: `start` with any of temperature_c, precipitation_mm and wind_ms."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.weather import (
    HOUR_S,
    MAX_HOURS,
    PRECIPITATION,
    TEMPERATURE,
    VARIABLES,
    WIND,
    Weather,
    discard_implausible_values,
)
from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import format_local_time
from chargefed.tables.columns import (
    find_start_columns,
    match_columns,
    parse_header_timezone,
    read_starts,
    require_single_column,
)
from chargefed.tables.dates import DateOrder
from chargefed.tables.numbers import parse_numbers
from chargefed.tables.reading import read_table
from chargefed.tables.table import Table
from chargefed.tables.writing import format_csv

_HEADER_EXAMPLE = ",".join(["start", *VARIABLES])
_NAME_PATTERNS = {
    TEMPERATURE: r"^(air |mean |avg )?temp(erature)?(\b|c$)",
    PRECIPITATION: r"^(total )?(precip(itation)?|prcp|rain(fall)?)(\b|mm$)",
    WIND: r"^(wind(speed|ms)?|wspd)\b",
}
_EXCLUDED_PATTERN = r"\b(probability|chance|dir|direction|gusts?|min|max|chill|flag|quality)\b"
# Per variable, a unit in the header, with the offset and then the factor that convert it.
_UNIT_CONVERSIONS: dict[int, dict[str, tuple[float, float]]] = {
    TEMPERATURE: {r"\b(f|degf|fahrenheit)$": (-32, 5 / 9), r"\b(k|kelvin)$": (-273.15, 1)},
    PRECIPITATION: {r"\b(in|inch|inches)$": (0, 25.4), r"\bcm$": (0, 10)},
    WIND: {
        r"\b(km ?h|kph)$": (0, 1 / 3.6),
        r"\bmp ?h$": (0, 0.44704),
        r"\b(kn|kts?|knots)$": (0, 0.514444),
    },
}
_MAX_STEP_S = 24 * HOUR_S


def read_weather(path: Path, timezone: str, date_order: DateOrder | None = None) -> Weather:
    """Read rows at any step up to a day. `timezone` applies to timestamps without a zone.

    Implausible values become unknown and are described in `Weather.problems`. A file that is
    malformed or has no usable value raises InputError.
    """
    table = read_table(path, lambda names: any(_find_columns(names, v) for v in _NAME_PATTERNS))
    if not any(_find_columns(table.columns, variable) for variable in _NAME_PATTERNS):
        require_single_column(table, [], "weather", _HEADER_EXAMPLE)
    columns = [_read_variable(table, variable) for variable in _NAME_PATTERNS]
    values, problems = discard_implausible_values(np.stack(columns, axis=1), str(path))
    if np.isnan(values).all():
        raise InputError("; ".join(problems) or f"{path}: every weather value is missing")

    start = find_start_columns(table)
    _, starts = read_starts(table, start, parse_header_timezone(start.date, timezone), date_order)
    starts, first_rows, start_index = np.unique(starts, return_index=True, return_inverse=True)
    is_repeat = np.isclose(values, values[first_rows][start_index], equal_nan=True).all(axis=1)
    for row in np.flatnonzero(~is_repeat)[:1].tolist():
        first_line = table.lines[first_rows[start_index[row]]]
        raise table.build_cell_error(
            row,
            start.date,
            f"has other values on {table.row_label} {first_line}; keep one location's rows",
        )
    if starts[-1] - starts[0] > MAX_HOURS * HOUR_S:
        raise InputError(f"{path} spans more than 100 years; check its first and last start")
    step_s = int(np.median(np.diff(starts))) if len(starts) > 1 else HOUR_S
    if step_s > _MAX_STEP_S + HOUR_S:
        raise InputError(f"{path} has a row every {step_s / HOUR_S:g} hours; the limit is 24")
    first_hour = int(starts[0]) // HOUR_S * HOUR_S
    return Weather(first_hour, _resample(starts - first_hour, values[first_rows], step_s), problems)


def read_optional_weather(path: Path, timezone: str) -> tuple[Weather | None, list[str]]:
    """Return the weather, or None if `path` is unusable, and the problems to report."""
    try:
        weather = read_weather(path, timezone)
    except (InputError, OSError) as error:
        return None, [f"{error}; forecasts are made without this weather"]
    return weather, list(weather.problems)


def format_weather_csv(weather: Weather) -> str:
    """Return the table that `read_weather` reads, with timestamps in UTC."""
    rows = (
        (format_local_time(start, "UTC"), *(None if math.isnan(v) else v for v in values))
        for start, values in zip(
            weather.starts.tolist(), weather.values.astype(float).round(2).tolist(), strict=True
        )
    )
    return format_csv(("start", *VARIABLES), rows)


def _find_columns(names: Sequence[str], variable: int) -> list[str]:
    matches = match_columns(names, _NAME_PATTERNS[variable])
    matches = [name for name in matches if not match_columns([name], _EXCLUDED_PATTERN)]
    exact_pattern = f"^{VARIABLES[variable].replace('_', ' ?')}$"
    return match_columns(matches, exact_pattern) or match_columns(matches, "precip") or matches


def _read_variable(table: Table, variable: int) -> NDArray[np.float64]:
    if not (candidates := _find_columns(table.columns, variable)):
        return np.full(len(table), np.nan)
    column = require_single_column(table, candidates, VARIABLES[variable], _HEADER_EXAMPLE)
    values = parse_numbers(table, column, magnitude="small")
    for pattern, (offset, factor) in _UNIT_CONVERSIONS[variable].items():
        if match_columns([column], pattern):
            return (values + offset) * factor
    return values


def _resample(
    offsets_s: NDArray[np.int64], values: NDArray[np.float32], step_s: int
) -> NDArray[np.float32]:
    """Return hourly rows. A row lasts until the next one, unless that gap is missing data."""
    gaps_s = np.diff(offsets_s, append=offsets_s[-1] + step_s)
    # The tolerance admits the 25-hour day at the end of daylight saving time.
    durations_s = np.where(gaps_s <= 1.5 * step_s, gaps_s, step_s)
    rates = values.astype(np.float64)
    rates[:, PRECIPITATION] *= HOUR_S / durations_s
    hour_counts = np.maximum(1, np.rint(durations_s / HOUR_S)).astype(np.int64)
    rows = np.repeat(np.arange(len(values)), hour_counts)
    hours = offsets_s[rows] // HOUR_S + np.arange(len(rows)) - np.searchsorted(rows, rows)
    hourly = np.full((hours.max() + 1, len(VARIABLES)), np.nan, np.float32)
    for variable, column in enumerate(rates[rows].T):
        weights = durations_s[rows] * ~np.isnan(column)
        totals = np.bincount(hours, np.nan_to_num(column) * weights)
        support = np.bincount(hours, weights)
        np.divide(totals, support, out=hourly[:, variable], where=support > 0)
    return hourly

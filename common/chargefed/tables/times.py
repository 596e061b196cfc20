"""Parsing of timestamp columns into Unix time."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import polars as pl
from numpy.typing import NDArray

from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import find_zone
from chargefed.tables.dates import (
    DateOrder,
    RawDate,
    detect_day_month_swap,
    infer_date_orders,
    parse_date,
    undo_swap,
)
from chargefed.tables.numbers import factorize
from chargefed.tables.table import Table, is_blank

type Floats = NDArray[np.float64]
DAY = 86400
# The years 2000 to 2100, as spreadsheet serial days and as Unix time.
_SERIAL_DAY_RANGE, _UNIX_TIME_RANGE = (36526, 73050), (9.4e8, 4.1e9)

_UTC_OFFSET_HOURS = {
    **dict.fromkeys(["z", "ut", "utc", "gmt", "wet"], 0),
    **dict.fromkeys(["bst", "west", "cet", "mez"], 1),
    **dict.fromkeys(["cest", "mesz", "eet"], 2),
    **{"eest": 3, "edt": -4, "est": -5, "cdt": -5, "cst": -6, "mdt": -6, "mst": -7, "pdt": -7},
    **{"pst": -8, "akdt": -8, "akst": -9, "hst": -10, "aest": 10, "aedt": 11},
}
_CLOCK_START = r"[ T_]\d\d?[:h]\d|[ T]\d\d?\.\d\d(\.\d\d)?$|T\d{4}| \d\d? ?[AaPp][Mm]"
_YEAR_LAST = r"(\d\d:\d\d:\d\d(?: [A-Z]+)?) (\d{4})$"  # Fri Jun 14 12:00:00 CEST 2024
_CLOCK = (
    r"^(?P<h>\d\d?)(?:[:.h]?(?P<m>\d\d)(?:[:.]?(?P<s>\d\d)(?:[.,]\d+)?)?)?"
    r" ?(?:(?P<half>[ap])\.?m\b\.?|uhr|h\b)? ?(?P<zone>[-+(\[a-z].*)?$"
)


class AmbiguousDateOrderError(InputError):
    """Every date in the file is valid in more than one date order."""


@dataclass(frozen=True)
class TimeColumns:
    """The columns of one timestamp: a date or datetime, and optionally a time of day and a zone."""

    date: str
    clock: str | None = None
    zone: str | None = None
    timezone: str | None = None  # overrides the default for values without a zone


@dataclass(frozen=True)
class ParsedTimestamps:
    seconds: Floats  # NaN if blank or invalid; in a repeated DST hour, the first occurrence
    second_occurrence: Floats  # equals `seconds` outside a repeated DST hour
    nonexistent: NDArray[np.bool_]  # in the DST gap; parsed with the previous offset
    has_time_of_day: bool  # False for dates without a time of day
    date_order: DateOrder | None  # of dates like 01/02/2024, if there were any
    wall_seconds: Floats  # the date and time as written, as seconds since 1970
    is_ordinal: bool = False  # converted from interval numbers, and thus always interval starts

    def filter(self, keep: NDArray[np.bool_]) -> ParsedTimestamps:
        arrays: dict[str, Any] = {
            name: value[keep] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)

    def resolve_repeated_hour(self, groups: NDArray[np.integer] | None = None) -> Floats:
        """Return `seconds`, with the second occurrence for a local time repeated in its group."""
        seconds = self.seconds.copy()
        groups = np.zeros(len(seconds), dtype=int) if groups is None else groups
        same = groups[1:] == groups[:-1]
        steps = np.sign(np.diff(seconds))
        newest_first = np.nansum(steps[same] if same.any() else steps) < 0
        seen = set()
        for row in np.flatnonzero(self.second_occurrence > seconds)[:: -1 if newest_first else 1]:
            if (groups[row], self.seconds[row]) in seen:
                seconds[row] = self.second_occurrence[row]
            seen.add((groups[row], self.seconds[row]))
        return seconds

    def resolve_interval_ends(self, groups: NDArray[np.integer] | None = None) -> Floats:
        """Like `resolve_repeated_hour`, for timestamps that mark the ends of intervals.

        Some sources label both passes through the repeated hour with its wall-clock end.
        """
        seconds = self.resolve_repeated_hour(groups)
        groups = np.zeros(len(seconds), dtype=int) if groups is None else groups
        repeated = self.second_occurrence[self.second_occurrence > self.seconds]
        newest_first = np.nansum(np.sign(np.diff(seconds))) < 0
        for hour_end in np.unique(repeated // 3600 * 3600 + 3600):
            rows = np.flatnonzero(seconds == hour_end)[:: -1 if newest_first else 1]
            labels, first, counts = np.unique(groups[rows], return_index=True, return_counts=True)
            is_missing = ~np.isin(labels, groups[seconds == hour_end - 3600])
            seconds[rows[first[(counts > 1) & is_missing]]] -= 3600
        return seconds


def parse_times(
    table: Table, column: str, timezone: str, *, date_order: DateOrder | None = None
) -> Floats:
    """Parse one series' timestamps, with NaN for blanks. `timezone` is the default zone."""
    timestamps = parse_timestamps(table, [TimeColumns(column)], timezone, date_order=date_order)[0]
    invalid_rows = np.flatnonzero(np.isnan(timestamps.seconds) & ~is_blank(table.frame[column]))
    if len(invalid_rows):
        raise table.build_cell_error(
            invalid_rows[0], column, "is not a time; write it like 2024-06-04 13:00"
        )
    return timestamps.resolve_repeated_hour()


def parse_timestamps(
    table: Table,
    fields: Sequence[TimeColumns],
    timezone: str,
    *,
    date_order: DateOrder | None = None,
    swapped: bool | None = None,
) -> list[ParsedTimestamps]:
    """Parse `fields` with one shared date order. A start field must precede its end field."""
    split = [_split_date_and_time(table.frame[field.date]) for field in fields]
    days, order = _parse_day_numbers(
        table, fields, [date for date, _ in split], date_order, swapped
    )
    result = []
    for field, day, (_, clocks) in zip(fields, days, split, strict=True):
        if field.clock and (step_s := infer_ordinal_step(table.frame[field.clock])):
            numbers = table.frame[field.clock].cast(pl.Float64).to_numpy()
            zone = field.timezone or timezone
            result.append(_convert_ordinals(day, numbers, step_s, zone, order))
            continue
        if field.clock:
            clocks = _normalize_time_of_day(table.frame[field.clock])
        zones = _drop_unknown_zones(table, field.zone, timezone) if field.zone else None
        clock, label, labels = _parse_time_of_day(clocks, zones)
        wall_seconds = day * DAY + clock
        numeric_seconds, is_utc = _parse_numeric_timestamps(table.frame[field.date], np.isnan(day))
        if numeric_seconds is not None:
            whole_days = numeric_seconds // DAY * DAY + clock if field.clock else numeric_seconds
            wall_seconds = np.where(
                np.isnan(day), np.where(is_utc, numeric_seconds, whole_days), wall_seconds
            )
            label, labels = np.where(is_utc, len(labels), label), [*labels, "utc"]
        has_time_of_day = bool(
            (wall_seconds % DAY > 0).any() or (len(wall_seconds) < 5 and (clocks != "").any())
        )
        result.append(
            ParsedTimestamps(
                *_convert_to_utc(wall_seconds, label, labels, field.timezone or timezone),
                has_time_of_day,
                order,
                wall_seconds,
            )
        )
    return result


def infer_ordinal_step(cells: pl.Series) -> int | None:
    """Return the interval length if `cells` number a day's intervals from 1, as in hours 1-24."""
    if not cells.head(20).str.contains(r"^\d{1,3}(\.0)?$").all():
        return None
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.null_count() > cells.null_count() or numbers.min() != 1:
        return None
    last = np.nanmax(numbers.to_numpy())
    for per_hour in (1, 2, 4, 12):
        if last in (23 * per_hour, 24 * per_hour, 25 * per_hour):
            # Hours 1 to 23 alone may be clock hours of which midnight is missing.
            return 3600 // per_hour if last > 23 and numbers.n_unique() > 0.8 * last else None
    return None


def _convert_ordinals(
    days: Floats, numbers: Floats, step_s: int, timezone: str, order: DateOrder | None
) -> ParsedTimestamps:
    """Convert interval `numbers` to starts. Days of 23 or 25 numbered hours count elapsed time."""
    offsets, label = (numbers - 1) * step_s, np.zeros(len(days), dtype=np.uint32)
    first, second, skipped = _convert_to_utc(days * DAY + offsets, label, [""], timezone)
    day_index = np.unique(days, return_inverse=True)[1]
    last_numbers = np.zeros(len(days))
    np.fmax.at(last_numbers, day_index, numbers)
    is_elapsed = last_numbers[day_index] * step_s != DAY
    elapsed = _convert_to_utc(days * DAY, label, [""], timezone)[0] + offsets
    first, second = (np.where(is_elapsed, elapsed, seconds) for seconds in (first, second))
    return ParsedTimestamps(
        first, second, skipped & ~is_elapsed, True, order, days * DAY + offsets, is_ordinal=True
    )


def classify_time_column(cells: pl.Series) -> str | None:
    """Classify a sample of `cells` by majority as "datetime", "date", "clock" or None."""
    type_counts = Counter(_classify_time_text(text) for text in cells.drop_nulls().to_list())
    if type_counts["datetime"] + type_counts["date"] >= max(1, type_counts.total() / 2):
        return "datetime" if type_counts["datetime"] else "date"
    return "clock" if type_counts["clock"] > type_counts.total() / 2 else None


def _classify_time_text(text: str) -> str | None:
    text = re.sub(_YEAR_LAST, r"\2 \1", unicodedata.normalize("NFKC", text[:100]))
    if re.match(r"(1899-12-3\d|1900-01-01)[ T]", text):
        return "clock"
    time_start = re.search(_CLOCK_START, text)
    if parse_date(text[: time_start.start()] if time_start else text):
        midnight = not time_start or re.match(
            r".0?0(:00){1,2}(?![:\d])|.12:00(:00)? ?[Aa]", text[time_start.start() :]
        )
        return "date" if midnight else "datetime"
    if number := re.fullmatch(r"(?:/Date\()?(\d+)(?:[.,](\d+))?(?:[-+\d]*\)/)?", text):
        whole, fraction = int(number[1]), int(number[2] or 0)
        if _SERIAL_DAY_RANGE[0] < whole < _SERIAL_DAY_RANGE[1]:
            return "datetime" if fraction else "date"
        if whole >= _UNIX_TIME_RANGE[0]:
            return "datetime"
        return "clock" if whole == 0 or (whole <= 24 and fraction < 60) else None
    return "clock" if re.match(_CLOCK, text.lower()) and re.match(r"\d+[:.h ]", text) else None


def _drop_unknown_zones(table: Table, column: str, timezone: str) -> pl.Series:
    cells = table.frame[column]
    resolved_zones = {
        label: _resolve_zone_label(label, timezone) for label in cells.drop_nulls().unique()
    }
    unknown = [
        label
        for label, zone in resolved_zones.items()
        if isinstance(zone, float) and np.isnan(zone)
    ]
    if unknown:
        table.notes.append(f"{column!r} contains unknown time zones, which are read as {timezone}")
    return cells.set(cells.is_in(unknown).fill_null(False), None) if unknown else cells


def _split_date_and_time(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Split `cells` into date and time-of-day text, which both have low cardinality."""
    if cells.drop_nulls().head(1).str.contains(_YEAR_LAST).any():
        cells = cells.str.replace(_YEAR_LAST, "$2 $1")
    cell = pl.first()
    time_start = cell.str.find(_CLOCK_START).fill_null(cell.str.len_bytes())
    if (cells.str.len_bytes() != cells.str.len_chars()).any():
        cells = cells.str.normalize("NFKC")
        time_start = cell.str.replace(f"({_CLOCK_START}).*", "").str.len_chars()
    parts = cells.to_frame().lazy().with_columns(time_start.alias("\0at"))
    frame = parts.select(
        date=cell.str.slice(0, pl.col("\0at")), clock=cell.str.slice(pl.col("\0at") + 1)
    ).collect()
    return frame["date"].fill_null(""), frame["clock"].fill_null("")


def _normalize_time_of_day(cells: pl.Series) -> pl.Series:
    """Convert times of day to text. A workbook may store them as 1899 dates or day fractions."""
    number = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    if number.null_count() == cells.null_count() < len(cells) and (number < 1).all():
        seconds = (number * DAY).round().clip(0, DAY - 1).cast(pl.Int64, strict=False)
        return (seconds * 10**9).cast(pl.Time).dt.to_string("%H:%M:%S").fill_null("?")
    return cells.str.replace(r"^\d{4}-\d\d-\d\d[ T]", "").fill_null("?")


def _parse_time_of_day(
    cells: pl.Series, zones: pl.Series | None
) -> tuple[Floats, NDArray[np.uint32], list[str]]:
    """Return the seconds since midnight, each cell's index into the zone labels, and the labels."""
    if cells.head(50).str.extract(r":\d\d[.,](\d+)").drop_nulls().n_unique() > 1:
        cells = cells.str.replace(r"[.,]\d+", "")  # Drop fractions to limit cardinality.
    distinct, index = factorize(cells)
    # Use the start of a range such as "00:00 - 00:15".
    text = distinct.str.to_lowercase().str.replace(r"\s+(-|–|to)\s+.*", "").str.strip_chars()
    text = text.str.replace(r"^(\d\d?:\d\d)-(\d\d?:(15|45)|(1[3-9]|2\d):\d\d)$", "$1")
    parts = text.str.extract_groups(_CLOCK).struct.unnest()
    hour, minute, second = (parts[name].cast(pl.Float64, strict=False).to_numpy() for name in "hms")
    minute, second = np.nan_to_num(minute), np.nan_to_num(second)
    afternoon = (parts["half"] == "p").cast(pl.Float64).to_numpy()
    hour = np.where(np.isnan(afternoon) | (hour > 12), hour, hour % 12 + 12 * afternoon)
    seconds = hour * 3600 + minute * 60 + second
    seconds[(seconds > DAY) | (minute > 59) | (second > 60)] = np.nan
    seconds[(text == "").to_numpy()] = 0
    if zones is None:
        labels, label = factorize(parts["zone"])
        return seconds[index], label[index], labels.to_list()
    labels, label = factorize(parts["zone"].gather(index).fill_null(zones))
    return seconds[index], label, labels.to_list()


def _parse_numeric_timestamps(
    cells: pl.Series, rows: NDArray[np.bool_]
) -> tuple[Floats | None, NDArray[np.bool_]]:
    """Parse serial days, Unix times and values such as 202406041300.

    Return the seconds, or None if `rows` selects no value, and a mask of the values in UTC.
    """
    is_utc = np.zeros(len(cells), dtype=bool)
    if not (rows & cells.is_not_null().to_numpy()).any():
        return None, is_utc
    text = cells.str.replace(",", ".", literal=True).str.replace(r"^/Date\((\d+).*", "$1")
    number = text.cast(pl.Float64, strict=False).to_numpy()
    seconds = np.where(
        (number > _SERIAL_DAY_RANGE[0]) & (number < _SERIAL_DAY_RANGE[1]),
        (number - 25569) * DAY,
        np.nan,
    )
    for per_second in (1, 1e3, 1e6, 1e9):
        unix = (number >= _UNIX_TIME_RANGE[0] * per_second) & (
            number < _UNIX_TIME_RANGE[1] * per_second
        )
        seconds[unix] = number[unix] / per_second
        is_utc |= unix
    compact = text.str.extract(r"^(20\d{10}(\d\d)?)$").str.pad_end(14, "0")
    digits = compact.str.to_datetime("%Y%m%d%H%M%S", strict=False).dt.epoch("s").to_numpy()
    return np.where(np.isnan(digits), seconds, digits).round(), is_utc


def _parse_day_numbers(
    table: Table,
    fields: Sequence[TimeColumns],
    texts: Sequence[pl.Series],
    order: DateOrder | None,
    swapped: bool | None,
) -> tuple[list[Floats], DateOrder | None]:
    distinct, index = factorize(pl.concat(list(texts)))
    dates = [parse_date(text) for text in distinct]
    is_ambiguous = np.array([raw_date is not None and raw_date.order is None for raw_date in dates])

    def format_error(rows: NDArray[np.bool_], problem: str) -> str:
        field, row = divmod(int(np.argmax(rows)), len(table))
        return str(table.build_cell_error(row, fields[field].date, problem))

    def parse_days(order: DateOrder) -> Floats:
        return np.array(
            [raw_date.to_day_number(order) if raw_date else np.nan for raw_date in dates]
        )[index]

    if is_ambiguous.any():
        ambiguous_dates: list[RawDate] = [
            raw_date for raw_date in dates if raw_date and raw_date.order is None
        ]
        candidates = infer_date_orders(ambiguous_dates, np.bincount(index)[is_ambiguous])
        if not candidates and not order:
            problem = "puts the day first, but other dates put the month first; use one order"
            raise InputError(
                format_error(np.isnan(parse_days("month-first")) & is_ambiguous[index], problem)
            )
        if len(candidates) > 1 and not order:
            flags = " or ".join(f"--date-order {candidate}" for candidate in candidates)
            problem = (
                f"could be {' or '.join(candidates)}, like every date in the file; add {flags}"
            )
            raise AmbiguousDateOrderError(format_error(is_ambiguous[index], problem))
        # `order` applies only to ambiguous files; an order that the dates determine takes
        # precedence.
        if order is None or (
            len(candidates) == 1
            and (np.isnan(parse_days(order)) > np.isnan(parse_days(candidates[0]))).any()
        ):
            order = candidates[0]
    days = np.split(parse_days(order or "day-first"), len(fields))
    if any(raw_date and raw_date.century_missing for raw_date in dates):
        table.notes.append("years written like 0014 are read as 2014")

    if swapped is None:
        ends = days[1] if len(days) > 1 else None
        swapped = detect_day_month_swap(days[0], is_ambiguous[index[: len(table)]], ends)
    if swapped is None:
        problem = (
            "may have had its day and month swapped by a spreadsheet, like every date on days 1 to "
            "12; add --swapped-dates to swap them back, or --no-swapped-dates if they are correct"
        )
        raise InputError(format_error(np.abs(undo_swap(days[0]) - days[0]) > 0, problem))
    if swapped:
        table.notes.append("day and month were swapped on days 1 to 12, and are swapped back")
        days = [undo_swap(day) for day in days]
    return days, order if is_ambiguous.any() else None


def _convert_to_utc(
    wall_seconds: Floats, label: NDArray[np.uint32], labels: Sequence[str], timezone: str
) -> tuple[Floats, Floats, NDArray[np.bool_]]:
    zones = [_resolve_zone_label(text, timezone) for text in labels]
    offsets = np.array([np.nan if isinstance(zone, str) else zone for zone in zones])
    first = wall_seconds - offsets[label]
    later, skipped = first.copy(), np.zeros(len(wall_seconds), dtype=bool)
    for name in {zone for zone in zones if isinstance(zone, str)}:
        rows = np.array([zone == name for zone in zones])[label] & ~np.isnan(wall_seconds)
        first[rows], later[rows], skipped[rows] = _localize_wall_time(
            wall_seconds[rows], find_zone(name)
        )
    return first, later, skipped


def _resolve_zone_label(label: str, timezone: str) -> str | float:
    """Return an IANA zone name or a UTC offset in seconds, or NaN if `label` is unknown."""
    label = label.lower().strip("()[] ")
    if label in ("", "local", "lt"):
        return timezone
    if match := re.match(r"(?:utc|gmt)? ?([-+])(\d\d?):?(\d\d)?\b", label):
        seconds = int(match[2]) * 3600 + int(match[3] or 0) * 60
        return float(match[1] + "1") * seconds if seconds <= 14 * 3600 else np.nan
    # Try the abbreviations of `timezone` first: IST is Irish, Indian or Israeli time.
    for month in (1, 7):
        local_time = datetime(2024, month, 15, tzinfo=find_zone(timezone))
        if (
            label == str(local_time.tzname()).lower()
            and (offset := local_time.utcoffset()) is not None
        ):
            return offset.total_seconds()
    if label in _UTC_OFFSET_HOURS or label.startswith("z["):
        return _UTC_OFFSET_HOURS.get(label, 0) * 3600.0
    return _load_zone_names().get(label, np.nan) if "/" in label else np.nan


@cache
def _load_zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


def _localize_wall_time(
    wall_seconds: Floats, zone: ZoneInfo
) -> tuple[Floats, Floats, NDArray[np.bool_]]:
    """Convert `wall_seconds` in `zone` to Unix time.

    Return the first occurrence, the second occurrence and a mask of nonexistent times. Offsets are
    looked up per day, and per 15 minutes on days with a transition.
    """

    def get_offset(seconds: float, fold: int = 0) -> float:
        local_time = datetime.fromtimestamp(min(max(seconds, 0), 5e9), UTC).replace(fold=fold)
        return (zone.utcoffset(local_time.replace(tzinfo=None)) or timedelta()).total_seconds()

    days, index = np.unique(np.clip(wall_seconds, 0, 5e9) // DAY * DAY, return_inverse=True)
    start_offsets = np.array([get_offset(day - 1) for day in days.tolist()])
    end_offsets = np.array([get_offset(day + DAY, fold=1) for day in days.tolist()])
    first = wall_seconds - start_offsets[index]
    second = first.copy()
    rows = (start_offsets != end_offsets)[index]
    quarters, quarter_index = np.unique(wall_seconds[rows] // 900 * 900, return_inverse=True)
    for fold, result in enumerate((first, second)):
        result[rows] = (
            wall_seconds[rows] - np.array([get_offset(q, fold) for q in quarters])[quarter_index]
        )
    return first, np.maximum(first, second), second < first

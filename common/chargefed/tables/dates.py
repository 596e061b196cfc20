"""Date parsing, inference of the date order, and detection of swapped days and months."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from chargefed.tables.table import strip_accents

DateOrder = Literal["day-first", "month-first", "year-first"]
type Days = NDArray[np.float64]  # days since 1970-01-01; NaN is a missing date

_MONTH_STEMS = (
    "jan ene gen sty tammi",
    "feb fev lut helmi",
    "mar mrz mrt maa",
    "apr avr abr kwi huhti",
    "may mai mei maj mag touko",
    "jun juin giu cze kesa",
    "jul juil lug lip heina",
    "aug aou ago sie elo",
    "sep set wrz syys",
    "oct okt ott out paz loka",
    "nov lis marras",
    "dec dez des dic gru joulu",
)
_MONTHS = {stem: number for number, line in enumerate(_MONTH_STEMS, 1) for stem in line.split()}
_MONTH_WORD = re.compile(rf"\b({'|'.join(sorted(_MONTHS, key=len, reverse=True))})[a-z]*")
_NUMERIC = re.compile(
    r"(?:[^\W\d]+\.?,? )?(\d{1,4})([-/. 年]) ?(\d\d?)[-/. 月] ?(\d{1,4})[.日]?(?: [a-z.@-]{1,5})?"
)
_EPOCH = date(1970, 1, 1).toordinal()


@dataclass(frozen=True)
class RawDate:
    """The three numbers of a date in source order. `order` is None if the format is ambiguous."""

    numbers: tuple[int, int, int]
    order: DateOrder | None
    separator: str = ""
    century_missing: bool = False  # 0014 for 2014

    def to_day_number(self, order: DateOrder) -> float:
        first, second, third = self.numbers
        year, month, day = {
            "year-first": (first, second, third),
            "day-first": (third, second, first),
            "month-first": (third, first, second),
        }[self.order or order]
        if year < 100:
            year += 2000 if year < 69 else 1900
        try:
            return date(year, month, day).toordinal() - _EPOCH
        except ValueError:
            return np.nan


@lru_cache(maxsize=20_000)
def parse_date(text: str) -> RawDate | None:
    text = strip_accents(text[:60]).lower().strip(" ,'")
    if match := re.fullmatch(r"((?:19|20)\d\d)(\d\d)(\d\d)", text):
        return RawDate((int(match[1]), int(match[2]), int(match[3])), "year-first")
    if match := _NUMERIC.fullmatch(text):
        numbers = (int(match[1]), int(match[3]), int(match[4]))
        if len(match[1]) == 4:
            return RawDate(numbers, "year-first", century_missing=0 < numbers[0] < 69)
        return RawDate(numbers, None, match[2]) if len(match[4]) in (2, 4) else None
    digits, months = re.findall(r"\d+", text), _MONTH_WORD.findall(text)
    if len(digits) != 2 or not months:
        return None
    day, year = digits[::-1] if len(digits[0]) == 4 else digits
    # Use the last match: a preceding weekday can match a month prefix (mardi, martes).
    return RawDate((int(day), _MONTHS[months[-1]], int(year)), "day-first")


def infer_date_orders(dates: Sequence[RawDate], row_counts: NDArray[np.int64]) -> list[DateOrder]:
    """Return the date orders that are consistent with `dates`.

    Several orders mean that the column is ambiguous, and none that it mixes orders. `row_counts` is
    the number of cells that contain each date.
    """
    orders: list[DateOrder] = ["day-first", "month-first"]
    if all(raw_date.numbers[2] < 100 for raw_date in dates):
        orders.append("year-first")
    days = {
        order: np.array([raw_date.to_day_number(order) for raw_date in dates]) for order in orders
    }
    is_valid = ~np.isnan(np.stack(list(days.values()))).all(axis=0)
    invalid_counts = {order: row_counts[is_valid & np.isnan(days[order])].sum() for order in orders}
    min_invalid_count = min(invalid_counts.values())
    if min_invalid_count > 0.01 * row_counts.sum():
        return []
    candidates = [order for order in orders if invalid_counts[order] == min_invalid_count]
    if len(candidates) == 1 or not is_valid.any():
        return candidates[:1]
    if "year-first" in candidates:
        # Parsing days as years spreads a range of weeks over decades.
        spans = {order: np.nanmax(days[order]) - np.nanmin(days[order]) for order in candidates}
        candidates = [order for order in candidates if spans[order] < min(spans.values()) + 366]
        if len(candidates) > 1 and dates[0].separator != "-":
            candidates = [order for order in candidates if order != "year-first"]
    if "day-first" in candidates and all(raw_date.separator == "." for raw_date in dates):
        return ["day-first"]  # No locale uses month-first with dot separators.
    same = all(
        np.array_equal(days[order], days[candidates[0]], equal_nan=True) for order in candidates
    )
    return candidates[:1] if same else candidates


def swap_day_and_month(days: Days) -> Days:
    """Swap the day and month of each date. The result is NaN for days after the 12th."""
    dates = np.nan_to_num(days).astype("datetime64[D]")
    months, years = dates.astype("datetime64[M]"), dates.astype("datetime64[Y]")
    day, month = (dates - months).astype(int), (months - years).astype(int)
    swapped_months = years + day.astype("timedelta64[M]")
    swapped_days = swapped_months.astype("datetime64[D]").astype(int) + month
    return np.where((day < 12) & ~np.isnan(days), swapped_days, np.nan)


def detect_day_month_swap(days: Days, as_text: NDArray[np.bool_], ends: Days | None) -> bool | None:
    """Return whether a spreadsheet swapped day and month, or None if the evidence conflicts.

    Swapped dates are still valid dates. Days after the 12th cannot be swapped, so each check tests
    which interpretation of the other dates is consistent with them. `as_text` marks dates in a
    format such as 1/16/2019; a workbook's date cells are in ISO format instead.
    """
    overnight = None
    if ends is not None:
        rows = np.flatnonzero(np.abs(ends - days) > 0)
        overnight = _decide_by_vote(
            np.abs(ends[rows] - days[rows]) <= 2,
            np.abs(undo_swap(ends[rows]) - undo_swap(days[rows])) <= 2,
        )
    dated = ~np.isnan(days)
    days, as_text, dated_row_count = days[dated], as_text[dated], int(dated.sum())
    # Keep one entry per run of equal dates, in file order.
    starts_run = np.diff(days, prepend=np.inf) != 0
    days, as_text = days[starts_run][:200_000], as_text[starts_run][:200_000]
    swapped_days = swap_day_and_month(days)
    is_unambiguous = np.isnan(swapped_days)
    is_swappable = ~is_unambiguous & (swapped_days != days)
    if not is_swappable.any():
        return bool(overnight)
    if not is_unambiguous.any():
        # The same day of several months may really be consecutive days of one month.
        count = len(np.unique(days))
        is_suspicious = count >= 3 and np.ptp(swapped_days) < 12 and dated_row_count >= 5 * count
        return overnight if overnight is not None else (None if is_suspicious else False)

    distinct, anchors = np.unique(days[is_swappable]), np.unique(days[is_unambiguous])
    calendar = _decide_by_vote(
        _is_near_any(distinct, anchors), _is_near_any(swap_day_and_month(distinct), anchors)
    )

    index = np.searchsorted(np.flatnonzero(is_unambiguous), np.flatnonzero(is_swappable))
    neighbours = days[is_unambiguous][np.clip([index - 1, index], 0, is_unambiguous.sum() - 1)]
    order = _decide_by_vote(
        (np.abs(neighbours - days[is_swappable]) <= 14).any(axis=0),
        (np.abs(neighbours - swapped_days[is_swappable]) <= 14).any(axis=0),
        quorum=0.5,
    )
    cell_types = True if np.array_equal(as_text, is_unambiguous) else None
    votes = {vote for vote in (overnight, calendar, order, cell_types) if vote is not None}
    return None if len(votes) == 2 else True in votes


def undo_swap(days: Days) -> Days:
    swapped_days = swap_day_and_month(days)
    return np.where(np.isnan(swapped_days), days, swapped_days)


def _is_near_any(days: Days, anchors: Days) -> NDArray[np.bool_]:
    index = np.searchsorted(anchors, days)
    nearest = anchors[np.clip([index - 1, index], 0, len(anchors) - 1)]
    return (np.abs(nearest - days) <= 14).any(axis=0)


def _decide_by_vote(
    fits_original: NDArray[np.bool_], fits_swapped: NDArray[np.bool_], quorum: float = 0
) -> bool | None:
    """Return True if the votes favour the swap, False if the original, and None if neither."""
    swapped_votes, original_votes = (
        int((fits_swapped & ~fits_original).sum()),
        int((fits_original & ~fits_swapped).sum()),
    )
    if max(swapped_votes, original_votes) < max(
        3, quorum * len(fits_original), 5 * min(swapped_votes, original_votes)
    ):
        return None
    return swapped_votes > original_votes

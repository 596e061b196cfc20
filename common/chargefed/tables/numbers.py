"""Parsing of numbers and durations in locale and spreadsheet formats."""

from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from chargefed.tables.table import Table, is_blank

type DecimalMark = Literal[".", ","]
type Magnitude = Literal["small", "large"]

# In 1.234 and 1,234 the mark is a decimal or a thousands separator, depending on the locale.
_AMBIGUOUS_NUMBER = r"^-?[1-9]\d{0,2}[.,]\d{3}$"
_DECIMAL_PATTERNS: dict[DecimalMark, str] = {
    ".": r"^-?(\d*|\d{1,3}(,\d{3})+)\.\d+([eE][-+]?\d+)?$",
    ",": r"^-?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?$",
}
_THOUSANDS_PATTERNS: dict[DecimalMark, str] = {
    ".": r"^-?[1-9]\d{0,2}(\.\d{3})+(,\d+)?$",
    ",": r"^-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$",
}
_UNIT = r"(?i)([km]?wh?|(eur|gbp|usd|[€$£])(/[km]wh)?)"


def parse_numbers(
    table: Table,
    column: str,
    *,
    magnitude: Magnitude | None = None,
    strict: bool = True,
) -> NDArray[np.float64]:
    """Parse `column` as finite floats, with NaN for blank cells.

    Other text raises InputError if `strict`, and is NaN otherwise. `magnitude` resolves a column
    that has only ambiguous values such as 1,234: "small" gives 1.234 and "large" gives 1234.
    """
    cells = table.frame[column]
    numbers = cells.cast(pl.Float64, strict=False)
    failed = numbers.is_null() & cells.is_not_null()
    all_parsed = not failed.any() or is_blank(cells.filter(failed)).all()
    if not all_parsed or not _detect_decimal_marks(cells.head(1000)):
        text = _normalize_number_text(cells)
        marks = _detect_decimal_marks(text)
        if not marks and len(ambiguous_rows := text.str.contains(_AMBIGUOUS_NUMBER).arg_true()):
            marks = {
                _infer_decimal_mark(
                    table, column, ambiguous_rows[0], text[ambiguous_rows[0]], magnitude
                )
            }
        numbers = _parse_with_decimal_marks(text, marks)
    values = numbers.to_numpy().copy()
    values[~np.isfinite(values)] = np.nan
    if strict and len(invalid_rows := np.flatnonzero(np.isnan(values) & ~is_blank(cells))):
        raise table.build_cell_error(
            invalid_rows[0], column, "is not a number; correct it or leave it empty"
        )
    return values


def _normalize_number_text(cells: pl.Series) -> pl.Series:
    """Remove units and digit-group spaces, and convert accounting negatives to a leading minus."""
    if not cells.str.contains(r"[^0-9.,]").any():
        return cells
    return (
        cells.str.normalize("NFKC")
        .str.replace_all(rf"^[€$£]|\s*{_UNIT}$|['’]", "")
        .str.replace_all(r"(\d) (\d{3})\b", "$1$2")
        .str.replace_all(r"(\d) (\d{3})\b", "$1$2")
        .str.replace(r"^[−–]", "-")
        .str.replace(r"^\((.*)\)$|^(.*\d)-$", "-$1$2")
        .str.strip_chars(" +")
    )


def _detect_decimal_marks(text: pl.Series) -> set[DecimalMark]:
    """Return the decimal marks that occur in unambiguous values of `text`."""
    unambiguous = text.filter(~text.str.contains(_AMBIGUOUS_NUMBER))
    marks = {
        mark
        for mark, pattern in _DECIMAL_PATTERNS.items()
        if unambiguous.str.contains(pattern).any()
    }
    if not marks and unambiguous.str.contains(r"^-?\d{1,3}(\.\d{3}){2,}$").any():
        return {","}
    if not marks and unambiguous.str.contains(r"^-?\d{1,3}(,\d{3}){2,}$").any():
        return {"."}
    return marks


def _infer_decimal_mark(
    table: Table, column: str, row: int, value: str, magnitude: str | None
) -> DecimalMark:
    mark: DecimalMark = "." if "." in value else ","
    other: DecimalMark = "," if mark == "." else "."
    if magnitude == "small" or (mark == "." and table.separator is None):
        return mark
    if magnitude == "large":
        return other
    table_marks = _detect_decimal_marks(pl.concat(table.frame.head(1000).get_columns()))
    if len(table_marks) == 1:
        return table_marks.pop()
    if mark == "." or table.separator == ";":
        return mark
    raise table.build_cell_error(
        row,
        column,
        "could have a decimal comma or a thousands comma; "
        "write it without the latter, or name its unit in the header",
    )


def _parse_with_decimal_marks(text: pl.Series, marks: set[DecimalMark]) -> pl.Series:
    cell = pl.first()
    point = cell.str.replace_all(",", "", literal=True)
    comma = cell.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
    # If the column uses both marks, a single mark in a value is a decimal mark.
    is_single_mark = cell.str.contains(_AMBIGUOUS_NUMBER) & (len(marks) == 2)
    number = (
        pl.when(cell.str.contains(_THOUSANDS_PATTERNS[","]) & ~is_single_mark & ("." in marks))
        .then(point)
        .when(cell.str.contains(_THOUSANDS_PATTERNS["."]) & ~is_single_mark & ("," in marks))
        .then(comma)
        .otherwise(cell.str.replace(",", ".", literal=True))
    )
    return text.to_frame().select(number.cast(pl.Float64, strict=False)).to_series()


_CLOCK_DURATION = (
    r"^(?:(?<date>1899-12-3\d|1900-0\d-\d\d)[ T]|(?<d>\d+)(?: ?(?:days?|d),? ?|\.))?"
    r"(?<h>\d+):(?<m>\d\d?)(?::(?<s>\d\d?(?:\.\d+)?))?(?: ?h)?$"
)
_UNIT_DURATION = (
    r"^p?(?:(?<d>[\d.]+) ?(?:d|days?|j|tage?))?[ ,t]*"
    r"(?:(?<h>[\d.]+) ?(?:h|hrs?|hours?|std|u|uur|t|timer?)\.?)?[ ,:]*"
    r"(?:(?<m>[\d.]+) ?(?:m|mn|mins?|minutes?|minuten)\.?)?[ ,:]*"
    r"(?:(?<s>[\d.]+) ?(?:s|secs?|sek|seconds?)\.?)?$"
)


def parse_durations(cells: pl.Series) -> NDArray[np.float64]:
    """Parse 26:05:00, 1 day 2:05, 1h 20m or PT80M as seconds. A number without a unit is NaN."""
    distinct, index = factorize(cells)
    text = distinct.str.to_lowercase().str.replace(r"(\d),(\d)", "$1.$2")
    text = text.str.replace(r"^(\d+) ?h ?(\d\d)$", "$1:$2")
    seconds = np.full(len(text), np.nan)
    for pattern in (_UNIT_DURATION, _CLOCK_DURATION):
        parts = text.str.extract_groups(pattern).struct.unnest()
        amounts = parts.select(pl.col("d", "h", "m", "s").cast(pl.Float64, strict=False)).to_numpy()
        matched = ~np.isnan(amounts).all(axis=1)
        seconds[matched] = np.nan_to_num(amounts[matched]) @ [86400, 3600, 60, 1]
    # A spreadsheet stores a duration as a date relative to 1899-12-31.
    days = parts["date"].str.to_date("%Y-%m-%d", strict=False).cast(pl.Int32) + 25568
    return (seconds + 86400 * days.fill_null(0).clip(0).to_numpy())[index]


def factorize(cells: pl.Series) -> tuple[pl.Series, NDArray[np.uint32]]:
    """Return the distinct values of `cells` and each cell's index into them."""
    categories = pl.Categories.random()
    codes = cells.fill_null("").cast(pl.Categorical(categories))
    return categories.to_series(), codes.to_physical().to_numpy()

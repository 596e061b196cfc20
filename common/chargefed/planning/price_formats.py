"""Selection of a price table's column, area and auction, and conversion of its unit."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from chargefed.runtime.errors import InputError
from chargefed.tables.columns import match_columns, require_single_column
from chargefed.tables.numbers import parse_numbers
from chargefed.tables.table import Table, is_blank, strip_accents

MAX_PRICE = 1e7
# The highest plausible median of prices per kWh in EUR, GBP, USD or CHF, converted to per MWh.
MAX_CONVERTED_MEDIAN = 3000

_PRICE_PATTERN = (
    r"pri[cj]|preis|prix|prezzo|precio|preco|\bpris|hinta|\bcena|spot|tarie?f|\blmp\b|per area|"
    r"(eur|gbp|usd|chf|[dns][eko]k|pln|czk|per|cents?|ct|ore|\b[cp]) [km]wh"
)
_NOT_A_PRICE_PATTERN = r"intraday|area$|unit$|zone$|^parent|\b(average|min|max|volume)\b"
_AREA_COLUMN_PATTERN = r"^(map code|(price |delivery )?area( code)?|(bidding )?zone|bzn)$"
_SUBUNIT = r"\b(cts?|cents?|centimes?|eurocents?|pence|ore|snt|rp)\b|¢|\b[cp] ?(/|per) ?kwh"
_LOW_VALUE_CURRENCY = r"\b(dkk|nok|sek|kr|czk|huf|pln|ron|isk|jpy|krw|inr|try|zar)\b"

# Code of a bidding zone -> its EIC code and the names that publishers use for it.
_AREA_ALIASES = {
    "AT": "10YAT-APG------L|Austria|Osterreich",
    "BE": "10YBE----------2|Belgium|Belgien",
    "CH": "10YCH-SWISSGRIDZ|Switzerland|Schweiz",
    "CZ": "10YCZ-CEPS-----N|Czech Republic|Tschechien",
    "DE-LU": "10Y1001A1001A82H|Germany|Deutschland/Luxemburg|GER",
    "DK1": "10YDK-1--------W|Danemark 1",
    "DK2": "10YDK-2--------M|Danemark 2",
    "EE": "10Y1001A1001A39I|Estonia",
    "ES": "10YES-REE------0|Spain",
    "FI": "10YFI-1--------U|Finland",
    "FR": "10YFR-RTE------C|France|Frankreich",
    "HU": "10YHU-MAVIR----U|Hungary|Ungarn",
    "NL": "10YNL----------L|Netherlands|Niederlande",
    "NO1": "10YNO-1--------2",
    "NO2": "10YNO-2--------T|Norwegen 2",
    "PL": "10YPL-AREA-----S|Poland|Polen",
    "PT": "10YPT-REN------W|Portugal",
    "SE1": "10Y1001A1001A44P",
    "SE2": "10Y1001A1001A45N",
    "SE3": "10Y1001A1001A46L",
    "SE4": "10Y1001A1001A47J|Schweden 4",
    "SI": "10YSI-ELES-----O|Slovenia|Slowenien",
}


def get_eic_code(area: str) -> str | None:
    """Return the EIC code of the bidding zone `area`, or `area` itself if it is such a code."""
    if re.fullmatch(r"\d\dY[A-Z\d-]{13}", area.upper()):
        return area.upper()
    return _AREA_ALIASES.get(area.upper().replace("_", "-"), "").partition("|")[0] or None


def find_price_columns(names: Sequence[str], preferred_pattern: str = "day ?ahead") -> list[str]:
    excluded = match_columns(names, _NOT_A_PRICE_PATTERN)
    matches = [name for name in match_columns(names, _PRICE_PATTERN) if name not in excluded]
    matches = match_columns(matches, preferred_pattern) or matches
    return match_columns(matches, "mwh") or matches or match_columns(names, "^value$")


def select_price_column(table: Table, area: str | None, preferred_pattern: str) -> str:
    columns = find_price_columns(table.columns, preferred_pattern)
    if not columns and len(table.columns) == 2:
        columns = match_columns(table.columns[1:], r"^(0|column 2)$")  # An unnamed pandas series.
    columns = [name for name in columns if not is_blank(table.frame[name]).all()] or columns[:1]
    if len(columns) > 1:
        columns = [_select_area(table, columns, area, "several price columns")]
    return require_single_column(table, columns, "price", "start,price")


def select_main_auction(table: Table, area: str | None) -> Table:
    """Keep the rows of `area` and sequence 1. Germany and Austria list a local auction as 2."""
    for column in match_columns(table.columns, _AREA_COLUMN_PATTERN):
        if len(areas := table.frame[column].drop_nulls().unique().sort()) > 1:
            selected = _select_area(table, areas.to_list(), area, f"prices for {len(areas)} areas")
            table = table.filter(table.frame[column].eq_missing(selected).to_numpy())
    for column in match_columns(table.columns, "^sequence"):
        number = table.frame[column].str.extract(r"(?:^|\s)(\d+)").cast(pl.Float64)
        sequence = number.fill_null(1).to_numpy()
        if sequence.min() > 1:
            raise InputError(
                f"{table.path} has only auction sequence {sequence.min():g}, a local auction; "
                "export sequence 1, the coupled day-ahead auction"
            )
        table = table.filter(sequence == sequence.min())
    return table


def _select_area(table: Table, labels: Sequence[str], area: str | None, problem: str) -> str:
    def normalize_label(label: str) -> str:
        return f" {' '.join(re.findall(r'[^\W_]+', strip_accents(label).lower()))} "

    matches = []
    if area:
        names = [area]
        for code, aliases in _AREA_ALIASES.items():
            if area.upper() in (code, aliases.partition("|")[0]):
                names = [code, *aliases.split("|")]
        matches = [label for label in labels if label == area] or [
            label
            for label in labels
            if any(normalize_label(name) in normalize_label(label) for name in names)
        ]
    if len(matches) != 1:
        listed = ", ".join(repr(label[:60]) for label in labels[:8])
        mismatch = f", and area {area!r} matches {len(matches)} of them" if area else ""
        raise InputError(
            f"{table.path} has {problem} ({listed}){mismatch}; keep one, or set the price area "
            "(--area, or `area` in [prices]) to a bidding zone such as DE-LU or one of these names"
        )
    return matches[0]


def parse_prices_per_mwh(table: Table, column: str) -> NDArray[np.float64]:
    """Parse `column`, and convert it from the unit that its header, cells or title state."""
    price = parse_numbers(table, column, magnitude="small")
    labels = [column, *table.frame[column].head(20).drop_nulls()]
    for unit_column in match_columns(table.columns, r"\b(unit|currency|einheit|eenheid)\b"):
        units = table.frame[unit_column].drop_nulls().unique().to_list()
        if len({unit.lower() for unit in units}) > 1:
            raise InputError(f"{table.path}, column {unit_column!r} has several units; keep one")
        labels += units
    text = _normalize_unit_text(" ".join(labels))
    if not re.search(rf"wh\b|{_SUBUNIT}", text):
        title = _normalize_unit_text(table.title)
        text += " ".join(["", *re.findall(r"\S+ ?(?:/|per) ?[km]wh", title)])
    is_per_kwh, is_per_mwh = "kwh" in text, "mwh" in text
    is_subunit = bool(re.search(_SUBUNIT, text))
    if (is_per_kwh and is_per_mwh) or re.search(r"\bwh\b", text):
        raise InputError(f"{table.path}: wrong unit: {column!r} must be per MWh or per kWh")
    # Cents without a denominator are per kWh: no market quotes cents per MWh.
    scale = (1000 if is_per_kwh or (is_subunit and not is_per_mwh) else 1) / (
        100 if is_subunit else 1
    )
    magnitudes = np.abs(price[np.isfinite(price) & (price != 0)])
    median = np.median(magnitudes) if len(magnitudes) else np.nan
    if scale == 1 and not is_per_mwh and median < 1 and magnitudes.max() < 5:
        raise InputError(
            f"{table.path}: wrong unit? No price is above {magnitudes.max():g}, which looks like "
            "per kWh. Name the column price_per_kwh if so, or price_per_mwh if not"
        )
    is_implausible = scale > 1 and median * scale > MAX_CONVERTED_MEDIAN
    if is_implausible and not re.search(_LOW_VALUE_CURRENCY + r"|\bore\b", text):
        raise InputError(
            f"{table.path}: wrong unit? The unit of {column!r} makes a typical price "
            f"{median * scale:,.0f} per MWh. Name the column with its currency and true unit, "
            "such as price (ct/kWh), price (SEK/kWh) or price (EUR/MWh)"
        )
    for row in np.flatnonzero(np.abs(price) > MAX_PRICE / scale)[:1].tolist():
        raise table.build_cell_error(row, column, "is too large for a price; check the unit")
    return (price * scale).round(9)


def _normalize_unit_text(text: str) -> str:
    return strip_accents(text).lower().replace("ø", "o").replace("_", " ")

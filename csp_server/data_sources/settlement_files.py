"""Reading of meter totals, traded positions and imbalance prices, with the shared readers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from chargefed.demand.columns import is_demand_header
from chargefed.demand.exports import read_export
from chargefed.demand.grid import IntervalGrid
from chargefed.demand.options import ReadOptions, Role
from chargefed.demand.reading import combine_exports
from chargefed.demand.records import IS_ACCEPTED, Export, Reason
from chargefed.demand.vocabulary import POWER_UNITS, UNITS, tokenize_header
from chargefed.planning.cost_share import Array, ImbalancePricing
from chargefed.planning.price_file import extract_prices
from chargefed.planning.price_formats import select_main_auction
from chargefed.planning.prices import Prices
from chargefed.runtime.errors import InputError
from chargefed.tables.columns import match_columns, require_single_column
from chargefed.tables.dates import DateOrder
from chargefed.tables.reading import read_table
from csp_server.storage.settlement import STEP_S, GridValues

MAX_SPAN_S = 12 * 366 * 86_400
MAX_METER_INTERVALS = 200_000_000  # of all metering points together

_UNREADABLE_REASONS = [Reason.NO_START.value, Reason.NO_ENERGY.value, Reason.BAD_DATE.value]
_AMOUNT_ROLES = ("kwh", "wh", "kw")
# In order of precedence.
_AMOUNT_PATTERNS = (r"\b(traded|position)\b", r"^bid\b", r"\b[km]?wh?\b", r"^(quantity|volume)$")
_NO_AMOUNT_PATTERN = (
    r"price|\b(eur|gbp|usd|per|id|date|time|start|end|stop|"
    r"register|reading|cumulative|index)\b|stand"
)
# The imbalance is the balance responsible party's: a shortage is negative.
_SHORTAGE_PATTERN = r"\b(short(age)?|deficit|negative|buy|unterdeck\w*|tekort|afnemen)\b"
_SURPLUS_PATTERN = r"\b(long|surplus|excess|positive|sell|überdeck\w*|overschot|invoeden)\b"
_SINGLE_PATTERN = r"imbalance|balancing|system|rebap|ausgleich|onbalans|\bsingle\b"
_DAY_AHEAD_PATTERN = r"day ?ahead|\bspot\b"
_PRICE_PATTERN = r"pri[cj]|preis|prix|prezzo|precio|\bpris|(eur|gbp|usd|per|ct) [km]wh|^value$"
_NO_PRICE_PATTERN = (
    r"volume|\b(mw|area|unit|code|status|date|time|derivation|adjustment|scarcity|component)\b"
)


@dataclass(frozen=True)
class ImbalancePriceFile:
    shortage: Prices
    surplus: Prices
    day_ahead: Prices | None

    @property
    def pricing(self) -> ImbalancePricing:
        is_equal = np.array_equal(self.shortage.per_mwh, self.surplus.per_mwh)
        return "single" if is_equal else "dual"


@dataclass(frozen=True)
class EnergyFile:
    kwh: GridValues
    step_s: int  # of the file's rows
    unreadable_lines: list[int]


def read_imbalance_prices(
    path: Path, timezone: str, date_order: DateOrder | None = None, *, area: str | None = None
) -> ImbalancePriceFile:
    """Read one imbalance price column, or one each for shortage and surplus."""
    table = read_table(path, lambda names: len(names) > 1 and bool(_find_price_columns(names)))
    table = select_main_auction(table, area)
    columns = _find_price_columns(table.columns)
    day_ahead = match_columns(columns, _DAY_AHEAD_PATTERN)
    columns = [column for column in columns if column not in day_ahead]
    shortage = _find_side_columns(columns, _SHORTAGE_PATTERN, "-")
    surplus = _find_side_columns(columns, _SURPLUS_PATTERN, "+")

    def extract_column(candidates: Sequence[str], role: str) -> Prices:
        example = "start,imbalance_price or start,shortage_price,surplus_price"
        column = require_single_column(table, candidates, role, example)
        return extract_prices(table, column, timezone, date_order)

    if shortage or surplus:
        sides = extract_column(shortage, "shortage price"), extract_column(surplus, "surplus price")
    else:
        single = match_columns(columns, _SINGLE_PATTERN) or columns
        sides = (extract_column(single, "imbalance price"),) * 2
    return ImbalancePriceFile(
        *sides, extract_column(day_ahead, "day-ahead price") if day_ahead else None
    )


def resample_prices(prices: Prices) -> GridValues:
    start, end = _get_grid_range(prices.source, prices.starts[0], prices.ends[-1])
    return GridValues(start, prices.resample(np.arange(start, end, STEP_S), STEP_S))


def read_energy_file(path: Path, timezone: str, options: ReadOptions, now: float) -> EnergyFile:
    """Sum the file's metering points. An interval that one of them lacks is unknown, not zero."""
    options, factor = _select_amount_column(path, options)
    export = read_export(path, timezone, options)
    if export.kind == "sessions":
        raise InputError(
            f"{path} lists charging sessions, but settlement needs the total of each interval, "
            "like start,kwh"
        )
    records = export.records
    if export.kind == "register":
        records = combine_exports([export], timezone, STEP_S // 60, options, now=now).records
    # A pool with generation or storage can export, so a negative value is valid.
    rows = records.filter(IS_ACCEPTED | (pl.col("reason") == Reason.NEGATIVE.value))
    rows = _drop_repeated_rows(rows.drop_nulls(["start", "end", "kwh"]), export)
    if rows.is_empty():
        raise InputError(f"{path} has no row with both a time and a value")
    start, end = _get_grid_range(str(path), *rows.select(pl.min("start"), pl.max("end")).row(0))
    grid = IntervalGrid(start, STEP_S, (end - start) // STEP_S)
    meters = rows.partition_by("site", "charger", "connector")
    if len(meters) * grid.size > MAX_METER_INTERVALS:
        raise InputError(
            f"{path}: {len(meters):,} metering points over this period exceed the limit of "
            f"{MAX_METER_INTERVALS:,} intervals; split the file by month"
        )
    kwh = np.zeros(grid.size)
    for meter in meters:
        kwh += factor * _resample_meter(meter, grid)
    step_s = rows.select((pl.col("end") - pl.col("start")).median()).item()
    unreadable = records.filter(pl.col("reason").is_in(_UNREADABLE_REASONS))
    return EnergyFile(GridValues(start, kwh), round(step_s), unreadable["line"].to_list())


def _select_amount_column(path: Path, options: ReadOptions) -> tuple[ReadOptions, float]:
    """Return options that name the column of amounts, and the factor from their unit to the file's.

    The demand reader knows no trading terms, and doubts any unit that gives more than a site's
    load. A layout that is not recognised here, such as a register, is left to that reader.
    """
    explicit = {role: name for role, name in options.columns.items() if role in _AMOUNT_ROLES}

    def find_candidates(names: Sequence[str]) -> list[str]:
        if explicit:
            return [name for name in names if name in explicit.values()]
        excluded = match_columns(names, _NO_AMOUNT_PATTERN)
        names = [name for name in names if name not in excluded]
        matches = (match_columns(names, pattern) for pattern in _AMOUNT_PATTERNS)
        return next(filter(None, matches), [])

    table = read_table(
        path,
        lambda names: is_demand_header(names) or (len(names) > 1 and bool(find_candidates(names))),
    )
    if len(candidates := find_candidates(table.columns)) != 1 or options.kind == "register":
        return options, 1.0
    (header,) = candidates
    labels = [options.unit or "", *explicit, *tokenize_header(header)]
    cells = table.frame[header].str.extract(r"(?i)\d\s*([km]?wh?)$")
    for unit_cells in (
        cells,
        *(table.frame[name] for name in match_columns(table.columns, "^unit$")),
    ):
        if len(units := unit_cells.drop_nulls().str.to_lowercase().unique()) > 1:
            return options, 1.0
        if options.unit and (stated := units.first()) in UNITS.keys() - {options.unit}:
            raise InputError(
                f"{path}: its cells say {stated}, against --unit {options.unit}; remove that key"
            )
        labels += units.to_list()
    unit = next((label for label in labels if label in UNITS), "kwh")
    role: Role = "kw" if unit in POWER_UNITS else "wh" if unit == "wh" else "kwh"
    columns = {key: name for key, name in options.columns.items() if key not in explicit}
    update = {"columns": columns | {role: header}, "unit": None}
    return options.model_copy(update=update), UNITS[unit] / UNITS[role]


def _find_price_columns(names: Sequence[str]) -> list[str]:
    patterns = _PRICE_PATTERN, _SHORTAGE_PATTERN, _SURPLUS_PATTERN, _SINGLE_PATTERN
    matches = match_columns(names, "|".join((*patterns, _DAY_AHEAD_PATTERN)))
    excluded = match_columns(matches, _NO_PRICE_PATTERN)
    # An amount of energy, such as "Total Imbalance [MWh]", names a unit but no price.
    excluded += set(match_columns(matches, r"\b[km]wh\b")) - {
        *match_columns(matches, _PRICE_PATTERN)
    }
    return [name for name in matches if name not in excluded]


def _find_side_columns(names: Sequence[str], pattern: str, sign: str) -> list[str]:
    """ENTSO-E marks the side with `sign`, as in "+ Imbalance Price"."""
    signed = [name for name in names if re.match(rf"\s*\{sign}\s*imbalance", name, re.IGNORECASE)]
    return signed or match_columns(names, pattern)


def _get_grid_range(source: str, first: float, last: float) -> tuple[int, int]:
    if last - first > MAX_SPAN_S:
        raise InputError(f"{source} spans more than 12 years; check it for a mistyped date")
    return int(first // STEP_S * STEP_S), int(-(-last // STEP_S) * STEP_S)


def _drop_repeated_rows(rows: pl.DataFrame, export: Export) -> pl.DataFrame:
    key = "site", "charger", "connector", "start"
    rows = rows.unique([*key, "kwh"], keep="first", maintain_order=True)
    conflicts = rows.filter(pl.len().over(*key) > 1).sort(*key, "line")
    if not conflicts.is_empty():
        first_line, second_line = conflicts["line"][:2]
        raise InputError(
            f"{export.path}, {export.row_label} {second_line}: is a second value for the time on "
            f"{export.row_label} {first_line}; keep one, and put a revision in a file of its own"
        )
    return rows


def _resample_meter(rows: pl.DataFrame, grid: IntervalGrid) -> Array:
    start, end, kwh = (rows[name].to_numpy() for name in ("start", "end", "kwh"))
    imported, exported, covered_s = (
        grid.distribute_amounts(start, end, amounts)
        for amounts in (kwh.clip(min=0), -kwh.clip(max=0), end - start)
    )
    return np.where(np.abs(covered_s - STEP_S) < 1, (imported - exported).round(9), np.nan)

"""Parsing of energy into kWh and durations into seconds, with plausibility checks of the units."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from chargefed.demand.columns import ColumnMapping
from chargefed.demand.records import DAY, HOUR, Floats
from chargefed.demand.titles import find_title_unit
from chargefed.demand.vocabulary import (
    ENERGY_UNITS,
    POWER_UNITS,
    TIME_UNITS,
    UNITS,
    find_unit,
    tokenize_header,
)
from chargefed.runtime.errors import InputError
from chargefed.tables.numbers import Magnitude, parse_durations, parse_numbers
from chargefed.tables.table import Table

TYPICAL_SESSION_LIMIT_KWH = 300
_UNIT_SYMBOLS = {symbol.lower(): symbol for symbol in ("Wh", "kWh", "MWh", "W", "kW", "MW")}


@dataclass(frozen=True)
class Amounts:
    header: str
    values: Floats  # kWh or kW; unscaled if `unit` is None
    unit: str | None
    has_explicit_unit: bool  # set by `ReadOptions`; disables `check_unit`

    @property
    def is_power(self) -> bool:
        return self.unit in POWER_UNITS


def get_magnitude(unit: str | None) -> Magnitude | None:
    return "large" if unit in ("wh", "w") else "small" if unit else None


def read_amounts(table: Table, columns: ColumnMapping, header: str) -> Amounts:
    """Parse the column `header`.

    Unit precedence: options, cell, unit column, header, row label, title, format.
    """
    cells = table.frame[header]
    unit = columns.unit or find_unit(header) or columns.stated_unit
    row_units = None
    if not columns.unit:
        if cells.str.contains_any(["w", "W"]).any():
            row_units = cells.str.extract(r"(?i)\d\s*([km]?wh?)$").str.to_lowercase()
        elif "unit" in columns.roles:
            labels = table.frame[columns.roles["unit"]].fill_null("")
            units = {label: find_unit(label) for label in labels.unique().head(1000)}
            row_units = labels.replace_strict(units, default=None, return_dtype=pl.String)
    scale: Floats | float
    if row_units is not None and row_units.count():
        known = row_units.drop_nulls()
        energy = known.filter(known.is_in(list(ENERGY_UNITS)))
        modal_unit = (energy if len(energy) else known).mode().sort()[0]
        family = ENERGY_UNITS if len(energy) else POWER_UNITS
        row_units = row_units.fill_null(unit if unit in family else modal_unit)
        scale = row_units.replace_strict(family, default=None, return_dtype=pl.Float64).to_numpy()
        unit = modal_unit
    else:
        unit = unit or find_title_unit(table) or columns.convention.unit
        scale = UNITS.get(unit or "", 1.0)
    if "multiplier" in columns.roles:  # A power of ten, in OCPP 2.
        exponents = parse_numbers(table, columns.roles["multiplier"], strict=False)
        scale = scale * 10 ** np.nan_to_num(exponents).clip(-9, 9)
    values = parse_numbers(table, header, magnitude=get_magnitude(unit), strict=False)
    values[np.abs(values) > 1e15] = np.nan  # Sums of such values would overflow.
    return Amounts(header, values * scale, unit, has_explicit_unit=bool(columns.unit))


def check_unit(
    table: Table,
    amounts: Amounts,
    typical: float,
    limit: float,
    description_format: str,
    *,
    may_be_power: bool = False,
) -> None:
    """Raise InputError if `typical` (kWh or kW) exceeds `limit`, as Wh read as kWh would."""
    if amounts.has_explicit_unit:
        return
    if typical > limit:
        error = build_unit_error(table, amounts, description_format.format(typical), factor=0.001)
        if may_be_power and amounts.unit is None:
            raise InputError(f"{error}; if the values are mean power, add --unit W instead")
        raise error
    if amounts.unit is None and not np.isnan(typical):
        table.notes.append(
            f"{amounts.header!r} names no unit and is read as kWh; --unit changes that"
        )


def build_unit_error(table: Table, amounts: Amounts, consequence: str, factor: float) -> InputError:
    """Build the error for values whose true unit seems to be `factor` times the stated one."""
    stated = amounts.unit or "kwh"
    family = POWER_UNITS if amounts.is_power else ENERGY_UNITS
    likely = next(
        (u for u, size in family.items() if np.isclose(size, family[stated] * factor)), None
    )
    location = f"{table.path}, column {amounts.header!r}"
    if likely is None:
        return InputError(
            f"{location} would make a typical {consequence}; correct the values, or add "
            f"--unit {_UNIT_SYMBOLS[stated]} if they are right"
        )
    return InputError(
        f"{location} looks like {_UNIT_SYMBOLS[likely]}, not {_UNIT_SYMBOLS[stated]}: it would "
        f"make a typical {consequence}; add --unit {_UNIT_SYMBOLS[likely]} if so, or "
        f"--unit {_UNIT_SYMBOLS[stated]} if not"
    )


def compute_positive_median(values: Floats) -> float:
    positive = values[values > 0]
    return float(np.quantile(positive, 0.5, method="lower")) if len(positive) else np.nan


def read_durations(
    table: Table, header: str, unit: str | None, *, kwh: Floats, connected_s: Floats | None
) -> Floats | None:
    """Parse durations as seconds. Return None if the unit is ambiguous and `connected_s` is set."""
    cells = table.frame[header]
    numbers = parse_numbers(table, header, strict=False, magnitude="small")
    if np.isnan(numbers).sum() > cells.null_count():
        durations = parse_durations(cells)
        if (durations >= 0).sum() > (numbers >= 0).sum():
            minutes_first = "mm:ss" in header.lower() and "h:mm" not in header.lower()
            return (
                np.where(cells.str.count_matches(":") == 1, durations / 60, durations)
                if minutes_first
                else durations
            )
    header_unit = next((name for name in TIME_UNITS if name in tokenize_header(header)), None)
    if unit := header_unit or unit:
        if TIME_UNITS[unit] <= 1:
            numbers = parse_numbers(table, header, strict=False, magnitude="large")
        return numbers * TIME_UNITS[unit]
    if np.isnan(typical := compute_positive_median(numbers)):
        return numbers

    units = TIME_UNITS | ({"day": DAY} if table.separator is None or "h:mm" in header else {})
    if connected_s is not None and (connected_s > 0).any():
        ratio = compute_positive_median(numbers / np.where(connected_s > 0, connected_s, np.nan))
        candidates = [name for name, size in units.items() if 0.1 < ratio * size < 1.1]
    else:
        kw = compute_positive_median(kwh / np.where(numbers > 0, numbers, np.nan)) * HOUR
        candidates = [
            name
            for name, size in units.items()
            if 600 <= typical * size <= 20 * HOUR and not (kw / size < 0.4 or kw / size > 250)
        ]
    if len(candidates) == 1:
        table.notes.append(f"{header!r} names no unit and is read in {candidates[0]}")
        return numbers * units[candidates[0]]
    if connected_s is not None:
        return None
    flags = " or ".join(
        f"--duration-unit {name}" for name in candidates or TIME_UNITS if name != "day"
    )
    raise InputError(f"{table.path}, column {header!r} names no unit of time; add {flags}")

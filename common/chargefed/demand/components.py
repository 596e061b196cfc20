"""Summation of the columns that are the phases or tariff registers of one meter."""

from dataclasses import replace

import numpy as np
import polars as pl

from chargefed.demand.options import ReadOptions
from chargefed.demand.quantities import get_magnitude
from chargefed.demand.records import Floats
from chargefed.demand.vocabulary import (
    POWER_UNITS,
    find_unit,
    normalize_header,
    split_component,
    tokenize_header,
)
from chargefed.tables.header import deduplicate_names
from chargefed.tables.numbers import parse_numbers
from chargefed.tables.table import Table, is_blank

TOTAL_TOLERANCE = 0.02
MAX_SIMULTANEOUS_SHARE = 0.2  # of rows with energy in several tariffs, as at a tariff change


def sum_component_columns(table: Table, options: ReadOptions) -> Table:
    """Replace each set of component columns with its sum, or drop it if the table has the total."""
    explicit_headers = set(map(normalize_header, options.columns.values()))
    headers_by_base: dict[tuple[str, str], list[str]] = {}
    for header in table.columns:
        base, component = split_component(header)
        if component and "other" not in tokenize_header(base) and _is_numeric(table, header):
            headers_by_base.setdefault((base, component), []).append(header)
    for (base, component), headers in headers_by_base.items():
        if len(headers) > 1 and not explicit_headers & set(map(normalize_header, headers)):
            table = _replace_components(table, headers, base, is_tariff=component == "tariff")
    return table


def _is_numeric(table: Table, header: str) -> bool:
    cells = table.frame[header].head(200)
    is_number = cells.str.contains(r"(?i)^[-+]?[\d.,' ]+(e[-+]?\d+)? ?([km]?wh?)?$")
    return bool((is_number.fill_null(False).to_numpy() | is_blank(cells)).mean() > 0.9)


def _parse_column(table: Table, header: str) -> Floats:
    return parse_numbers(table, header, magnitude=get_magnitude(find_unit(header)), strict=False)


def _replace_components(table: Table, headers: list[str], base: str, *, is_tariff: bool) -> Table:
    parts = np.stack([_parse_column(table, header) for header in headers])
    parts = parts[~np.isnan(parts).all(axis=1)]  # An unused phase or register is blank.
    tokens = tokenize_header(base)
    is_exclusive = ((parts > 0).sum(axis=0) > 1).mean() <= MAX_SIMULTANEOUS_SHARE
    is_energy = tokens & {"energy", "meter", "kwh", "wh", "mwh"} and not tokens & POWER_UNITS.keys()
    if is_tariff and not (is_exclusive or is_energy):
        return table  # Such as the sites T1 and T2, or the highest and lowest power.
    # The tariffs that do not apply are blank. A blank phase or reading is a missing value.
    total = np.nansum(parts, axis=0) if is_tariff and is_exclusive else parts.sum(axis=0)
    total[np.isnan(parts).all(axis=0)] = np.nan
    listed = " + ".join(map(repr, headers))
    frame = table.frame.drop(headers)
    if total_header := _find_total_column(replace(table, frame=frame), tokens, total):
        table.notes.append(f"{total_header!r} is read as the total of {listed}")
        return replace(table, frame=frame)
    is_named = tokens - {"?"}
    name = deduplicate_names([*frame.columns, base if is_named else f"{base} value"])[-1]
    table.notes.append(f"{name!r} is the sum {listed}")
    # Six decimals cannot be mistaken for a group of thousands.
    text = pl.Series(name, total, nan_to_null=True).cast(pl.Decimal(38, 6), strict=False)
    return replace(table, frame=frame.with_columns(text.cast(pl.String)))


def _find_total_column(table: Table, base_tokens: frozenset[str], total: Floats) -> str | None:
    for header in table.columns:
        tokens = tokenize_header(header)
        if "other" in tokens or not table.frame[header].count() or not _is_numeric(table, header):
            continue
        if tokens == base_tokens and "?" not in tokens:
            return header
        difference = np.nansum(np.abs(np.nan_to_num(_parse_column(table, header)) - total))
        if difference < TOTAL_TOLERANCE * np.nansum(total):
            return header
    return None

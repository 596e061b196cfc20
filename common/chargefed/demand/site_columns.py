"""Checks that the columns of a wide table are sites, and not quantities under unknown headers."""

from itertools import combinations

import numpy as np
import polars as pl

from chargefed.demand.columns import build_column_error
from chargefed.demand.source import SourceTable
from chargefed.demand.vocabulary import LOCATION_TOKENS, tokenize_header

MAX_QUANTITY_COLUMNS = 4  # a table with more columns is taken to be of sites
MIN_COMPARED_ROWS = 24
# Consumption and feed-in, or two tariffs: exactly one of them is active in this share of the rows.
MIN_ALTERNATING_SHARE = 0.8


def check_site_columns(source: SourceTable, records_by_column: list[pl.DataFrame]) -> None:
    """Raise InputError if the columns may be quantities of one meter, such as feed-in."""
    headers = source.columns.site_columns
    if len(headers) > MAX_QUANTITY_COLUMNS or any(
        tokenize_header(header) & {*LOCATION_TOKENS, "charger", "connector"} for header in headers
    ):
        return
    time_header = source.roles[source.primary_role]
    is_label = time_header.lower().startswith(("column ", "unnamed")) or (
        time_header.isascii() and len(time_header) <= 2
    )
    if tokenize_header(time_header) == {"?"} and not is_label:
        cause = "headers in an unknown language"
    elif any(_are_alternating(*pair) for pair in combinations(records_by_column, 2)):
        cause = "columns that alternate like consumption and feed-in, or like tariffs"
    else:
        return
    problem = (
        f"{cause}; add --column energy=HEADER if one column is the demand, or --kind "
        f"{records_by_column[0]['kind'][0]} if each is a site"
    )
    raise build_column_error(source.table, f"has {problem}", None)


def _are_alternating(first: pl.DataFrame, second: pl.DataFrame) -> bool:
    masks = [_find_active_rows(records) for records in (first, second)]
    is_each_used = all(0.1 < mask.mean() < 0.9 for mask in masks)
    is_alternating = (masks[0] != masks[1]).mean() >= MIN_ALTERNATING_SHARE
    return bool(first.height >= MIN_COMPARED_ROWS and is_each_used and is_alternating)


def _find_active_rows(records: pl.DataFrame) -> np.ndarray:
    kwh = records["kwh"]
    energy = kwh.diff().abs() if records["kind"][0] == "register" else kwh
    return (energy > 0).fill_null(False).to_numpy()

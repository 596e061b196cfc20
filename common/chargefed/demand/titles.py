"""The unit and the quantity that a table's title block states."""

import re

from chargefed.demand.vocabulary import (
    AMOUNT_TOKENS,
    LOCATION_TOKENS,
    UNITS,
    find_unit,
    is_other_quantity,
    tokenize_header,
)
from chargefed.runtime.errors import InputError
from chargefed.tables.table import Table

_QUANTITY_WITH_UNIT = re.compile(r"(?i)\d\s*[km]?wh?\b")  # "11 kW" is a rating, not the unit
_WATT = re.compile(r"(^|[(\[:=]|\b(in|en|em|i))\s*W\s*([)\]]|$)|(?i:watt)")  # not an initial


def _list_statements(table: Table) -> list[str]:
    """Return the title's cells, except the labels of numbers such as "Export (kWh); 12"."""
    statements = []
    # In a row of fields under "Unit;Step", the number after "W" is another field.
    has_unit_field = any(
        tokenize_header(cell) == {"unit"} for cell in re.split(r"[\t\n]", table.title)[:1000]
    )
    for line in table.title.split("\n"):
        cells = [cell for cell in line.split("\t") if cell]
        statements += [
            cell
            for cell, following in zip(cells, [*cells[1:], ""], strict=False)
            if not re.fullmatch(r"[-\d.,\s]+", following)
            or (has_unit_field and cell.strip().lower() in UNITS)
        ]
    return statements


def find_title_unit(table: Table) -> str | None:
    """Return the unit that the title states. Raise InputError for several."""
    units = {
        unit
        for cell in _list_statements(table)
        if "other" not in tokenize_header(cell)
        and (unit := find_unit(_QUANTITY_WITH_UNIT.sub("", cell)))
        and (unit != "w" or _WATT.search(cell))
    }
    if len(units) > 1:
        raise InputError(
            f"{table.path} states several units above its header ({', '.join(sorted(units))}); "
            "add --unit UNIT with the unit of the values"
        )
    if units:
        table.notes.append(f"the unit {min(units)!r} is taken from the title")
    return min(units, default=None)


def check_title_quantity(table: Table) -> None:
    """Raise InputError if the title says that the whole table is feed-in, gas or the like."""
    if any(is_other_quantity(tokenize_header(header)) for header in table.columns):
        return  # The title then describes those columns.
    tokens_by_cell = {cell: tokenize_header(cell) for cell in _list_statements(table)}
    others = [
        cell
        for cell, tokens in tokens_by_cell.items()
        if tokens & {"export", "commodity"}
        and not tokens & {"time", "id", "person", *LOCATION_TOKENS}
        and ("?" not in tokens or tokens & AMOUNT_TOKENS)
        # "Export" and "Generated" alone often describe the download.
        and not re.search(r"(?i)export|generated", cell)
    ]
    names_import = any("import" in tokens_by_cell[c] for c in tokens_by_cell.keys() - set(others))
    if others and not names_import:
        raise InputError(
            f"{table.path} has no electricity demand: its title says {others[0][:80]!r}; export "
            "the active energy drawn from the grid, or delete the title if it is wrong"
        )

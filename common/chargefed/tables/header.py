"""Header detection, and removal of title, unit, comment and total rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from chargefed.tables.reshaping import find_time_axis, merge_blocks
from chargefed.tables.table import HeaderPredicate, Table

MAX_HEADER_SEARCH_ROWS = 60

_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d:\d\d")
_NUMBER = re.compile(r"[-+(]?[\d.,\s]*\d([eE][-+]?\d+)?\)?")
_UNIT = re.compile(
    r"[(\[]?([km]?wh?|[hsm]|sec|min(ute)?s?|hours?|seconds|h+:mm(:ss)?|utc|%|-|kg|units?|"
    r"(eur|gbp|usd|ct|[€$£])(/[km]wh)?)[)\]]?",
    re.IGNORECASE,
)
_TOTAL = re.compile(
    r"((grand|sub) ?)?(totals?|totale|totaal|totalt|sum|summe|summa|suma|somme|gesamt(summe)?|"
    r"i alt|yhteensä|razem)\W*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Header:
    names: list[str]
    body_start: int  # index of the first row after the header and unit rows
    score: tuple[bool, int, bool]
    title: str  # see `Table.title`


def find_header(
    rows: Sequence[Sequence[str]], header_predicate: HeaderPredicate | None
) -> Header | None:
    """Return the highest-scoring header candidate, or None if all `rows` are empty."""
    rows = [[" ".join(cell.split()) for cell in row] for row in rows]
    nonempty_indices = [index for index, row in enumerate(rows) if any(row)]
    best = None
    for position, index in enumerate(nonempty_indices):
        row, below = rows[index], nonempty_indices[position + 1 : position + 3]
        if best and _is_unit_row(row):
            continue
        names, body = _prefix_group_names(row, rows[index - 1] if index else []), index + 1
        if below and _is_unit_row(rows[below[0]]):
            names, body = _append_units(names, rows[below[0]]), below.pop(0) + 1
        words = [cell for cell in row if cell and not _DATE.search(cell)]
        score = (
            bool(
                header_predicate and len(words) == sum(map(bool, row)) and header_predicate(names)
            ),
            len(words) + sum(not _NUMBER.fullmatch(cell) for cell in words),
            bool(below) and _is_data_row(rows[below[0]]),
        )
        # Times across the header are not words, and the numbers below it are. A row of
        # measurements that happens to count 1, 2, 3 has a date beside it.
        axis = find_time_axis(row)
        if axis and below and not any(_DATE.search(c) for i, c in enumerate(row) if i not in axis):
            score = (True, len(row) + score[1], score[2])
        if best is None or score > best.score:
            best = Header(names, body, score, "\n".join(map("\t".join, rows[:index])))
    return best and replace(best, names=deduplicate_names(best.names))


def _is_data_row(row: Sequence[str]) -> bool:
    return any(_NUMBER.fullmatch(cell) or _DATE.search(cell) for cell in row)


def _is_unit_row(row: Sequence[str]) -> bool:
    return all(_UNIT.fullmatch(cell) for cell in row if cell)


def _append_units(names: Sequence[str], units: Sequence[str]) -> list[str]:
    units = [unit.strip("()[]-") for unit in units] + [""] * len(names)
    return [
        f"{name} ({unit})" if unit and unit.lower() not in name.lower() else name
        for name, unit in zip(names, units, strict=False)
    ]


def _prefix_group_names(names: Sequence[str], above: Sequence[str]) -> list[str]:
    """Prefix duplicate `names` with the merged cell in the row `above`: Start Date, End Date."""
    repeated = {name for name, count in Counter(names).items() if name and count > 1}
    group, result = "", []
    for index, name in enumerate(names):
        group = above[index] if index < len(above) and above[index] else group
        if not name and index < len(above) and sum(map(bool, above)) > 1:
            result.append(above[index])  # A cell that is merged vertically.
        else:
            result.append(f"{group} {name}".strip() if name in repeated else name)
    return result


def deduplicate_names(names: Sequence[str]) -> list[str]:
    result: dict[str, None] = {}
    for number, raw_name in enumerate(names, 1):
        # Polars interprets "*" and "^...$" as column patterns.
        name = unicodedata.normalize("NFC", raw_name).strip().lstrip("^*") or f"column {number}"
        while name in result:
            name = f"{name} #{number}"
        result[name] = None
    return list(result)


def clean_table(table: Table) -> Table:
    """Trim cells, merge blocks, and drop empty rows, comments and trailing totals."""
    frame = pl.DataFrame([_trim_cells(column) for column in table.frame])
    table = merge_blocks(replace(table, frame=frame))
    frame = table.frame
    first = pl.first()
    is_non_data_row = pl.all_horizontal(pl.all().is_null()) | first.str.starts_with("#") & (
        pl.sum_horizontal(pl.all().is_not_null()) == 1
    )
    keep = ~frame.select(is_non_data_row.fill_null(False)).to_series().to_numpy()
    for row in keep.nonzero()[0][-3:]:
        if is_total([cell or "" for cell in frame.row(int(row))]):
            keep[row] = False
            table.notes.append(
                f"{table.row_label} {table.lines[row]} contains totals and is skipped"
            )
    return table if keep.all() else table.filter(keep)


def _trim_cells(cells: pl.Series) -> pl.Series:
    cells = cells.str.strip_chars()
    if cells.head(100).str.starts_with('="').any():  # How exports protect leading zeros.
        cells = cells.str.replace(r'^="(.*)"$', "$1")
    return cells.replace("", None) if (cells.str.len_bytes() == 0).any() else cells


def is_total(row: Sequence[str]) -> bool:
    dated = any(re.search(r"\d[-/.]\d+[-/.]\d", cell) for cell in row)
    return not dated and bool(_TOTAL.fullmatch(next(filter(None, row), "").strip()))

"""Conversion of layouts with several times per row, or several blocks, to one row per time."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl

from chargefed.runtime.errors import InputError
from chargefed.tables.table import Table

SECTION_COLUMN = "section"
MIN_AXIS_LENGTH = 8
MAX_BLOCK_TITLE_ROWS = 20

_DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{2,4}"
_DATE_ONLY = rf"^(\p{{L}}+,? )?({_DATE}|20\d{{6}})([ T]00:00(:00)?)?$"
_AXIS_CELL = re.compile(
    r"(?P<prefix>[^\d]{0,20}?)(?:1899-12-3\d |1900-01-01 )?(?:"
    rf"(?P<stamp>{_DATE}[ T]\d\d?:\d\d[\d:.+Z-]*(?: [AP]M)?)|"
    r"(?P<clock>\d\d?:\d\d(?::00)?(?: ?[AP]M)?)(?P<range> ?(?:-|–|to) ?\d\d?:\d\d(?: ?[AP]M)?)?|"
    r"(?P<number>\d{1,3}))(?P<suffix>[^\d]{0,20}?)(?: #\d+)?",
    re.IGNORECASE,
)
_INTERVAL_COUNTS = (24, 25, 48, 50, 96, 100, 288)
_AGGREGATE_HEADER = re.compile(r"(?i)\b(tot|sum|gesamt|daily|max|min|av[eg]|mean)|(\b|[km])wh?\b")


def find_time_axis(names: Sequence[str]) -> dict[int, re.Match[str]]:
    """Return, by index, the `names` that are a run of times or of a day's interval numbers."""
    if len(names) < MIN_AXIS_LENGTH:
        return {}
    runs: dict[tuple[object, ...], dict[int, re.Match[str]]] = {}
    for index, name in enumerate(names):
        if match := _AXIS_CELL.fullmatch(name):
            key = (match["prefix"], match["suffix"], not match["stamp"], not match["clock"])
            runs.setdefault(key, {})[index] = match
    # Of several runs, such as values and their quality flags, the first holds the values.
    axis = max(runs.values(), key=len, default={})
    numbers = [int(match["number"]) for match in axis.values() if match["number"]]
    if numbers:
        is_numbered = numbers[0] <= 1 and numbers == list(range(numbers[0], numbers[-1] + 1))
        return axis if is_numbered and len(numbers) in _INTERVAL_COUNTS else {}
    distinct_count = len({match[0] for match in axis.values()})
    is_axis = distinct_count >= max(MIN_AXIS_LENGTH, 0.9 * len(axis), len(names) / 3)
    return axis if is_axis else {}


def unpivot_time_axis(table: Table) -> Table:
    """Convert a table with one column per time to one row per cell. Return others unchanged."""
    if not (axis := find_time_axis(table.columns)):
        return table
    clocks = [match["clock"] or "" for match in axis.values()]
    if sum(a > b for a, b in pairwise(clocks)) > 0.8 * len(clocks):
        axis = dict(reversed(axis.items()))
    matches = list(axis.values())
    first = matches[0]
    others = [
        name for index, name in enumerate(table.columns) if not min(axis) <= index <= max(axis)
    ]
    dates = [name for name in others if _matches_mostly(table.frame[name], _DATE_ONLY)]
    has_clock = any(_matches_mostly(table.frame[name], r"^\d\d?:\d\d") for name in others)
    if not first["stamp"] and (not dates or (first["number"] and has_clock)):
        return table  # Numbered columns beside timestamps are sites or chargers.
    aggregates = [
        name
        for name in others
        if name not in dates
        and _AGGREGATE_HEADER.search(name)
        and not _matches_mostly(table.frame[name], r"^\p{L}{2}\D*$")
    ]
    time_name, labels = _build_axis_labels(matches)
    value_name = " ".join(["value", *re.findall(r"(?i)[km]?wh|[km]w", first[0])[:1]])
    columns = {name: name for name in others if name not in (*aggregates, *dates)}
    if not first["stamp"]:
        columns[dates[0]] = "date"
    reserved = ("date", time_name, value_name)
    rows = np.repeat(np.arange(len(table)), len(axis))
    values = pl.concat([table.frame[:, index] for index in axis])
    frame = table.frame.select(
        pl.col(name).alias(alias)
        for name, alias in columns.items()
        if name in dates or name not in reserved
    )
    positions = np.tile(np.arange(len(axis)), len(table))
    frame = pl.DataFrame(
        [
            *(column.gather(rows) for column in frame),
            pl.Series(time_name, labels).gather(positions),
            values.gather(positions * len(table) + rows).alias(value_name),
        ]
    )
    table.notes.append(f"the {len(axis)} columns from {first[0]!r} on are read as times")
    title = "\n".join([table.title, *aggregates])
    table = replace(
        table, frame=frame, lines=table.lines[rows], title=title, value_column=value_name
    )
    # Blank cells pad the days that have fewer intervals than the header.
    is_padded = first["number"] or len(set(labels)) < len(labels)
    return table.filter(frame[value_name].is_not_null().to_numpy()) if is_padded else table


def _matches_mostly(cells: pl.Series, pattern: str) -> bool:
    sample = cells.head(200).drop_nulls()
    return bool(sample.str.contains(pattern).sum() > len(sample) / 2)


def _build_axis_labels(matches: Sequence[re.Match[str]]) -> tuple[str, list[str]]:
    """Return the name of the time column, and its cell for each of the header's `matches`."""
    if matches[0]["stamp"]:
        return "time", [match["stamp"] for match in matches]
    if matches[0]["number"]:
        return "interval", [str(number) for number in range(1, len(matches) + 1)]
    labels = [match["clock"] for match in matches]
    is_midnight = re.compile(r"(?i)(0?0|24):00(:00)?|12:00(:00)? ?AM").fullmatch
    if not matches[0]["range"] and is_midnight(labels[-1]) and not is_midnight(labels[0]):
        return "end time", [*labels[:-1], "24:00"]
    return "start time" if matches[0]["range"] or is_midnight(labels[0]) else "time", labels


def expand_date_sections(table: Table) -> Table:
    """Prefix times of day in the first column with the date of the section row above them."""
    first = pl.first()
    is_section = first.str.contains(_DATE_ONLY).fill_null(False) & (
        pl.sum_horizontal(pl.all().is_not_null()) == 1
    )
    is_clock = first.str.contains(r"^\d\d?:\d\d")
    if not table.frame.head(2).select(is_section.first() & is_clock.last()).item():
        return table
    date = pl.when(is_section).then(first.str.strip_suffix(" 00:00:00")).forward_fill()
    stamp = pl.when(is_clock).then(date + " " + first).otherwise(first)
    frame = table.frame.with_columns(stamp.alias(table.columns[0]))
    return replace(table, frame=frame).filter(table.frame.select(~is_section)[:, 0].to_numpy())


def merge_blocks(table: Table) -> Table:
    """Merge the blocks under repeated headers, aligning their columns by name.

    If the blocks have different titles, the lines that differ become `SECTION_COLUMN`.
    """
    frame, names = table.frame, table.columns
    is_name = [pl.col(name).is_in(names).fill_null(False) for name in names[:3]]
    candidates = frame.select(pl.any_horizontal(is_name).arg_true()).to_series()
    name_counts = frame[candidates].select(pl.sum_horizontal(pl.all().is_in(names))).to_series()
    header_rows = candidates.filter(name_counts >= min(2, len(names))).to_list()
    if not header_rows or table.row_label == "record":
        return table
    keep = np.ones(len(table), dtype=bool)
    titles, blocks = [table.title.split("\n")], [frame[: header_rows[0]]]
    is_data = frame.select(
        pl.any_horizontal(pl.all().str.contains(rf"^({_DATE}|\d\d?:\d\d|\d{{8,}}$)"))
        & (pl.sum_horizontal(pl.all().is_not_null()) > 1)
    )[:, 0].fill_null(False)
    for row, end in zip(header_rows, [*header_rows[1:], len(table)], strict=True):
        first = max(0, row - MAX_BLOCK_TITLE_ROWS)
        data_rows = is_data[first:row].arg_true()
        title_start = first + data_rows[-1] + 1 if len(data_rows) else row
        keep[title_start : row + 1] = False
        titles.append(["\t".join(cells) for cells in frame[title_start:row].fill_null("").rows()])
        blocks.append(_align_block(table, row, end))
    frame = pl.concat(blocks)
    titles = [[" ".join(line.split()) for line in title if line.strip()] for title in titles]
    shared_lines = set.intersection(*map(set, titles))
    sections = [" ".join(line for line in title if line not in shared_lines) for title in titles]
    if all(sections) and SECTION_COLUMN not in names:
        block_index = np.repeat(np.arange(len(blocks)), [block.height for block in blocks])
        frame = frame.with_columns(pl.Series(SECTION_COLUMN, sections).gather(block_index))
        table = replace(table, title="\n".join(sorted(shared_lines)))
    return replace(table, frame=frame).filter(keep)


def _align_block(table: Table, header_row: int, end_row: int) -> pl.DataFrame:
    block, names = table.frame[header_row:end_row], table.columns
    block_names = block.row(0)
    moved = {name: index for index, name in enumerate(block_names) if name in names}
    # The header's own names may have gained a unit or a group name.
    is_unchanged = all(
        not cell or cell in name for cell, name in zip(block_names, names, strict=True)
    )
    if is_unchanged:
        return block
    if len(moved) < sum(map(bool, block_names)):
        raise build_several_tables_error(table, header_row)
    return block.select(
        (pl.nth(moved[name]) if name in moved else pl.lit(None, pl.String)).alias(name)
        for name in names
    )


def build_several_tables_error(table: Table, row: int) -> InputError:
    return InputError(
        f"{table.format_location(row)} starts a table with other columns; "
        "several tables in one file cannot be read, so save each in its own file"
    )

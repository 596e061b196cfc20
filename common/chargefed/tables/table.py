"""A table of text cells with the source location of each row."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from chargefed.runtime.errors import InputError

MAX_COLUMNS = 5_000
MAX_CELLS = 400_000_000

# Returns whether the given column names could be the header that the caller expects.
type HeaderPredicate = Callable[[Sequence[str]], bool]

# Spellings of a missing value in numeric and timestamp columns.
BLANKS = ("", "-", "--", "–", "—", "na", "n/a", "n/e", "#n/a", "#na", "nan", "nat", "null", "none")


class EmptyTableError(InputError):
    """The file has no rows, for example the export of a day without events."""


@dataclass(frozen=True)
class Table:
    path: Path
    frame: pl.DataFrame  # every column is trimmed text, and an empty cell is null
    lines: NDArray[np.int64]  # 1-based position of each row in the file
    row_label: str = "line"
    separator: str | None = None  # None unless the file is delimited text
    unterminated: bool = False  # the last row has no newline and may be incomplete
    title: str = ""  # the text above the header, one line per row with tab-separated cells
    value_column: str | None = None  # holds the cells of a table with one column per time
    lists: dict[str, pl.Series] = field(default_factory=dict)  # JSON text, indexed by `lines` - 1
    notes: list[str] = field(default_factory=list)  # repairs and inferences to report

    @property
    def columns(self) -> list[str]:
        return self.frame.columns

    def __len__(self) -> int:
        return self.frame.height

    def format_location(self, row: int | np.integer, column: str | None = None) -> str:
        location = f"{self.path}, {self.row_label} {self.lines[row]}"
        return f"{location}, column {column!r}" if column else location

    def build_cell_error(self, row: int | np.integer, column: str, problem: str) -> InputError:
        """Build an error of the form "FILE, line 3, column 'x': 'abc' PROBLEM"."""
        value = (self.frame[column][int(row)] or "")[:60]
        return InputError(f"{self.format_location(row, column)}: {value!r} {problem}")

    def filter(self, keep: NDArray[np.bool_]) -> Table:
        return replace(self, frame=self.frame.filter(pl.Series(keep)), lines=self.lines[keep])


def is_blank(cells: pl.Series) -> NDArray[np.bool_]:
    blank = cells.is_null().to_numpy().copy()
    short = np.flatnonzero(cells.str.len_bytes().to_numpy() <= 4)
    if len(short):
        blank[short] = cells[short].str.to_lowercase().is_in(BLANKS)
    return blank


def strip_accents(text: str) -> str:
    if text.isascii():
        return text
    return "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))


def check_shape(path: Path, row_count: int, column_count: int, max_cells: int = MAX_CELLS) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(f"{path} has more than {MAX_COLUMNS:,} columns; export fewer")
    if row_count * column_count > max_cells:
        raise InputError(
            f"{path} spans {row_count:,} rows by {column_count:,} columns, over the limit of "
            f"{max_cells:,} cells for this file; remove stray cells and empty rows, or split it"
        )

"""Reader for workbooks. Date cells are returned as ISO text."""

import io
import zipfile
from pathlib import Path

import fastexcel
import numpy as np
import polars as pl

from chargefed.runtime.errors import InputError
from chargefed.tables.header import MAX_HEADER_SEARCH_ROWS, find_header
from chargefed.tables.table import HeaderPredicate, Table, check_shape

MAX_SHEET_CELLS = 30_000_000


def read_workbook(path: Path, data: bytes, header_predicate: HeaderPredicate | None) -> Table:
    if data.startswith(b"PK"):
        _check_sheet_dimensions(path, data)
    try:
        workbook = fastexcel.read_excel(data)
        sheets = [
            workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            for name in workbook.sheet_names
        ]
        grids = {sheet.name: sheet.to_polars() for sheet in sheets if sheet.visible == "visible"}
    except fastexcel.FastExcelError as error:
        raise InputError(
            f"{path} is not a readable workbook; remove any password, or save it as CSV"
        ) from error

    headers = {
        name: header
        for name, grid in grids.items()
        if (
            header := find_header(
                grid.head(MAX_HEADER_SEARCH_ROWS).fill_null("").rows(), header_predicate
            )
        )
    }
    if not headers:
        raise InputError(f"{path} is empty; export it again")
    best = max(headers, key=lambda name: (headers[name].score[0], grids[name].height))
    names = headers[best].names
    # Sheets with equal columns may be periods or sites, so the sheet name becomes a column.
    matching_sheets = [name for name in headers if headers[name].names == names]
    frames, lines = [], []
    for name in matching_sheets:
        frame = grids[name].slice(headers[name].body_start)
        frame.columns = names
        if len(matching_sheets) > 1 and "sheet" not in names:
            frame = frame.with_columns(sheet=pl.lit(name))
        frames.append(frame)
        lines.append(np.arange(frame.height) + headers[name].body_start + 1)
    table = Table(path, pl.concat(frames), np.concatenate(lines), "row", title=headers[best].title)
    if len(headers) > 1:
        table.notes.append(
            f"of {len(headers)} sheets, read {', '.join(map(repr, matching_sheets))}"
        )
    return table


def _check_sheet_dimensions(path: Path, data: bytes) -> None:
    """Check sheet dimensions: sheets load densely, so one distant cell can cost gigabytes."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in archive.namelist():
            if "worksheets/" in name and name.endswith(".xml"):
                cells = pl.Series([archive.read(name)]).cast(pl.String, strict=False)
                cell_references = (
                    cells.str.extract_all(r""" r=["'][A-Z]+\d+""").explode().str.slice(4)
                )
                rows = cell_references.str.strip_chars_start(_LETTERS).cast(pl.Float64).max() or 0
                letters = cell_references.str.strip_chars_end("0123456789").drop_nulls().unique()
                width = max(map(_parse_column_letters, letters), default=0)
                check_shape(path, int(rows), width, MAX_SHEET_CELLS)  # type: ignore[arg-type]


_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


def _parse_column_letters(letters: str) -> int:
    return sum(
        (_LETTERS.index(c) + 1) * 26**position for position, c in enumerate(letters[:4][::-1])
    )

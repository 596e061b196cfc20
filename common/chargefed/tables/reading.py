"""Entry point of the table readers. The format is detected from the content, not the file name."""

import io
import re
from pathlib import Path

import numpy as np
import polars as pl

from chargefed.runtime.errors import InputError
from chargefed.tables.delimited import MAX_LINE_BYTES, read_delimited
from chargefed.tables.header import clean_table, deduplicate_names
from chargefed.tables.nem12 import is_nem12, read_nem12
from chargefed.tables.records import is_json, read_json
from chargefed.tables.reshaping import expand_date_sections, unpivot_time_axis
from chargefed.tables.table import EmptyTableError, HeaderPredicate, Table, check_shape
from chargefed.tables.unpacking import build_not_a_table_error, read_file_bytes, to_utf8

MAX_PARQUET_CELLS = 200_000_000


def read_table(path: Path, header_predicate: HeaderPredicate | None = None) -> Table:
    """Read a non-empty table. `header_predicate` selects the header row, sheet or JSON list."""
    return parse_table(read_file_bytes(path), path, header_predicate)


def parse_table(data: bytes, path: Path, header_predicate: HeaderPredicate | None = None) -> Table:
    """Like `read_table`, for the decompressed content `data`. `path` names it in errors."""
    try:
        table = _parse_content(path, data, header_predicate)
    except MemoryError as error:
        raise InputError(f"{path} does not fit in this machine's memory; split it") from error
    table = unpivot_time_axis(clean_table(table))
    # Such a header is a data row. It may identify a driver, so the error must not quote it.
    if any(re.match(r"\d{1,4}[-/.]\d\d?[-/.]\d{2,4}", name) for name in table.columns):
        raise InputError(f"{path} has no header row, or dates in it; name each column in line 1")
    if not len(table):
        raise EmptyTableError(f"{path} has a header but no rows; export a period that has data")
    return expand_date_sections(table)


def _parse_content(path: Path, data: bytes, header_predicate: HeaderPredicate | None) -> Table:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        # Deferred, so that fastexcel is imported only for workbooks.
        from chargefed.tables.workbooks import read_workbook

        return read_workbook(path, data, header_predicate)
    if data.startswith(b"PAR1"):
        return _read_parquet(path, data)
    if len(data) > MAX_LINE_BYTES and not re.search(rb"[\r\n{]", data[:MAX_LINE_BYTES]):
        raise build_not_a_table_error(path)
    data = to_utf8(path, data)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    # Replace leading comments and code fences with empty lines, to preserve line numbers.
    if preamble := re.match(rb"((//|```).*\n)+", data):
        data = b"\n" * preamble[0].count(b"\n") + data[preamble.end() :].rstrip(b"`\n") + b"\n"
    if not data or data.isspace():
        raise InputError(f"{path} is empty; export it again")
    if is_nem12(data):
        return read_nem12(path, data)
    return (read_json if is_json(data) else read_delimited)(path, data, header_predicate)


def _read_parquet(path: Path, data: bytes) -> Table:
    try:
        source = pl.scan_parquet(io.BytesIO(data))
        row_count = source.select(pl.len()).collect().item()
        # Run-length encoding can store many cells in a few bytes.
        limit = min(MAX_PARQUET_CELLS, max(10_000_000, 100 * len(data)))
        check_shape(path, row_count, len(source.collect_schema()), limit)
        frame = source.collect()
        while structs := [name for name, kind in frame.schema.items() if kind == pl.Struct]:
            frame = frame.unnest(structs, separator=".")
        columns = [_cast_to_text(column) for column in frame if not column.dtype.is_nested()]
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(
            f"{path} is a truncated or damaged Parquet file; export or copy it again"
        ) from error
    if not columns:
        raise InputError(f"{path} has no scalar columns; export a flat table")
    names = deduplicate_names([column.name for column in columns])
    frame = pl.DataFrame(dict(zip(names, columns, strict=True)))
    return Table(path, frame, np.arange(1, row_count + 1), "row")


def _cast_to_text(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Duration:
        return column.dt.total_seconds().cast(pl.String) + "s"
    if isinstance(column.dtype, pl.Datetime):
        offset = "%:z" if column.dtype.time_zone else ""
        return column.dt.to_string(f"%Y-%m-%d %H:%M:%S{offset}")
    return column.cast(pl.String, strict=False)

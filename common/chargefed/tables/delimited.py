"""Reader for delimited text: CSV, TSV, and semicolon- or pipe-separated files."""

import csv
import io
import re
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from chargefed.runtime.errors import InputError
from chargefed.tables.header import MAX_HEADER_SEARCH_ROWS, Header, find_header, is_total
from chargefed.tables.table import MAX_CELLS, HeaderPredicate, Table, check_shape
from chargefed.tables.unpacking import MIB, build_not_a_table_error

SEPARATORS = ",;\t|"
MAX_LINE_BYTES = MIB
# Isolated rows with too many fields are skipped. More indicate a fault of the whole file.
MAX_SKIPPED_ROWS, MAX_SKIPPED_SHARE = 5, 0.05


def read_delimited(path: Path, data: bytes, header_predicate: HeaderPredicate | None) -> Table:
    separator, header, lines_above, width = _detect_layout(path, data, header_predicate)
    line_count = data.count(b"\n") + (not data.endswith(b"\n"))
    # Data rows use at least one byte per cell; empty lines below a wide header do not.
    check_shape(path, line_count, width, min(MAX_CELLS, max(10_000_000, 4 * len(data))))

    frame = _parse_strictly(data, separator, lines_above, width)
    if frame is not None and frame.height == line_count - lines_above:
        lines = np.arange(lines_above + 1, line_count + 1)
    else:
        frame, lines = _parse_leniently(path, data, separator, lines_above, width)

    named_column_count, notes = len(header.names), []
    is_overlong = np.zeros(frame.height, dtype=bool)
    for extra_column in frame.get_columns()[named_column_count:]:
        is_overlong |= (extra_column.str.strip_chars() != "").fill_null(False).to_numpy()
    if is_overlong.sum() > min(MAX_SKIPPED_ROWS, MAX_SKIPPED_SHARE * frame.height):
        raise _build_field_count_error(path, int(lines[is_overlong.argmax()]), separator)
    if is_overlong.any():
        notes = [
            f"line {n} has more fields than the header and is skipped" for n in lines[is_overlong]
        ]
        frame, lines = frame.filter(~is_overlong), lines[~is_overlong]
    frame = frame[:, :named_column_count]
    frame.columns = header.names
    unterminated = not data.endswith(b"\n")
    if unterminated and frame.height and lines[-1] == line_count:
        _check_last_line(path, data, separator, line_count)
    return Table(
        path,
        frame,
        lines,
        separator=separator,
        unterminated=unterminated,
        title=header.title,
        notes=notes,
    )


def _detect_layout(
    path: Path, data: bytes, header_predicate: HeaderPredicate | None
) -> tuple[str, Header, int, int]:
    """Return the separator, the header, the line count before the body, and the maximum width."""
    head_lines = (
        data[: 4 * MAX_LINE_BYTES]
        .decode(errors="ignore")
        .split("\n", MAX_HEADER_SEARCH_ROWS)[:MAX_HEADER_SEARCH_ROWS]
    )
    if max(map(len, head_lines)) > MAX_LINE_BYTES:
        raise InputError(f"{path} has a line longer than 1 MiB, so it is not a table")
    if re.match(r"\s*(<[?!a-zA-Z]|%PDF)", head_lines[0]):
        raise build_not_a_table_error(path)
    if re.fullmatch(r'"?sep=."?\W*', head_lines[0], re.IGNORECASE):
        head_lines[0] = ""
    candidates = []
    for separator in [s for s in SEPARATORS if any(s in line for line in head_lines)] or ",":
        reader = csv.reader(head_lines, delimiter=separator, skipinitialspace=True)
        try:
            rows = [(row, reader.line_num) for row in reader]
        except csv.Error:
            continue
        check_shape(path, 0, max(len(row) for row, _ in rows))
        if header := find_header([row for row, _ in rows], header_predicate):
            width = max(len(row) for row, _ in rows[header.body_start - 1 :])
            candidates.append((separator, header, rows[header.body_start - 1][1], width))
    if not candidates:
        raise build_not_a_table_error(path)
    separator, header, lines_above, width = max(
        candidates, key=lambda candidate: candidate[1].score
    )
    return separator, header, lines_above, max(width, len(header.names))


def _parse_strictly(
    data: bytes, separator: str, skip_lines: int, width: int
) -> pl.DataFrame | None:
    """Parse well-formed CSV. Return None if the quoting is malformed or padded."""
    if f'{separator} "'.encode() in data:
        return None
    try:
        return pl.read_csv(
            data,
            has_header=False,
            separator=separator,
            skip_lines=skip_lines,
            schema={str(index): pl.String for index in range(width)},
            missing_columns="insert",
        )
    except pl.exceptions.PolarsError:
        return None


def _parse_leniently(
    path: Path, data: bytes, separator: str, skip_lines: int, width: int
) -> tuple[pl.DataFrame, np.ndarray]:
    """Parse CSV that has unescaped quotes, padding or multi-line cells.

    Return the cells, with any beyond `width` in one more column, and each row's line number.
    """
    text = islice(io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"), skip_lines, None)
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
    schema = {str(index): pl.String for index in range(width + 1)}
    batches, rows, lines, line = [], [], [], skip_lines + 1
    try:
        for row in reader:
            if skip_lines + reader.line_num > line and _has_unclosed_quote(row, separator, width):
                raise csv.Error
            rows.append([*(row + [""] * width)[:width], "".join(row[width:])])
            lines.append(line)
            line = skip_lines + reader.line_num + 1
            if len(rows) * width > 200_000:
                batches.append(pl.DataFrame(rows, schema, orient="row"))
                rows = []
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quote is never closed, or a cell is over 128 KiB; "
            "fix the line or export the file again"
        ) from error
    batches.append(pl.DataFrame(rows, schema, orient="row"))
    return pl.concat(batches), np.array(lines, dtype=np.int64)


def _has_unclosed_quote(row: list[str], separator: str, width: int) -> bool:
    """Return whether a multi-line cell of `row` has enough separators to contain another row."""
    return any("\n" in cell and cell.count(separator) >= max(1, width - 1) for cell in row)


def _build_field_count_error(path: Path, line: int, separator: str) -> InputError:
    return InputError(
        f"{path}, line {line} has more fields than the header; put quotes around any value that "
        f"contains {separator!r}"
    )


def _check_last_line(path: Path, data: bytes, separator: str, line_number: int) -> None:
    *_, before, last = data[-2 * MAX_LINE_BYTES :].decode(errors="ignore").split("\n")
    fields, previous_fields = (
        next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        for line in (last, before)
    )
    if is_total(fields) or last.startswith("#") or not last.strip(f" \t\x1a{separator}"):
        return
    if len(fields) < len(previous_fields) or last.count('"') % 2:
        raise InputError(
            f"{path} is truncated: it stops in the middle of line {line_number}; export or copy it "
            "again, or delete that line"
        )

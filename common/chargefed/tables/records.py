"""Reader for JSON and JSON Lines: location of the records within envelopes."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic_core import from_json, to_json

from chargefed.runtime.errors import InputError
from chargefed.tables.flattening import (
    LIST_SUFFIX,
    MAX_NESTING,
    Record,
    build_nesting_error,
    collect_keys,
    count_members,
    decode_lines,
)
from chargefed.tables.table import EmptyTableError, HeaderPredicate, Table, check_shape
from chargefed.tables.unpacking import MIB

# A document is parsed at once and needs several times its size in memory; JSON Lines are batched.
MAX_DOCUMENT_BYTES = 256 * MIB
LINE_BATCH_SIZE = 5000


def is_json(data: bytes) -> bool:
    return bool(re.match(rb'\s*(\{\s*["}]|\[\s*([\[{\]]|$)|\{\s*$)', data[:4096]))


def read_json(path: Path, data: bytes, header_predicate: HeaderPredicate | None) -> Table:
    frames, row_count = [], 0
    names: set[str] = set()
    for batch_index, values in enumerate(_iterate_documents(path, data)):
        records = _extract_records(path, values, header_predicate, depth=0)
        if not (keys := collect_keys(path, records)):
            continue
        if batch_index == 0 and len(values) == LINE_BATCH_SIZE and records == values:
            # The lines are the records already. The first batch's keys suffice if they account for
            # every member; otherwise, or if a line is invalid, the batches reveal the difference.
            with suppress(pl.exceptions.PolarsError):
                frame, member_count = decode_lines(path, data, keys)
                if member_count == count_members(data) and data.rstrip().endswith(b"}"):
                    frames = [frame]
                    break
        try:
            lines = b"\n".join(to_json(record, inf_nan_mode="null") for record in records)
            frames.append(decode_lines(path, lines, keys)[0])
        except (pl.exceptions.PolarsError, ValueError) as error:
            raise InputError(
                f"{path} has a JSON value that is out of range or too deeply nested; correct it"
            ) from error
        row_count += len(records)
        names.update(frames[-1].columns)
        check_shape(path, row_count, len(names), max(10_000_000, 4 * len(data)))
    if not frames:
        raise EmptyTableError(f"{path} contains no records; expected a list of JSON objects")
    frame = pl.concat(frames, how="diagonal")
    lists = {name: frame[name] for name in frame.columns if name.endswith(LIST_SUFFIX)}
    if len(lists) == frame.width:
        raise EmptyTableError(f"{path} contains no records; expected a list of JSON objects")
    row_numbers = np.arange(1, frame.height + 1)
    return Table(path, frame.drop(list(lists)), row_numbers, "record", lists=lists)


def _iterate_documents(path: Path, data: bytes) -> Iterator[list[Any]]:
    """Yield the single JSON document, or JSON Lines in batches of `LINE_BATCH_SIZE`."""
    if not re.match(rb"\s*[{\[][^\n]*[}\]][ \t\r]*\n\s*[{\[]", data):
        if len(data) > MAX_DOCUMENT_BYTES:
            raise InputError(
                f"{path} is a JSON document over {MAX_DOCUMENT_BYTES // MIB} MiB; "
                "split it, or export JSON Lines"
            )
        yield [_parse_json(path, data)]
        return
    lines = ((number, line) for number, line in enumerate(io.BytesIO(data), 1) if line.strip())
    while batch := [
        _parse_json(path, line, number) for number, line in islice(lines, LINE_BATCH_SIZE)
    ]:
        yield batch


def _parse_json(path: Path, text: bytes, line: int | None = None) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        if "recursion" in str(error):
            raise build_nesting_error(path) from error
        cause = re.sub(r"line \d+", f"line {line}", str(error)) if line else str(error)
        fault = "truncated" if "EOF" in cause else "not valid"
        raise InputError(f"{path} is {fault} JSON: {cause}; export or copy it again") from error


def _extract_records(
    path: Path, values: list[Any], header_predicate: HeaderPredicate | None, depth: int
) -> list[Record]:
    """Return the objects that represent rows, unwrapping any envelope objects."""
    if depth > MAX_NESTING:
        raise build_nesting_error(path)
    is_single_object = len(values) == 1 and isinstance(values[0], dict)
    if any(isinstance(value, list) for value in values):
        values = list(chain.from_iterable(v if isinstance(v, list) else [v] for v in values))
    records = [value for value in values if isinstance(value, dict)]
    if is_single_object and _is_empty_response(records[0], header_predicate):
        return []
    if len(records) == 1 and (rows := _transpose_columns(records[0], header_predicate)):
        return rows
    key = _find_child_key(records, header_predicate)
    if key is None:
        return records
    parents_match = (
        _satisfies_predicate(records, header_predicate) if header_predicate else len(records) > 1
    )
    if parents_match and not is_single_object:
        return records
    children = []
    for parent in records:
        # An envelope may name the site. The prefix keeps its totals and dates distinct from a
        # row's.
        shared = (
            {} if parents_match else {f"parent.{k}": v for k, v in parent.items() if _is_scalar(v)}
        )
        children += [shared | child for child in _get_children(parent, key)]
    if parents_match and not _satisfies_predicate(children, header_predicate):
        return records
    has_child_list = any(isinstance(parent.get(key), list) for parent in records)
    return _extract_records(
        path, [children] if has_child_list else children, header_predicate, depth + 1
    )


def _is_empty_response(record: Record, header_predicate: HeaderPredicate | None) -> bool:
    """Return whether `record` is an envelope whose lists are all empty."""
    lists = [value for value in record.values() if isinstance(value, list)]
    if not lists or any(lists) or any(isinstance(value, dict) for value in record.values()):
        return False
    return header_predicate is not None and not _satisfies_predicate([record], header_predicate)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, dict | list)


def _satisfies_predicate(records: list[Record], header_predicate: HeaderPredicate | None) -> bool:
    names: dict[str, None] = {}
    for key, value in chain.from_iterable(record.items() for record in records[:20]):
        inner = [f"{key}.{name}" for name in value] if isinstance(value, dict) else [key]
        names |= dict.fromkeys([] if isinstance(value, list) else inner)
    return header_predicate is not None and header_predicate(list(names))


def _get_children(parent: Record, key: str) -> list[Record]:
    value = parent.get(key)
    return [v for v in (value if isinstance(value, list) else [value]) if isinstance(v, dict)]


def _find_child_key(records: list[Record], header_predicate: HeaderPredicate | None) -> str | None:
    """Return the key most likely to contain the nested rows, or None if there is no candidate."""
    candidates = {
        key: _get_children(record, key)
        for record in records[:20]
        for key, value in record.items()
        if isinstance(value, list)
        or (isinstance(value, dict) and any(isinstance(v, list) for v in value.values()))
        if _get_children(record, key)
    }
    return max(
        candidates,
        key=lambda key: (
            _satisfies_predicate(candidates[key], header_predicate),
            len(candidates[key]),
        ),
        default=None,
    )


def _transpose_columns(record: Record, header_predicate: HeaderPredicate | None) -> list[Record]:
    """Convert {"start": [...], "kwh": [...]} to rows. Return [] for any other structure."""
    lists = {k: v for k, v in record.items() if isinstance(v, list) and v and _is_scalar(v[0])}
    if len(lists) < 2 or len(set(map(len, lists.values()))) > 1:
        return []
    if len(lists) < len(record) and not (header_predicate and header_predicate(list(lists))):
        return []
    shared = {f"parent.{key}": value for key, value in record.items() if _is_scalar(value)}
    rows = zip(*lists.values(), strict=True)
    return [dict(zip(lists, row, strict=True)) | shared for row in rows]

"""Decoding of JSON Lines into text columns. Nested objects become columns like `location.name`."""

from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from chargefed.runtime.errors import InputError
from chargefed.tables.header import deduplicate_names
from chargefed.tables.table import check_shape

MAX_NESTING = 32
LIST_SUFFIX = "[]"  # marks a column whose cells are lists, as JSON text

type Record = dict[str, Any]
# Key -> the keys of a nested object, or the suffix of the key's column name.
type KeyTree = dict[str, KeyTree | str]


def build_nesting_error(path: Path) -> InputError:
    return InputError(f"{path} is nested more than {MAX_NESTING} levels deep; export a flat list")


def collect_keys(path: Path, records: list[Record], depth: int = 0) -> KeyTree:
    if depth > MAX_NESTING:
        raise build_nesting_error(path)
    keys = dict.fromkeys(chain.from_iterable(records))
    check_shape(path, len(records), len(keys), max(10_000_000, 50 * sum(map(len, records))))
    tree: KeyTree = {}
    for key in keys:
        values = [record.get(key) for record in records]
        types = set(map(type, values))
        if dict in types:
            objects = [value for value in values if isinstance(value, dict)]
            tree[key] = collect_keys(path, objects, depth + 1) or LIST_SUFFIX
        else:
            tree[key] = LIST_SUFFIX if list in types else ""
    return tree


def decode_lines(path: Path, lines: bytes, keys: KeyTree) -> tuple[pl.DataFrame, int]:
    """Return the columns in `keys`, and the number of non-null members that they account for."""
    check_shape(path, lines.count(b"\n"), _count_leaves(keys), max(10_000_000, 4 * len(lines)))
    frame = pl.read_ndjson(lines, schema=_build_schema(keys), ignore_errors=_has_objects(keys))
    names, columns, member_count = [], [], 0

    def append_columns(parent: pl.DataFrame, tree: KeyTree, prefix: str) -> None:
        nonlocal member_count
        for (key, child), column in zip(tree.items(), parent.get_columns(), strict=True):
            member_count += column.count()
            if isinstance(child, dict):
                append_columns(column.struct.unnest(), child, f"{prefix}{key}.")
                continue
            if child == LIST_SUFFIX:
                member_count += int(column.str.count_matches(r'": ?[^n ]').sum())
            names.append(prefix + key + child)
            columns.append(column)

    append_columns(frame, keys, "")
    return pl.DataFrame(dict(zip(deduplicate_names(names), columns, strict=True))), member_count


def count_members(lines: bytes) -> int:
    """Return the number of non-null object members in `lines`, or more if strings resemble any."""
    null_count = lines.count(b'":null') + lines.count(b'": null') if b"null" in lines else 0
    return lines.count(b'":') - null_count


def _build_schema(keys: KeyTree) -> dict[str, Any]:
    return {
        key: pl.Struct(_build_schema(child)) if isinstance(child, dict) else pl.String
        for key, child in keys.items()
    }


def _has_objects(keys: KeyTree) -> bool:
    return any(isinstance(child, dict) for child in keys.values())


def _count_leaves(keys: KeyTree) -> int:
    return sum(_count_leaves(child) if isinstance(child, dict) else 1 for child in keys.values())

"""Migration of format version 1: the `cache` directory of release 0.1.0.

It has one Parquet file per export, named PREFIX-HASH.rows, with JSON metadata. PREFIX is a hash of
the data paths, time zone and reading options, and 0.1.0 used only the files with the current one.
"""

import json
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import polars as pl

from chargefed.demand.identifiers import is_session_id_header
from chargefed.runtime.formats import migrate_format
from cs_client.sites.history.layout import compute_checksum
from cs_client.sites.history.model import History, Segment, conform_records
from cs_client.sites.history.session_ids import hash_session_ids
from cs_client.sites.history.store import HistoryStore
from cs_client.sites.reader_protocol import ReadRequest


def migrate_cache(store: HistoryStore, request: ReadRequest, now: float) -> History:
    """Return the cached rows as a history, which is empty without a cache. Nothing is written."""
    paths = _list_entries(store.layout.legacy_directory, request)
    if not paths:
        return History()
    description = f"migrated {len(paths):,} file(s) from the cache of release 0.1.0"
    return History().commit(map(_load_entry, paths), [description], now)


def delete_migrated_entries(store: HistoryStore, request: ReadRequest, history: History) -> None:
    """Delete the cache files, which hold unhashed ids, once `history` is saved."""
    damaged_paths = {segment.path for segment in history.segments if segment.records is None}
    for path in _list_entries(store.layout.legacy_directory, request):
        if str(path) not in damaged_paths:
            path.unlink()
    with suppress(OSError):
        store.layout.legacy_directory.rmdir()


def _list_entries(directory: Path, request: ReadRequest) -> list[Path]:
    """The entries for the options of `request` or, if those have changed, the latest written."""
    entries = sorted(directory.glob("*-*.rows"), key=lambda path: path.stat().st_mtime)
    prefixes = [path.name.partition("-")[0] for path in entries]
    if not prefixes:
        return []
    prefix = _compute_prefix(request)
    return sorted(directory.glob(f"{prefix if prefix in prefixes else prefixes[-1]}-*.rows"))


def _compute_prefix(request: ReadRequest) -> str:
    fields = {"paths": [*map(str, request.paths)], "timezone": request.timezone}
    text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).removesuffix("}")
    text += f',"options":{request.options.to_cache_key()}}}'
    return compute_checksum(text.encode(errors="surrogateescape"))[:16]


def _load_entry(path: Path) -> Segment:
    content = path.read_bytes()
    try:
        metadata = json.loads(pl.read_parquet_metadata(BytesIO(content))["chargefed"])
        export = migrate_format(str(path), metadata, metadata["version"], 1)["export"]
        records = conform_records(pl.read_parquet(content))
        if "id" in export["roles"] and not is_session_id_header(export["roles"]["id"]):
            # Release 0.1.0 could take a column of card numbers for the session id.
            records = records.with_columns(id=pl.lit(None, pl.String))
        # Without a fingerprint, an export that is still present is read again.
        return Segment(
            "current",
            export["path"],
            hash_session_ids(records),
            modified_at=max(metadata["signature"][1:], default=0),
            roles=export["roles"],
            notes=export["notes"],
            row_label=export["line_word"],
            date_order=export["date_order"],
        )
    except pl.exceptions.PolarsError, pl.exceptions.PanicException, KeyError, ValueError, OSError:
        return Segment("retained", str(path), None)

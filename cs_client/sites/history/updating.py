"""Brings a station's stored history up to date with its export files and its fetched CDRs."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from chargefed.demand.directories import get_file_fingerprint
from chargefed.demand.reading import DemandDataset, combine_exports, read_exports
from chargefed.demand.records import Export, Reason, build_record_frame, reject_rows
from chargefed.demand.versions import drop_truncated_row
from chargefed.runtime.errors import InputError
from chargefed.tables.reading import EmptyTableError
from cs_client.sites.history.layout import ChecksumError, HistoryLayout, read_document
from cs_client.sites.history.merging import merge_cdrs, merge_files
from cs_client.sites.history.migration import delete_migrated_entries, migrate_cache
from cs_client.sites.history.model import History, Segment
from cs_client.sites.history.session_ids import drop_recurring_ids, hash_session_ids
from cs_client.sites.history.store import HistoryStore
from cs_client.sites.reader_protocol import ReadRequest

MAX_MERGE_ATTEMPTS = 64  # per refresh, to isolate files that conflict with the others


@dataclass
class OpenHistory:
    """A locked history. `save` stores `history`, or reports in `problems` why it cannot."""

    store: HistoryStore
    request: ReadRequest
    now: float
    history: History
    saved_generation: int
    problems: list[str]

    def save(self) -> bool:
        if self.history.generation == self.saved_generation:
            return True
        try:
            self.history = self.store.save(self.history)
        except OSError as error:
            directory = self.store.layout.directory
            self.problems.append(f"new rows cannot be stored in {directory}: {error.strerror}")
            return False
        self.saved_generation = self.history.generation
        return True

    def build_dataset(self, history: History) -> DemandDataset | None:
        request = self.request
        if not (exports := history.list_exports(request.aliases)):
            return None
        return combine_exports(
            exports, request.timezone, request.resolution_minutes, request.options, now=self.now
        )

    def list_problems(self) -> list[str]:
        directory = self.store.layout.station_directory
        return self.problems + [
            f"the stored rows of {segment.path} are damaged and not in use; run `cs-client restore "
            f"BACKUP {directory}` or put the export back, and dismiss this message with "
            f"`cs-client discard {directory} '{segment.path}'`"
            for segment in self.history.segments
            if segment.records is None
        ]


@contextmanager
def open_history(request: ReadRequest, now: float) -> Iterator[OpenHistory]:
    """Lock, verify and repair the history, after migrating it if necessary."""
    layout = HistoryLayout(request.station_directory)
    with layout.create_lock():
        store = HistoryStore(layout)
        history = store.load()
        opened = OpenHistory(store, request, now, history, history.generation, [*store.repairs])
        if not history.generation:
            opened.history = migrate_cache(store, request, now)
            if opened.history.segments and opened.save():
                delete_migrated_entries(store, request, opened.history)
        elif store.repairs:
            opened.history = history.commit(history.segments, store.repairs, now)
            opened.save()
        yield opened


def update_history(request: ReadRequest, now: float) -> tuple[DemandDataset | None, list[str]]:
    """Return the rows of all sites, and the problems. An unusable file's stored rows stay."""
    with open_history(request, now) as opened:
        batch_paths = _merge_feed_batches(opened)
        try:
            fingerprints = {
                path: get_file_fingerprint(path) for path in request.list_export_files()
            }
        except (InputError, OSError) as error:
            opened.problems.append(str(error))
            dataset = opened.build_dataset(opened.history)
        else:
            dataset = _merge_changed_files(opened, fingerprints)
        if opened.save():
            for path in batch_paths:
                path.unlink()
        return dataset, opened.list_problems()


def list_unread_files(
    history: History, fingerprints: dict[Path, list[int]], request: ReadRequest
) -> list[Path]:
    settings = request.read_settings
    known = {s.path: (s.fingerprint, s.read_settings) for s in history.select_segments("current")}
    return [path for path in fingerprints if known.get(str(path)) != (fingerprints[path], settings)]


def _merge_changed_files(
    opened: OpenHistory, fingerprints: dict[Path, list[int]]
) -> DemandDataset | None:
    opened.problems += [
        f"{path} cannot be listed: permission denied"
        for path in opened.request.paths
        if path.is_dir() and not os.access(path, os.R_OK | os.X_OK)
    ]
    versions, emptied_paths = _read_versions(opened, fingerprints)
    present = {str(path) for path, fingerprint in fingerprints.items() if fingerprint}
    deleted_paths = {s.path for s in opened.history.select_segments("current")} - (
        present - emptied_paths
    )

    def merge(batch: list[Segment], deleted: set[str]) -> DemandDataset | None:
        batch = [replace(version, generation=opened.history.generation + 1) for version in batch]
        try:
            history = merge_files(opened.history, batch, deleted, opened.now)
            history = drop_recurring_ids(history) if batch else history
        except pl.exceptions.PolarsError as error:
            # The other files stay in use. The error's text may quote a charging record.
            cause = type(error).__name__
            raise InputError(f"comparing rows with the history failed with {cause}") from error
        dataset = opened.build_dataset(history)
        opened.history = history
        return dataset

    try:
        return merge(versions, deleted_paths)
    except InputError:
        if not versions:
            raise
    # At least one version conflicts. Bisect, so that the others are still used.
    dataset, pending, attempt_count = merge([], deleted_paths), [versions], 0
    while pending:
        batch, attempt_count = pending.pop(), attempt_count + 1
        try:
            dataset = merge(batch, set())
        except InputError as error:
            if len(batch) > 1 and attempt_count < MAX_MERGE_ATTEMPTS:
                pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
            else:
                others = f" (with {len(batch) - 1:,} more files)" * (len(batch) > 1)
                opened.problems.append(f"{batch[0].path}{others} is not used: {error}")
    return dataset


def _read_versions(
    opened: OpenHistory, fingerprints: dict[Path, list[int]]
) -> tuple[list[Segment], set[str]]:
    """Return the new versions of files, and the paths of the files that have no rows."""
    request, history = opened.request, opened.history
    known_layouts, stored_rows = [], defaultdict[str, list[pl.DataFrame]](list)
    for segment in history.select_segments("current", "retained"):
        known_layouts.append(segment.to_export(segment.rows))
        stored_rows[segment.path].append(segment.rows)
    previous_versions = {segment.path: segment for segment in history.select_segments("current")}
    unread_paths = list_unread_files(history, fingerprints, request)
    versions, emptied_paths = [], set()
    for path, result in read_exports(
        unread_paths, request.timezone, request.options, known_layouts
    ):
        if isinstance(result, EmptyTableError):
            emptied_paths.add(str(path))
        if not isinstance(result, Export):
            if not isinstance(result, EmptyTableError) or len(fingerprints) == 1:
                opened.problems.append(str(result))
            continue
        if _has_end_bounds_by_chance(result, previous_versions.get(str(path)), request):
            opened.problems.append(
                f"{path} now runs from one step after midnight to midnight, but its earlier "
                "version did not, so this version is not used; add --stamps end if its timestamps "
                "mark the ends of intervals, or --stamps start if not"
            )
            continue
        records = hash_session_ids(result.records)
        if result.unterminated and str(path) in stored_rows:
            records = drop_truncated_row(records, pl.concat(stored_rows[str(path)]))
        versions.append(
            Segment(
                "current",
                str(path),
                records,
                modified_at=max(fingerprints[path][1:2], default=0),
                fingerprint=fingerprints[path],
                content_checksum=_hash_file(path, fingerprints[path]),
                read_settings=request.read_settings,
                roles=dict(result.roles),
                notes=list(result.notes),
                row_label=result.row_label,
                date_order=result.date_order,
                has_end_bounds=result.has_end_bounds,
            )
        )
    return versions, emptied_paths


def _has_end_bounds_by_chance(
    export: Export, previous: Segment | None, request: ReadRequest
) -> bool:
    """Whether `export` is a rolling window that overlaps `previous`, which was read as starts."""
    if not export.has_end_bounds or previous is None or previous.has_end_bounds:
        return False
    first_end = pl.lit(export.records["end"].min(), pl.Float64)
    start = pl.col("start")
    has_moved = previous.rows.select((start.min() < first_end) & (first_end <= start.max())).item()
    return bool(has_moved) and previous.read_settings == request.read_settings


def _hash_file(path: Path, fingerprint: list[int]) -> str:
    """Return the SHA-256 of `path`, or "" if the file has changed since it had `fingerprint`."""
    try:
        with path.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""
    return checksum if get_file_fingerprint(path) == fingerprint else ""


def _merge_feed_batches(opened: OpenHistory) -> list[Path]:
    """Merge the fetched CDRs, and return the paths to delete once the history is saved."""
    layout, frames = opened.store.layout, {}
    history = opened.history
    if lost := [s for s in history.segments if s.state == "feed" and s.records is None]:
        # The server may no longer have these CDRs, so the damage stays reported.
        layout.feed_cursor_file.unlink(missing_ok=True)
        segments = [replace(s, state="retained") if s in lost else s for s in history.segments]
        description = "stored CDRs are damaged, so the feed is fetched again"
        opened.history = history.commit(segments, [description], opened.now)
    for path in layout.list_feed_batches():
        try:
            frames[path] = _build_cdr_records(read_document(path)["cdrs"])
        except ChecksumError:
            layout.feed_cursor_file.unlink(missing_ok=True)
            kept_path = opened.store.quarantine_file(path)
            opened.problems.append(f"{kept_path} is damaged, so the feed is fetched again")
    if frames:
        records = pl.concat(frames.values()).sort("updated_at", maintain_order=True)
        opened.history = merge_cdrs(opened.history, records.drop("updated_at"), opened.now)
    return list(frames)


def _build_cdr_records(cdrs: list[dict[str, object]]) -> pl.DataFrame:
    """Convert the results of `Cdr.to_row`."""
    frame = pl.DataFrame(cdrs, infer_schema_length=None)
    columns = frame.drop("is_credit", "updated_at").to_dict()
    records = build_record_frame(
        kind="sessions", open=False, line=np.zeros(frame.height, np.uint32), **columns
    )
    rules = {Reason.CREDIT: frame["is_credit"].to_numpy(), Reason.NEGATIVE: pl.col("kwh") < 0}
    return hash_session_ids(reject_rows(records, rules)).with_columns(frame["updated_at"])

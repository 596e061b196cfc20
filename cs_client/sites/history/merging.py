"""Pure updates of a `History` with new versions of files, deletions and CDRs.

The history is the files that are present, plus the rows that have left them and were not replaced.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import polars as pl

from chargefed.demand.records import DAY, IS_ACCEPTED, SCHEMA
from chargefed.demand.versions import (
    IS_SIGNIFICANT,
    MAX_SHIFT_S,
    find_renamed_sites,
    hash_row_content,
    match_versions,
)
from chargefed.runtime.errors import InputError
from cs_client.sites.history.model import FEED_PATH, History, Segment, stack_rows

# Rows that leave one file are appended to its last retained segment, up to this size and gap. A
# longer gap stays between two segments, where the reader can mark it as unknown.
MAX_SEGMENT_ROWS, MAX_SEGMENT_GAP_S = 100_000, 2 * DAY
MAX_NAMED_FILES = 3


def merge_files(
    history: History, versions: Sequence[Segment], deleted_paths: Collection[str], now: float
) -> History:
    """Apply the `versions` just read, and the deletion of the files at `deleted_paths`."""
    if not versions and not deleted_paths:
        return history
    paths = {version.path for version in versions} | set(deleted_paths)
    departed = [s for s in history.select_segments("current") if s.path in paths]
    unchanged = [s for s in history.select_segments("current") if s.path not in paths]
    retained = history.select_segments("retained")
    renamed_sites = _drop_reused_names(history.renamed_sites, [*departed, *retained], versions)

    # The same bytes, moved or read with other options, replace their earlier rows and no others.
    originals = {s.content_checksum: s for s in departed if s.content_checksum}
    changed = [version for version in versions if version.content_checksum not in originals]
    reread = [
        replace(version, generation=original.generation, modified_at=original.modified_at)
        for version in versions
        if (original := originals.get(version.content_checksum))
    ]
    reread_checksums = {version.content_checksum for version in reread}
    departed = [s for s in departed if s.content_checksum not in reread_checksums]
    reinterpreted = [
        replace(version, generation=history.generation + 1)
        for version in reread
        if version.read_settings != originals[version.content_checksum].read_settings
    ]
    if reinterpreted:
        earlier = [originals[version.content_checksum] for version in reinterpreted]
        renamed_sites = _Comparison(earlier, reinterpreted, renamed_sites).renamed_sites

    # Rows that left a file meet the changed files first, and then the others that may hold them.
    comparison = _Comparison([*departed, *retained], changed, renamed_sites)
    is_departed = pl.col("file") < len(departed)
    replaced, renamed_sites = comparison.pairs, comparison.renamed_sites
    if replaced.filter(is_departed).height < comparison.old.select(is_departed.sum()).item():
        others = _Comparison(departed, [*unchanged, *reread], renamed_sites)
        replaced = pl.concat([replaced, others.pairs.join(replaced, "row", "anti")])
        renamed_sites = others.renamed_sites
    remaining = comparison.old.filter(~pl.col("row").is_in(replaced["row"].implode()))

    current = [*unchanged, *reread, *changed]
    superseded = stack_rows(history.select_segments("superseded"), comparison.renamed_sites)
    remaining = remaining.filter(~_is_among(superseded))
    segments = [
        *current,
        *_retain_rows(departed, retained, remaining),
        *_update_superseded_rows(superseded, comparison, current),
        *history.select_segments("feed"),
        *_list_lost_segments(history, versions),
    ]
    descriptions = [
        _describe_merge(
            {"read": changed, "moved, touched or read with other options": reread},
            sorted(deleted_paths),
            replaced_rows=comparison.old.join(
                replaced.filter(~pl.col("is_identical")), "row", "semi"
            ),
            added_rows=comparison.new.filter(
                ~pl.col("row").is_in(comparison.pairs["row_new"].implode())
            ),
            retained_rows=remaining.filter(is_departed),
        ),
        *(
            f"site {name or 'site'!r} was renamed to {new_name or 'site'!r}"
            for name, new_name in renamed_sites.items()
            if history.renamed_sites.get(name) != new_name
        ),
    ]
    return replace(history, renamed_sites=renamed_sites).commit(segments, descriptions, now)


def merge_cdrs(history: History, records: pl.DataFrame, now: float) -> History:
    """Insert `records`, of which the last with an id replaces the earlier and the stored ones."""
    stored = history.select_segments("feed")
    records = records.unique("id", keep="last", maintain_order=True).join(
        stack_rows(stored, {}).with_columns(site="stored_site"),
        list(SCHEMA),
        "anti",
        nulls_equal=True,
    )
    if records.is_empty():
        return history
    month = pl.from_epoch(pl.col("start").cast(pl.Int64), "s").dt.strftime(f"{FEED_PATH} %Y-%m")
    additions = records.with_columns(path=month).partition_by(
        "path", as_dict=True, include_key=False
    )
    segments = [segment for segment in history.segments if segment not in stored]
    for segment in stored:
        rows = segment.rows.filter(~pl.col("id").is_in(records["id"].implode()))
        if (added := additions.pop((segment.path,), None)) is not None:
            segments.append(segment.replace_rows(pl.concat([rows, added])))
        else:
            is_unchanged = rows.height == segment.rows.height
            segments.append(segment if is_unchanged else segment.replace_rows(rows))
    segments += [
        Segment("feed", path, rows, row_label="CDR") for (path,), rows in additions.items()
    ]
    return history.commit(segments, [f"{FEED_PATH}: {_format_rows(records)} new or changed"], now)


def merge_backup(history: History, backup: History, now: float) -> History:
    """Add the rows of `backup` that `history` neither has nor has replaced."""
    intact = {segment.checksum: segment.rows for segment in backup.segments if segment.rows.height}
    segments = [
        replace(segment, records=intact[segment.checksum], checksum="")
        if segment.records is None and segment.checksum in intact
        else segment
        for segment in history.segments
    ]
    history = replace(history, segments=tuple(segments))
    older = [
        replace(segment, generation=-1) for segment in backup.select_segments("current", "retained")
    ]
    comparison = _Comparison(
        older,
        history.select_segments("current", "retained"),
        _drop_reused_names(backup.renamed_sites, older, history.select_segments("current"))
        | dict(history.renamed_sites),
    )
    superseded = stack_rows(backup.select_segments("superseded"), comparison.renamed_sites)
    missing = comparison.old.join(comparison.pairs, "row", "anti", maintain_order="left").filter(
        ~_is_among(superseded)
    )
    history = replace(history, renamed_sites=comparison.renamed_sites).commit(
        [*segments, *_retain_rows(older, [], missing)],
        [f"restored {_format_rows(missing)} from a backup"],
        now,
    )
    cdrs, known_cdrs = (stack_rows(h.select_segments("feed"), {}) for h in (backup, history))
    return merge_cdrs(history, _to_records(cdrs.join(known_cdrs, "id", "anti")), now)


def discard_rows(history: History, paths: Collection[str], now: float) -> History:
    """Drop the rows that were read from `paths`. A file that is still present is read again."""
    discarded = [segment for segment in history.segments if segment.path in paths]
    if not discarded:
        raise InputError(
            f"the history has no rows of {min(paths)}; see `cs-client inspect --station`"
        )
    description = f"discarded {_format_rows(stack_rows(discarded, {}))} of {discarded[0].path}"
    return history.commit((s for s in history.segments if s.path not in paths), [description], now)


class _Comparison:
    """The result of `match_versions` on two lists of segments, and the renames that it implies."""

    def __init__(
        self, old: list[Segment], new: list[Segment], renamed_sites: Mapping[str, str]
    ) -> None:
        self._segments = old, new
        self._match(renamed_sites)
        if renames := find_renamed_sites(self.pairs, self.new):
            chained = {name: renames.get(target, target) for name, target in renamed_sites.items()}
            self._match(chained | renames)

    def _match(self, renamed_sites: Mapping[str, str]) -> None:
        self.renamed_sites = dict(renamed_sites)
        segments = [segment for side in self._segments for segment in side]
        ranks = {key: i for i, key in enumerate(sorted(map(_get_order, segments)))}
        paths = {segment.path: index for index, segment in enumerate(segments)}
        self.old, self.new = (
            stack_rows(side, renamed_sites)
            .filter(IS_SIGNIFICANT)
            .with_columns(
                pl.lit(pl.Series(name, values, pl.UInt32)).gather(pl.col("file"))
                for name, values in {
                    "order": [ranks[_get_order(segment)] for segment in side],
                    "path": [paths[segment.path] for segment in side],
                }.items()
            )
            for side in self._segments
        )
        self.pairs = match_versions(
            _select_near(self.old, self.new), _select_near(self.new, self.old)
        )


def _get_order(segment: Segment) -> tuple[int, int]:
    return segment.generation, segment.modified_at


def _select_near(rows: pl.DataFrame, others: pl.DataFrame) -> pl.DataFrame:
    """Select the whole files of `rows` that have a row near the period of `others`."""
    first, last = (pl.lit(t, pl.Float64) for t in (others["start"].min(), others["start"].max()))
    is_near = pl.col("start").is_between(first - MAX_SHIFT_S, last + MAX_SHIFT_S)
    files = rows.select(pl.col("file").filter(is_near).unique()).to_series()
    return rows.filter(pl.col("file").is_in(files.implode()))


def _is_among(rows: pl.DataFrame) -> pl.Expr:
    if rows.is_empty():
        return pl.lit(False)
    return hash_row_content().is_in(rows.select(hash_row_content()).to_series().implode())


def _to_records(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(site="stored_site").select(*SCHEMA)


def _drop_reused_names(
    renamed_sites: Mapping[str, str], stored: list[Segment], versions: Sequence[Segment]
) -> dict[str, str]:
    """Undo the renames of sites whose former name has rows in `versions` that are not stored."""
    if not renamed_sites:
        return {}
    is_former = pl.col("site").is_in(list(renamed_sites)) & IS_ACCEPTED
    known = stack_rows(stored, {}).filter(is_former)
    reused = set(stack_rows(list(versions), {}).filter(is_former, ~_is_among(known))["site"])
    return {name: target for name, target in renamed_sites.items() if name not in reused}


def _retain_rows(
    departed: list[Segment], retained: list[Segment], remaining: pl.DataFrame
) -> list[Segment]:
    """Build the retained segments. `file` in `remaining` indexes `departed`, then `retained`."""
    parts = _to_records(remaining).with_columns(remaining["file"])
    rows_by_index = parts.partition_by("file", as_dict=True, include_key=False)
    segments = [
        segment if rows.height == segment.rows.height else segment.replace_rows(rows)
        for index, segment in enumerate(retained, len(departed))
        if (rows := rows_by_index.get((index,))) is not None
    ]
    last_index_by_source = {(s.path, s.read_settings): index for index, s in enumerate(segments)}
    for index, segment in enumerate(departed):
        if (rows := rows_by_index.get((index,))) is None:
            continue
        last_index = last_index_by_source.get((segment.path, segment.read_settings))
        if last_index is not None and _is_continuation(segments[last_index].rows, rows):
            rows = pl.concat([segments[last_index].rows, rows])
            segments[last_index] = segment.replace_rows(rows, "retained")
        else:
            segments.append(segment.replace_rows(rows, "retained"))
    return segments


def _is_continuation(earlier: pl.DataFrame, later: pl.DataFrame) -> bool:
    gap_s = later["start"].to_numpy().min() - earlier["start"].to_numpy().max()
    return bool(gap_s <= MAX_SEGMENT_GAP_S) and earlier.height + later.height <= MAX_SEGMENT_ROWS


def _update_superseded_rows(
    superseded: pl.DataFrame, comparison: _Comparison, current: list[Segment]
) -> Iterator[Segment]:
    """Yield the corrected rows of which a current file still has a copy, if there are any."""
    corrections = comparison.pairs.filter(~pl.col("is_identical"))
    if corrections.is_empty() and superseded.is_empty():
        return
    corrected = comparison.old.join(corrections, "row", "semi")
    # A correction may restore an earlier value, and equal rows may be distinct sessions.
    restored = comparison.new.join(corrections, left_on="row", right_on="row_new", how="semi")
    rows = pl.concat(
        [superseded, corrected.filter(~_is_among(comparison.new)).select(superseded.columns)]
    ).filter(~_is_among(restored), _is_among(stack_rows(current, comparison.renamed_sites)))
    if not rows.is_empty():
        yield Segment("superseded", "corrections", _to_records(rows))


def _list_lost_segments(history: History, versions: Sequence[Segment]) -> Iterator[Segment]:
    """Yield the unreadable segments, except those of files that were read again unchanged."""
    checksums = {version.content_checksum for version in versions} - {""}
    for segment in history.segments:
        if segment.records is not None:
            continue
        if segment.state != "current":
            yield segment
        elif segment.content_checksum not in checksums:
            is_replaced = any(version.path == segment.path for version in versions)
            yield replace(segment, state="retained") if is_replaced else segment


def _describe_merge(
    versions_by_event: Mapping[str, list[Segment]],
    deleted_paths: list[str],
    *,
    added_rows: pl.DataFrame,
    replaced_rows: pl.DataFrame,
    retained_rows: pl.DataFrame,
) -> str:
    events = {event: [s.path for s in versions] for event, versions in versions_by_event.items()}
    causes = [
        f"{event}: {', '.join(paths[:MAX_NAMED_FILES])}"
        + (f" and {len(paths) - MAX_NAMED_FILES:,} more" if len(paths) > MAX_NAMED_FILES else "")
        for event, paths in (events | {"no longer present": deleted_paths}).items()
        if paths
    ]
    outcomes = {
        "new": added_rows,
        "replaced by a correction": replaced_rows,
        "left their file and are retained": retained_rows,
    }
    effects = [f"{_format_rows(rows)} {name}" for name, rows in outcomes.items() if rows.height]
    return "; ".join([*causes, *effects])


def _format_rows(rows: pl.DataFrame) -> str:
    kwh = rows.filter(IS_ACCEPTED, pl.col("kind") != "register")["kwh"].sum()
    return f"{rows.height:,} row(s) of {kwh:,.1f} kWh"

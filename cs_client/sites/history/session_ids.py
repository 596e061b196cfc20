"""Protection against session ids that a back office builds from a card's number."""

import hashlib
from collections import defaultdict
from dataclasses import replace

import polars as pl

from chargefed.demand.identifiers import MAX_REUSED_SHARE
from chargefed.demand.versions import MAX_SHIFT_S
from cs_client.sites.history.model import History, Segment

MAX_COMPARED_ROWS = 100_000


def hash_session_ids(records: pl.DataFrame) -> pl.DataFrame:
    """Replace the ids by 64-bit hashes."""
    return records.with_columns(
        pl.Series(
            name,
            [
                value and hashlib.blake2s(value.encode(), digest_size=8).hexdigest()
                for value in records[name].to_list()
            ],
            pl.String,
        )
        for name in ("id", "credit_for")
        if records[name].count()
    )


def drop_recurring_ids(history: History) -> History:
    """Delete the ids under each header whose values recur on other days, as cards do.

    The reader makes this check within a file, which cannot reveal a card in daily exports.
    """
    segments_by_header = defaultdict[str, list[Segment]](list)
    for segment in history.select_segments("current", "retained"):
        if segment.rows["id"].count() and "credit_for" not in segment.roles:
            segments_by_header[segment.roles.get("id", "")].append(segment)
    affected = {
        s for group in segments_by_header.values() if _has_recurring_ids(group) for s in group
    }
    if not affected:
        return history
    affected.update(history.select_segments("superseded"))
    segments = (
        s.replace_rows(s.rows.with_columns(id=pl.lit(None, pl.String))) if s in affected else s
        for s in history.segments
    )
    return replace(history, segments=tuple(segments))


def _has_recurring_ids(segments: list[Segment]) -> bool:
    newest_last = sorted(segments, key=lambda segment: segment.generation)
    rows = pl.concat(s.rows["id", "charger", "start"] for s in newest_last).tail(MAX_COMPARED_ROWS)
    start = pl.col("start")
    # A charger's own counter repeats between chargers.
    is_reused = (start.max() - start.min()).over("id", "charger") > MAX_SHIFT_S
    return bool(rows.drop_nulls("id").select(is_reused.mean() > MAX_REUSED_SHARE).item())

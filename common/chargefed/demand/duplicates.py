"""Rejection of duplicate, corrected and credited rows.

The result does not depend on the order of rows or files.
"""

import numpy as np
import polars as pl

from chargefed.demand.records import IS_ACCEPTED, REASON_DTYPE, Reason, reject_rows

_METER_KEY = ["kind", "site", "charger", "connector"]
_SESSION = pl.col("kind") == "sessions"


def reject_duplicates(records: pl.DataFrame) -> pl.DataFrame:
    """Reject repeated rows. `records` needs a `file` index that increases with the last start."""
    credited = records.filter(pl.col("reason") == Reason.CREDIT.value)["credit_for"].drop_nulls()
    if len(credited):
        records = reject_rows(records, {Reason.CANCELLED: pl.col("id").is_in(credited.implode())})

    # Sort only the rows that share a start or an id with another row.
    minute = pl.col("start") // 60
    is_candidate = _find_repeats(records, pl.col("site").hash() ^ minute.hash(1))
    if records["id"].count():
        is_candidate |= _find_repeats(records, pl.col("id").hash()) & records["id"].is_not_null()
    file_sites = records.lazy().group_by("file", "site").agg().collect()["file"]
    fleet_files = file_sites.filter(file_sites.is_duplicated()).unique()
    if len(fleet_files) > 1 and records["charger"].count():
        is_repeat = _find_repeats(records, pl.col("charger").hash() ^ minute.hash(1))
        is_candidate |= is_repeat & records["charger"].is_not_null()
    is_candidate &= records["reason"].is_null()
    if not is_candidate.any():
        return records
    rows = records.filter(is_candidate).with_columns(row=is_candidate.arg_true(), minute=minute)
    rows = _assign_episodes(rows).with_columns(
        rounded=pl.col("kwh").round(3),
        # Prefer the shorter of two intervals, and the later end of two session versions.
        extent=pl.when(_SESSION).then("end").otherwise(-pl.col("end")),
    )
    rows = rows.sort(
        ~pl.col("open"), pl.when(~_SESSION).then("extent"), "file", "extent", "kwh", "charging_s",
        "start", "id", descending=True, nulls_last=True,
    )  # fmt: skip

    numbered = pl.col("id").is_not_null()
    rows = _keep_first(rows, ~_SESSION, [*_METER_KEY, "start"])
    rows = _keep_first(rows, _SESSION & numbered, ["site", "charger", "id", "episode"])
    rows = _keep_first(rows, _SESSION & ~numbered, [*_METER_KEY, "start", "end", "rounded"])
    # Session ids may differ between exports. Within one export, different ids are distinct
    # sessions.
    rows = _keep_first(rows, _SESSION, ["site", "charger", "minute", "rounded"], across_files=True)
    # Between two exports of a fleet, a charger's site may have been renamed.
    moved = pl.col("file").is_in(fleet_files.implode()) & (pl.col("charger").str.len_chars() > 3)
    rows = _keep_first(rows, _SESSION & moved, ["charger", "minute", "rounded"], across_files=True)
    unnamed = pl.col("charger").is_null() | numbered
    rows = _keep_first(rows, _SESSION & ~unnamed, [*_METER_KEY, "start"], across_files=True)
    superseded = pl.col("open") & ~numbered & (~pl.col("open")).any().over(*_METER_KEY, "start")
    in_other_file = pl.col("file") != pl.col("file").first().over(*_METER_KEY, "start")
    rows = reject_rows(rows, {Reason.DUPLICATE: superseded & in_other_file})
    rows = rows.filter(~IS_ACCEPTED)
    return records.with_columns(records["reason"].clone().scatter(rows["row"], rows["reason"]))


def _find_repeats(records: pl.DataFrame, key: pl.Expr) -> pl.Series:
    """Like `is_duplicated`, whose hash table takes ten times the memory of the keys."""
    keys = records.lazy().select(key).collect().to_series()
    ordered = np.sort(keys.to_numpy())
    return keys.is_in(pl.Series(ordered[1:][ordered[1:] == ordered[:-1]]).implode())


def _assign_episodes(rows: pl.DataFrame) -> pl.DataFrame:
    """Number the runs of overlapping rows per session id, because chargers reuse ids."""
    rows = rows.sort("site", "charger", "id", "start", "end")
    previous_end = pl.coalesce("end", "start").shift() + 60
    starts_episode = (pl.col("start") > previous_end) & (
        pl.col("start") > pl.col("start").shift() + 3600
    )
    return rows.with_columns(episode=starts_episode.fill_null(True).cum_sum())


def _keep_first(
    rows: pl.DataFrame, among: pl.Expr, key: list[str], *, across_files: bool = False
) -> pl.DataFrame:
    rows = rows.with_columns(among=(among & IS_ACCEPTED).fill_null(False))
    if not rows["among"].any() or (across_files and rows["file"].n_unique() == 1):
        return rows
    key = ["among", *key]
    if across_files:
        rows = rows.with_columns(nth=pl.int_range(pl.len()).over(*key, "file"))
        key.append("nth")
    repeat = pl.col("among") & ~pl.struct(key).is_first_distinct()
    agrees = pl.col("open") | ((pl.col("kwh") - pl.col("kwh").first().over(key)).abs() < 0.0051)
    finer = ~_SESSION & (pl.col("end") != pl.col("end").first().over(key))
    reason = (
        pl.when(repeat & (agrees | finer))
        .then(pl.lit(Reason.DUPLICATE.value, REASON_DTYPE))
        .when(repeat)
        .then(pl.lit(Reason.CONFLICT.value, REASON_DTYPE))
    )
    return rows.with_columns(reason=pl.coalesce("reason", reason))

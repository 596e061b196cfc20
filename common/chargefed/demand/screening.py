"""Merging of all exports into one frame in which each row is accepted or has a rejection reason."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from chargefed.demand.duplicates import reject_duplicates
from chargefed.demand.grid import estimate_charging_seconds
from chargefed.demand.options import ReadOptions
from chargefed.demand.records import DAY, HOUR, IS_ACCEPTED, Export, Reason, reject_rows
from chargefed.demand.registers import difference_registers
from chargefed.demand.sites import DEFAULT_SITE_ID, UNNAMED_SITE_ID, assign_site_ids
from chargefed.runtime.errors import InputError

PENDING_WINDOW_S = DAY
MAX_YEARS = 30
SLICE_ROWS = 100_000  # bounds the memory of temporary arrays
_SESSION = pl.col("kind") == "sessions"


def screen_records(
    exports: Sequence[Export], options: ReadOptions, now: float
) -> tuple[pl.DataFrame, list[str]]:
    """Merge and screen `exports`, ordered from oldest to newest. The newest wins a conflict.

    Return the records and notes. The records gain the columns `file`, an index into `exports`, and
    `until`, the end of charging. `now` is the Unix time used to reject future dates.
    """
    records = pl.concat(
        export.records.with_columns(file=pl.lit(index, pl.UInt32))
        for index, export in enumerate(exports)
    )
    records, notes = assign_site_ids(records)
    records = _reject_date_outliers(records, exports, now)
    records = reject_duplicates(records)
    _check_meter_conflicts(records, exports)
    records = difference_registers(records)

    latest = pl.col("start").filter(IS_ACCEPTED).max()
    recent = pl.col("start") > latest - PENDING_WINDOW_S
    records = reject_rows(
        records,
        {
            Reason.PENDING: pl.col("open") & recent,
            Reason.UNFINISHED: pl.col("open") & ~(pl.col("kwh") > 0).fill_null(False),
            Reason.TOO_LARGE: _is_too_large(records, options),
        },
    )
    records = _reject_metered_overlap(records)
    parts = records["start", "end", "kwh", "charging_s", "delay_s"].iter_slices(SLICE_ROWS)
    until = pl.concat([pl.Series(dtype=pl.Float64), *map(_estimate_charging_ends, parts)])
    return records.with_columns(until=pl.when(_SESSION).then(until).otherwise("end")), notes


def _estimate_charging_ends(rows: pl.DataFrame) -> pl.Series:
    start, end, kwh, reported_s = (
        rows[name].to_numpy() for name in ("start", "end", "kwh", "charging_s")
    )
    start = start + rows["delay_s"].fill_null(0).to_numpy()
    return pl.Series(start + estimate_charging_seconds(kwh, end - start, reported_s))


def _reject_date_outliers(
    records: pl.DataFrame, exports: Sequence[Export], now: float
) -> pl.DataFrame:
    """Reject isolated dates, such as a mistyped year, which would extend every series."""
    starts = records.select(pl.col("start").filter(IS_ACCEPTED)).to_series().to_numpy()
    if not len(starts):
        return records
    days, counts = np.unique(starts // DAY, return_counts=True)
    cluster = np.cumsum(np.diff(days, prepend=days[0]) > 300)
    sizes = np.bincount(cluster, counts)
    plausible_days = days[(sizes >= min(20, 0.05 * sizes.max()))[cluster]]
    # A few future dates, such as a mistyped month, would make stale data appear current.
    future = days > now // DAY + 1
    if counts[future].sum() < min(20, 0.05 * len(starts)):
        plausible_days = plausible_days[plausible_days < days[future].min(initial=np.inf)]
    if plausible_days[-1] - plausible_days[0] > MAX_YEARS * 366:
        raise InputError(
            f"{exports[0].path}: the data span more than {MAX_YEARS} years; export a shorter period"
        )
    inside = pl.col("start").is_between(plausible_days[0] * DAY, (plausible_days[-1] + 1) * DAY)
    return reject_rows(records, {Reason.BAD_DATE: ~inside})


def _check_meter_conflicts(records: pl.DataFrame, exports: Sequence[Export]) -> None:
    """Raise InputError if many intervals conflict, which indicates several meters read as one."""
    if not (records["reason"] == Reason.CONFLICT.value).any():
        return
    # Conflicts between exports of a named site are legitimate revisions.
    is_unnamed = pl.col("site").is_in([DEFAULT_SITE_ID, UNNAMED_SITE_ID])
    within = pl.len().over("file", "site", "charger", "connector", "start") > 1
    conflicts = records.filter(
        ~_SESSION & (pl.col("reason") == Reason.CONFLICT.value) & (is_unnamed | within)
    )
    if conflicts.height < max(3, 0.1 * records.filter(~_SESSION).height):
        return
    first = conflicts.row(0, named=True)
    export = exports[first["file"]]
    raise InputError(
        f"{export.path}, {export.row_label} {first['line']}: this and "
        f"{conflicts.height - 1:,} more rows have conflicting values for the same times; "
        "add --column site=HEADER or "
        "--column charger=HEADER if a column identifies the meter, --site-per-file if each file "
        "or sheet is a site, or --kind sessions if the rows are sessions; if one export corrects "
        "another, remove the older"
    )


def _is_too_large(records: pl.DataFrame, options: ReadOptions) -> pl.Expr:
    kwh, hours = pl.col("kwh"), (pl.col("end") - pl.col("start")) / HOUR
    overflow = ~_SESSION & (kwh > 100_000 * hours.clip(lower_bound=1))
    if options.max_session_kwh:
        return overflow | _SESSION & (kwh > options.max_session_kwh)
    # Scale the limit with the data, because bus and lorry sessions reach hundreds of kWh.
    large = kwh.filter(_SESSION & IS_ACCEPTED).quantile(0.99, "lower")
    limit = (4 * large).clip(250, 2000)
    return overflow | _SESSION & ((kwh > limit) | (kwh > 150) & (kwh > 1500 * hours))


def _reject_metered_overlap(records: pl.DataFrame) -> pl.DataFrame:
    """Reject rows covered by a meter series of higher precedence, to avoid double counting."""
    if records["kind"].n_unique() == 1:
        return records
    for preferred_kind in ("intervals", "register"):
        source = IS_ACCEPTED & (pl.col("kind") == preferred_kind)
        first = pl.col("start").filter(source).min().over("site")
        last = pl.col("end").filter(source).max().over("site")
        covered = (pl.col("kind") > preferred_kind) & pl.col("start").is_between(
            first, last, "left"
        )
        records = reject_rows(records, {Reason.METERED: covered})
    return records

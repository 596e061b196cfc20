"""Conversion of a table of interval values or register readings into records."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from chargefed.demand.interval_stamps import resolve_stamps
from chargefed.demand.quantities import Amounts, build_unit_error, check_unit
from chargefed.demand.records import (
    DAY,
    HOUR,
    NOISE_KW,
    Floats,
    Reason,
    build_record_frame,
    reject_rows,
)
from chargefed.demand.sampling import Groups, compute_register_rates, infer_interval_lengths
from chargefed.demand.source import MeterIdentifiers, SourceTable
from chargefed.demand.vocabulary import UNITS, normalize_header
from chargefed.runtime.errors import InputError

# Limits on the 90th percentile of a meter's power while it draws any.
CONNECTOR_LIMIT_KW, TYPICAL_SITE_LIMIT_KW, SITE_LIMIT_KW = 1500, 2000, 10_000
MIN_CHARGING_KW = 1.3  # 6 A on one phase


def build_register_records(
    source: SourceTable, amounts: Amounts, names: MeterIdentifiers
) -> pl.DataFrame:
    groups = source.compute_meter_groups(names)
    times = source.primary_times.resolve_repeated_hour(groups)
    readings = _offset_relative_samples(source, times, amounts.values, groups)
    _check_load(source, amounts, compute_register_rates(times, readings, groups))
    is_skipped = source.primary_times.nonexistent
    return _build_meter_records(source, "register", names, times, None, readings, is_skipped)


def _offset_relative_samples(
    source: SourceTable, times: Floats, readings: Floats, groups: Groups
) -> Floats:
    """Add a transaction's first reading to its OCPP samples if these count from zero."""
    headers = [h for h in source.table.columns if normalize_header(h).endswith("context")]
    if not headers:
        return readings
    context, reading = pl.col("context"), pl.col("reading")
    rows = pl.DataFrame(
        {
            "meter": groups,
            "at": times,
            "reading": pl.Series(readings, nan_to_null=True),
            "context": source.table.frame[headers[0]].str.to_lowercase().fill_null(""),
        }
    ).with_row_index()
    is_begin, is_end = context == "transaction.begin", context == "transaction.end"
    rows = rows.sort("meter", "at", ~is_begin).with_columns(
        transaction=(
            is_begin | is_end.shift(fill_value=True) | pl.col("meter").is_first_distinct()
        ).cum_sum()
    )
    begin = reading.filter(is_begin).first().over("transaction")
    samples = reading.filter(~is_begin & ~is_end & (reading > 0))
    is_relative = (samples.head(2).max().over("transaction") < 0.9 * begin) & ~is_begin
    is_relative &= ~is_end | (reading < begin)
    offsets = rows.select("index", offset=pl.when(is_relative).then(begin).otherwise(0.0)).sort(
        "index"
    )
    if count := (offsets["offset"] > 0).sum():
        source.table.notes.append(f"{count:,} samples count from the start of their transaction")
    return readings + offsets["offset"].to_numpy()


def build_interval_records(
    source: SourceTable, amounts: Amounts, names: MeterIdentifiers
) -> pl.DataFrame:
    timestamps, is_end = resolve_stamps(source, source.compute_meter_groups(names))
    names = _drop_redundant_identifiers(source, names, timestamps)
    groups = source.compute_meter_groups(names)
    seconds = _compute_interval_seconds(source, -timestamps if is_end else timestamps, groups)
    if amounts.unit is None and source.columns.amount_role == "power" and (seconds != HOUR).any():
        raise InputError(
            f"{source.table.path} does not say whether {amounts.header!r} is kW or kWh; "
            "add --unit kW or --unit kWh"
        )
    kwh = amounts.values * (seconds / HOUR) if amounts.is_power else amounts.values
    is_skipped = _find_skipped_rows(source, timestamps, groups, seconds, kwh)
    kw = kwh / seconds * HOUR
    _check_load(source, amounts, kw, may_be_power=True)
    kwh = np.where(_find_noise(timestamps, groups, kw), 0, kwh)
    start = timestamps - seconds if is_end else timestamps
    return _build_meter_records(source, "intervals", names, start, start + seconds, kwh, is_skipped)


def _find_skipped_rows(
    source: SourceTable, timestamps: Floats, groups: Groups, seconds: Floats, kwh: Floats
) -> NDArray[np.bool_]:
    """Return a mask of the surplus rows in the hour skipped by DST.

    A row that fills a gap is the first instant of summer time under its winter label. Raise
    InputError if surplus rows with energy fill the hour.
    """
    is_nonexistent = source.primary_times.nonexistent
    if not is_nonexistent.any():
        return is_nonexistent
    keys = pl.DataFrame({"meter": groups, "at": timestamps})
    is_surplus = is_nonexistent & keys.is_duplicated().to_numpy()
    rows = is_surplus & (kwh > 0)
    hours = keys.with_columns(seconds=seconds, at=pl.col("at") // DAY).filter(rows)
    if (hours.group_by("meter", "at").sum()["seconds"] >= HOUR).any():
        problem = (
            "has energy in the hour skipped by DST, so the timestamps are not local time; add "
            "--data-timezone ZONE with the zone that they are in, such as UTC or, for standard "
            "time one hour east of it, Etc/GMT-1"
        )
        raise source.table.build_cell_error(
            int(rows.argmax()), source.roles[source.primary_role], problem
        )
    return is_surplus


def _find_noise(timestamps: Floats, groups: Groups, kw: Floats) -> NDArray[np.bool_]:
    """Return a mask of the runs of negligible values that include a negative one."""
    is_negligible = np.abs(kw) <= NOISE_KW
    if not (is_negligible & (kw < 0)).any():
        return np.zeros(len(kw), dtype=bool)
    order = np.lexsort((timestamps, groups))
    run = np.empty(len(kw), dtype=np.int64)
    run[order] = np.cumsum(~is_negligible[order] | (groups[order] != np.roll(groups[order], 1)))
    return is_negligible & (np.bincount(run, is_negligible & (kw < 0)) > 0)[run]


def _drop_redundant_identifiers(
    source: SourceTable, names: MeterIdentifiers, timestamps: Floats
) -> MeterIdentifiers:
    """Drop the charger and connector if site and time are already unique: they are then counts."""
    site: MeterIdentifiers = {"site": names["site"]}
    if not any(isinstance(names.get(role), pl.Series) for role in ("charger", "connector")):
        return names
    rows = pl.DataFrame(
        {
            "site": source.compute_meter_groups(site),
            "meter": source.compute_meter_groups(names),
            "at": timestamps,
        }
    )
    several = rows["meter"].n_unique() > rows["site"].n_unique()
    return site if several and rows.n_unique(["site", "at"]) == rows.height else names


def _compute_interval_seconds(source: SourceTable, timestamps: Floats, groups: Groups) -> Floats:
    seconds = infer_interval_lengths(timestamps, groups)
    if source.has_both_ends:
        # Round an inclusive end such as 00:14:59 up, and ignore one-hour errors caused by DST.
        reported = np.ceil((source.timestamps["end"].seconds - timestamps) / 60) * 60
        error = np.abs(reported - seconds)
        usable = (reported > 0) & (reported <= 24 * HOUR) & (error > 60) & (error != HOUR)
        seconds = np.where(usable, reported, seconds)
    if np.median(seconds) > HOUR or not source.primary_times.has_time_of_day:
        raise InputError(
            f"{source.table.path} has rows more than an hour apart, or dates without a time of "
            "day; export intervals of an hour or less, name a separate time column with --column "
            "start_time=HEADER, or add --kind sessions if the rows are sessions"
        )
    return seconds


def _check_load(
    source: SourceTable, amounts: Amounts, kw: Floats, *, may_be_power: bool = False
) -> None:
    """Raise InputError if the power that the unit implies is implausible for charging."""
    if amounts.has_explicit_unit:
        return
    positive = kw[kw > 0]
    typical = float(np.quantile(positive, 0.9, method="lower")) if len(positive) else 0
    written = amounts.values[~np.isnan(amounts.values)] / UNITS[amounts.unit or "kwh"]
    is_whole = bool(np.allclose(written, written.round(), rtol=0, atol=1e-6))  # As Wh usually are.
    if "connector" in source.roles or "measurand" in source.roles:
        limit = CONNECTOR_LIMIT_KW
    else:
        is_doubtful = amounts.unit is None or (is_whole and amounts.unit in ("kwh", "kw"))
        limit = TYPICAL_SITE_LIMIT_KW if is_doubtful else SITE_LIMIT_KW
    check_unit(
        source.table, amounts, typical, limit, "load of {:,.0f} kW", may_be_power=may_be_power
    )
    # Standby load is this small too, but it is steady.
    if (
        amounts.unit in ("wh", "w")
        and not source.columns.site_columns
        and not is_whole
        and len(positive) >= 4
        and MIN_CHARGING_KW / 1000 < positive.max() < 2 * NOISE_KW
        and np.nanmin(np.abs(kw)) < 0.2 * positive.max()
    ):
        raise build_unit_error(
            source.table, amounts, f"load of {typical * 1000:.1f} W", factor=1000
        )


def _build_meter_records(
    source: SourceTable,
    kind: str,
    names: MeterIdentifiers,
    start: Floats,
    end: Floats | None,
    kwh: Floats,
    is_skipped: NDArray[np.bool_],
) -> pl.DataFrame:
    records = build_record_frame(
        kind=kind, start=start, end=end, kwh=kwh, open=False, line=source.table.lines, **names
    )
    return reject_rows(
        records,
        {
            Reason.NO_START: np.isnan(start),
            Reason.SKIPPED_HOUR: is_skipped,
            Reason.NO_ENERGY: np.isnan(kwh) | source.has_status("invalid|missing|no data"),
            Reason.NEGATIVE: kwh < 0,
        },
    )

"""Conversion of one file into records of sessions, intervals or register readings."""

import re
import shlex
from pathlib import Path

import polars as pl

from chargefed.demand.channels import select_demand_rows
from chargefed.demand.columns import build_column_error, is_demand_header
from chargefed.demand.identifiers import check_column_order
from chargefed.demand.meters import build_interval_records, build_register_records
from chargefed.demand.options import Kind, ReadOptions
from chargefed.demand.quantities import Amounts, read_amounts
from chargefed.demand.records import KIND_DTYPE, Export, Reason, reject_rows
from chargefed.demand.sampling import Groups, is_cumulative, is_regular, is_series
from chargefed.demand.sessions import build_session_records
from chargefed.demand.site_columns import check_site_columns
from chargefed.demand.source import MeterIdentifiers, SourceTable
from chargefed.demand.titles import check_title_quantity
from chargefed.demand.totals import reject_total_series
from chargefed.demand.vocabulary import (
    METER_NUMBER,
    is_unrelated,
    normalize_header,
    split_words,
    tokenize_header,
)
from chargefed.runtime.errors import InputError
from chargefed.tables.reading import read_table
from chargefed.tables.reshaping import SECTION_COLUMN

# Chargers whose real-time clock was reset report 1970 or 2000.
MIN_TIMESTAMP, MAX_TIMESTAMP = 1_104_537_600, 4_102_444_800  # 2005 and 2100
_RETAINED_ROLES = ("site", "charger", "connector", "id")


def read_export(path: Path, timezone: str, options: ReadOptions) -> Export:
    explicit_headers = {normalize_header(header) for header in options.columns.values() if header}
    table = read_table(
        path,
        lambda names: (
            is_demand_header(names) or bool(explicit_headers & set(map(normalize_header, names)))
        ),
    )
    if not explicit_headers and {"mean", "q10", "q90"} <= set(table.columns):
        raise InputError(f"{path} is a forecast, not demand; move it out of the data directory")
    source = SourceTable(table, timezone, options)
    other_rows = select_demand_rows(source)
    start = pl.col("start")
    records = reject_rows(
        _read_wide_table(source) if source.columns.site_columns else _read_long_table(source),
        {
            Reason.NO_START: start.is_null(),
            Reason.BAD_DATE: ~start.is_between(MIN_TIMESTAMP, MAX_TIMESTAMP),
        },
    )
    check_column_order(
        source.table, [source.roles[r] for r in _RETAINED_ROLES if r in source.roles]
    )
    if (kind := records["kind"][0]) != "sessions":
        check_title_quantity(table)
        records = reject_total_series(records, table.notes)
    if other_rows is not None:
        other_rows = other_rows.with_columns(kind=pl.lit(kind, KIND_DTYPE))
        records = pl.concat([records, other_rows]).sort("line", maintain_order=True)
    return Export(
        str(path),
        records,
        source.roles,
        tuple(dict.fromkeys(table.notes)),
        table.row_label,
        source.primary_times.date_order,
        table.unterminated,
        source.has_end_bounds,
    )


def _read_long_table(source: SourceTable) -> pl.DataFrame:
    amounts = source.parse_amounts()
    _infer_meter_column(source)
    kind = source.options.kind or _infer_kind(
        source, amounts, source.compute_meter_groups(source.meter_identifiers)
    )
    if kind != "sessions":
        build_records = build_register_records if kind == "register" else build_interval_records
        return build_records(source, amounts, source.meter_identifiers)
    is_energy = (
        source.columns.amount_role == "energy"
        or "meter_stop" in source.roles
        or amounts.has_explicit_unit
    )
    if amounts.is_power or not (is_energy or normalize_header(amounts.header) == "demand"):
        problem = "has no column that is clearly each session's energy"
        raise build_column_error(
            source.table, problem, "kwh", [] if amounts.is_power else [amounts.header]
        )
    return build_session_records(source, amounts)


def _infer_meter_column(source: SourceTable) -> None:
    """Use an unassigned column as the meter id if only it splits the rows into regular series."""
    table, roles = source.table, source.roles
    role = "charger" if "site" in roles else "site"
    unassigned = [
        h
        for h in table.columns
        if h not in (*roles.values(), *source.channel_headers) and not is_unrelated(h)
    ]
    if (
        not unassigned
        or role in {*roles, *source.options.columns}
        or ("id" in roles and source.has_both_ends)
    ):
        return
    timestamps, known_groups = (
        source.primary_times.seconds,
        source.compute_meter_groups(source.meter_identifiers),
    )
    rows = pl.DataFrame({"group": known_groups, "at": timestamps})
    if rows.n_unique() > 0.7 * rows.height:
        return
    candidates = []
    for header in unassigned:
        groups = known_groups ^ table.frame[header].hash().to_numpy()
        is_unique = rows.with_columns(group=groups).n_unique() > 0.99 * rows.height
        if is_unique and is_regular(timestamps, groups, min_gap_count=max(4, rows.height // 2)):
            candidates.append(header)
    # The number of a meter or supply point is not a site, and a block's title may name a customer.
    numbers = [h for h in candidates if h == SECTION_COLUMN or METER_NUMBER.search(split_words(h))]
    names = [header for header in candidates if header not in numbers]
    if len(names) == 1 and (role == "site" or not numbers):
        roles[role] = names[0]
    elif numbers and not roles.keys() & {"charger"} and numbers[0] != SECTION_COLUMN:
        roles["charger"] = numbers[0]
        table.notes.append(
            f"the meters in {numbers[0]!r} are added up; "
            f"--column {shlex.quote(f'site={numbers[0]}')} makes each a site"
        )


def _infer_kind(source: SourceTable, amounts: Amounts, groups: Groups) -> Kind:
    roles, timestamps = source.roles, source.primary_times.seconds
    has_duration = bool({"duration", "charging_time"} & roles.keys())
    named = source.columns.amount_role == "register"
    is_instantaneous = not (
        source.has_both_ends or has_duration or amounts.is_power or "meter_stop" in roles
    )
    if is_instantaneous and is_cumulative(timestamps, amounts.values, groups, named=named):
        if not named:
            source.table.notes.append(
                f"{amounts.header!r} is monotonically increasing, and is read as a register"
            )
        return "register"
    numbered = "id" in roles and "session" in tokenize_header(roles["id"]) and not named
    if numbered and not (is_instantaneous and is_regular(timestamps, groups, min_gap_count=12)):
        return "sessions"
    if has_duration and not source.has_both_ends:
        return "intervals" if is_regular(timestamps, groups, min_gap_count=12) else "sessions"
    return "intervals" if _is_series(source, groups) else "sessions"


def _is_series(source: SourceTable, groups: Groups) -> bool:
    ends = source.timestamps["end"].seconds if source.has_both_ends else None
    return is_series(source.primary_times.seconds, ends, groups)


def _read_wide_table(source: SourceTable) -> pl.DataFrame:
    table, groups = source.table, source.compute_meter_groups({})
    if source.options.kind is None and not _is_series(source, groups):
        problem = "has no column that is clearly the energy"
        raise build_column_error(table, problem, "kwh", source.columns.site_columns)
    frames, note_count = [], len(table.notes)
    for header in source.columns.site_columns:
        amounts = read_amounts(table, source.columns, header)
        rising = is_cumulative(source.primary_times.seconds, amounts.values, groups, named=False)
        kind = source.options.kind or ("register" if rising else "intervals")
        names: MeterIdentifiers = {
            "site": re.sub(r"(?i)[ _]*[ _(\[][km]?wh?[)\]]?$", "", header) or header
        }
        build_records = build_register_records if kind == "register" else build_interval_records
        frames.append(build_records(source, amounts, names))
    if source.options.kind is None:
        check_site_columns(source, frames)
    table.notes[note_count:] = [
        "columns that name no unit are read as kWh; --unit changes that"
        if "names no unit" in note
        else note
        for note in table.notes[note_count:]
    ]
    table.notes.append("each column of numbers is read as a site")
    return pl.concat(frames)

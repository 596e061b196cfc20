"""The period in which energy flowed, from the list of periods or samples nested in a session."""

from dataclasses import replace

import numpy as np
import polars as pl

from chargefed.demand.records import HOUR, Floats
from chargefed.demand.source import SourceTable
from chargefed.demand.vocabulary import UNITS, find_unit, tokenize_header
from chargefed.runtime.errors import InputError
from chargefed.tables.times import TimeColumns, parse_timestamps

TOTAL_TOLERANCE = 0.1
NEGLIGIBLE_SHARE = 0.002  # of a session's energy; a parked car may draw a few Wh
_TYPED_AMOUNTS = pl.List(pl.Struct({"type": pl.String, "volume": pl.Float64}))


def read_charging_window(
    source: SourceTable, kwh: Floats, start: Floats, end: Floats
) -> tuple[Floats, Floats] | None:
    """Return when each session's energy began and ceased to flow, with NaN where not stated."""
    table = source.table
    for name, cells in table.lists.items():
        if not tokenize_header(name) & {"energy", "charge", "interval", "value", "meter"}:
            continue
        try:
            periods = _read_periods(source, cells.gather(table.lines - 1))
        except pl.exceptions.PolarsError, InputError:
            table.notes.append(f"the periods in {name!r} are not readable, and are ignored")
            continue
        if periods is not None:
            return _find_window(periods, kwh, start, end)
    return None


def _read_periods(source: SourceTable, cells: pl.Series) -> pl.DataFrame | None:
    """Return the columns `row`, `kwh`, and `first` or `last` or both, which bound a period."""
    sample = cells.filter(cells.str.starts_with("[{")).head(200)
    if sample.is_empty():
        return None
    fields = sample.str.json_decode(infer_schema_length=None).explode().struct.unnest().schema
    tokens = {name: tokenize_header(name) for name in fields}
    columns: dict[str, str] = {}
    for name, dtype in fields.items():
        if dtype == pl.String and tokens[name] & {"time", "start", "end"}:
            columns.setdefault("first" if "start" in tokens[name] else "last", name)
        elif name == "dimensions" or (
            dtype.is_numeric()
            and tokens[name] & {"energy", "kwh", "wh"}
            and "other" not in tokens[name]
        ):
            columns.setdefault("kwh", name)
    if "kwh" not in columns or len(columns) < 2:
        return None
    is_typed = columns["kwh"] == "dimensions"  # OCPI
    schema = dict.fromkeys(columns.values(), pl.String) | {
        columns["kwh"]: _TYPED_AMOUNTS if is_typed else pl.Float64
    }
    frame = (
        cells.str.json_decode(pl.List(pl.Struct(schema))).to_frame("period").with_row_index("row")
    )
    frame = frame.explode("period").drop_nulls("period").unnest("period")
    amount = pl.col(columns.pop("kwh"))
    if is_typed:
        dimension = pl.element().struct
        is_energy = dimension.field("type").is_in(["ENERGY", "ENERGY_IMPORT"])
        amount = amount.list.eval(pl.when(is_energy).then(dimension.field("volume"))).list.max()
    else:
        amount *= UNITS[find_unit(amount.meta.output_name()) or "kwh"]
    table = replace(source.table, frame=frame, lines=source.table.lines[frame["row"]], notes=[])
    timestamps = parse_timestamps(
        table, [TimeColumns(name) for name in columns.values()], source.data_timezone, swapped=False
    )
    bounds = {
        bound: pl.Series(parsed.seconds, nan_to_null=True)
        for bound, parsed in zip(columns, timestamps, strict=True)
    }
    return frame.select("row", kwh=amount.fill_null(0), **bounds).sort("row", *bounds)


def _find_window(
    periods: pl.DataFrame, session_kwh: Floats, start: Floats, end: Floats
) -> tuple[Floats, Floats]:
    rows, kwh, total = periods["row"].to_numpy(), pl.col("kwh"), pl.col("total")
    periods = periods.with_columns(
        total=session_kwh[rows], start=start[rows], end=pl.Series(end[rows], nan_to_null=True)
    )
    if "last" not in periods.columns:
        periods = periods.with_columns(
            last=pl.col("first").shift(-1).over("row").fill_null(pl.col("end"))
        )
    if "first" not in periods.columns:
        # Samples without energy may be omitted, so a sample covers at most an hour.
        previous = pl.col("last").shift().over("row").fill_null(pl.col("start"))
        periods = periods.with_columns(first=pl.max_horizontal(previous, pl.col("last") - HOUR))

    def matches_total(amount: pl.Expr) -> pl.Expr:
        return (amount.over("row") - total).abs() <= TOTAL_TOLERANCE * total

    increase = kwh.diff().over("row")
    periods = periods.with_columns(
        pl.when(matches_total(kwh.sum()))
        .then(kwh)
        .when(matches_total(kwh.last() - kwh.first()))  # The samples are cumulative.
        .then(increase)
    )
    windows = (
        periods.filter(kwh > NEGLIGIBLE_SHARE * total)
        .group_by("row")
        .agg(pl.col("first").min(), pl.col("last").max())
    )
    first, last = np.full((2, len(start)), np.nan)
    first[windows["row"]], last[windows["row"]] = windows["first"], windows["last"]
    return first, last

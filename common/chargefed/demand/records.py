"""The record schema common to all exports, and the reasons for rejecting a row."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
HOUR, DAY, WEEK = 3600, 86400, 7 * 86400
NOISE_KW = 0.05  # a meter without load reads up to this, with either sign


class Reason(StrEnum):
    NO_START = "no readable start"
    BAD_DATE = "implausible date"
    SKIPPED_HOUR = "hour skipped by the clock change"
    NO_ENERGY = "no readable energy"
    NEGATIVE = "negative energy"
    TOO_LARGE = "implausibly large energy"
    PENDING = "pending: still charging"
    UNFINISHED = "never finished"
    DUPLICATE = "duplicate"
    CONFLICT = "conflict with another version"
    CREDIT = "credit record"
    CANCELLED = "cancelled or credited"
    OTHER_MEASURAND = "not an energy register"
    GLITCH = "meter glitch"
    UNTIMED = "metered across a gap"
    METERED = "also in a meter series"
    NOT_DEMAND = "not demand"
    OVERLAPPING_TOTAL = "a total and its parts"


REASON_DTYPE = pl.Enum([reason.value for reason in Reason])
KIND_DTYPE = pl.Enum(["intervals", "register", "sessions"])  # in order of precedence

# Stored in the station's history, as are the values of `Reason`.
SCHEMA: dict[str, Any] = {
    "kind": KIND_DTYPE,
    "site": pl.String,
    "charger": pl.String,
    "connector": pl.String,
    "id": pl.String,
    "credit_for": pl.String,
    "start": pl.Float64,  # seconds since 1970, UTC
    "end": pl.Float64,  # of the connection or the interval
    "delay_s": pl.Float64,  # from a session's start to the start of charging; null if not stated
    "charging_s": pl.Float64,
    "open": pl.Boolean,  # a session with no end yet
    "kwh": pl.Float64,  # for a register, the reading
    "line": pl.UInt32,
    "reason": REASON_DTYPE,  # null for an accepted row
}
IS_ACCEPTED = pl.col("reason").is_null()


@dataclass(frozen=True)
class Export:
    """The parsed content of one file. It contains no driver or card identifiers."""

    path: str
    records: pl.DataFrame  # in SCHEMA
    roles: dict[str, str]  # role -> header
    notes: tuple[str, ...] = ()
    row_label: str = "line"
    date_order: str | None = None
    unterminated: bool = False  # see `Table.unterminated`
    has_end_bounds: bool = False  # only the first and last timestamp show that they mark ends

    @property
    def kind(self) -> str:
        return self.records["kind"][0]


def build_record_frame(**columns: Any) -> pl.DataFrame:
    """Build a `SCHEMA` frame from arrays, series and scalars. NaN and omitted columns are null.

    A column without values becomes a scalar, which takes no memory per row.
    """
    given = {
        name: pl.Series(values, nan_to_null=True) if isinstance(values, np.ndarray) else values
        for name, values in columns.items()
    }
    frame = pl.DataFrame({name: v for name, v in given.items() if isinstance(v, pl.Series)})
    scalars = {name: value for name, value in given.items() if name not in frame}
    filled_names = {column.name for column in frame if column.count()}
    return frame.with_columns(
        (pl.col(name) if name in filled_names else pl.lit(scalars.get(name))).cast(kind).alias(name)
        for name, kind in SCHEMA.items()
    ).select(*SCHEMA)


def reject_rows(records: pl.DataFrame, rules: dict[Reason, Any]) -> pl.DataFrame:
    """Assign each accepted row the first reason in `rules` whose expression or mask is true."""
    reasons = [
        pl.when(pl.Series(rows) if isinstance(rows, np.ndarray) else rows).then(
            pl.lit(reason.value, REASON_DTYPE)
        )
        for reason, rows in rules.items()
    ]
    return records.with_columns(reason=pl.coalesce("reason", *reasons))

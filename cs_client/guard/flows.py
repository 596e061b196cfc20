"""The common representation of flows from every log format."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from chargefed.protocol.detection_rules import normalize_category

type Floats = NDArray[np.float32]
type Mask = NDArray[np.bool_]

LABEL = "label"
FIRST_SEEN, LAST_SEEN = "first_seen", "last_seen"


@dataclass(frozen=True)
class Flows:
    """One row per flow.

    `features` holds Float64 and String columns only. `context` holds what models never see and
    the provider never receives: `line`, `time` (Unix seconds), `charger`, addresses and ports.
    FIRST_SEEN and LAST_SEEN, where present, are the times of a flow's first and last message.
    `is_unparseable` means that most of the lines read could not be parsed.
    """

    schema: str
    features: pl.DataFrame
    context: pl.DataFrame = field(default_factory=pl.DataFrame)
    labels: pl.Series | None = None
    notes: tuple[str, ...] = ()
    is_unparseable: bool = False

    def __len__(self) -> int:
        return self.features.height

    @property
    def numeric_by_column(self) -> dict[str, bool]:
        """For each feature column, whether it is numeric."""
        return {name: dtype != pl.String for name, dtype in self.features.schema.items()}

    @property
    def end_times(self) -> pl.Series:
        """The valid times at which flows ended, which is when a log writes them."""
        names = [name for name in (LAST_SEEN, "time") if name in self.context]
        times = self.context.select(pl.coalesce(names)).to_series() if names else pl.Series([0.0])
        return times.filter(times.is_between(0, 1e11, closed="none"))

    def with_notes(self, *notes: str) -> Flows:
        return replace(self, notes=(*self.notes, *notes))


def normalize_categories(cells: pl.Series) -> pl.Series:
    cells = cells.fill_null("")
    changed = {cell: name for cell in cells.unique() if (name := normalize_category(cell)) != cell}
    return cells.replace(changed) if changed else cells


def apply_signed_log(values: NDArray) -> NDArray:
    """Return sign(x) * log1p(|x|). Counts, bytes and rates span many orders of magnitude."""
    return np.copysign(np.log1p(np.abs(values)), values)


def invert_signed_log(values: NDArray) -> NDArray:
    return np.copysign(np.expm1(np.abs(values)), values)


def sample_rows(rows: pl.DataFrame, max_rows: int, seed: int = 0) -> pl.DataFrame:
    """Return a random subset of at most `max_rows` rows, in their original order."""
    if rows.height <= max_rows:
        return rows
    return rows[np.sort(np.random.default_rng(seed).choice(rows.height, max_rows, replace=False))]

"""Day-ahead prices over time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import format_local_time


@dataclass(frozen=True)
class Prices:
    """Sorted, non-overlapping periods. A missing price is a gap between periods, never zero."""

    source: str
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    per_mwh: NDArray[np.float64]

    def resample(self, starts: NDArray[np.int64], step_s: int) -> NDArray[np.float64]:
        """Return each interval's time-weighted price, or NaN unless it is fully covered."""
        first, stop = (
            np.searchsorted(self.ends, starts[0]),
            np.searchsorted(self.starts, starts[-1] + step_s),
        )
        if first >= stop:
            return np.full(len(starts), np.nan)
        edges = np.column_stack([self.starts[first:stop], self.ends[first:stop]])
        seconds = edges[:, 1] - edges[:, 0]

        def integrate_amounts(amounts: NDArray[np.float64]) -> NDArray[np.float64]:
            cumulative = np.cumsum(amounts)
            running = np.column_stack([cumulative - amounts, cumulative]).ravel()
            return np.diff(np.interp([starts, starts + step_s], edges.ravel(), running), axis=0)[0]

        covered = integrate_amounts(seconds.astype(float)) > step_s - 0.5
        price = integrate_amounts(seconds * self.per_mwh[first:stop]) / step_s
        return np.where(covered, price.round(6), np.nan)

    def resample_complete(
        self, starts: NDArray[np.int64], step_s: int, zone: str
    ) -> NDArray[np.float64]:
        """Like `resample`, but raise InputError, naming the intervals, if a price is missing."""
        price = self.resample(starts, step_s)
        missing = starts[np.isnan(price)]
        if len(missing) == len(starts):
            raise self.build_range_error(int(starts[0]), int(starts[-1]) + step_s, zone)
        if len(missing):
            examples = ", ".join(format_local_time(start, zone) for start in missing[:3].tolist())
            raise InputError(
                f"{self.source}: the price is missing for {len(missing)} of {len(starts)} "
                f"intervals ({examples}{', ...' if len(missing) > 3 else ''}); "
                "a missing price is not treated as zero"
            )
        return price

    def build_range_error(self, start: int, end: int, zone: str) -> InputError:
        inside = self.starts[0] < start and end < self.ends[-1]
        return InputError(
            f"{self.source} has no prices for the day{'s' if end - start > 90_000 else ''} needed, "
            f"{format_local_time(start, zone)} to {format_local_time(end, zone)}; "
            f"its prices run from {format_local_time(self.starts[0], zone)} to "
            f"{format_local_time(self.ends[-1], zone)}"
            + (", but these are missing" if inside else "")
        )

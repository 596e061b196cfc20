"""Conversion of cumulative register readings into interval energy."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from chargefed.demand.records import HOUR, IS_ACCEPTED, Floats, Reason, reject_rows

MAX_READING_GAP_S = 2 * HOUR


def difference_registers(records: pl.DataFrame) -> pl.DataFrame:
    """Replace each register reading with the interval that ends at it.

    The first reading, and the first after a reset, give an interval of zero length and energy.
    """
    is_reading = pl.col("kind") == "register"
    if not records.select(is_reading.any()).item():
        return records
    meters = records.filter(is_reading & IS_ACCEPTED).sort("start")
    return pl.concat(
        [
            records.filter(~is_reading),
            records.filter(is_reading & ~IS_ACCEPTED).with_columns(kwh=None),
            *map(_difference_meter, meters.partition_by("site", "charger", "connector")),
        ],
        how="vertical_relaxed",
    )


def _difference_meter(meter: pl.DataFrame) -> pl.DataFrame:
    times, readings = meter["start"].to_numpy(), meter["kwh"].to_numpy()
    max_kw = _estimate_max_power(times, readings)
    glitch = _find_glitches(times, readings, max_kw)
    valid_rows = np.flatnonzero(~glitch)
    kwh, seconds = np.zeros(len(times)), np.zeros(len(times))
    kwh[valid_rows[1:]] = np.diff(readings[valid_rows]).round(9)
    seconds[valid_rows[1:]] = np.diff(times[valid_rows])
    typical_gap_s = np.median(seconds[seconds > 0]) if len(valid_rows) > 1 else 0
    # A reset, or a replacement meter with a different total.
    is_reset = (kwh < 0) | (kwh > 10 * max_kw * np.maximum(seconds, HOUR) / HOUR)
    kwh[is_reset], seconds[is_reset] = 0, 0
    # Accept long gaps with negligible energy: some loggers are idle between sessions.
    untimed = (seconds > MAX_READING_GAP_S) & (kwh > max_kw / 3 * min(typical_gap_s, HOUR) / HOUR)
    meter = meter.with_columns(end="start", start=pl.Series(times - seconds), kwh=pl.Series(kwh))
    return reject_rows(meter, {Reason.GLITCH: glitch, Reason.UNTIMED: untimed})


def _estimate_max_power(times: Floats, readings: Floats) -> float:
    """Return a plausible upper bound for the meter's power in kW."""
    rates = np.diff(readings) / np.diff(times) * HOUR
    after_drop = np.diff(readings, prepend=0)[:-1] < 0
    rates = rates[(rates > 0) & (readings[:-1] > 0) & ~after_drop]
    return max(50.0, 3 * np.quantile(rates, 0.9, method="lower")) if len(rates) else 350.0


def _find_glitches(times: Floats, readings: Floats, max_kw: float) -> NDArray[np.bool_]:
    """Return a mask of the dips and spikes after which the readings return to their trend."""

    def is_plausible_step(earlier: int, later: int | slice) -> NDArray[np.bool_]:
        rise = readings[later] - readings[earlier]
        return (rise >= 0) & (rise <= max_kw * (times[later] - times[earlier]) / HOUR)

    glitch = np.zeros(len(times), dtype=bool)
    for drop_index in (np.flatnonzero(np.diff(readings) < 0) + 1).tolist():
        before = drop_index - 1
        if glitch[before] or glitch[drop_index]:
            continue
        if (
            before
            and not is_plausible_step(before - 1, before)
            and is_plausible_step(before - 1, drop_index)
        ):
            glitch[before] = True
            continue
        resumed = is_plausible_step(before, slice(drop_index, drop_index + 3000))
        if resumed.any():
            recovery_index = drop_index + int(resumed.argmax())
            dip = readings[drop_index:recovery_index].min() > 0.99 * readings[before]
            # After a real reset, the readings reach the old level in plausible increments.
            glitch[drop_index:recovery_index] = dip or not is_plausible_step(
                recovery_index - 1, recovery_index
            )
    return glitch

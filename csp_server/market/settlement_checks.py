"""Detection of a wrong unit or time zone in a meter total or position, by comparison with bids."""

import numpy as np

from chargefed.planning.cost_share import Array

DAY_S, HOUR_S = 86_400, 3600
REFUSED_FACTOR = 100  # Wh and MWh differ from kWh by 1000.
MARKED_FACTOR = 1.8  # kW and kWh differ by 2 or 4.
MARKED_DAY_FACTOR = 3.5  # A single day of a small pool varies more.
MAX_SHIFT_HOURS = 12
# The squared error after the best shift, relative to that without one. Chance alone gives a
# reduction that falls with the number of days, so the limit is a base to the power of 1 / days.
REFUSED_SHIFT_BASE, MARKED_SHIFT_BASE = 0.01, 0.1
MAX_REFUSED_SHIFT_ERROR = 0.3


def compute_size_ratio(values: Array, expected: Array) -> float | None:
    """Return the ratio of the sums where both are known, or None if either sum is zero."""
    is_known = ~np.isnan(values + expected)
    total, expected_total = np.abs(values[is_known]).sum(), np.abs(expected[is_known]).sum()
    return float(total / expected_total) if total and expected_total else None


def describe_size_error(ratio: float | None, factor: float) -> str | None:
    """Return a phrase such as "4.1 times", if `ratio` or its inverse is at least `factor`."""
    if ratio is None or 1 / factor < ratio < factor:
        return None
    multiple = max(ratio, 1 / ratio)
    number = f"{multiple:,.{0 if multiple >= 10 else 1}f}"
    return f"{number} times" if ratio > 1 else f"1/{number} of"


def find_time_shift(values: Array, expected: Array, step_s: int) -> tuple[int, bool] | None:
    """Return the hours by which `values` lag `expected`, and whether that is beyond doubt.

    None means that no shift fits better than chance explains.
    """
    ratio = compute_size_ratio(values, expected)
    day_count = np.count_nonzero(~np.isnan(values + expected)) * step_s / DAY_S
    if ratio is None or day_count < 0.5:
        return None
    margin = MAX_SHIFT_HOURS * HOUR_S // step_s
    # `expected` is shifted, so that both errors cover the same values, including any outlier.
    padded = np.pad(expected, margin, constant_values=np.nan)
    relative_errors = {}
    unshifted = (values / ratio - expected) ** 2
    for hours in range(-MAX_SHIFT_HOURS, MAX_SHIFT_HOURS + 1):
        first = margin - hours * HOUR_S // step_s
        shifted = (values / ratio - padded[first : first + len(values)]) ** 2
        is_known = ~np.isnan(shifted + unshifted)
        if is_known.sum() * step_s >= 0.7 * day_count * DAY_S and unshifted[is_known].sum() > 1e-9:
            relative_errors[hours] = shifted[is_known].sum() / unshifted[is_known].sum()
    if not relative_errors:
        return None
    hours = min(relative_errors, key=lambda shift: (relative_errors[shift], abs(shift)))
    error = relative_errors[hours]
    if hours == 0 or error > MARKED_SHIFT_BASE ** (1 / day_count):
        return None
    return hours, bool(error < min(MAX_REFUSED_SHIFT_ERROR, REFUSED_SHIFT_BASE ** (1 / day_count)))


def describe_time_shift(hours: int) -> str:
    direction = "later" if hours > 0 else "earlier"
    return f"its profile is {abs(hours)} h {direction} than that of the bids"

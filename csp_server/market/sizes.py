"""How much of a station's declared weekly energy the provider buys for."""

from dataclasses import dataclass

from chargefed.protocol.market_messages import Declaration

MAX_GROWTH_RATIO = 3
MIN_BASELINE_KWH = 100  # A week's energy below this is too small for its growth to matter.
MAX_FIRST_SIZE_RATIO, FIRST_SIZE_SLACK_KWH = 10, 168_000  # The slack is a mean of 1 MW.


@dataclass(frozen=True)
class AcceptedSize:
    """Weekly kWh. `baseline_kwh` changes only when the operator accepts a size.

    A baseline that followed the declarations would let a station almost triple every day.
    """

    accepted_kwh: float = 0
    baseline_kwh: float = 0  # 0 until the station has declared a size


def update_size(
    previous: AcceptedSize, declaration: Declaration, largest_other_kwh: float
) -> AcceptedSize:
    """`largest_other_kwh` is the largest accepted size of the other stations, or 0."""
    declared_kwh = declaration.weekly_kwh
    if not declared_kwh and declaration.mode != "none" and declaration.status == "no-forecast":
        return previous  # The station is still reading its data.
    if not previous.baseline_kwh:
        if largest_other_kwh:
            limit_kwh = max(MAX_FIRST_SIZE_RATIO * largest_other_kwh, FIRST_SIZE_SLACK_KWH)
            if declared_kwh > limit_kwh:
                return AcceptedSize(largest_other_kwh, largest_other_kwh)
        # Without history the size is a guess, which the first real week may well triple.
        return AcceptedSize(declared_kwh, 0 if declaration.status == "no-history" else declared_kwh)
    if declared_kwh >= MAX_GROWTH_RATIO * max(previous.baseline_kwh, MIN_BASELINE_KWH):
        return previous
    return AcceptedSize(declared_kwh, previous.baseline_kwh)

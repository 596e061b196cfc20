"""A bid in the form that an exchange accepts: energy or average power, in whole lots."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from chargefed.planning.cost_share import KWH_PER_MWH, Array
from chargefed.runtime.errors import InputError

type TradeUnit = Literal["kWh", "MW"]

MIN_LOT, MAX_LOT = 1e-6, 1e6
DECIMALS = 9  # removes binary noise, as in 3 x 0.1 = 0.30000000000000004

_UNITS: dict[str, TradeUnit] = {"kwh": "kWh", "mw": "MW"}


@dataclass(frozen=True)
class TradableBid:
    """`quantity` and `remainder` are in `unit`, and their sum is the bid."""

    unit: TradeUnit
    lot: float | None
    quantity: Array
    remainder: Array  # positive where the lots buy less than the bid
    kwh_per_unit: float

    @property
    def quantity_kwh(self) -> Array:
        return self.quantity * self.kwh_per_unit

    @property
    def remainder_kwh(self) -> Array:
        return self.remainder * self.kwh_per_unit


def parse_trade_unit(text: str) -> TradeUnit:
    if (unit := _UNITS.get(text.strip().lower())) is None:
        raise InputError(f"the unit must be kWh or MW, got {text!r}")
    return unit


def to_tradable(
    bid_kwh: Array, step_s: int, unit: TradeUnit = "kWh", lot: float | None = None
) -> TradableBid:
    """Convert `bid_kwh` to `unit`, and round each interval to the nearest multiple of `lot`.

    A remainder is not carried to the next interval, because each interval is settled separately.
    """
    if lot is not None and not (math.isfinite(lot) and MIN_LOT <= lot <= MAX_LOT):
        raise InputError(
            f"the lot must be between {MIN_LOT:f} and {MAX_LOT:,.0f} {unit}, got {lot:g}"
        )
    kwh_per_unit = KWH_PER_MWH * step_s / 3600 if unit == "MW" else 1.0
    exact = bid_kwh / kwh_per_unit
    quantity = exact if lot is None else np.floor((exact / lot).round(DECIMALS) + 0.5) * lot
    # Adding 0.0 turns a negative zero into zero.
    return TradableBid(
        unit,
        lot,
        quantity.round(DECIMALS) + 0.0,
        (exact - quantity).round(DECIMALS) + 0.0,
        kwh_per_unit,
    )

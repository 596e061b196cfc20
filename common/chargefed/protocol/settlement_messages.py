"""The JSON messages with which a station fetches each settled day's spreads.

The provider sends an index of digests, the station requests the days that it lacks, and the
provider answers with those. A station on a slow link thereby gets each revision once.
"""

import hashlib
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from chargefed.planning.cost_share import Array, ImbalancePricing, Spreads
from chargefed.protocol.market_messages import MAX_DAY_INTERVALS, DeliveryDay, JsonMessage
from chargefed.protocol.service_pb2 import SPREADS
from chargefed.runtime.documents import StrictModel

MAX_INDEX_DAYS = 92
MAX_REQUESTED_DAYS = 8
SIDE_SYMBOLS = "-0+"  # surplus, balance, shortage

Digest = Annotated[str, Field(pattern="^[0-9a-f]{8}$")]
SpreadValues = Annotated[
    tuple[Annotated[float, Field(ge=-1e8, le=1e8)], ...], Field(max_length=MAX_DAY_INTERVALS)
]


class DaySpreads(StrictModel):
    """A spread has one value per interval, one value for the whole day, or none if unknown."""

    day: DeliveryDay
    sides: str = Field(pattern=r"^[-0+]+$", max_length=MAX_DAY_INTERVALS)  # of the pool's imbalance
    shortage_per_mwh: SpreadValues
    surplus_per_mwh: SpreadValues
    pricing: ImbalancePricing
    prices: Literal["published", "assumed"] | None = None
    currency: str = Field(pattern="^[A-Z]{3}$")
    bid_level: float | None = Field(default=None, gt=0, lt=1)  # None for the mean

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        expected = {1, len(self.sides)} if self.prices else {0}
        if not {len(self.shortage_per_mwh), len(self.surplus_per_mwh)} <= expected:
            raise ValueError(f"the length of each spread must be one of {sorted(expected)}")
        return self

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:8]

    @property
    def pool_side(self) -> Array:
        return np.array([SIDE_SYMBOLS.index(symbol) - 1.0 for symbol in self.sides])

    @property
    def spreads(self) -> Spreads | None:
        if self.prices is None:
            return None
        return Spreads(np.array(self.shortage_per_mwh), np.array(self.surplus_per_mwh))


class SpreadsIndex(StrictModel):
    """Every settled day from `first_day` on. A day that is absent is no longer settled."""

    first_day: DeliveryDay
    digests: dict[DeliveryDay, Digest] = Field(max_length=MAX_INDEX_DAYS)


class SpreadsUpdate(JsonMessage):
    """From the provider."""

    kind = SPREADS

    index: SpreadsIndex | None = None
    days: tuple[DaySpreads, ...] = Field(default=(), max_length=MAX_REQUESTED_DAYS)


class SpreadsRequest(JsonMessage):
    """From a station."""

    kind = SPREADS

    days: tuple[DeliveryDay, ...] = Field(max_length=MAX_REQUESTED_DAYS)

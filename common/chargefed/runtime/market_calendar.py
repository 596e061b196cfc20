"""Delivery days and gate closure in a market's time zone."""

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta

import numpy as np
from numpy.typing import NDArray

from chargefed.runtime.local_time import (
    find_zone,
    get_local_day,
    get_local_timestamp,
    list_interval_starts,
)

DEFAULT_GATE = time(12)
DEFAULT_COLLECT_LEAD_MINUTES = 60
DEFAULT_FREEZE_LEAD_MINUTES = 30


@dataclass(frozen=True)
class MarketCalendar:
    timezone: str
    resolution_minutes: int
    gate: time = DEFAULT_GATE  # local time, on the day before delivery
    collect_lead_minutes: int = DEFAULT_COLLECT_LEAD_MINUTES  # before the gate
    freeze_lead_minutes: int = DEFAULT_FREEZE_LEAD_MINUTES  # before the gate

    def get_day(self, timestamp: float) -> date:
        return get_local_day(timestamp, self.timezone)

    def get_delivery_day(self, timestamp: float) -> date:
        """The day that a forecast issued at `timestamp` is for."""
        return self.get_day(timestamp) + timedelta(days=1)

    def get_gate_timestamp(self, delivery_day: date) -> int:
        trading_day = delivery_day - timedelta(days=1)
        return int(datetime.combine(trading_day, self.gate, find_zone(self.timezone)).timestamp())

    def get_collect_timestamp(self, delivery_day: date) -> int:
        return self._subtract_from_gate(delivery_day, self.collect_lead_minutes)

    def get_freeze_timestamp(self, delivery_day: date) -> int:
        return self._subtract_from_gate(delivery_day, self.freeze_lead_minutes)

    def get_day_bounds(self, day: date) -> tuple[int, int]:
        """The timestamps of the start of `day` and of the start of the next day."""
        next_day = day + timedelta(days=1)
        return get_local_timestamp(day, self.timezone), get_local_timestamp(next_day, self.timezone)

    def list_interval_starts(self, delivery_day: date) -> NDArray[np.int64]:
        return list_interval_starts(delivery_day, self.timezone, self.resolution_minutes)

    def _subtract_from_gate(self, delivery_day: date, lead_minutes: int) -> int:
        """The result is never before the trading day, when stations start to forecast the day."""
        trading_day_start = get_local_timestamp(delivery_day - timedelta(days=1), self.timezone)
        return max(trading_day_start, self.get_gate_timestamp(delivery_day) - 60 * lead_minutes)

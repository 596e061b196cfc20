"""Settlement of a position against the meter total. NaN is unknown, and is never taken as zero."""

from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np

from chargefed.demand.day_grid import DAY_S, to_wall_clock
from chargefed.demand.series import DemandSeries
from chargefed.planning.cost_share import KWH_PER_MWH, Array, Spreads
from chargefed.runtime.market_calendar import MarketCalendar

BASELINE_DAY_COUNT = 28
MIN_BASELINE_DAY_COUNT = 2


@dataclass(frozen=True)
class ImbalancePrices:
    """Per MWh and interval. Under a single price, the two arrays are equal."""

    shortage: Array  # paid for energy that was not bought
    surplus: Array  # received for energy that was not used

    def to_spreads(self, day_ahead: Array, fee_per_mwh: float = 0.0) -> Spreads:
        """`fee_per_mwh` is charged on the volume of imbalance, on either side."""
        return Spreads(
            self.shortage - day_ahead + fee_per_mwh, day_ahead - self.surplus + fee_per_mwh
        )

    def compute_charges(self, imbalance_kwh: Array, fee_per_mwh: float = 0.0) -> Array:
        """Return what the grid operator bills per interval. A negative charge is a credit."""
        return self.to_spreads(np.zeros(1), fee_per_mwh).compute_costs(imbalance_kwh)


@dataclass(frozen=True)
class DaySettlement:
    """Arrays are per interval. A total is None unless every interval is known."""

    position_kwh: Array
    meter_kwh: Array
    spreads: Spreads

    @property
    def imbalance_kwh(self) -> Array:
        """Positive for a shortage, negative for a surplus."""
        return self.meter_kwh - self.position_kwh

    @property
    def costs(self) -> Array:
        """The cost over that of buying exactly `meter_kwh` at the day-ahead price."""
        return self.spreads.compute_costs(self.imbalance_kwh)

    @property
    def shortage_kwh(self) -> float | None:
        return sum_if_complete(np.maximum(self.imbalance_kwh, 0))

    @property
    def surplus_kwh(self) -> float | None:
        return sum_if_complete(np.maximum(-self.imbalance_kwh, 0))

    @property
    def absolute_imbalance_kwh(self) -> float | None:
        return sum_if_complete(np.abs(self.imbalance_kwh))

    @property
    def cost(self) -> float | None:
        return sum_if_complete(self.costs)


def settle_day(position_kwh: Array, meter_kwh: Array, spreads: Spreads) -> DaySettlement:
    if position_kwh.shape != meter_kwh.shape:
        raise ValueError(
            f"position_kwh has shape {position_kwh.shape}, but meter_kwh has {meter_kwh.shape}"
        )
    return DaySettlement(position_kwh, meter_kwh, spreads)


def compute_energy_costs(position_kwh: Array, day_ahead_per_mwh: Array) -> Array:
    return position_kwh * day_ahead_per_mwh / KWH_PER_MWH


def sum_if_complete(values: Array) -> float | None:
    total = float(values.sum())
    return None if np.isnan(total) else total


def build_baseline_bid(
    meter: DemandSeries, calendar: MarketCalendar, day: date, level: float | None, lag_days: int = 1
) -> Array:
    """Return the bid of a provider that has only its meter's recent days.

    Each interval is the quantile `level`, or with None the mean, of that local time on the days of
    the same type (weekday or weekend) among the last `BASELINE_DAY_COUNT` known at the gate. With
    a `lag_days` of 1, they end on the second day before `day`. Too few such days give NaN.
    """
    step_s = calendar.resolution_minutes * 60
    last_day = day - timedelta(days=1 + lag_days)
    first_day = last_day - timedelta(days=BASELINE_DAY_COUNT - 1)
    past_starts = np.arange(
        calendar.list_interval_starts(first_day)[0],
        calendar.list_interval_starts(last_day)[-1] + 1,
        step_s,
    )
    day_numbers, seconds = np.divmod(to_wall_clock(past_starts, calendar.timezone), DAY_S)
    history = np.full((BASELINE_DAY_COUNT, DAY_S // step_s), np.nan)
    history[day_numbers - day_numbers[0], seconds // step_s] = meter.get_kwh_at(past_starts)

    is_weekend = (first_day.weekday() + np.arange(BASELINE_DAY_COUNT)) % 7 >= 5
    similar = history[is_weekend == (day.weekday() >= 5)]
    if _count_known(similar).min() < MIN_BASELINE_DAY_COUNT:
        similar = history
    counts = _count_known(similar)
    if level is None:
        profile = np.nansum(similar, axis=0) / counts.clip(min=1)
    else:
        profile = _compute_column_quantiles(similar, counts, level)
    profile[counts < MIN_BASELINE_DAY_COUNT] = np.nan
    slots = to_wall_clock(calendar.list_interval_starts(day), calendar.timezone) % DAY_S // step_s
    return profile[slots]


def _count_known(history: Array) -> np.ndarray:
    return (~np.isnan(history)).sum(axis=0)


def _compute_column_quantiles(history: Array, counts: np.ndarray, level: float) -> Array:
    """Equal to `np.nanquantile(history, level, axis=0)`, which loops over columns in Python."""
    ordered, columns = np.sort(history, axis=0), np.arange(history.shape[1])  # NaN sorts last.
    rank = level * (counts - 1).clip(min=0)
    lower, upper = (
        ordered[index.astype(int), columns] for index in (np.floor(rank), np.ceil(rank))
    )
    return lower + (rank % 1) * (upper - lower)

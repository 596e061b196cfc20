"""Joining price series, and selecting or estimating the prices of a plan."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chargefed.planning.prices import Prices
from chargefed.runtime.local_time import get_local_day, get_local_timestamp

AUCTION_TIMEZONE = "Europe/Brussels"  # European auction days end at midnight in this zone.
DAY_S, HOUR_S = 86400, 3600
MAX_PRICE_AGE_DAYS = 7
FLAT_PRICE_PER_MWH = 100.0
MAX_NAMED_SOURCES = 3


@dataclass(frozen=True)
class PlanPrices:
    per_mwh: NDArray[np.float64]
    estimated_from: int | None = None  # prices from this timestamp on are not published yet


def join_prices(series: Sequence[Prices]) -> Prices:
    """Join `series`, which is not empty. Where periods overlap, the earliest in `series` wins."""
    if len(series) == 1:
        return series[0]
    edges = np.unique(np.concatenate([np.r_[prices.starts, prices.ends] for prices in series]))
    values = np.full(len(edges) - 1, np.nan)
    for prices in reversed(series):
        rows = np.arange(*np.searchsorted(edges, [prices.starts[0], prices.ends[-1]]))
        period = np.searchsorted(prices.starts, edges[rows], side="right") - 1
        covered = edges[rows] < prices.ends[period]
        values[rows[covered]] = prices.per_mwh[period[covered]]
    source = " + ".join(prices.source for prices in series[:MAX_NAMED_SOURCES])
    if len(series) > MAX_NAMED_SOURCES:
        source += f" + {len(series) - MAX_NAMED_SOURCES} more"
    priced = ~np.isnan(values)
    return Prices(source, edges[:-1][priced], edges[1:][priced], values[priced])


def slice_prices(prices: Prices, start: float, end: float) -> Prices | None:
    """Return the periods that overlap `start` to `end`, or None if there are none."""
    rows = (prices.ends > start) & (prices.starts < end)
    if not rows.any():
        return None
    return Prices(prices.source, prices.starts[rows], prices.ends[rows], prices.per_mwh[rows])


def select_plan_prices(
    prices: Prices, starts: NDArray[np.int64], step_s: int, zone: str
) -> PlanPrices:
    """Raise InputError if a price is missing, except in a last hour of the next auction day.

    That hour exists in zones one hour behind `AUCTION_TIMEZONE`. It takes the prices of 24 hours
    earlier, which the same auction published, or else the last known price.
    """
    per_mwh, end = prices.resample(starts, step_s), int(starts[-1]) + step_s
    is_missing, boundary = np.isnan(per_mwh), end - HOUR_S
    if (
        is_missing.any()
        and starts[0] < boundary
        and np.array_equal(is_missing, starts >= boundary)
        and _is_midnight(end, zone)
        and _is_midnight(boundary, AUCTION_TIMEZONE)
        and slice_prices(prices, boundary, boundary + DAY_S) is None
    ):
        earlier = prices.resample(starts[is_missing] - DAY_S, step_s)
        per_mwh[is_missing] = np.where(np.isnan(earlier), per_mwh[~is_missing][-1], earlier)
        return PlanPrices(per_mwh, boundary)
    return PlanPrices(
        prices.resample_complete(starts, step_s, zone) if is_missing.any() else per_mwh
    )


def is_unpublished(prices: Prices | None, start: int, end: int) -> bool:
    """Whether `start` to `end` lacks a whole auction day, as opposed to having a gap."""
    if prices is None or (known := slice_prices(prices, start, end)) is None:
        return True
    known_until = int(known.ends[-1])
    return known_until < (start + end) / 2 and _is_midnight(known_until, AUCTION_TIMEZONE)


def estimate_prices(
    prices: Prices | None, starts: NDArray[np.int64], step_s: int
) -> NDArray[np.float64]:
    """Return each interval's latest known price at that time of day, for planning before the bid.

    Intervals without one take the mean of the others, so that no plan shifts energy into them.
    """
    per_mwh = np.full(len(starts), np.nan)
    if prices is not None:
        for age_days in range(MAX_PRICE_AGE_DAYS + 1):
            earlier = prices.resample(starts - age_days * DAY_S, step_s)
            per_mwh = np.where(np.isnan(per_mwh), earlier, per_mwh)
    known = per_mwh[~np.isnan(per_mwh)]
    return np.nan_to_num(per_mwh, nan=known.mean() if len(known) else FLAT_PRICE_PER_MWH)


def _is_midnight(timestamp: int, zone: str) -> bool:
    return timestamp == get_local_timestamp(get_local_day(timestamp, zone), zone)

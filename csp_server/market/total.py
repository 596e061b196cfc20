"""The distribution of a pool's total for one delivery day.

1. The summed cumulants define a shifted gamma distribution, widened by `market.correlation`.
   `correction_denoising` first averages out some of their noise with earlier days' sums.
2. `correction` adjusts it from the meter, the calendar and the weather.
3. `calibration` limits that correction and sets the width, both by their past results.

Steps 2 and 3 need past days with both a frozen bid and a meter total. They keep no state: each
call fits again, so a revised meter total takes effect at the next bid.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.day_grid import DAY_S, DayGrid, get_weekdays, to_day_number, to_wall_clock
from chargefed.demand.holidays import is_holiday
from chargefed.demand.series import DemandSeries
from chargefed.demand.weather import HOUR_S, VARIABLES, Weather
from chargefed.planning.demand_distribution import compute_knot_weights, compute_knots
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation.cumulants import (
    CUMULANT_COUNT,
    MEAN,
    Cumulants,
    compute_quantiles,
    scale_cumulants,
)
from csp_server.market.calibration import calibrate_band, calibrate_width, limit_correction
from csp_server.market.correction import (
    SATURDAY,
    SUNDAY,
    CorrectionInput,
    Forecasts,
    correct_forecasts,
)
from csp_server.market.correction_denoising import denoise_cumulants
from csp_server.market.distribution import LEVELS, Array, TotalDistribution
from csp_server.market.meter_forecast import forecast_from_meter
from csp_server.market.meter_weather import estimate_weather_effect
from csp_server.market.settings import MarketSettings

HISTORY_DAYS = 112  # of past bids
METER_HISTORY_DAYS = 400  # of meter totals and weather
MAX_METER_LAG_DAYS = 14
MAX_METER_RATIO = 2  # beyond it, the meter measures something other than the pool

_MIN_METER_DAYS = 7  # for a forecast from the meter alone
_RATIO_DAYS = 14
_WINDOW = slice(-HISTORY_DAYS - 1, None)  # the days with bids, among those of the meter
_KNOT_WEIGHTS = compute_knot_weights(LEVELS)


@dataclass(frozen=True)
class PastDay:
    """An earlier delivery day's summed cumulants as they were frozen, before any correction."""

    day: date
    cumulants: Cumulants
    site_count: int
    weekly_kwh: float  # the sum of the accepted sizes of the stations in the bid


def build_total(
    cumulants: Cumulants,
    *,
    day: date,
    site_count: int,
    weekly_kwh: float,
    calendar: MarketCalendar,
    history: Sequence[PastDay],
    meter: DemandSeries | None,
    weather: Weather | None,
    settings: MarketSettings,
    is_aggregated: Sequence[bool] = (),
) -> TotalDistribution:
    """Return the distribution of the total on `day`. `meter` is the meter total as known now.

    `is_aggregated` says of each station whether it is in one of the day's noisy sums.
    """
    variance_factor = 1 + settings.correlation * max(0, site_count - 1)
    uncorrected = TotalDistribution(
        cumulants[MEAN].clip(min=0), compute_quantiles(cumulants, LEVELS, variance_factor)
    )
    bids = sorted(
        (past for past in history if 0 < (day - past.day).days <= HISTORY_DAYS),
        key=lambda past: past.day,
    )
    if not bids:
        return uncorrected
    bids.append(PastDay(day, cumulants, site_count, weekly_kwh))
    noisy = _arrange_cumulants(bids, calendar)
    denoised = denoise_cumulants(noisy, _list_weekdays(calendar, day)[_WINDOW], is_aggregated)
    pool = Forecasts(
        denoised[MEAN].clip(min=0), compute_quantiles(denoised, LEVELS, variance_factor)
    )
    (mean, quantiles), calibration_days = pool, 0
    if meter and (inputs := _build_correction_input(pool, bids, calendar, meter, weather)):
        mean, quantiles = limit_correction(inputs, correct_forecasts(inputs))
        quantiles = calibrate_band(inputs, calibrate_width(inputs, quantiles))
        calibration_days = int((~np.isnan(inputs.meter_kwh - pool.mean)).any(axis=1).sum())

    # The two passes of a repeated DST hour share their slots, but not their planned import.
    slots = _list_slots(calendar, day)
    offset = cumulants[MEAN] - noisy[MEAN, -1, slots]
    return TotalDistribution(
        (mean[-1, slots] + offset).clip(min=0),
        (quantiles[-1, slots] + offset[:, None]).clip(min=0),
        calibration_days,
    )


def _arrange_cumulants(bids: Sequence[PastDay], calendar: MarketCalendar) -> Cumulants:
    """Return `bids` by day and slot, at the last one's membership; NaN on days without a bid."""
    slot_count = DAY_S // (60 * calendar.resolution_minutes)
    cumulants = np.full((CUMULANT_COUNT, HISTORY_DAYS + 1, slot_count), np.nan)
    for bid, factor in zip(bids, _compute_size_factors(bids).tolist(), strict=True):
        slots = np.maximum.accumulate(_list_slots(calendar, bid.day))
        intervals = np.searchsorted(slots, np.arange(slot_count))
        cumulants[:, (bid.day - bids[-1].day).days - 1] = scale_cumulants(
            bid.cumulants.take(intervals, axis=1, mode="clip"), factor
        )
    return cumulants


def _build_correction_input(
    pool: Forecasts,
    bids: Sequence[PastDay],
    calendar: MarketCalendar,
    meter: DemandSeries,
    weather: Weather | None,
) -> CorrectionInput | None:
    """Return None if `meter` is too late or does not match `pool`. The last bid is the new one."""
    day = bids[-1].day
    meter = _rescale_meter(meter, calendar, bids)
    days = _list_day_numbers(day)
    meter_kwh = DayGrid.from_series(meter).get_rows(days).astype(np.float64)
    is_metered = ~np.isnan(meter_kwh).all(axis=1)
    lag_days = int(is_metered[-2::-1].argmax())
    if lag_days > MAX_METER_LAG_DAYS or not _is_meter_plausible(meter_kwh[_WINDOW], pool.mean):
        return None

    # Each past day is forecast at today's lag, so that its error is comparable.
    meter_alone = Forecasts(pool.mean.copy(), pool.quantiles.copy())
    for bid in bids:
        row = (bid.day - day).days - 1
        if is_metered[: row - lag_days].sum() >= _MIN_METER_DAYS:
            until = calendar.list_interval_starts(bid.day - timedelta(days=lag_days))[0]
            forecast = forecast_from_meter(meter, bid.day, int(until))
            slots = _list_slots(calendar, bid.day)
            meter_alone.mean[row, slots] = forecast.mean
            knots = compute_knots(forecast.mean, forecast.quantiles)
            meter_alone.quantiles[row, slots] = knots @ _KNOT_WEIGHTS

    weekdays = _list_weekdays(calendar, day)
    effect = np.zeros((len(days), 24))
    if weather is not None:
        effect = estimate_weather_effect(
            meter_kwh.reshape(len(days), 24, -1).sum(axis=2),
            _arrange_weather(weather, days, calendar.timezone),
            weekdays >= SATURDAY,
            lag_days,
        )
    effect = effect[_WINDOW].repeat(meter_kwh.shape[1] // 24, axis=1)
    return CorrectionInput(
        pool, meter_alone, meter_kwh[_WINDOW], effect, weekdays[_WINDOW], lag_days
    )


def _compute_size_factors(bids: Sequence[PastDay]) -> Array:
    """Return the factors that scale each day to the last day's membership.

    A change of size counts only on a day on which sites joined or left. On other days it is a
    trend, which the forecasts already follow.
    """
    sizes = np.array([bid.weekly_kwh for bid in bids], np.float64)
    is_step = (np.diff([bid.site_count for bid in bids]) != 0) & (sizes[1:] * sizes[:-1] > 0)
    steps = np.divide(sizes[1:], sizes[:-1], out=np.ones(len(bids) - 1), where=is_step)
    return np.append(np.cumprod(steps[::-1])[::-1], 1)


def _rescale_meter(
    meter: DemandSeries, calendar: MarketCalendar, bids: Sequence[PastDay]
) -> DemandSeries:
    """Return the readings before the delivery day, each scaled by the latest bid's factor."""
    day_starts = [calendar.list_interval_starts(bid.day)[0] for bid in bids]
    meter = meter.until(day_starts[-1])
    bid_indices = np.searchsorted(day_starts[1:], meter.starts, side="right")
    kwh = meter.kwh * _compute_size_factors(bids)[bid_indices]
    return replace(meter, timezone=calendar.timezone, kwh=kwh)


def _is_meter_plausible(meter_kwh: Array, pool_kwh: Array) -> bool:
    is_paired = ~np.isnan(meter_kwh - pool_kwh)
    rows = np.flatnonzero(is_paired.any(axis=1))[-_RATIO_DAYS:]
    metered, forecast = (kwh[rows].sum(where=is_paired[rows]) for kwh in (meter_kwh, pool_kwh))
    return bool(forecast / MAX_METER_RATIO < metered < forecast * MAX_METER_RATIO)


def _list_day_numbers(delivery_day: date) -> NDArray[np.int64]:
    return to_day_number(delivery_day) + np.arange(-METER_HISTORY_DAYS, 1)


def _list_weekdays(calendar: MarketCalendar, delivery_day: date) -> NDArray[np.int64]:
    days = _list_day_numbers(delivery_day)
    weekdays = get_weekdays(days)
    return np.where(is_holiday(days, calendar.timezone) & (weekdays < SATURDAY), SUNDAY, weekdays)


@lru_cache(maxsize=2 * HISTORY_DAYS)
def _list_slots(calendar: MarketCalendar, day: date) -> NDArray[np.int64]:
    wall_clock = to_wall_clock(calendar.list_interval_starts(day), calendar.timezone)
    return wall_clock % DAY_S // (60 * calendar.resolution_minutes)


def _arrange_weather(weather: Weather, days: NDArray[np.int64], timezone: str) -> Array:
    """Return `weather` by day number in `days`, wall-clock hour and variable; NaN if unknown."""
    timestamps = np.arange((days[0] - 1) * DAY_S, (days[-1] + 2) * DAY_S, HOUR_S)
    hours = to_wall_clock(timestamps, timezone) // HOUR_S - 24 * days[0]
    is_inside = (hours >= 0) & (hours < 24 * len(days))
    values = np.full((24 * len(days), len(VARIABLES)), np.nan)
    values[hours[is_inside]] = weather.get_values_at(timestamps[is_inside])
    return values.reshape(len(days), 24, -1)

"""Detecting implausible forecasts and group sums from limits, sizes, peers and history."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import date

import numpy as np

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.runtime.identifiers import StationId
from chargefed.secure_aggregation.cumulants import MEAN, THIRD_CUMULANT, VARIANCE, Cumulants
from csp_server.market.similar_days import list_history_days

# Returns the stored forecasts for the given stations and days, omitting those that do not exist.
type ForecastLoader = Callable[[Collection[StationId], Sequence[date]], Iterable[DayForecast]]

MIN_HISTORY_DAYS = 5
MAX_SITE_KW = 100_000
MAX_LIMIT_RATIO = 3  # Demand can exceed the grid limit, since a battery can supply it.
MAX_HISTORY_RATIO, SITE_SLACK_KW = 5, 50
MAX_FLEET_RATIO, FLEET_SLACK_KW = 10, 1000
MIN_CHECKED_SHARE = 0.02  # History is loaded only above this share, so for at most 50 sites.

# Multiples of a group's mean daily energy. A site that is used only on weekends reaches 3.5.
MAX_SUM_RATIO, MEMBER_SLACK_KWH = 5, 50
MAX_THROUGHPUT_RATIO = 2  # Batteries import and export more than the day's net energy.
MAX_DEVIATION_RATIO, MAX_SKEWNESS = 0.2, 20  # The ratio is to the bound on the day's energy.
MIN_SUM_RATIO = 0.02


def compute_peak_kw(forecast: DayForecast) -> float:
    """Return the maximum of the mean and q90 in kW, or NaN if either contains NaN."""
    return float(np.maximum(forecast.mean, forecast.quantiles[:, -1]).max()) * (
        60 / forecast.resolution_minutes
    )


def find_implausible_peaks(
    peaks_kw: Mapping[StationId, float],
    limits_kw: Mapping[StationId, float],
    day: date,
    load_forecasts: ForecastLoader,
) -> dict[StationId, str]:
    """Map each site whose value in `peaks_kw` is implausible to the reason.

    An entry in `limits_kw` comes from the operator's site file, so it replaces the comparison with
    other sites.
    """
    reasons = {}
    for station_id, peak in peaks_kw.items():
        if not peak <= MAX_SITE_KW:
            reasons[station_id] = "its forecast is not a possible amount of energy"
        elif peak > MAX_LIMIT_RATIO * limits_kw.get(station_id, np.inf) + SITE_SLACK_KW:
            reasons[station_id] = f"it forecasts {peak:,.0f} kW, far above its site file's limit"
    plausible = {
        station_id: peak for station_id, peak in peaks_kw.items() if station_id not in reasons
    }

    ordered = np.sort(list(plausible.values()))
    upper = ordered[max(0, (len(ordered) - 1) // 2) :]
    for gap in np.flatnonzero(upper[1:] > np.maximum(MAX_FLEET_RATIO * upper[:-1], FLEET_SLACK_KW))[
        :1
    ]:
        for station_id in [
            n for n, peak in plausible.items() if peak > upper[gap] and n not in limits_kw
        ]:
            reasons[station_id] = (
                f"it forecasts {plausible.pop(station_id):,.0f} kW, over {MAX_FLEET_RATIO} "
                "times the other stations; if that is right, give it a site file"
            )

    min_checked_kw = max(SITE_SLACK_KW, MIN_CHECKED_SHARE * sum(plausible.values()))
    history = defaultdict(list)
    if large_stations := [
        station_id for station_id, peak in plausible.items() if peak > min_checked_kw
    ]:
        for forecast in load_forecasts(large_stations, list_history_days(day)):
            if forecast.status != "no-history":
                history[StationId(forecast.site_id)].append(compute_peak_kw(forecast))
    for station_id, peaks in history.items():
        # The third highest is robust to a holiday week and to two outliers.
        typical_peak_kw = (
            np.sort(np.nan_to_num(peaks))[-3] if len(peaks) >= MIN_HISTORY_DAYS else np.inf
        )
        if plausible[station_id] > MAX_HISTORY_RATIO * typical_peak_kw + SITE_SLACK_KW:
            reasons[station_id] = (
                f"it forecasts {plausible[station_id]:,.0f} kW, "
                f"against {typical_peak_kw:,.0f} kW lately"
            )
    return reasons


def is_sum_plausible(
    cumulants: Cumulants, weekly_kwh: float, member_count: int, reference_kwh: float = 0
) -> bool:
    """Whether a day's `cumulants` fit members whose sizes add up to `weekly_kwh`.

    `reference_kwh` is their energy on the last same weekday. Noise can make any value negative.
    """
    daily_kwh, slack_kwh = weekly_kwh / 7, MEMBER_SLACK_KWH * member_count
    max_kwh = MAX_SUM_RATIO * daily_kwh + slack_kwh
    min_kwh = MIN_SUM_RATIO * min(daily_kwh, reference_kwh) - slack_kwh
    return bool(
        min_kwh <= cumulants[MEAN].sum() <= max_kwh
        and np.abs(cumulants[MEAN]).sum() <= MAX_THROUGHPUT_RATIO * max_kwh
    )


def limit_spread(cumulants: Cumulants, weekly_kwh: float, member_count: int) -> Cumulants:
    """Clip the variance and the third cumulant, whose noise is too skewed to reject a sum by."""
    max_kwh = MAX_SUM_RATIO * weekly_kwh / 7 + MEMBER_SLACK_KWH * member_count
    max_deviation, limits = MAX_DEVIATION_RATIO * max_kwh, np.full((len(cumulants), 1), np.inf)
    limits[VARIANCE], limits[THIRD_CUMULANT] = max_deviation**2, MAX_SKEWNESS * max_deviation**3
    return cumulants.clip(-limits, limits)

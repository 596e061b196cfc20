"""The contributions of stations that send their forecasts individually."""

from collections.abc import Mapping, Sequence
from datetime import date

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation.cumulants import MEAN, Cumulants, compute_site_cumulants
from csp_server.market.members import PoolMember
from csp_server.market.plausibility import (
    ForecastLoader,
    compute_peak_kw,
    find_implausible_peaks,
    is_sum_plausible,
)
from csp_server.market.similar_days import align_intervals, list_history_days

MIN_LIMIT_RATIO = 0.5  # to the station's mean power
WEEK_HOURS = 168


def select_forecasts(
    day: date, members: Sequence[PoolMember], load_forecasts: ForecastLoader
) -> tuple[dict[StationId, DayForecast], dict[StationId, str]]:
    """Return each member's plausible forecast for `day` or else for a similar earlier day.

    The second result has the reason for each forecast for `day` that was rejected.
    """
    station_ids = [member.station_id for member in members]
    # A limit far below the usual demand is a wrong unit in the site file, and must not cut the bid.
    limits_kw = {
        member.station_id: member.limit_kw
        for member in members
        if member.limit_kw and member.limit_kw >= MIN_LIMIT_RATIO * member.accepted_kwh / WEEK_HOURS
    }
    sources, peaks_kw = dict[StationId, DayForecast](), dict[StationId, float]()
    rejections: dict[StationId, str] = {}
    for source_day in [day, *list_history_days(day)]:
        if not (unresolved := [key for key in station_ids if key not in sources]):
            break
        candidates = {StationId(f.site_id): f for f in load_forecasts(unresolved, [source_day])}
        if not candidates:
            continue
        candidate_peaks_kw = {key: compute_peak_kw(f) for key, f in candidates.items()}
        reasons = find_implausible_peaks(
            peaks_kw | candidate_peaks_kw, limits_kw, day, load_forecasts
        )
        if source_day == day:
            rejections = reasons
        for station_id in candidates.keys() - reasons.keys():
            sources[station_id] = candidates[station_id]
            peaks_kw[station_id] = candidate_peaks_kw[station_id]
    return sources, rejections


def compute_forecast_cumulants(
    forecasts: Mapping[StationId, DayForecast],
    members: Mapping[StationId, PoolMember],
    day: date,
    calendar: MarketCalendar,
) -> dict[StationId, Cumulants]:
    """Align `forecasts` to `day` of `calendar`, and shift each by its member's plan for `day`."""
    results = {}
    for station_id, forecast in sorted(forecasts.items()):
        indices = align_intervals(
            (forecast.day, forecast.timezone), (day, calendar.timezone), calendar.resolution_minutes
        )
        cumulants = compute_site_cumulants(forecast.mean[indices], forecast.quantiles[indices])
        member = members[station_id]
        shift = member.planned_shift
        if shift and shift.day == forecast.day == day and len(shift.kwh) == cumulants.shape[1]:
            planned = cumulants.copy()
            planned[MEAN] += shift.kwh
            if is_sum_plausible(planned, max(member.accepted_kwh, 7 * forecast.mean.sum()), 1):
                cumulants = planned
        results[station_id] = cumulants
    return results

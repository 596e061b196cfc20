"""What a station contributes to the market: its declaration, and the total of its sites."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import CURRENT_STATUSES, QUANTILE_LEVELS, DayForecast
from chargefed.protocol.market_messages import DataStatus, round_weekly_kwh
from chargefed.runtime.identifiers import SiteId
from chargefed.secure_aggregation.cumulants import (
    MEAN,
    VARIANCE,
    Cumulants,
    compute_cumulants,
    compute_quantiles,
)
from chargefed.secure_aggregation.noise import NoiseSource, add_noise
from cs_client.storage.market import Submission

SIZE_WINDOW_WEEKS = 8
WEEK_S = 7 * 86_400
TOLERATED_WEATHER_RATIO = 1.15


@dataclass(frozen=True)
class StationTotal:
    forecast: DayForecast  # of the sites' summed demand
    cumulants: Cumulants  # of their summed planned import
    site_ids: tuple[SiteId, ...]

    def to_submission(self) -> Submission:
        forecast = self.forecast
        return Submission(
            forecast.day,
            forecast.starts,
            forecast.mean,
            forecast.quantiles,
            self.cumulants[MEAN],
            self.site_ids,
        )


def compute_station_total(
    forecasts: Mapping[SiteId, DayForecast], import_kwh: Mapping[SiteId, NDArray[np.float64]]
) -> StationTotal:
    """Sum the non-empty `forecasts`. `import_kwh` has an item for each site with a plan."""
    cumulants, (first, *others) = compute_cumulants(forecasts, import_kwh), forecasts.values()
    if others:
        demand = cumulants.copy()
        demand[MEAN] = np.sum([forecast.mean for forecast in forecasts.values()], axis=0)
        data_ends = [forecast.data_until for forecast in forecasts.values() if forecast.data_until]
        status = get_data_status(forecasts)
        first = replace(
            first,
            mean=demand[MEAN],
            quantiles=np.sort(compute_quantiles(demand, QUANTILE_LEVELS), axis=1),
            data_until=max(data_ends, default=None),
            status="no-history" if status == "no-forecast" else status,
        )
    return StationTotal(first, cumulants, tuple(sorted(forecasts)))


def add_weather_noise(
    cumulants: Cumulants, forecasts: Mapping[SiteId, DayForecast], noise_source: NoiseSource
) -> Cumulants:
    """Add noise to `cumulants` if the weather has scaled `forecasts` by more than is usual.

    The list's noise is sized by declared shares, which false weather could change: it can raise one
    member's forecast by half, and halve its peers' forecasts together with their noise.
    """
    weights = [forecast.mean.sum() for forecast in forecasts.values()]
    ratios = [forecast.weather_ratio for forecast in forecasts.values()]
    ratio = np.average(ratios, weights=weights) if sum(weights) > 0 else 1.0
    if ratio <= TOLERATED_WEATHER_RATIO:
        return cumulants
    noisy = add_noise(cumulants, list_size=2, size_share=0.5, noise_source=noise_source)
    # With a pair's own noise, the total is `ratio / TOLERATED_WEATHER_RATIO` times that.
    factor = np.sqrt((ratio / TOLERATED_WEATHER_RATIO) ** 2 - 1)
    result = cumulants + factor * (noisy - cumulants)
    result[VARIANCE] = result[VARIANCE].clip(min=0)  # The list's noise takes its square root.
    return result


def get_data_status(forecasts: Mapping[SiteId, DayForecast]) -> DataStatus:
    """A station is stale if its stale sites have more than half of its forecast energy."""
    if not forecasts:
        return "no-forecast"
    statuses = {forecast.status for forecast in forecasts.values()}
    if not statuses & CURRENT_STATUSES:
        return "stale" if "stale" in statuses else "no-history"
    stale_kwh = sum(f.mean.sum() for f in forecasts.values() if f.status == "stale")
    return "stale" if 2 * stale_kwh > sum(f.mean.sum() for f in forecasts.values()) else "ok"


def compute_weekly_kwh(
    series_by_site: Mapping[SiteId, DemandSeries], forecasts: Mapping[SiteId, DayForecast]
) -> float:
    """Return the station's declared size: the sum of its sites' sizes, rounded."""
    return round_weekly_kwh(sum(compute_site_sizes(series_by_site, forecasts).values()))


def compute_site_sizes(
    series_by_site: Mapping[SiteId, DemandSeries], forecasts: Mapping[SiteId, DayForecast]
) -> dict[SiteId, float]:
    """Return the kWh of each site's mean week over the last SIZE_WINDOW_WEEKS.

    A site with less than a day of readings counts as seven times its forecast.
    """
    sizes = {}
    for site_id, series in series_by_site.items():
        week_length = WEEK_S // series.step_s
        recent = series.kwh[-SIZE_WINDOW_WEEKS * week_length :]
        observed = recent[np.isfinite(recent)]
        if 7 * len(observed) >= week_length:
            sizes[site_id] = float(observed.mean()) * week_length
        elif site_id in forecasts:
            sizes[site_id] = 7 * float(forecasts[site_id].mean.sum())
    return sizes


def compute_advertised_kwh(
    site_sizes: Mapping[SiteId, float], forecasts: Mapping[SiteId, DayForecast]
) -> float:
    """Return the weekly kWh by which a participant list sizes its noise for the day of `forecasts`.

    A closed or silent site hides little of its peers' forecasts, so it counts only by its own
    forecast. The reduction is rounded to a power of two, because this value gets no noise.
    """
    total_kwh, active_kwh = sum(site_sizes.values()), 0.0
    for site_id, forecast in forecasts.items():
        size_kwh, day_kwh = site_sizes.get(site_id, 0.0), float(forecast.mean.sum())
        is_inactive = forecast.status == "silent" or day_kwh == 0
        active_kwh += min(size_kwh, 7 * day_kwh) if is_inactive else size_kwh
    if active_kwh <= 0:
        return 0.0
    return round_weekly_kwh(total_kwh * 2.0 ** round(math.log2(active_kwh / total_kwh)))

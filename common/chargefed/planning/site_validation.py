"""Checks of a site file against the site's demand."""

import numpy as np
from numpy.typing import NDArray

from chargefed.planning.site import Site
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.local_time import format_local_time

MIN_LIMIT_TO_DEMAND_RATIO = 0.1


def compute_usual_kw(demand_kw: NDArray[np.float64]) -> float:
    """Return the mean of the positive values of `demand_kw`, or 0 if there are none."""
    active_kw = demand_kw[demand_kw > 0]
    return float(active_kw.mean()) if len(active_kw) else 0.0


def validate_grid_limit(site: Site, site_id: SiteId, demand_kw: NDArray[np.float64]) -> None:
    usual_kw = compute_usual_kw(demand_kw)
    if site.grid_limit_kw < MIN_LIMIT_TO_DEMAND_RATIO * usual_kw:
        raise InputError(
            f"the site file of {site_id[:60]} has grid_limit_kw = {site.grid_limit_kw:g}, under a "
            f"tenth of the site's usual demand of {usual_kw:,.1f} kW; "
            "give the limit in kW, not MW"
        )


def validate_timezone(site: Site, site_id: SiteId, timestamp: int, forecast_offset: str) -> None:
    """Compare the zone's UTC offset at `timestamp` with `forecast_offset`, such as +01:00."""
    local_time = format_local_time(timestamp, site.timezone)
    if not local_time.endswith(forecast_offset):
        raise InputError(
            f"the site file of {site_id[:60]} has timezone = {site.timezone!r}, whose UTC offset "
            f"on {local_time[:10]} is {local_time[19:]}, but the forecast's is {forecast_offset}; "
            "correct the time zone"
        )


def validate_same_offsets(
    site: Site, site_id: SiteId, starts: NDArray[np.int64], forecast_timezone: str
) -> None:
    for timestamp in (int(starts[0]), int(starts[-1])):
        offset = format_local_time(timestamp, forecast_timezone)[19:]
        validate_timezone(site, site_id, timestamp, offset)

"""The pool's meter total, as the grid operator bills it."""

from datetime import date, timedelta

import numpy as np
from sqlalchemy import Connection

from chargefed.demand.series import DemandSeries
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.local_time import get_local_timestamp
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.storage.settlement import load_intervals

METER_ID = SiteId("meter")


def load_meter_total(
    db: Connection, calendar: MarketCalendar, first_day: date, last_day: date
) -> DemandSeries:
    """Return the latest revision from `first_day` to `last_day`, with NaN where there is none."""
    zone, minutes = calendar.timezone, calendar.resolution_minutes
    start = get_local_timestamp(first_day, zone)
    end = get_local_timestamp(last_day + timedelta(days=1), zone)
    kwh = load_intervals(db, "meter", np.arange(start, end, 60 * minutes), 60 * minutes)
    return DemandSeries(METER_ID, zone, minutes, start, kwh)

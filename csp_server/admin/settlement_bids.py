"""The energy that the frozen bids and the accepted sizes lead the provider to expect."""

import numpy as np
from sqlalchemy import Connection

from chargefed.planning.cost_share import Array
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.provider import Provider
from csp_server.storage import history
from csp_server.storage.bids import list_frozen_bids
from csp_server.storage.declarations import list_accepted_sizes
from csp_server.storage.settlement import DAY_S, STEP_S, GridValues, load_values

WEEK_S = 7 * DAY_S
MAX_BUDGET_PERIOD_S = 366 * DAY_S


def load_expected_energy(
    db: Connection, calendar: MarketCalendar, start: int, end: int
) -> tuple[Array, float | None]:
    """Return the bids' mean kWh per `STEP_S`, NaN without a bid, and the accepted sizes' mean."""
    expected = np.full((end - start) // STEP_S, np.nan)
    for bid in list_frozen_bids(db, calendar.get_day(start), calendar.get_day(end)):
        parts = 60 * bid.resolution_minutes // STEP_S
        values = GridValues(int(bid.starts[0]), np.repeat(bid.mean / parts, parts))
        expected = np.fmax(expected, values.get_range(start, end))
    return expected, _get_accepted_kw(db) * STEP_S / 3600 or None


def estimate_pool_energy(provider: Provider, db: Connection) -> float | None:
    """Return the pool's kWh since the last campaign, or None if `budget_share` is not set.

    It is metered where known, and otherwise follows from the accepted sizes. A first campaign
    counts `retrain_days`, and so does one after the clock was set back.
    """
    if provider.settings.federation.budget_share is None:
        return None
    now, last_end = provider.clock.now(), history.get_last_campaign_end(db)
    is_first = last_end is None or last_end > now
    period_s = (
        provider.settings.schedule.retrain_days * DAY_S if is_first else now - (last_end or 0)
    )
    start = now - min(period_s, MAX_BUDGET_PERIOD_S)
    first_start, last_start = int(start // STEP_S * STEP_S), int(now // STEP_S * STEP_S)
    metered = load_values(db, "meter", first_start, last_start + STEP_S).values
    overlap_s = np.diff(np.arange(first_start, last_start + 2 * STEP_S, STEP_S).clip(start, now))
    kw = np.where(np.isnan(metered), _get_accepted_kw(db), metered * 3600 / STEP_S)
    return max(0.0, float(kw @ overlap_s / 3600))


def _get_accepted_kw(db: Connection) -> float:
    return sum(list_accepted_sizes(db).values()) * 3600 / WEEK_S

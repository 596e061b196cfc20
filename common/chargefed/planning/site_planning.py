"""Planning one site: validation, prices, the schedule and the chargers' limits."""

from dataclasses import replace

import numpy as np

from chargefed.planning.chargers import compute_charger_limits, select_recipients
from chargefed.planning.demand_distribution import DemandDistribution
from chargefed.planning.plan import Plan
from chargefed.planning.planner import DEFAULT_STATE, SiteState, schedule_site
from chargefed.planning.price_selection import PlanPrices, select_plan_prices
from chargefed.planning.prices import Prices
from chargefed.planning.site import Site
from chargefed.planning.site_validation import validate_grid_limit


def plan_site(
    demand: DemandDistribution, prices: Prices, site: Site, state: SiteState = DEFAULT_STATE
) -> Plan:
    """Raise InputError if `prices` do not cover `demand`, or `site` does not fit it."""
    validate_grid_limit(site, demand.site_id, demand.mean / demand.step_hours)
    plan_prices = select_plan_prices(prices, demand.starts, demand.step_s, site.timezone)
    return compute_plan(demand, plan_prices, site, state)


def compute_plan(
    demand: DemandDistribution, prices: PlanPrices, site: Site, state: SiteState = DEFAULT_STATE
) -> Plan:
    start = int(demand.starts[0])
    schedule, summary = schedule_site(demand, prices.per_mwh, site, state)
    recipients = select_recipients(site, schedule.grid_limit_kw)
    chargers, allowed_kw = compute_charger_limits(schedule, start, demand.step_s, site, recipients)
    cut_kw = np.maximum(0, schedule.charging_kw - allowed_kw)[state.executed_count :]
    cut_kwh = float(cut_kw.sum()) * demand.step_hours
    return Plan(
        site_id=demand.site_id,
        timezone=site.timezone,
        start=start,
        step_s=demand.step_s,
        schedule=schedule,
        summary=replace(summary, profile_cut_kwh=round(cut_kwh, 4)),
        chargers=chargers,
        notes=recipients.warnings,
        price_estimated_from=prices.estimated_from,
    )

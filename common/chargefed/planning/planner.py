"""Computing a site's schedule from its forecast, the prices and its limits."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from chargefed.planning import peaks
from chargefed.planning.chargers import Recipients, select_recipients
from chargefed.planning.demand_distribution import DemandDistribution
from chargefed.planning.plan import Schedule, Summary
from chargefed.planning.program import (
    NEGLIGIBLE_KWH,
    EnergyFlows,
    PlanningProblem,
    Submission,
    solve_problem,
)
from chargefed.planning.site import Site
from chargefed.planning.solver import Vector
from chargefed.runtime.local_time import get_local_day


@dataclass(frozen=True)
class SiteState:
    """What a running station knows beyond the site file."""

    battery_kwh: float | None = None  # after `executed`; default: `battery.initial_kwh`
    submission: Submission | None = None
    executed: Schedule | None = None  # the first intervals, which a re-plan cannot change

    @property
    def executed_count(self) -> int:
        return len(self.executed.grid_kw) if self.executed else 0


DEFAULT_STATE = SiteState()


def compute_billing_months(starts: NDArray[np.int64], zone: str) -> NDArray[np.intp]:
    """Return each interval's calendar month in `zone`, as an index from 0."""

    def get_month_index(timestamp: int) -> int:
        day = get_local_day(timestamp, zone)
        return day.year * 12 + day.month

    first = get_month_index(starts[0])
    if first == get_month_index(starts[-1]):
        return np.zeros(len(starts), dtype=np.intp)
    return np.array([get_month_index(start) - first for start in starts.tolist()], dtype=np.intp)


def compute_demand_charges(grid_kw: Vector, month: NDArray[np.intp], site: Site) -> float:
    """Return the demand charges of `grid_kw`, less those incurred by `site.month_peak_kw`."""
    monthly_peak_kw = np.zeros(month[-1] + 1)
    np.maximum.at(monthly_peak_kw, month, grid_kw)
    monthly_peak_kw[0] = max(0, monthly_peak_kw[0] - site.month_peak_kw)
    return float(monthly_peak_kw.sum() * site.demand_charge_per_kw)


def schedule_site(
    demand: DemandDistribution, price_per_mwh: Vector, site: Site, state: SiteState = DEFAULT_STATE
) -> tuple[Schedule, Summary]:
    hours = demand.step_hours
    limit_kw = site.compute_grid_limits_kw(demand.starts, demand.step_s)
    recipients = select_recipients(site, limit_kw)
    if state.executed is None:
        schedule = _solve_schedule(demand, price_per_mwh, site, state, limit_kw, recipients)
    else:
        schedule = _resume_schedule(
            state.executed, demand, price_per_mwh, site, state, limit_kw, recipients
        )
    month, grid_kw = compute_billing_months(demand.starts, site.timezone), schedule.grid_kw
    margin_kw = demand.compute_excess(site.limit_quantile) / hours
    at_risk_kw = np.maximum(0, grid_kw + margin_kw - limit_kw)

    def compute_cost(kw: Vector) -> float:
        energy_cost = float(kw @ schedule.price_per_mwh) * hours / 1000
        return energy_cost + compute_demand_charges(kw, month, site)

    return schedule, Summary(
        cost=compute_cost(grid_kw),
        unmanaged_cost=compute_cost(schedule.demand_kw),
        peak_kw=float(grid_kw.max()),
        unmanaged_peak_kw=float(schedule.demand_kw.max()),
        demand_kwh=float(schedule.demand_kw.sum()) * hours,
        shortfall_kwh=float(schedule.shortfall_kwh.sum()),
        at_risk_kwh=float(at_risk_kw[state.executed_count :].sum()) * hours,
        imbalance_cost=state.submission.compute_penalty(grid_kw * hours)
        if state.submission
        else 0.0,
    )


def _resume_schedule(
    executed: Schedule,
    demand: DemandDistribution,
    price_per_mwh: Vector,
    site: Site,
    state: SiteState,
    limit_kw: Vector,
    recipients: Recipients,
) -> Schedule:
    """Plan the intervals after `executed`. Energy that is still waiting is due in the first."""
    first = len(executed.grid_kw)
    carried_kwh = np.r_[executed.waiting_kwh[-1], np.zeros(len(demand.mean) - first - 1)]
    remaining = replace(
        demand,
        starts=demand.starts[first:],
        mean=demand.mean[first:] + carried_kwh,
        deciles=demand.deciles[first:] + carried_kwh[:, None],
    )
    if submission := state.submission:
        submission = replace(submission, import_kwh=submission.import_kwh[first:])
    remaining_state = SiteState(state.battery_kwh, submission)
    rest = _solve_schedule(
        remaining, price_per_mwh[first:], site, remaining_state, limit_kw[first:], recipients
    )
    rest = replace(rest, demand_kw=demand.mean[first:] / demand.step_hours)
    # The site file may have changed, and the profiles must satisfy it in past intervals too.
    safe_kw = np.minimum(limit_kw[:first], site.chargers_kw)
    executed = replace(
        executed, grid_limit_kw=limit_kw[:first], safe_limit_kw=safe_kw, charger_limit_kw=safe_kw
    )
    columns = rest.to_dict()
    return Schedule.from_dict({k: np.r_[v, columns[k]] for k, v in executed.to_dict().items()})


def _solve_schedule(
    demand: DemandDistribution,
    price_per_mwh: Vector,
    site: Site,
    state: SiteState,
    limit_kw: Vector,
    recipients: Recipients,
) -> Schedule:
    hours, mean, limit = demand.step_hours, demand.mean, limit_kw * demand.step_hours
    floor = np.minimum(limit, recipients.floor_kw * hours)
    month = compute_billing_months(demand.starts, site.timezone)
    price = price_per_mwh / 1000
    cap_excess, surge = (
        demand.compute_excess(peaks.CAP_QUANTILE),
        demand.compute_excess(peaks.SURGE_QUANTILE),
    )

    def compute_cost(grid: Vector) -> float:
        return float(grid @ price) + compute_demand_charges(grid / hours, month, site)

    cap, reserve = limit, np.zeros(len(mean))
    if site.demand_charge_per_kw:
        incurred_peak = np.where(month == 0, site.month_peak_kw * hours, 0)
        min_cap = peaks.compute_min_cap_kwh(mean + cap_excess, site, demand.step_s)
        cap = np.minimum(limit, np.maximum(incurred_peak, min_cap))
        reserve = peaks.compute_reserve_kwh(mean, mean + surge, cap, site.battery, hours)
    margin = demand.compute_excess(site.limit_quantile)
    problem = PlanningProblem(
        site,
        demand.step_s,
        mean,
        price,
        limit,
        margin,
        reserve,
        month,
        start_kwh=state.battery_kwh,
        # Chargers with fixed limits do not yield to the battery, so it leaves them their minimum.
        charger_floor=floor if site.chargers and not site.load_manager else 0,
        submission=state.submission,
    )
    flows = solve_problem(problem)
    if compute_cost(flows.grid) > compute_cost(mean) and reserve.max() > site.battery.initial_kwh:
        # Charging for the reserve must not make the plan cost more than unmanaged charging.
        reserve = np.minimum(reserve, site.battery.initial_kwh)
        flows = solve_problem(replace(problem, reserve=reserve))

    safe = _compute_safe_limit(flows, limit, floor, site, hours)
    # Limits are lowered only while deferring, and never so far that price alone stops a vehicle.
    largest_kw = max((charger.max_kw for charger in site.chargers), default=0)
    min_target = max(recipients.floor_kw, (1 - site.flexible_share) * largest_kw) * hours
    deferring_limit = flows.served + _compute_surge_headroom(surge, site, demand.step_s)
    is_deferring = flows.waiting > NEGLIGIBLE_KWH
    target_limit = np.where(is_deferring, np.maximum(min_target, deferring_limit), safe)
    return Schedule(
        price_per_mwh=price_per_mwh,
        demand_kw=mean / hours,
        charging_kw=flows.served / hours,
        battery_kw=flows.battery / hours,
        grid_kw=flows.grid / hours,
        grid_limit_kw=limit / hours,
        grid_cap_kw=np.minimum(limit, np.maximum(cap, flows.grid.max())) / hours,
        safe_limit_kw=safe / hours,
        charger_limit_kw=np.minimum(safe, target_limit) / hours,
        battery_kwh=flows.stored,
        reserve_kwh=reserve,
        waiting_kwh=flows.waiting,
        shortfall_kwh=flows.unserved,
    )


def _compute_safe_limit(
    flows: EnergyFlows, limit: Vector, floor: Vector, site: Site, hours: float
) -> Vector:
    """Return the maximum energy per interval for the chargers.

    A load manager holds the connection by itself, so the battery's available power is added.
    Otherwise a discharge is not relied on, and scheduled charging is subtracted down to `floor`.
    """
    if site.load_manager:
        battery = site.battery
        stored_before = flows.stored - battery.compute_charge_gain(flows.battery)
        safe = limit + np.clip(
            stored_before * battery.one_way_efficiency, 0, battery.power_kw * hours
        )
    else:
        safe = np.maximum(floor, limit - np.maximum(0, flows.battery))
    return np.minimum(safe, site.chargers_kw * hours)


def _compute_surge_headroom(surge: Vector, site: Site, step_s: int) -> Vector:
    """Return the inflexible and overdue parts of `surge`, allowing a timing error of one hour."""
    hour = 3600 // step_s
    surge = sliding_window_view(np.pad(surge, hour), 2 * hour + 1).max(axis=1)
    overdue = np.r_[np.zeros(site.count_delay_intervals(step_s)), surge][: len(surge)]
    return (1 - site.flexible_share) * surge + site.flexible_share * overdue

"""The linear program of a plan, solved with HiGHS. Every quantity is kWh per interval.

    grid      = served + charge - discharge          0 <= grid <= limit; nothing is exported
    served    = demand + waiting[-1] - waiting - unserved
    stored    = stored[-1] + charge * e - discharge / e
    waiting  <= waiting[-1] + flexible demand, and at most the arrivals within max_delay_hours
    grid     <= peak of its month
    grid     <= limit - margin + at_risk
    stored   >= reserve - reserve_deficit
    grid      = submitted + shortage - surplus       where a schedule was submitted with the bid

`unserved`, `at_risk` and `reserve_deficit` are penalised slacks, so the program is always feasible.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chargefed.planning.site import Site
from chargefed.planning.solver import Index, LinearProgram, Vector

# Among plans of equal cost, these select the one with the least cycling and deferral.
CYCLING_TIE_BREAK = 1e-5
WAITING_TIE_BREAK = 1e-6
NEGLIGIBLE_KWH = 1e-6
NEGLIGIBLE_COST = 1e-3
# Above these sizes, the mixed-integer program for the battery's direction is slow and gains little.
MAX_EXACT_INTERVALS, MAX_EXACT_NEGATIVE_INTERVALS = 25, 8


@dataclass(frozen=True)
class Submission:
    """The import that went into the bid, and the penalties for leaving it."""

    import_kwh: Vector  # NaN where nothing was submitted
    shortage_per_mwh: float
    surplus_per_mwh: float

    def compute_penalty(self, grid_kwh: Vector) -> float:
        deviation = np.nan_to_num(grid_kwh - self.import_kwh)
        rate = np.where(deviation > 0, self.shortage_per_mwh, -self.surplus_per_mwh)
        return float(deviation @ rate) / 1000


@dataclass(frozen=True)
class PlanningProblem:
    site: Site
    step_s: int
    demand: Vector
    price: Vector  # per kWh
    limit: Vector
    margin: Vector  # headroom under `limit`
    reserve: Vector  # target minimum charge at the end of each interval
    month: NDArray[np.intp]  # the billing month of each interval, from 0
    start_kwh: float | None = None  # the battery's charge; default: `initial_kwh`
    charger_floor: Vector | float = 0  # the part of `limit` that the battery may not take
    submission: Submission | None = None


@dataclass(frozen=True)
class EnergyFlows:
    served: Vector
    battery: Vector  # positive while charging
    stored: Vector
    waiting: Vector
    unserved: Vector

    @property
    def grid(self) -> Vector:
        return np.maximum(0, self.served + self.battery)


def compute_deferrable_kwh(flexible: Vector, intervals: int) -> Vector:
    """Return the sum of `flexible` over the last `intervals` intervals, which is not yet due."""
    arrived = np.cumsum(flexible)
    due = np.concatenate([np.zeros(intervals), arrived])[: len(arrived)]
    return (arrived - due).clip(min=0)


def solve_problem(problem: PlanningProblem) -> EnergyFlows:
    site, battery, count = problem.site, problem.site.battery, len(problem.demand)
    hours, efficiency = problem.step_s / 3600, battery.one_way_efficiency
    power = battery.power_kw * hours
    flexible = site.flexible_share * problem.demand
    # Each penalty exceeds the maximum saving per kWh in the lower-priority objectives.
    max_price = float(np.abs(problem.price).max())
    if submission := problem.submission:
        max_price += max(submission.shortage_per_mwh, submission.surplus_per_mwh) / 1000
    at_risk_price = (1 + 2 * max_price + 2 * site.demand_charge_per_kw / hours) / efficiency**2
    unserved_price = 4 * at_risk_price / efficiency**2

    deferrable_kwh = compute_deferrable_kwh(flexible, site.count_delay_intervals(problem.step_s))
    # Tight bounds avoid the rounding errors that a very large grid limit would cause.
    max_served = problem.demand + np.r_[0, deferrable_kwh[:-1]]
    max_import = np.minimum(problem.limit, max_served + power)
    start_kwh = battery.initial_kwh if problem.start_kwh is None else problem.start_kwh
    max_stored = np.r_[start_kwh, np.full(count, battery.capacity_kwh)]
    min_stored = np.r_[start_kwh, np.zeros(count - 1), min(start_kwh, battery.initial_kwh)]
    max_charge = np.clip(problem.limit - problem.charger_floor, 0, power)

    program = LinearProgram()
    grid = program.add_variables(count, max_import, problem.price)
    served = program.add_variables(count, np.minimum(site.chargers_kw * hours, max_served))
    unserved = program.add_variables(count, np.inf, unserved_price)
    charge = program.add_variables(count, max_charge, CYCLING_TIE_BREAK)
    discharge = program.add_variables(count, power, CYCLING_TIE_BREAK)
    stored = program.add_variables(count + 1, max_stored, lower=min_stored)
    waiting = program.add_variables(count + 1, np.r_[0, deferrable_kwh[:-1], 0], WAITING_TIE_BREAK)

    queued = [(1.0, waiting[1:]), (-1.0, waiting[:-1])]
    program.add_constraints(
        0, [(1, grid), (-1, served), (-1, charge), (1, discharge)], 0, defines=grid
    )
    program.add_constraints(
        problem.demand, [(1, served), (1, unserved), *queued], problem.demand, defines=served
    )
    gain = [(-efficiency, charge), (1 / efficiency, discharge)]
    program.add_constraints(0, [(1, stored[1:]), (-1, stored[:-1]), *gain], 0, defines=stored[1:])
    if deferrable_kwh.any():
        program.add_constraints(-np.inf, queued, flexible)
    if start_kwh < battery.initial_kwh:
        # Recharging outweighs any energy price, but not a new peak, and is not always feasible.
        deficit = program.add_variables(1, np.inf, (NEGLIGIBLE_COST + 2 * max_price) / efficiency)
        program.add_constraints(battery.initial_kwh, [(1, stored[-1:]), (1, deficit)], np.inf)
    if submission and len(rows := np.flatnonzero(~np.isnan(submission.import_kwh))):
        shortage = program.add_variables(len(rows), np.inf, submission.shortage_per_mwh / 1000)
        surplus = program.add_variables(len(rows), np.inf, submission.surplus_per_mwh / 1000)
        submitted = submission.import_kwh[rows]
        terms = [(1.0, grid[rows]), (-1.0, shortage), (1.0, surplus)]
        program.add_constraints(submitted, terms, submitted)
    if site.demand_charge_per_kw:
        incurred_peak = np.r_[site.month_peak_kw * hours, np.zeros(problem.month[-1])]
        peak = program.add_variables(
            len(incurred_peak), np.inf, site.demand_charge_per_kw / hours, lower=incurred_peak
        )
        program.add_constraints(-np.inf, [(1, grid), (-1, peak[problem.month])], 0)
    if len(margin_rows := np.flatnonzero(max_import + problem.margin > problem.limit)):
        at_risk = program.add_variables(len(margin_rows), np.inf, at_risk_price)
        max_safe_import = (problem.limit - problem.margin)[margin_rows]
        program.add_constraints(-np.inf, [(1, grid[margin_rows]), (-1, at_risk)], max_safe_import)
    if len(reserve_rows := np.flatnonzero(problem.reserve > NEGLIGIBLE_KWH)):
        penalties = _compute_reserve_penalties(problem)[reserve_rows]
        reserve_deficit = program.add_variables(len(reserve_rows), np.inf, penalties)
        program.add_constraints(
            problem.reserve[reserve_rows],
            [(1, stored[1:][reserve_rows]), (1, reserve_deficit)],
            np.inf,
        )

    values = _solve_with_exclusive_direction(
        program, charge, discharge, served, power, max_charge, problem.price < 0
    )
    return EnergyFlows(
        served=values[served],
        battery=values[charge] - values[discharge],
        stored=values[stored[1:]],
        waiting=values[waiting[1:]],
        unserved=values[unserved],
    )


def _compute_reserve_penalties(problem: PlanningProblem) -> Vector:
    """Price a reserve deficit of 1 kWh for a day as 0.05 kW of monthly peak.

    That is above the typical arbitrage gain, and below the gain from shaving a certain peak. A
    deficit at the end also costs its energy, or the last intervals would discharge the reserve.
    """
    site, price = problem.site, problem.price
    penalties = np.full(len(price), site.demand_charge_per_kw / 20 * problem.step_s / 86400)
    penalties[-1] += max(0, price.mean(), price[-1]) * site.battery.one_way_efficiency
    return penalties


def _solve_with_exclusive_direction(
    program: LinearProgram,
    charge: Index,
    discharge: Index,
    served: Index,
    power: float,
    max_charge: Vector,
    negative: NDArray[np.bool_],
) -> Vector:
    """Solve `program` so that the battery never charges and discharges in one interval.

    At negative prices the relaxation does both, to dissipate energy. Every second such interval is
    fixed to its dominant direction, until none remains. If that raises the cost and the problem is
    small, the directions are solved exactly as binary variables.
    """
    negative_rows = np.flatnonzero(negative)
    program.add_constraints(
        -np.inf, [(1, charge[negative_rows]), (1, discharge[negative_rows])], power
    )
    program.add_constraints(
        -np.inf, [(1, discharge[negative_rows]), (-1, served[negative_rows])], 0
    )

    def fix_directions(values: Vector) -> Vector:
        while len(
            conflicts := np.flatnonzero(
                values[np.array([charge, discharge])].min(axis=0) > NEGLIGIBLE_KWH
            )
        ):
            conflicts = conflicts[::2]
            is_charging = values[charge[conflicts]] >= values[discharge[conflicts]]
            program.set_upper_bounds(
                np.where(is_charging, discharge[conflicts], charge[conflicts]), 0
            )
            values = program.solve()
        return values

    relaxed, relaxed_cost = program.solve(), program.cost
    values = fix_directions(relaxed)
    is_small = (
        len(charge) <= MAX_EXACT_INTERVALS
        and 0 < len(negative_rows) <= MAX_EXACT_NEGATIVE_INTERVALS
    )
    if is_small and program.cost - relaxed_cost > NEGLIGIBLE_COST:
        program.set_upper_bounds(charge[negative_rows], max_charge[negative_rows])
        program.set_upper_bounds(discharge[negative_rows], power)
        charging = program.add_variables(len(negative_rows), 1, integer=True)
        program.add_constraints(-np.inf, [(1, charge[negative_rows]), (-power, charging)], 0)
        program.add_constraints(-np.inf, [(1, discharge[negative_rows]), (power, charging)], power)
        values = fix_directions(program.solve())
    return values

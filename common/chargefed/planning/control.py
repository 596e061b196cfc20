"""Executing a schedule against actual demand.

This is the control rule that docs/energy.md specifies for a site's controller. It uses only the
current interval's demand. The replay executes plans with it.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chargefed.planning.plan import Schedule
from chargefed.planning.site import Site
from chargefed.planning.solver import Vector


@dataclass(frozen=True)
class MeterReadings:
    grid_kwh: Vector
    unserved_kwh: Vector


class SiteController:
    """Keeps the state of charge, the deferred energy and the monthly peak across days.

    If `reactive` is false, the battery follows `battery_kw` as far as the site's limits allow.
    """

    def __init__(self, site: Site, step_s: int, *, reactive: bool = True) -> None:
        self._site, self._hours, self._reactive = site, step_s / 3600, reactive
        self._max_delay_intervals = site.count_delay_intervals(step_s)
        self._deferred_kwh: deque[float] = deque()  # oldest first, one entry per interval
        self.stored_kwh = site.battery.initial_kwh
        self.month_peak_kw = site.month_peak_kw

    @property
    def waiting_kwh(self) -> float:
        return sum(self._deferred_kwh)

    def execute_schedule(
        self, schedule: Schedule, demand_kwh: NDArray[np.float64]
    ) -> MeterReadings:
        steps = [
            self._execute_interval(schedule, index, kwh)
            for index, kwh in enumerate(demand_kwh.tolist())
        ]
        grid, unserved = np.array(steps).T
        return MeterReadings(grid, unserved)

    def _execute_interval(
        self, schedule: Schedule, index: int, demand: float
    ) -> tuple[float, float]:
        """Return the interval's grid import and unserved demand, in kWh."""
        hours, battery = self._hours, self._site.battery
        efficiency, power = battery.one_way_efficiency, battery.power_kw * hours
        max_discharge = min(power, self.stored_kwh * efficiency)
        max_charge = min(power, (battery.capacity_kwh - self.stored_kwh) / efficiency)
        limit = cap = deferrable_cap = schedule.grid_limit_kw[index] * hours
        flow = schedule.battery_kw[index] * hours
        if self._reactive:
            cap = min(limit, max(schedule.grid_cap_kw[index], self.month_peak_kw) * hours)
            if self._site.demand_charge_per_kw:
                # Deferred charging and recharging must not set an unplanned peak.
                deferrable_cap = min(cap, max(schedule.grid_kw[index], self.month_peak_kw) * hours)
            charge_deficit = (
                max(schedule.battery_kwh[index], schedule.reserve_kwh[index]) - self.stored_kwh
            )
            flow = (
                charge_deficit / efficiency if charge_deficit > 0 else charge_deficit * efficiency
            )

        flexible = demand * self._site.flexible_share
        self._deferred_kwh.append(flexible)
        due = demand - flexible
        if len(self._deferred_kwh) > self._max_delay_intervals:
            due += self._deferred_kwh.popleft()
        # Defer flexible demand first: holding the cap by discharging alone drains the battery.
        headroom = max(0, deferrable_cap - min(0, max(flow, -max_discharge)) - due)
        served_early = min(headroom, max(0, self.waiting_kwh - schedule.waiting_kwh[index]))
        served = min(
            due + served_early, schedule.charger_limit_kw[index] * hours, limit + max_discharge
        )
        self._serve_deferred(served - due)

        flow = min(flow, max_charge, max(0, deferrable_cap - served), cap - served)
        flow = max(flow, -max_discharge, -served)
        self.stored_kwh += flow * efficiency if flow > 0 else flow / efficiency
        self.month_peak_kw = max(self.month_peak_kw, (served + flow) / hours)
        return served + flow, max(0, due - served)

    def _serve_deferred(self, kwh: float) -> None:
        for index in range(len(self._deferred_kwh)):
            if kwh <= 0:
                return
            served_kwh = min(kwh, self._deferred_kwh[index])
            self._deferred_kwh[index] -= served_kwh
            kwh -= served_kwh

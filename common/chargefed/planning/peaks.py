"""Limiting the monthly peak under uncertain demand.

The forecast's mean is smooth, while the billed peak comes from coincident sessions. A plan
therefore includes an import cap, which the site's controller enforces with the battery, and the
charge to reserve for that.
"""

import numpy as np

from chargefed.planning.program import compute_deferrable_kwh
from chargefed.planning.site import Battery, Site
from chargefed.planning.solver import Vector

CAP_QUANTILE = 0.85  # the cap is feasible for a whole day of demand at this quantile
SURGE_QUANTILE = 0.999  # the reserve and the charger limits cover demand up to this quantile


def compute_required_charge(
    demand_kwh: Vector, cap_kwh: Vector, battery: Battery, hours: float
) -> Vector:
    """Return the charge needed to meet `cap_kwh`, before each interval and after the last."""
    power, efficiency = battery.power_kw * hours, battery.one_way_efficiency
    excess = np.clip(demand_kwh - cap_kwh, -power, power)
    drain = np.where(excess > 0, excess / efficiency, excess * efficiency)
    drained = np.r_[0, np.cumsum(drain)]
    return np.maximum.accumulate(drained[::-1])[::-1] - drained


def compute_min_cap_kwh(demand_kwh: Vector, site: Site, step_s: int) -> float:
    """Search 64 values for the lowest import cap that battery and deferral can meet."""
    battery, flexible = site.battery, site.flexible_share * demand_kwh
    power, efficiency = battery.power_kw * step_s / 3600, battery.one_way_efficiency
    deferrable_kwh = compute_deferrable_kwh(flexible, site.count_delay_intervals(step_s))
    firm = demand_kwh - np.minimum(flexible, deferrable_kwh) - power
    caps = np.linspace(max(0, firm.max()), demand_kwh.max(), 64)
    excess = np.maximum(demand_kwh - caps[:, None], -power - np.r_[0, deferrable_kwh[:-1]])
    drained = np.cumsum(np.where(excess > 0, excess / efficiency, excess * efficiency), axis=1)
    since_full = drained - np.minimum.accumulate(drained, axis=1)
    deficit = np.maximum(drained - battery.initial_kwh, since_full - battery.capacity_kwh)
    return float(caps[(deficit <= deferrable_kwh).all(axis=1).argmax()])


def compute_reserve_kwh(
    mean: Vector,
    surge: Vector,
    cap_kwh: Vector,
    battery: Battery,
    hours: float,
) -> Vector:
    """Return the additional charge that `surge` needs over `mean`, after each interval."""
    # Tile the day, so that the reserve also covers the first hours of a similar next day.
    surge_charge, mean_charge = (
        compute_required_charge(np.tile(demand, 2), np.tile(cap_kwh, 2), battery, hours)[
            1 : len(mean) + 1
        ]
        for demand in (surge, mean)
    )
    return np.clip(surge_charge - mean_charge, 0, battery.capacity_kwh)

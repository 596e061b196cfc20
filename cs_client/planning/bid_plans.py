"""The planned import that goes into the bid.

The provider chooses the prices and may choose the site file. It can thus make a plan cancel the
forecast, which exposes the station's peers in a sum, or amplify it past the noise. A station that
aggregates therefore submits

    forecast + (import planned for a noisy copy - the noisy copy)

The copy has the noise of a station that is alone in its list. A plan reveals no more than the copy,
and whatever it cancels is replaced by the copy's noise.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import QUANTILE_LEVELS, DayForecast
from chargefed.planning.demand_distribution import DemandDistribution
from chargefed.planning.planner import SiteState, schedule_site
from chargefed.planning.price_selection import estimate_prices
from chargefed.planning.prices import Prices
from chargefed.planning.site import Site
from chargefed.planning.solver import Vector
from chargefed.protocol.planning_messages import compute_site_digest
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.identifiers import SiteId
from chargefed.secure_aggregation.cumulants import MEAN, compute_quantiles, compute_site_cumulants
from chargefed.secure_aggregation.noise import NoiseSource, add_noise
from cs_client.planning.site_inputs import SiteInput, prepare_site

# Noise on a value that stays the same for days would average out, so such values are rounded.
ROUNDING_RATIO = 1.25

type ChargeEstimator = Callable[[SiteId, SiteInput, Site, int], float]


@dataclass(frozen=True)
class _BidPlan:
    inputs_key: object
    import_kwh: Vector
    charge_kwh_by_timestamp: Mapping[int, float]  # at the plan's start and end


class BidPlans:
    """`noise_source` is None for a station that sends its forecasts. Not thread-safe."""

    def __init__(self, noise_source: NoiseSource | None) -> None:
        self._noise_source = noise_source
        self._plans: dict[SiteId, _BidPlan] = {}

    def compute_import(
        self,
        forecasts: Mapping[SiteId, DayForecast],
        site_inputs: Mapping[SiteId, SiteInput],
        series_by_site: Mapping[SiteId, DemandSeries],
        prices: Prices | None,
        estimate_charge_kwh: ChargeEstimator,
    ) -> dict[SiteId, Vector]:
        """Return the import in kWh, at the latest known prices, of each plannable site."""
        plans = {}
        for site_id in sorted(site_inputs.keys() & forecasts.keys()):
            demand = DemandDistribution.from_forecast(forecasts[site_id])
            entry, series = site_inputs[site_id], series_by_site[site_id]
            try:
                plans[site_id] = self._plan_site(demand, entry, series, prices, estimate_charge_kwh)
            except ChargefedError:
                continue  # The site is bid unmanaged, and its live plan reports the cause.
        self._plans = plans
        return {site_id: plan.import_kwh for site_id, plan in plans.items()}

    def _plan_site(
        self,
        demand: DemandDistribution,
        entry: SiteInput,
        series: DemandSeries,
        prices: Prices | None,
        estimate_charge_kwh: ChargeEstimator,
    ) -> _BidPlan:
        previous, start = self._plans.get(demand.site_id), int(demand.starts[0])
        if self._noise_source:
            planned_demand = _add_demand_noise(demand, self._noise_source)
            site = prepare_site(entry, planned_demand, series, round_kw=_round_geometrically)
        else:
            planned_demand, site = demand, prepare_site(entry, demand, series)
        if self._noise_source and entry.relayed_site_digest:
            # Live plans use the exact forecast, which a crafted battery could store in its charge.
            charges = previous.charge_kwh_by_timestamp if previous else {}
            battery = site.battery
            charge_kwh = min(charges.get(start, battery.initial_kwh), battery.capacity_kwh)
        else:
            charge_kwh = estimate_charge_kwh(demand.site_id, entry, site, start)
        per_mwh = estimate_prices(prices, demand.starts, demand.step_s)
        arrays = demand.starts, demand.mean, demand.deciles, per_mwh
        key = compute_site_digest(site), charge_kwh, *(array.tobytes() for array in arrays)
        if previous and previous.inputs_key == key:
            return previous
        schedule, _ = schedule_site(planned_demand, per_mwh, site, SiteState(charge_kwh))
        import_kwh = schedule.grid_kw * demand.step_hours + (demand.mean - planned_demand.mean)
        end = int(demand.starts[-1]) + demand.step_s
        return _BidPlan(key, import_kwh, {start: charge_kwh, end: float(schedule.battery_kwh[-1])})


def _add_demand_noise(demand: DemandDistribution, noise_source: NoiseSource) -> DemandDistribution:
    cumulants = compute_site_cumulants(demand.mean, demand.deciles)
    noisy = add_noise(cumulants, list_size=1, size_share=1, noise_source=noise_source)
    # Clipping alone would raise the day's energy, and with it the energy that the plan shifts.
    total_kwh, clipped_kwh = noisy[MEAN].sum(), noisy[MEAN].clip(min=0)
    noisy[MEAN] = clipped_kwh * (total_kwh / clipped_kwh.sum() if total_kwh > 0 else 0)
    return replace(demand, mean=noisy[MEAN], deciles=compute_quantiles(noisy, QUANTILE_LEVELS))


def _round_geometrically(kw: float) -> float:
    """Round to the nearest power of `ROUNDING_RATIO`."""
    return ROUNDING_RATIO ** round(math.log(kw, ROUNDING_RATIO)) if kw > 0 else 0.0

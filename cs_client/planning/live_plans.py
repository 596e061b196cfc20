"""Keeping a station's plans for today and tomorrow consistent with their inputs."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.planning.demand_distribution import DemandDistribution
from chargefed.planning.files import delete_expired_plans
from chargefed.planning.plan import Plan, Schedule
from chargefed.planning.planner import SiteState
from chargefed.planning.price_selection import (
    PlanPrices,
    is_unpublished,
    select_plan_prices,
)
from chargefed.planning.prices import Prices
from chargefed.planning.program import Submission
from chargefed.planning.site import Site
from chargefed.planning.site_planning import compute_plan
from chargefed.protocol.plan_store import PLANS_DIRECTORY, load_day_plans, save_day_plans
from chargefed.protocol.planning_messages import PriceRelay, SiteFileRelay, compute_site_digest
from chargefed.rendering.plan_page import render_plan_page
from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.identifiers import SiteId, StationId
from chargefed.runtime.local_time import get_local_day
from chargefed.secure_aggregation.noise import NoiseSource
from cs_client.planning.bid_plans import BidPlans
from cs_client.planning.site_inputs import SiteInput, SiteInputLoader, prepare_site
from cs_client.planning.site_state import (
    estimate_charge_kwh,
    get_planned_charge_kwh,
)
from cs_client.storage.market import load_market
from cs_client.storage.planning import load_submitted_import

# A controller that holds the cap always deviates a little. Only more than this causes a re-plan.
CHARGE_TOLERANCE = 0.05  # of the battery's capacity
PLAN_PAGE_FILE = "plan.html"

type Forecasts = Mapping[SiteId, DayForecast]


@dataclass(frozen=True)
class PlanningInputs:
    series_by_site: Mapping[SiteId, DemandSeries]
    prices: PriceRelay
    site_files: SiteFileRelay
    now: float


class LivePlans:
    """Not thread-safe. A plan object stays the same until its content changes."""

    def __init__(
        self, directory: Path, station_id: StationId, bid_noise: NoiseSource | None
    ) -> None:
        self._directory, self._station_id = directory, station_id
        self._loader = SiteInputLoader(directory, station_id)
        self._plans_by_day: dict[date, dict[SiteId, Plan]] = {}
        self._digests: dict[date, dict[SiteId, bytes]] = {}
        self._bid_plans = BidPlans(bid_noise)

    def update_plans(
        self, forecasts_by_day: Mapping[date, Forecasts], inputs: PlanningInputs
    ) -> tuple[dict[date, list[Plan]], list[str]]:
        """Plan the days in ascending order. Return their plans, and the problems with inputs."""
        site_ids, first_day = inputs.series_by_site.keys(), min(forecasts_by_day)
        site_inputs, problems = self._loader.load_inputs(site_ids, inputs.site_files, inputs.now)
        if site_inputs:
            problems += [f"at the provider, {problem}" for problem in inputs.prices.problems]
        retained_days = {first_day - timedelta(days=1), *forecasts_by_day}
        self._plans_by_day = {day: self._get_plans(day) for day in retained_days}
        self._digests = {day: self._digests.get(day, {}) for day in forecasts_by_day}
        plans_by_day, has_changed = {}, False
        for day, forecasts in sorted(forecasts_by_day.items()):
            previous = self._plans_by_day[day]
            plans, digests = self._plan_day(day, forecasts, site_inputs, inputs, problems)
            if plans.keys() != previous.keys() or any(plans[k] is not previous[k] for k in plans):
                directory = self._directory / PLANS_DIRECTORY / str(day)
                save_day_plans(directory, list(plans.values()), by_site=len(site_ids) > 1)
                delete_expired_plans(directory.parent)
                self._plans_by_day[day], has_changed = plans, True
            self._digests[day], plans_by_day[day] = digests, list(plans.values())
        if has_changed:
            self._write_page([plans for plans in plans_by_day.values() if plans])
        return plans_by_day, list(dict.fromkeys(problems))

    def compute_bid_import(
        self, forecasts: Forecasts, inputs: PlanningInputs
    ) -> dict[SiteId, NDArray[np.float64]]:
        """Return the import in kWh, at the latest known prices, of each plannable site."""
        site_inputs, _ = self._loader.load_inputs(
            inputs.series_by_site.keys(), inputs.site_files, inputs.now
        )

        def estimate_live_charge_kwh(
            site_id: SiteId, entry: SiteInput, site: Site, timestamp: int
        ) -> float:
            plans = self._list_recent_plans(self._get_plan_name(site_id, inputs), site, timestamp)
            return estimate_charge_kwh(site.battery, plans, entry.reading, timestamp)

        prices = inputs.prices.to_prices()
        return self._bid_plans.compute_import(
            forecasts, site_inputs, inputs.series_by_site, prices, estimate_live_charge_kwh
        )

    def has_work(self, days: Sequence[date], relay: SiteFileRelay) -> bool:
        """Whether a site file or a plan exists. Otherwise no forecast has to be computed."""
        has_files = bool(relay.sites or relay.errors) or self._loader.has_site_files()
        return has_files or any(self._get_plans(day) for day in days)

    def _plan_day(
        self,
        day: date,
        forecasts: Forecasts,
        site_inputs: Mapping[SiteId, SiteInput],
        inputs: PlanningInputs,
        problems: list[str],
    ) -> tuple[dict[SiteId, Plan], dict[SiteId, bytes]]:
        """Return the plans, and the digests of their inputs. Append errors to `problems`."""
        previous_plans, plans, digests = self._plans_by_day[day], {}, {}
        prices: PlanPrices | InputError | None = None
        submissions: dict[SiteId, Submission] = {}
        if forecast := next(iter(forecasts.values()), None):
            prices = _select_day_prices(inputs.prices.to_prices(), forecast)
            submissions = self._load_submissions(forecast.starts, problems)
        for site_id, entry in sorted(site_inputs.items()):
            name = self._get_plan_name(site_id, inputs)
            if previous := previous_plans.get(name):
                plans[name] = previous
            if site_id not in forecasts:
                continue
            demand = replace(DemandDistribution.from_forecast(forecasts[site_id]), site_id=name)
            try:
                site = prepare_site(entry, demand, inputs.series_by_site[site_id])
                if prices is None and previous is None:
                    continue  # The prices are not published yet.
                if not isinstance(prices, PlanPrices):
                    raise InputError(str(prices or f"the provider no longer has prices for {day}"))
                submission = submissions.get(site_id)
                digests[name] = _compute_digest(demand, prices, site, entry, submission)
                state = self._build_state(demand, prices, site, entry, previous, inputs.now)
                is_current = digests[name] == self._digests[day].get(name)
                if not (previous and is_current and _has_planned_charge(previous, site, state)):
                    plan = compute_plan(demand, prices, site, replace(state, submission=submission))
                    plans[name] = replace(plan, relayed_site_digest=entry.relayed_site_digest)
            except ChargefedError as error:
                digests.pop(name, None)
                problems.append(entry.error or f"no plan for {day}: {error}")
                if previous and previous.outdated_reason != str(error):
                    plans[name] = replace(previous, outdated_reason=str(error))
        return plans, digests

    def _build_state(
        self,
        demand: DemandDistribution,
        prices: PlanPrices,
        site: Site,
        entry: SiteInput,
        previous: Plan | None,
        now: float,
    ) -> SiteState:
        """A plan that is made during its day starts at the current interval."""
        first = int(np.clip((now - demand.starts[0]) // demand.step_s, 0, len(demand.starts) - 1))
        start = int(demand.starts[first])
        plans = self._list_recent_plans(demand.site_id, site, start)
        charge_kwh = estimate_charge_kwh(site.battery, plans, entry.reading, start)
        if not first:
            return SiteState(charge_kwh)
        if previous and np.array_equal(previous.starts, demand.starts):
            schedule = previous.schedule
        else:
            schedule = _build_unmanaged_schedule(demand, prices, charge_kwh)
        executed = Schedule.from_dict({k: v[:first] for k, v in schedule.to_dict().items()})
        return SiteState(charge_kwh, executed=executed)

    def _load_submissions(
        self, starts: NDArray[np.int64], problems: list[str]
    ) -> dict[SiteId, Submission]:
        try:
            if (market := load_market(self._directory)) is None:
                return {}
            return {
                site_id: Submission(kwh, market.shortage_per_mwh, market.surplus_per_mwh)
                for site_id, kwh in load_submitted_import(self._directory, starts).items()
            }
        except (ChargefedError, OSError) as error:
            problems.append(f"plans ignore the imbalance penalty: {error}")
            return {}

    def _get_plan_name(self, site_id: SiteId, inputs: PlanningInputs) -> SiteId:
        """The plan of a station's only site has the station's name."""
        return site_id if len(inputs.series_by_site) > 1 else SiteId(self._station_id)

    def _get_plans(self, day: date) -> dict[SiteId, Plan]:
        if day not in self._plans_by_day:
            plans = load_day_plans(self._directory / PLANS_DIRECTORY / str(day))
            self._plans_by_day[day] = {plan.site_id: plan for plan in plans}
        return self._plans_by_day[day]

    def _list_recent_plans(self, name: SiteId, site: Site, timestamp: int) -> list[Plan]:
        day = get_local_day(timestamp, site.timezone)
        plans = (self._get_plans(day - timedelta(days=age)).get(name) for age in (2, 1, 0))
        return [plan for plan in plans if plan]

    def _write_page(self, plans_by_day: Sequence[Sequence[Plan]]) -> None:
        path = self._directory / PLAN_PAGE_FILE
        if plans_by_day:
            write_atomically(path, render_plan_page([p for plans in plans_by_day for p in plans]))
        else:
            path.unlink(missing_ok=True)


def _select_day_prices(
    prices: Prices | None, forecast: DayForecast
) -> PlanPrices | InputError | None:
    """Return None if the day's prices are not published yet."""
    starts, step_s = forecast.starts, forecast.resolution_minutes * 60
    if prices is None or is_unpublished(prices, int(starts[0]), int(starts[-1]) + step_s):
        return None
    try:
        return select_plan_prices(prices, starts, step_s, forecast.timezone)
    except InputError as error:
        return error


def _compute_digest(
    demand: DemandDistribution,
    prices: PlanPrices,
    site: Site,
    entry: SiteInput,
    submission: Submission | None,
) -> bytes:
    arrays = [demand.starts, demand.mean, demand.deciles, prices.per_mwh]
    arrays.append(np.array([prices.estimated_from or 0]))
    if submission:
        penalties = [submission.shortage_per_mwh, submission.surplus_per_mwh]
        arrays += [submission.import_kwh, np.array(penalties)]
    parts = [compute_site_digest(site), entry.relayed_site_digest, *(a.tobytes() for a in arrays)]
    return hashlib.sha256(b"".join(parts)).digest()


def _has_planned_charge(plan: Plan, site: Site, state: SiteState) -> bool:
    timestamp = plan.start + state.executed_count * plan.step_s
    planned_kwh = get_planned_charge_kwh(plan, site.battery, timestamp)
    deviation_kwh = abs(planned_kwh - (state.battery_kwh or 0))
    return deviation_kwh <= CHARGE_TOLERANCE * site.battery.capacity_kwh + 1e-6


def _build_unmanaged_schedule(
    demand: DemandDistribution, prices: PlanPrices, charge_kwh: float
) -> Schedule:
    """The schedule of intervals that passed without a plan. The planner fills in the limits."""
    kw, zeros = demand.mean / demand.step_hours, np.zeros(len(demand.mean))
    return Schedule(
        price_per_mwh=prices.per_mwh,
        demand_kw=kw,
        charging_kw=kw,
        battery_kw=zeros,
        grid_kw=kw,
        grid_limit_kw=zeros,
        grid_cap_kw=kw,
        safe_limit_kw=zeros,
        charger_limit_kw=zeros,
        battery_kwh=zeros + charge_kwh,
        reserve_kwh=zeros,
        waiting_kwh=zeros,
        shortfall_kwh=zeros,
    )

"""Building plans from a backtest's forecasts, and executing them on actual demand."""

from calendar import monthrange
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from datetime import date
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.day_grid import DAY_S
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.forecasting.metrics import forecast_last_week
from chargefed.forecasting.model import compute_issue_time
from chargefed.planning.control import MeterReadings, SiteController
from chargefed.planning.demand_distribution import DemandDistribution
from chargefed.planning.file_planning import read_joined_prices
from chargefed.planning.planner import schedule_site
from chargefed.planning.prices import Prices
from chargefed.planning.program import PlanningProblem, solve_problem
from chargefed.planning.site import MAX_KW, Battery, Site
from chargefed.planning.site_files import read_sites
from chargefed.planning.solver import Vector
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.local_time import list_interval_starts
from chargefed.tables.dates import DateOrder

ASSUMED_BATTERY_SHARE = 0.25
ASSUMED_DEMAND_CHARGE = 10
UNSERVED_PER_KWH = 0.5  # lost revenue, so that unserved demand never lowers the cost

STRATEGIES = {
    "unmanaged": "No management",
    "last_week": "Plans from last week's profile",
    "forecast": "Plans from the forecast",
    "foresight": "Perfect foresight",
}


@dataclass(frozen=True)
class Outcome:
    energy_cost: float
    demand_charges: float
    peak_kw: float
    unserved_kwh: float

    @property
    def cost(self) -> float:
        return self.energy_cost + self.demand_charges + UNSERVED_PER_KWH * self.unserved_kwh

    def to_dict(self) -> dict[str, float]:
        """The keys are those of report.json."""
        return {
            "cost": self.cost,
            "energy_cost": self.energy_cost,
            "demand_charges": self.demand_charges,
            "peak_kw": self.peak_kw,
            "unserved_kwh": self.unserved_kwh,
        }


def sum_outcomes(outcomes: Sequence[Outcome]) -> Outcome:
    """Sum every field, so `peak_kw` is the sum of the individual peaks."""
    return Outcome(*np.sum([astuple(outcome) for outcome in outcomes], axis=0).tolist())


@dataclass(frozen=True)
class Comparison:
    outcomes: Mapping[str, Outcome]  # by the keys of STRATEGIES

    def compute_saving(self, strategy: str = "forecast") -> float:
        return self.outcomes["unmanaged"].cost - self.outcomes[strategy].cost

    def compute_foresight_share(self, strategy: str = "forecast") -> float | None:
        """Return the saving relative to perfect foresight's, or None if that is negligible."""
        possible = self.compute_saving("foresight")
        return self.compute_saving(strategy) / possible if possible > 0.005 else None

    @property
    def saving_over_last_week(self) -> float:
        """The saving of plans from the forecast over plans from last week's profile."""
        return self.compute_saving() - self.compute_saving("last_week")


@dataclass(frozen=True)
class SiteReplay(Comparison):
    name: SiteId
    site: Site
    assumed: bool  # True if there is no site file and `site` is from `build_assumed_site`


@dataclass(frozen=True)
class Replay:
    days: tuple[date, ...]
    days_without_prices: tuple[date, ...]
    fleet: Comparison
    sites: tuple[SiteReplay, ...]


@dataclass(frozen=True)
class ReplayInputs:
    prices: Prices
    sites: Mapping[SiteId, Site] = field(default_factory=dict)

    @classmethod
    def from_files(
        cls,
        prices: Path,
        sites: Path | None,
        fleet: Sequence[DemandSeries],
        days: Sequence[date],
        date_order: DateOrder | None = None,
        area: str | None = None,
    ) -> Self:
        """Read and validate the files. Call this before training, so that errors come early."""
        zone, site_ids = fleet[0].timezone, [series.site_id for series in fleet]
        site_settings = read_sites(sites, site_ids) if sites else {}
        inputs = cls(read_joined_prices(prices, zone, date_order, area), site_settings)
        inputs.list_priced_days(days, zone)
        return inputs

    def list_priced_days(self, days: Sequence[date], zone: str) -> list[date]:
        starts = {day: list_interval_starts(day, zone, 15) for day in days}
        complete_days = [
            day for day in days if not np.isnan(self.prices.resample(starts[day], 900)).any()
        ]
        if not complete_days:
            first, last = int(starts[days[0]][0]), int(starts[days[-1]][-1])
            raise self.prices.build_range_error(first, last + 900, zone)
        return complete_days


def run_replay(
    forecasts: Sequence[DayForecast],
    actual_series: Sequence[DemandSeries],
    inputs: ReplayInputs,
    *,
    on_progress: Callable[[str], None] = lambda _: None,
) -> Replay:
    """`actual_series` has each site's complete series, including the days before `forecasts`."""
    forecast_days = sorted({forecast.day for forecast in forecasts})
    days = inputs.list_priced_days(forecast_days, actual_series[0].timezone)
    by_site_and_day = {(forecast.site_id, forecast.day): forecast for forecast in forecasts}
    replays = []
    for number, series in enumerate(actual_series, 1):
        on_progress(f"Replaying plans, site {number} of {len(actual_series)}")
        site = inputs.sites.get(series.site_id)
        site, assumed = site or build_assumed_site(series, forecast_days[0]), site is None
        keys = ((series.site_id, day) for day in days)
        site_forecasts = [by_site_and_day[key] for key in keys if key in by_site_and_day]
        outcomes = replay_site(site_forecasts, series, inputs.prices, site)
        replays.append(SiteReplay(outcomes, series.site_id, site, assumed))
    return Replay(
        days=tuple(days),
        days_without_prices=tuple(sorted(set(forecast_days) - set(days))),
        fleet=compare_strategies([site.outcomes for site in replays]),
        sites=tuple(replays),
    )


def compare_strategies(sites: Sequence[Mapping[str, Outcome]]) -> Comparison:
    return Comparison({key: sum_outcomes([site[key] for site in sites]) for key in STRATEGIES})


def build_assumed_site(
    series: DemandSeries, first_day: date, *, battery_share: float = ASSUMED_BATTERY_SHARE
) -> Site:
    """Size a battery on the peak of the 56 days before the issue time for `first_day`."""
    recent = series.until(compute_issue_time(first_day, series.timezone)).kwh
    recent = recent[-56 * 86400 // series.step_s :]
    peak_kw = max(7.0, float(np.nan_to_num(recent).max(initial=0)) * 3600 / series.step_s)
    power_kw = round(battery_share * peak_kw, 1)
    return Site(
        timezone=series.timezone,
        grid_limit_kw=MAX_KW,
        demand_charge_per_kw=ASSUMED_DEMAND_CHARGE,
        battery=Battery(capacity_kwh=2 * power_kw, power_kw=power_kw, initial_kwh=2 * power_kw),
    )


def replay_site(
    forecasts: Sequence[DayForecast],
    series: DemandSeries,
    prices: Prices,
    site: Site,
    *,
    reactive: bool = True,
) -> dict[str, Outcome]:
    """Bill each calendar month separately, from a peak of zero and pro rata by its days."""
    months: dict[str, list[Outcome]] = {key: [] for key in STRATEGIES}
    for month, group in groupby(forecasts, lambda f: (f.day.year, f.day.month)):
        month_forecasts = list(group)
        charge = site.demand_charge_per_kw * len(month_forecasts) / monthrange(*month)[1]
        billed = site.model_copy(update={"demand_charge_per_kw": charge, "month_peak_kw": 0.0})
        for key, outcome in _replay_month(
            month_forecasts, series, prices, billed, reactive
        ).items():
            months[key].append(outcome)
    return {
        key: replace(sum_outcomes(bills), peak_kw=max(bill.peak_kw for bill in bills))
        for key, bills in months.items()
    }


def _replay_month(
    forecasts: Sequence[DayForecast],
    series: DemandSeries,
    prices: Prices,
    site: Site,
    reactive: bool,
) -> dict[str, Outcome]:
    step_s, hours = series.step_s, series.step_s / 3600
    starts = np.concatenate([forecast.starts for forecast in forecasts])
    actual = np.nan_to_num(series.get_kwh_at(starts))
    price = prices.resample_complete(starts, step_s, site.timezone)

    def compute_outcome(metered: MeterReadings, outstanding_kwh: float = 0) -> Outcome:
        peak_kw = float(metered.grid_kwh.max()) / hours
        energy = float(metered.grid_kwh @ price + outstanding_kwh * price.mean()) / 1000
        unserved = float(metered.unserved_kwh.sum())
        return Outcome(energy, peak_kw * site.demand_charge_per_kw, peak_kw, unserved)

    def execute_plans(planning_forecasts: Sequence[DayForecast]) -> Outcome:
        controller = SiteController(site, step_s, reactive=reactive)
        grid, unserved = np.zeros(len(starts)), np.zeros(len(starts))
        for forecast in planning_forecasts:
            day_indices = np.searchsorted(starts, forecast.starts)
            # Only meter readings up to the issue time, on the day before, are available.
            is_metered = starts + step_s <= compute_issue_time(forecast.day, forecast.timezone)
            planned_site = site.model_copy(
                update={"month_peak_kw": grid[is_metered].max(initial=0) / hours}
            )
            schedule, _ = schedule_site(
                DemandDistribution.from_forecast(forecast), price[day_indices], planned_site
            )
            metered = controller.execute_schedule(schedule, actual[day_indices])
            grid[day_indices], unserved[day_indices] = metered.grid_kwh, metered.unserved_kwh
        drained = max(0, site.battery.initial_kwh - controller.stored_kwh)
        outstanding_kwh = drained / site.battery.one_way_efficiency + controller.waiting_kwh
        return compute_outcome(MeterReadings(grid, unserved), outstanding_kwh)

    capacity_kwh = np.minimum(site.compute_grid_limits_kw(starts, step_s), site.chargers_kw) * hours
    return {
        "unmanaged": compute_outcome(
            MeterReadings(np.minimum(actual, capacity_kwh), np.maximum(0, actual - capacity_kwh))
        ),
        "last_week": execute_plans(
            [forecast_last_week(series, forecast.day) for forecast in forecasts]
        ),
        "forecast": execute_plans(forecasts),
        "foresight": compute_outcome(*_solve_with_foresight(starts, step_s, actual, price, site)),
    }


def _solve_with_foresight(
    starts: NDArray[np.int64], step_s: int, actual: Vector, price_per_mwh: Vector, site: Site
) -> tuple[MeterReadings, float]:
    """Return the optimal month's meter readings, and the energy still to be bought after it.

    Like the other strategies, it may end with a depleted battery and pay for recharging at the
    mean price. An appended day with zero demand models that.
    """
    count, padding = len(starts), (0, DAY_S // step_s)
    limit_kw = np.pad(
        site.compute_grid_limits_kw(starts, step_s), padding, constant_values=site.grid_limit_kw
    )
    demand, price = np.pad(actual, padding), np.pad(price_per_mwh / 1000, padding, mode="mean")
    zeros = np.zeros(len(demand))
    limit, month = limit_kw * step_s / 3600, zeros.astype(np.intp)
    flows = solve_problem(PlanningProblem(site, step_s, demand, price, limit, zeros, zeros, month))
    return MeterReadings(flows.grid[:count], flows.unserved[:count]), float(
        flows.grid[count:].sum()
    )

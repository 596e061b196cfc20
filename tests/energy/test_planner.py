from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from pytest import approx

from chargefed.planning.control import SiteController
from chargefed.planning.files import compute_saving, summarise_plans
from chargefed.planning.planner import SiteState
from chargefed.planning.program import Submission
from tests.energy.factories import MIDNIGHT, make_plan, make_site

BATTERY = {"capacity_kwh": 10, "power_kw": 10, "round_trip_efficiency": 0.81}


def test_flexible_demand_is_shifted_to_the_negative_price():
    plan = make_plan(
        [11, 0, 0], [0, -400, 100], grid_limit_kw=11, flexible_share=1, max_delay_hours=2
    )
    assert plan.schedule.charging_kw == approx([0, 11, 0])
    assert (plan.summary.cost, plan.summary.unmanaged_cost) == approx((-4.40, 0))


def test_deferral_is_bounded_by_max_delay_and_flexible_share():
    plan = make_plan([10, 0, 0], [300, 200, 100], flexible_share=0.4, max_delay_hours=1)
    assert plan.schedule.charging_kw == approx([6, 4, 0])


def test_battery_cycles_only_when_the_price_spread_covers_its_losses():
    plan = make_plan([0, 20], [100, 200], battery=BATTERY)
    assert plan.schedule.battery_kw == approx([10, -8.1])
    assert compute_saving(plan.summary) == approx(8.1 * 0.2 - 10 * 0.1)
    assert not make_plan([0, 20], [100, 120], battery=BATTERY).schedule.battery_kw.any()


def test_full_battery_does_not_dissipate_energy_at_negative_prices():
    plan = make_plan([5], [-400], battery=BATTERY | {"initial_kwh": 10})
    assert plan.schedule.battery_kw == approx([0])
    assert plan.summary.cost == approx(-2)


def test_plan_at_negative_prices_is_no_worse_than_exhaustive_search():
    demand, prices = np.array([3, 8, 8, 1, 6]), np.array([-90, -100, -95, -20, 40])
    battery = BATTERY | {"round_trip_efficiency": 0.64, "initial_kwh": 8}
    flows = np.array(list(product(np.arange(-8, 11, 2), repeat=5)))
    stored = 8 + np.where(flows > 0, flows * 0.8, flows / 0.8).cumsum(axis=1)
    feasible = ((stored >= 0) & (stored <= 10) & (demand + flows >= 0)).all(axis=1)
    best = ((demand + flows)[feasible & (stored[:, -1] >= 8)] @ prices).min() / 1000
    assert make_plan(demand, prices, battery=battery).summary.cost <= best + 1e-6


def test_infeasible_demand_gives_the_minimum_shortfall():
    plan = make_plan([0, 30, 5], 100, grid_limit_kw=10, flexible_share=0.5, battery=BATTERY)
    assert plan.schedule.grid_kw == approx([10, 10, 10])
    assert plan.summary.shortfall_kwh == approx(35 - 20 - 8.1)
    assert compute_saving(plan.summary) is None


@pytest.mark.parametrize("spread", [0, 0.3])
def test_peak_below_month_peak_is_not_shaved(spread):
    site_settings = {"demand_charge_per_kw": 10, "month_peak_kw": 100, "flexible_share": 0.5}
    plan = make_plan([20, 80, 20], 100, spread=spread, battery=BATTERY, **site_settings)
    assert plan.schedule.grid_kw == approx([20, 80, 20])
    assert compute_saving(plan.summary) == approx(0)


def test_new_peak_is_shaved_exactly_to_month_peak():
    plan = make_plan([20, 80, 20], 100, battery=BATTERY, demand_charge_per_kw=10, month_peak_kw=75)
    assert plan.summary.peak_kw == approx(75)
    assert plan.summary.unmanaged_cost == approx(12 + 5 * 10)


def test_a_new_month_starts_its_own_peak():
    start = MIDNIGHT + 17 * 86400 - 3600
    plan = make_plan([50, 30], 0, start=start, demand_charge_per_kw=10, month_peak_kw=100)
    assert plan.summary.cost == approx(300)


def test_the_grid_limit_is_held_at_the_chosen_quantile():
    site_settings = {"spread": 0.5, "grid_limit_kw": 25, "flexible_share": 1}
    quantile_plan = make_plan([20, 0], [10, 500], **site_settings)  # q90 is 28
    assert quantile_plan.schedule.grid_kw == approx([17, 3])
    assert make_plan(
        [20, 0], [10, 500], limit_quantile=0.5, **site_settings
    ).schedule.grid_kw == approx([20, 0])
    inflexible_summary = make_plan([20, 0], 10, spread=0.5, grid_limit_kw=25).summary
    assert (inflexible_summary.shortfall_kwh, inflexible_summary.at_risk_kwh) == approx((0, 3))


@pytest.mark.parametrize(
    ("window", "hours"),
    [
        ({"start": "17:00", "end": "19:00"}, [17, 18]),
        ({"start": "7:30", "end": "8:15"}, [7, 8]),
        ({"start": "23:00", "end": "24:00"}, [23]),
        ({"start": "22:00", "end": "02:00", "days": ["Wednesday"]}, [0, 1]),
        ({"start": "2026-01-15T05:00", "end": "2026-01-15T05:00Z"}, [5]),
    ],
)
def test_limits_vary_by_time(window, hours):
    plan = make_plan([10] * 24, 50, limits=[window | {"grid_limit_kw": 4}])
    assert np.flatnonzero(plan.schedule.grid_kw < 5).tolist() == hours


@pytest.mark.parametrize(
    ("invalid_settings", "cause"),
    [
        ({"grid_limit": 5}, "grid_limit"),
        ({"flexible_share": 30}, "flexible_share"),
        ({"timezone": "Amsterdam"}, "unknown time zone"),
        ({"battery": BATTERY | {"initial_kwh": 11}}, "more than capacity"),
        ({"limits": [{"start": 17, "end": 19, "grid_limit_kw": 1}]}, "clock time"),
        ({"limits": [{"start": "1:00", "end": "2:00", "grid_limit_kw": 5000}]}, "only lower"),
        ({"chargers": [{"id": "a", "max_kw": 11}, {"id": "A", "max_kw": 11}]}, "same id"),
    ],
)
def test_invalid_site_settings_are_rejected_with_their_cause(invalid_settings, cause):
    with pytest.raises(ValidationError, match=cause):
        make_site(**invalid_settings)


def test_controller_enforces_the_cap_when_demand_exceeds_the_forecast():
    site_settings = {"demand_charge_per_kw": 10, "month_peak_kw": 12}
    site_settings["battery"] = BATTERY | {"initial_kwh": 10}
    schedule = make_plan([10, 10, 10, 10], 50, **site_settings).schedule
    actual = np.array([10.0, 20, 5, 5])
    assert SiteController(make_site(**site_settings), 3600).execute_schedule(
        schedule, actual
    ).grid_kwh.max() == approx(12)
    open_loop_controller = SiteController(make_site(**site_settings), 3600, reactive=False)
    assert open_loop_controller.execute_schedule(schedule, actual).grid_kwh == approx(actual)


def test_serving_deferred_demand_sets_no_new_peak():
    site_settings = {"demand_charge_per_kw": 10, "flexible_share": 0.5, "max_delay_hours": 2}
    plan = make_plan([40, 40, 0, 0], 50, spread=1, **site_settings)
    metered = SiteController(make_site(**site_settings), 3600).execute_schedule(
        plan.schedule, np.array([30.0, 30, 10, 0])
    )
    assert metered.grid_kwh.max() <= plan.summary.peak_kw + 1e-6
    assert metered.grid_kwh.sum() == approx(70)


@pytest.mark.parametrize(("second_price", "expected_kw"), [(50, [10, 0]), (30, [0, 10])])
def test_plan_leaves_the_submitted_schedule_only_if_that_beats_the_penalty(
    second_price, expected_kw
):
    state = SiteState(submission=Submission(np.array([10.0, 0]), 40, 20))
    plan = make_plan([10, 0], [100, second_price], flexible_share=1, state=state)
    assert plan.schedule.grid_kw == approx(expected_kw)
    assert plan.summary.imbalance_cost == approx(expected_kw[1] * 0.06)


def test_battery_below_initial_kwh_is_recharged_as_far_as_the_connection_allows():
    battery = BATTERY | {"initial_kwh": 10}
    plan = make_plan([8, 8], 50, grid_limit_kw=10, battery=battery, state=SiteState(battery_kwh=1))
    assert plan.schedule.battery_kwh == approx([2.8, 4.6])
    assert plan.summary.shortfall_kwh == 0


def rounded_floats(high):
    return st.floats(0, high).map(lambda value: round(value, 3))


@st.composite
def planning_cases(draw):
    count = draw(st.integers(1, 30))
    capacity = draw(rounded_floats(100))
    site_settings = {
        "grid_limit_kw": draw(rounded_floats(80)) + 1,
        "demand_charge_per_kw": draw(st.sampled_from([0, 0.5, 150])),
        "month_peak_kw": draw(rounded_floats(60)),
        "flexible_share": draw(rounded_floats(1)),
        "max_delay_hours": draw(rounded_floats(6)),
        "max_periods": draw(st.integers(5, 30)),
        "limits": [{"start": "02:00", "end": "03:00", "grid_limit_kw": draw(rounded_floats(1))}],
        "chargers": [{"id": str(n), "max_kw": 22} for n in range(draw(st.integers(0, 4)))],
        "battery": {
            "capacity_kwh": capacity,
            "power_kw": draw(rounded_floats(50)),
            "round_trip_efficiency": 1 - draw(rounded_floats(0.5)),
            "initial_kwh": capacity * draw(rounded_floats(1)),
        },
    }
    demand = draw(st.lists(rounded_floats(40), min_size=count, max_size=count))
    prices = draw(st.lists(st.integers(-500, 4000), min_size=count, max_size=count))
    return np.array(demand), prices, draw(st.sampled_from([15, 30, 60])), site_settings


@settings(max_examples=120)
@given(planning_cases(), st.sampled_from([0, 0.8]))
def test_plans_conserve_energy_and_keep_every_limit(case, spread):
    demand, prices, minutes, site_settings = case
    plan = make_plan(demand, prices, minutes=minutes, spread=spread, **site_settings)
    site, schedule, hours, tolerance = make_site(**site_settings), plan.schedule, minutes / 60, 1e-4
    battery, served = site.battery, schedule.charging_kw * hours

    assert served.sum() + plan.summary.shortfall_kwh == approx(demand.sum(), abs=tolerance)
    assert schedule.grid_kw == approx(schedule.charging_kw + schedule.battery_kw, abs=tolerance)
    assert (
        schedule.grid_kw <= site.compute_grid_limits_kw(plan.starts, plan.step_s) + tolerance
    ).all()
    assert (schedule.charging_kw <= site.chargers_kw + tolerance).all()

    handled = served + schedule.shortfall_kwh
    assert (handled >= (1 - site.flexible_share) * demand - tolerance).all()
    assert (handled.cumsum() <= demand.cumsum() + tolerance).all()
    delay_intervals = int(site.max_delay_hours / hours + 1e-9)
    for index in range(delay_intervals, len(demand)):
        overdue = (
            demand[: index + 1].sum()
            - site.flexible_share * demand[index - delay_intervals + 1 : index + 1].sum()
        )
        assert handled[: index + 1].sum() >= overdue - tolerance

    # This holds only if no interval has both charging and discharging.
    flow, efficiency = schedule.battery_kw * hours, battery.one_way_efficiency
    stored = battery.initial_kwh + np.where(flow > 0, flow * efficiency, flow / efficiency).cumsum()
    assert schedule.battery_kwh == approx(stored, abs=tolerance)
    assert -tolerance <= stored.min() <= stored.max() <= battery.capacity_kwh + tolerance
    assert stored[-1] >= battery.initial_kwh - tolerance
    assert np.abs(schedule.battery_kw).max() <= battery.power_kw + tolerance

    for index, grid_limit_kw in enumerate(schedule.grid_limit_kw):
        second = index * plan.step_s
        watts = sum([w for s, w in charger.periods if s <= second][-1] for charger in plan.chargers)
        assert watts / 1000 <= grid_limit_kw + tolerance
    assert max(len(charger.periods) for charger in plan.chargers) <= site.max_periods

    capacity_kwh = np.minimum(schedule.grid_limit_kw, site.chargers_kw) * hours
    if (demand * (1 + spread) <= capacity_kwh).all():
        assert plan.summary.cost <= plan.summary.unmanaged_cost + tolerance


@given(planning_cases(), st.booleans(), st.floats(0, 3))
def test_the_controller_loses_no_energy_and_keeps_the_grid_limit(case, reactive, demand_scale):
    demand, prices, minutes, site_settings = case
    site_settings["battery"]["round_trip_efficiency"] = 1
    schedule = make_plan(demand, prices, minutes=minutes, spread=0.5, **site_settings).schedule
    controller = SiteController(make_site(**site_settings), minutes * 60, reactive=reactive)
    actual = demand[::-1] * demand_scale
    metered = controller.execute_schedule(schedule, actual)

    charge_gain = controller.stored_kwh - site_settings["battery"]["initial_kwh"]
    delivered = actual.sum() - metered.unserved_kwh.sum() - controller.waiting_kwh
    assert metered.grid_kwh.sum() == approx(delivered + charge_gain, abs=1e-6)
    assert (metered.grid_kwh <= schedule.grid_limit_kw * minutes / 60 + 1e-6).all()
    assert metered.grid_kwh.min() >= -1e-9
    assert -1e-6 <= controller.stored_kwh <= site_settings["battery"]["capacity_kwh"] + 1e-6


@given(planning_cases())
def test_exact_forecast_is_executed_as_scheduled(case):
    demand, prices, minutes, site_settings = case
    site_settings |= {"grid_limit_kw": 5000, "limits": [], "chargers": []}
    schedule = make_plan(demand, prices, minutes=minutes, **site_settings).schedule
    metered = SiteController(make_site(**site_settings), minutes * 60).execute_schedule(
        schedule, demand
    )
    assert metered.grid_kwh == approx(schedule.grid_kw * minutes / 60, abs=1e-4)


def test_summary_separates_the_demand_charge():
    totals = summarise_plans([make_plan([10, 30], 100, demand_charge_per_kw=10, month_peak_kw=20)])
    assert (totals["cost"], totals["demand_charge"]) == approx((104, 100))
    assert totals["sites"][0]["unmanaged_demand_charge"] == approx(100)


def test_reserve_is_not_discharged_in_the_last_interval():
    battery = {"capacity_kwh": 20, "power_kw": 20}
    prices = [20] * 8 + [150] * 8 + [100] * 7 + [70]
    schedule = make_plan(
        [30] * 24, prices, spread=1, demand_charge_per_kw=10, battery=battery, month_peak_kw=45
    ).schedule
    assert (schedule.reserve_kwh[-1], schedule.battery_kwh[-1]) == approx((20, 20))

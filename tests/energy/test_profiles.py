import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ocpp.messages import MessageType, get_validator
from pydantic import ValidationError
from pytest import approx

from chargefed.planning.chargers import merge_periods
from chargefed.planning.files import (
    encode_file_name,
    format_plan_csv,
    list_plan_warnings,
    write_plans,
)
from chargefed.planning.profiles import build_fallback_profile, build_planned_profile, encode_ocpp16
from chargefed.protocol import energy_pb2
from chargefed.protocol.plan_codec import decode_plan, encode_plan
from chargefed.runtime.errors import InputError, PeerError
from tests.energy.charge_point import ProfileStack
from tests.energy.factories import MIDNIGHT, make_plan, make_site

DAY_S = 86400
BATTERY = {"capacity_kwh": 100, "power_kw": 40, "initial_kwh": 100}
CHARGERS = [
    {"id": "a", "max_kw": 22, "max_periods": 6},
    {"id": "b", "max_kw": 22, "unit": "A"},
    {"id": "c", "max_kw": 7.4, "unit": "A", "phases": 1},
]


def make_multi_charger_plan(start=MIDNIGHT):
    rng = np.random.default_rng(0)
    demand, prices = rng.uniform(0, 6, 96), rng.normal(80, 60, 96)
    site_settings = {"grid_limit_kw": 30.7, "flexible_share": 0.6, "chargers": CHARGERS}
    return make_plan(demand, prices, minutes=15, start=start, **site_settings)


def make_chargers(count, max_kw=11, **settings):
    return [{"id": f"bay-{n}", "max_kw": max_kw, **settings} for n in range(count)]


def install_plan(plan, stacks, *, fallback_only=False):
    for limits, stack in zip(plan.chargers, stacks, strict=True):
        if fallback := build_fallback_profile(limits):
            assert stack.install_profile(encode_ocpp16(fallback))
        if not fallback_only:
            assert stack.install_profile(encode_ocpp16(build_planned_profile(plan, limits)))
    return stacks


def list_limits_kw(stacks, timestamps):
    return np.array([[stack.get_limit_kw(t) for stack in stacks] for t in timestamps])


def test_equal_limits_make_one_period_that_is_rounded_down_and_ends():
    plan = make_plan([9, 9], 50, minutes=15, grid_limit_kw=7.36055)
    profile = encode_ocpp16(build_planned_profile(plan, plan.chargers[0]))["csChargingProfiles"]
    assert "validFrom" not in profile
    assert profile["validTo"] == "2026-01-14T23:30:00Z"
    assert profile["chargingSchedule"] == {
        "startSchedule": "2026-01-14T23:00:00Z",
        "duration": 1800,
        "chargingRateUnit": "W",
        "chargingSchedulePeriod": [{"startPeriod": 0, "limit": 7360.5}],
    }


def test_tomorrows_profile_replaces_neither_todays_nor_the_fallback():
    today, tomorrow = make_multi_charger_plan(), make_multi_charger_plan(MIDNIGHT + 86400)
    profiles = [build_planned_profile(plan, plan.chargers[0]) for plan in (today, tomorrow)]
    profiles.append(build_fallback_profile(today.chargers[0]))
    assert len({p.level for p in profiles}) == len({p.id for p in profiles}) == 3


@pytest.mark.parametrize("day_count", [2, 3, 7])
@pytest.mark.parametrize("first_day", [0, 1])
def test_plan_for_one_day_overrides_a_longer_plan_without_cancelling_it(day_count, first_day):
    start, stack = MIDNIGHT + first_day * DAY_S, ProfileStack(99)
    for offset, length, kw in [
        (0, day_count, 20),
        (day_count - 1, 1, 30),
        (day_count, day_count, 40),
    ]:
        plan = make_plan([1] * 24 * length, 50, start=start + offset * DAY_S, grid_limit_kw=kw)
        install_plan(plan, [stack])
    limits = [stack.get_limit_kw(start + day * DAY_S) for day in range(2 * day_count)]
    assert limits == [20] * (day_count - 1) + [30] + [40] * day_count


def test_the_fallback_keeps_the_grid_limit_and_exists_only_where_it_is_needed():
    watts, three_phase, one_phase = (c.fallback[0][1] for c in make_multi_charger_plan().chargers)
    assert 30_000 < watts + 690 * three_phase + 230 * one_phase <= 30_700
    assert not any(c.fallback for c in make_plan([1, 1], 50, chargers=CHARGERS).chargers)


def test_shares_below_the_minimum_current_give_one_site_level_profile():
    plan = make_plan([20] * 24, 50, grid_limit_kw=30, chargers=make_chargers(14))
    (limits,) = plan.chargers
    assert limits.charger_id == "site"
    assert limits.periods == limits.fallback == ((0, 30_000),)
    assert "only a site-level profile" in list_plan_warnings(plan)[0]


@pytest.mark.parametrize("day", ["2025-10-01", "2026-01-15"])
def test_dated_limit_never_enters_the_fallback(day):
    window = {"start": f"{day}T08:00", "end": f"{day}T09:00", "grid_limit_kw": 0}
    plan = make_plan([5] * 24, 50, grid_limit_kw=20, chargers=make_chargers(2), limits=[window])
    assert [limits.fallback for limits in plan.chargers] == [((0, 10_000),)] * 2


def test_recurring_zero_limit_stops_the_fallback_only_around_its_window():
    window = {"start": "17:00", "end": "19:00", "days": ["thu"], "grid_limit_kw": 0}
    plan = make_plan([5] * 24, 50, chargers=make_chargers(1), limits=[window])
    stacks = install_plan(plan, [ProfileStack(11)], fallback_only=True)
    winter, summer = MIDNIGHT, MIDNIGHT + 26 * 7 * DAY_S - 3600
    for thursday, stopped_hours in [(winter, [16, 17, 18]), (summer, [17, 18, 19])]:
        limits = list_limits_kw(stacks, thursday + 3600 * np.arange(7 * 24))[:, 0]
        assert np.flatnonzero(limits < 11).tolist() == stopped_hours


def test_price_alone_never_stops_a_charger():
    chargers = make_chargers(1, 50, min_kw=0)
    plan = make_plan([0.3, 0, 0], [300, 200, 10], flexible_share=0.3, chargers=chargers)
    assert plan.schedule.waiting_kwh[:2] == approx(0.09)
    assert plan.chargers[0].periods == ((0, 35_000), (7200, 50_000))


def test_battery_power_counts_only_with_a_load_manager():
    site = {"grid_limit_kw": 15, "battery": BATTERY, "chargers": make_chargers(2, 50)}
    demand = [0, 40] + [0] * 6
    plan = make_plan(demand, 50, **site)
    stacks = install_plan(plan, [ProfileStack(50), ProfileStack(50)])
    assert list_limits_kw(stacks, plan.starts).sum(axis=1).max() == 15
    assert plan.summary.profile_cut_kwh == approx(25)
    assert "load_manager = true" in list_plan_warnings(plan)[0]

    managed_plan = make_plan(demand, 50, load_manager=True, **site)
    assert managed_plan.chargers[0].periods == ((0, 55_000),)
    assert not list_plan_warnings(managed_plan)


def test_too_few_periods_for_a_zero_limit_are_refused():
    window = {"start": "02:00", "end": "03:00", "grid_limit_kw": 0}
    with pytest.raises(InputError, match=r"max_periods is 2, but .* need 3"):
        make_plan([1] * 24, 50, max_periods=2, limits=[window])


@pytest.mark.parametrize(
    ("site_settings", "cause"),
    [
        ({"profiles": {"preset": "abb"}}, "preset must be"),
        ({"profiles": {"stack_levels": [2, 1]}}, "ascending"),
        (
            {"profiles": {"preset": "tx-default"}, "chargers": make_chargers(1)},
            "needs `connectors`",
        ),
        ({"profiles": {"preset": "level-0", "operator_limit": {"kw": 5}}}, "operator_limit"),
        (
            {
                "profiles": {"preset": "level-0"},
                "chargers": make_chargers(1, profiles={"operator_limit": {"kw": 5}}),
            },
            "operator_limit",
        ),
    ],
)
def test_invalid_profile_settings_are_refused(site_settings, cause):
    with pytest.raises(ValidationError, match=cause):
        make_site(**site_settings)


def test_site_without_chargers_keeps_its_operator_limit():
    plan = make_plan([20, 20], 50, profiles={"operator_limit": {"kw": 12, "stack_level": 2}})
    (limits,) = plan.chargers
    assert (limits.periods, limits.stack_levels[0]) == (((0, 12_000),), 3)
    assert plan.summary.shortfall_kwh == pytest.approx(16)


@pytest.mark.parametrize(("directory", "version"), [("ocpp16", "1.6"), ("ocpp201", "2.0.1")])
def test_summary_has_a_valid_preflight_request(tmp_path, directory, version):
    write_plans(tmp_path, [make_plan([1, 1], 50)])
    request = json.loads((tmp_path / "summary.json").read_text())["preflight"][directory]
    get_validator(MessageType.Call, request["action"], version).validate(request["payload"])


def test_removed_profile_keeps_its_clear_request(tmp_path):
    write_plans(tmp_path, [make_plan([1, 1], 50, chargers=make_chargers(2))])
    write_plans(tmp_path, [make_plan([1, 1], 50, chargers=make_chargers(1))])
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["withdrawn_profiles"] == ["ocpp16/bay-1.json", "ocpp201/bay-1.json"]
    for path in summary["withdrawn_profiles"]:
        assert (tmp_path / "clear" / path).exists()
        assert not (tmp_path / path).exists()


def test_dated_limit_that_needs_a_load_manager_does_not_withdraw_the_fallbacks(tmp_path):
    window = {"start": "2026-01-15T08:00", "end": "2026-01-15T09:00", "grid_limit_kw": 5}
    for limits in ([], [window]):
        plan = make_plan([1] * 24, 50, grid_limit_kw=20, chargers=make_chargers(2), limits=limits)
        write_plans(tmp_path, [plan])
    withdrawn_paths = json.loads((tmp_path / "summary.json").read_text())["withdrawn_profiles"]
    assert withdrawn_paths == [f"ocpp{v}/bay-{n}.json" for v in (16, 201) for n in (0, 1)]


@st.composite
def charger_settings(draw):
    max_kw = draw(st.sampled_from([3.7, 7.4, 11, 22, 50, 150]))
    presets = draw(st.lists(st.sampled_from(["amperes", "tx-default", "level-1"]), unique=True))
    return {
        "max_kw": max_kw,
        "phases": 1 if max_kw < 11 else 3,
        "connectors": draw(st.integers(1, 2)),
        "min_kw": draw(st.sampled_from([0, 5, None])) if max_kw >= 50 else None,
        "profiles": {"preset": presets},
    }


@st.composite
def site_settings(draw):
    grid_limit_kw = draw(st.integers(10, 2000)) / 10
    recurring, dated = (grid_limit_kw * draw(st.sampled_from([0, 0.1, 0.6, 1])) for _ in range(2))
    chargers = draw(st.lists(charger_settings(), max_size=5))
    return {
        "grid_limit_kw": grid_limit_kw,
        "flexible_share": draw(st.sampled_from([0, 0.3, 1])),
        "demand_charge_per_kw": draw(st.sampled_from([0, 10])),
        "max_periods": draw(st.integers(5, 24)),
        "battery": BATTERY | {"initial_kwh": draw(st.sampled_from([0, 100]))},
        "chargers": [{"id": str(n), **charger} for n, charger in enumerate(chargers)],
        "limits": [
            {"start": "17:00", "end": "20:00", "grid_limit_kw": recurring},
            {"start": "2026-01-15T05:00", "end": "2026-01-15T07:00", "grid_limit_kw": dated},
        ],
    }


@settings(max_examples=150)
@given(site_settings(), st.integers(0, 2**32))
def test_profiles_keep_the_connection_and_stop_no_charger_that_the_grid_allows(values, seed):
    rng, site = np.random.default_rng(seed), make_site(**values)
    demand = rng.uniform(0, 1.3 * site.grid_limit_kw, 24) * rng.integers(0, 2, 24)
    plan = make_plan(demand, rng.normal(60, 100, 24), spread=rng.choice([0, 0.8]), **values)
    is_site_level = plan.chargers[0].charger_id == "site"
    if is_site_level:
        stacks = [ProfileStack(sum(c.max_kw for c in site.chargers) or np.inf)]
        assert len(plan.notes) == bool(site.chargers)
    else:
        stacks = [
            ProfileStack(c.max_kw, phases=c.phases, connectors=c.connectors) for c in site.chargers
        ]
    # The grid allows charging if it covers the minimum of some charger, as the profile rounds it.
    minimums = np.array([charger.min_share_kw for charger in site.configured_chargers] or [0.69])
    install_plan(plan, stacks)

    limits_kw, grid_limit_kw = list_limits_kw(stacks, plan.starts), plan.schedule.grid_limit_kw
    assert (limits_kw.sum(axis=1) <= grid_limit_kw + 1e-6).all()
    if site.chargers:
        assert (limits_kw.sum(axis=1) + plan.schedule.battery_kw <= grid_limit_kw + 1e-4).all()
    allowed_limits_kw = limits_kw[grid_limit_kw >= minimums.min()]
    assert (allowed_limits_kw > 0).all()
    if not is_site_level:
        six_amperes_kw = [1.38 * c.phases if c.min_kw is None else c.min_kw for c in site.chargers]
        assert (allowed_limits_kw >= np.array(six_amperes_kw) - 1e-6).all()

    if site.chargers:  # On the next day, only the fallback applies.
        starts = plan.starts + DAY_S
        limits_kw, grid_limit_kw = (
            list_limits_kw(stacks, starts),
            site.compute_grid_limits_kw(starts, 3600),
        )
        assert (limits_kw.sum(axis=1) <= grid_limit_kw + 1e-6).all()
        # 16:00 in winter is 17:00 in summer, and a recurring profile is in UTC.
        is_allowed = (grid_limit_kw >= minimums.min()) & (np.arange(24) != 16)
        assert (limits_kw[is_allowed] > 0).all()


def test_merged_periods_stay_between_planned_charging_and_the_safe_limit():
    target_kw, safe_kw = np.array([0.0, 8, 0, 5]), np.array([10.0, 10, 10, 5])
    period_starts, limits = merge_periods(target_kw, safe_kw, target_kw, 2)
    allowed = np.repeat(limits, np.diff(period_starts, append=4))
    assert len(limits) == 2
    assert ((target_kw <= allowed) & (allowed <= safe_kw)).all()


def test_charging_that_no_profile_can_allow_is_reported():
    plan = make_plan([3, 3], 50, grid_limit_kw=3, chargers=[{"id": "a", "max_kw": 11}])
    assert plan.summary.profile_cut_kwh == 6


def test_plan_codec_round_trips():
    sent = make_multi_charger_plan()
    received = decode_plan(encode_plan(sent))
    assert (received.chargers, received.summary) == (sent.chargers, sent.summary)
    assert format_plan_csv([received]) == format_plan_csv([sent])


@pytest.mark.parametrize(
    "corrupt_message",
    [
        lambda message: message.schedule["grid_kw"].values.pop(),
        lambda message: message.summary.pop("cost"),
        lambda message: message.chargers[0].limits.__setitem__(0, float("nan")),
        lambda message: message.chargers[0].seconds.__setitem__(0, 60),
        lambda message: message.chargers.append(message.chargers[0]),
        lambda message: setattr(message, "timezone", "../etc"),
        lambda message: setattr(message, "step_s", 0),
        lambda message: setattr(message, "site", ""),
        lambda message: setattr(message, "price_estimated_from", 2**62),
        lambda message: setattr(message.chargers[0], "purpose", "TxProfile"),
        lambda message: message.chargers[0].ClearField("stack_levels"),
        lambda message: message.chargers[0].fallback_limits.append(1),
    ],
)
def test_decode_plan_rejects_a_malformed_plan(corrupt_message):
    message = energy_pb2.Plan.FromString(encode_plan(make_plan([1, 2], 50)))
    corrupt_message(message)
    with pytest.raises(PeerError):
        decode_plan(message.SerializeToString())


@given(st.text(max_size=200), st.text(max_size=200))
def test_encode_file_name_is_safe_and_injective(first_name, second_name):
    name = encode_file_name(first_name)
    assert 0 < len(name) <= 150
    assert "/" not in name
    assert not name.startswith(".")
    assert (name == encode_file_name(second_name)) == (first_name == second_name)

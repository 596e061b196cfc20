"""A week of a station's plans and re-plans, sent to charge points through a back office."""

import json
from contextlib import AsyncExitStack
from datetime import timedelta

import numpy as np
import pytest

from chargefed.runtime.local_time import format_local_time
from tests.energy.charge_point import ProfileStack, connect_charge_point, parse_time
from tests.energy.factories import DAY, MIDNIGHT, ZONE
from tests.energy.stations import (
    DAY_S,
    HOUR_S,
    PlanningStation,
    format_site,
    make_price_relay,
    write_input_file,
)

GRID_LIMIT_KW, OPERATOR_LIMIT_KW = 30, 12
CHARGER_IDS = ("a", "b")
CHARGERS = "".join(f'[[chargers]]\nid = "{n}"\nmax_kw = 22\nconnectors = 2\n' for n in CHARGER_IDS)
OPERATOR_PROFILE = {
    "connectorId": 0,
    "csChargingProfiles": {
        "chargingProfileId": 1,
        "stackLevel": 0,
        "chargingProfilePurpose": "ChargePointMaxProfile",
        "chargingProfileKind": "Absolute",
        "chargingSchedule": {
            "startSchedule": "2025-01-01T00:00:00Z",
            "chargingRateUnit": "W",
            "chargingSchedulePeriod": [{"startPeriod": 0, "limit": 1000 * OPERATOR_LIMIT_KW}],
        },
    },
}


def format_dated_limit(start, grid_limit_kw):
    bounds = (format_local_time(timestamp, ZONE) for timestamp in (start, start + 2 * HOUR_S))
    return "[[limits]]\nstart = {}\nend = {}\ngrid_limit_kw = {}\n".format(*bounds, grid_limit_kw)


@pytest.mark.anyio
@pytest.mark.parametrize("version", ["ocpp16", "ocpp201"])
@pytest.mark.parametrize(
    ("profile_settings", "firmware"),
    [
        ("", {}),
        ('preset = "level-0"', {"max_level": 0}),
        ('preset = ["level-1", "amperes"]', {"max_level": 1, "units": ["A"]}),
        ('preset = "tx-default"', {"purposes": ["TxDefaultProfile"]}),
        (f"operator_limit = {{ kw = {OPERATOR_LIMIT_KW} }}", {}),
    ],
)
async def test_week_of_plans_and_replans_is_accepted_and_enforced(
    tmp_path, version, profile_settings, firmware
):
    rng, has_operator_limit = np.random.default_rng(3), "operator_limit" in profile_settings
    station = PlanningStation(tmp_path, rng.uniform(0, 20, 24))
    prices, site_path = rng.normal(80, 50, 8 * 24), tmp_path / "sites" / "depot.toml"
    site_text = format_site(
        GRID_LIMIT_KW, f"flexible_share = 0.6\n[profiles]\n{profile_settings}\n"
    )
    write_input_file(site_path, site_text + CHARGERS)
    stacks = {name: ProfileStack(22, connectors=2, **firmware) for name in CHARGER_IDS}
    if has_operator_limit:
        assert all(stack.install_profile(OPERATOR_PROFILE) for stack in stacks.values())
    sent_payloads, sent_count, zero_hour_count = {}, 0, 0

    async with AsyncExitStack() as exit_stack:
        back_offices = {
            name: await exit_stack.enter_async_context(connect_charge_point(stack, version))
            for name, stack in stacks.items()
        }

        async def send_changed_profiles(day, now):
            directory, summary = tmp_path / "plans" / str(day), station.read_summary(day)
            if now < parse_time(summary["sites"][0]["send_from"]):
                return 0
            count = 0
            for path in summary["profiles"]:
                key = path if "fallback" in path else (day, path)
                payload = (directory / path).read_text()
                if path.startswith(version) and sent_payloads.get(key) != payload:
                    name = path.rpartition("/")[2].removesuffix(".json")
                    assert await back_offices[name].send_files(directory, path, now) == "Accepted"
                    sent_payloads[key], count = payload, count + 1
            return count

        for day_index, hour in np.ndindex(7, 24):
            now, day = MIDNIGHT + day_index * DAY_S + hour * HOUR_S, DAY + timedelta(days=day_index)
            if hour == 15:  # The grid operator cuts the limit for this evening.
                limit = format_dated_limit(now + 3 * HOUR_S, 20 * (day_index % 2))
                write_input_file(site_path, site_text + CHARGERS + limit)
            if hour in (0, 13, 15):
                station.prices = make_price_relay(prices[: 24 * (day_index + 1 + (hour >= 13))])
                (plan,), tomorrows_plans = station.update_plans(now)
                assert not station.problems
                for offset in range(1 + len(tomorrows_plans)):
                    sent_count += await send_changed_profiles(day + timedelta(days=offset), now)

            limits_kw = [stack.get_limit_kw(now) for stack in stacks.values()]
            grid_limit_kw = 20 * (day_index % 2) if hour in (18, 19) else GRID_LIMIT_KW
            assert sum(limits_kw) <= grid_limit_kw
            assert min(limits_kw) >= 4.14 or grid_limit_kw == 0
            zero_hour_count += not any(limits_kw)
            for kw, limits in zip(limits_kw, plan.chargers, strict=True):
                expected = [limit for s, limit in limits.periods if s <= hour * HOUR_S][-1]
                multiplier = (690 if limits.unit == "A" else 1) * (1 + ("Tx" in limits.purpose))
                assert kw == pytest.approx(expected * multiplier / 1000)
                assert kw <= OPERATOR_LIMIT_KW or not has_operator_limit

        # Without further plans, the fallback keeps the connection and stops nobody.
        limits_kw = [stack.get_limit_kw(now + 30 * DAY_S) for stack in stacks.values()]
        assert 20 < sum(limits_kw) <= GRID_LIMIT_KW

        site_path.unlink()
        station.update_plans(now)
        for path in tmp_path.glob(f"plans/*/clear/{version}/**/*.json"):
            await back_offices[path.stem].clear_profile(json.loads(path.read_text()))
    assert sent_count >= 2 * 14
    assert zero_hour_count == 8
    for stack in stacks.values():
        assert [profile.id for profile in stack.profiles] == [1] * has_operator_limit

"""The provider and the stations follow the clock that is passed in."""

from datetime import timedelta

import pytest

from chargefed.runtime.clock import SYSTEM_CLOCK, SimulatedClock
from chargefed.runtime.local_time import get_local_day
from csp_server.storage import history
from tests.support.in_process_federation import create_in_process_federation, wait_until
from tests.support.subprocess_federation import TIMEZONE, SubprocessFederation, wait_until_blocking

DAY_S = 86_400


def create_clock(directory, offset_days):
    clock = SimulatedClock(directory / "clock")
    clock.set_time(SYSTEM_CLOCK.now() + offset_days * DAY_S)
    return clock


@pytest.mark.anyio
@pytest.mark.parametrize("offset_days", [-100, 100])
async def test_weekly_campaigns_outlast_sessions_and_certificates(tmp_path, offset_days):
    clock = create_clock(tmp_path, offset_days)
    tables = {"federation": {"max_rounds": 1}, "limits": {"certificate_days": 10}}
    async with create_in_process_federation(tmp_path, clock=clock, **tables) as federation:
        federation.start_provider()
        for name in "ab":
            await federation.start_station(name)
        for campaign in (1, 2, 3):
            await wait_until(
                lambda expected=campaign: (
                    federation.run_query(history.get_delivered_campaign) == expected
                )
            )
            assert 0 <= clock.now() - federation.run_query(history.get_last_round).closed_at < DAY_S
            if campaign < 3:
                clock.advance(7 * DAY_S)
        assert federation.run_query(history.get_award_totals) == {"a": 3000, "b": 3000}


def test_child_processes_share_the_simulated_clock(tmp_path):
    clock = create_clock(tmp_path, 100)
    with SubprocessFederation(tmp_path, ["north"], clock=clock) as federation:
        federation.start_provider()
        federation.start_station("north")
        wait_until_blocking((tmp_path / "north" / "forecast.csv").exists)
        today = get_local_day(clock.now(), TIMEZONE)
        first_row = federation.run_client_command("forecast", "north").stdout.splitlines()[1]
        # Midnight can pass while the command runs.
        assert any(f"{today + timedelta(days=days)}T00:00" in first_row for days in (1, 2))

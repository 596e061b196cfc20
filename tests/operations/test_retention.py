"""Limits on what grows. They count entries, so that a clock jump deletes nothing."""

import pytest

from cs_client.storage.sent_log import MAX_MONTH_COUNT, SentLog
from csp_server.storage import history, ledger
from tests.support.in_process_federation import create_in_process_federation, wait_until

MONTH_S = 31 * 86_400


def test_sent_log_keeps_its_latest_months_after_any_jump(tmp_path):
    log = SentLog(tmp_path)
    for month in (*range(MAX_MONTH_COUNT), 600):
        log.append_record("update", b"", "", month, now=month * 30.44 * 86_400 + MONTH_S / 2)

    assert [record.round for record in log.read_records()] == [*range(1, MAX_MONTH_COUNT), 600]


@pytest.mark.anyio
async def test_old_round_results_are_deleted_and_the_ledger_is_kept(tmp_path):
    schedule = {"min_stations": 1, "keep_rounds": 100}
    async with create_in_process_federation(tmp_path, schedule=schedule) as federation:
        provider_task = federation.start_provider(rounds=103)
        await federation.start_station("depot")
        await wait_until(provider_task.done, 120)

        reports = federation.run_query(history.list_round_reports)
        assert [bool(report.stations) for report in reports] == [False] * 3 + [True] * 100
        assert federation.run_query(ledger.get_balance, "depot").campaigns == 1

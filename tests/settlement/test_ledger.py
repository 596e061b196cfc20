"""Budgets, redemptions, statements and erasure."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from chargefed.protocol.market_messages import Declaration
from chargefed.runtime.clock import SimulatedClock
from chargefed.runtime.errors import InputError
from csp_server.admin import operations
from csp_server.admin.rewards import redeem_award
from csp_server.admin.settlement_bids import estimate_pool_energy
from csp_server.federation.policy import Policy
from csp_server.federation.round import RoundReport, StationRoundResult
from csp_server.provider import open_provider
from csp_server.storage import declarations, forecasts, guard, history, ledger
from csp_server.storage.database import StoreError
from csp_server.storage.ledger_statements import build_statements, merge_statement
from tests.dashboard import seeding
from tests.settlement.seeding import DAY, list_starts, run_command, settle_month, write_table

JUNE = int(list_starts(DAY)[0])


def add_campaign(provider, number, awards, closed_at=JUNE, reason=""):
    results = dict.fromkeys(awards, StationRoundResult(True, 1, False, "", 0))
    results["depot"] = StationRoundResult(True, 1, False, reason, 0)
    unscaled = dict.fromkeys(awards, 1000.0)
    report = RoundReport(
        number, number, results, 0.3, None, True, awards=awards, unscaled_awards=unscaled
    )
    with provider.database.begin_admin_write() as db:
        history.add_round(db, report, closed_at)


def list_rewards(provider, grouping):
    return json.loads(run_command(provider, "rewards", "--by", grouping, "--json").stdout)


def get_statement(provider):
    with provider.database.begin_read() as db:
        return build_statements(db, "federation", ["depot"])["depot"]


def test_the_pools_energy_is_metered_where_known_and_otherwise_from_sizes(tmp_path):
    clock = SimulatedClock(tmp_path / "clock")
    clock.set_time(JUNE + 2 * 86_400)
    directory = seeding.create_provider(tmp_path, ["depot"], federation=Policy(budget_share=0.02))
    with open_provider(directory, clock) as provider:

        def estimate():
            with provider.database.begin_read() as db:
                return estimate_pool_energy(provider, db)

        with provider.database.begin_admin_write() as db:
            declaration = Declaration(mode="aggregate", timezone=seeding.ZONE, weekly_kwh=700)
            declarations.add_declarations(db, {"depot": declaration}, JUNE)
        assert estimate() == pytest.approx(700)
        add_campaign(provider, 1, {"depot": 14.0})
        assert estimate() == pytest.approx(200, abs=0.5)
        write_table(provider, "meter/a.csv", "start,kwh", list_starts(DAY), np.tile([2, 4], 48))
        settle_month(provider)
        assert estimate() == pytest.approx(288 + 100, abs=0.5)
        clock.set_time(JUNE - 86_400)
        assert estimate() == pytest.approx(700)


def test_totals_by_month_and_balances(provider):
    add_campaign(provider, 1, {"depot": 10.0, "mall": 20.0})
    add_campaign(
        provider, 2, {"depot": 5.5}, closed_at=int(list_starts(DAY.replace(month=7, day=1))[0])
    )
    run_command(provider, "redeem", "depot", "12.25", "--reference", "CN-1")

    months, balances = list_rewards(provider, "month"), list_rewards(provider, "station")

    assert [list(month.values()) for month in months[:2]] == [
        ["2025-06", 30, 2000, 0],
        ["2025-07", 5.5, 1000, 0],
    ]
    assert months[2]["redeemed_kwh"] == 12.25
    assert {row["station"]: row["balance_kwh"] for row in balances} == {"depot": 3.25, "mall": 20}
    assert "CN-1" in run_command(provider, "rewards").stdout


def test_concurrent_redemptions_apply_once_and_never_overdraw(backend_provider):
    provider = backend_provider
    add_campaign(provider, 1, {"depot": 100.0})

    def redeem(reference):
        with suppress(InputError):
            return redeem_award(provider, "depot", 30, reference).is_new

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(redeem, ["CN-1", "cn-1", " CN-1 ", "CN-1"])) == [False] * 3 + [True]
        assert list(pool.map(redeem, "abcd")).count(True) == 2

    statement = get_statement(provider)
    assert (statement.balance_kwh, [one.number for one in statement.redemptions]) == (10, [1, 2, 3])
    with pytest.raises(StoreError, match="append-only"), provider.database.begin_write() as db:
        db.execute(ledger.redemptions.delete())


@pytest.mark.parametrize(
    ("name", "kwh", "reference", "expected"),
    [
        ("depot", 31, "CN-1", "already used to redeem 30.000 kWh for depot"),
        ("mall", 30, "CN-1", "already used"),
        ("depot", 70.001, "CN-2", "the balance of depot is 70.000"),
        ("nobody", 1, "CN-2", "no station"),
        *(("depot", kwh, "CN-2", "must be positive") for kwh in (0, -1, np.nan, np.inf, 1.0001)),
        *(("depot", 1, text, "the reference must") for text in (" ", "a\x1b[2J", "x" * 101)),
    ],
)
def test_an_invalid_redemption_changes_nothing(provider, name, kwh, reference, expected):
    add_campaign(provider, 1, {"depot": 100.0, "mall": 100.0})
    redeem_award(provider, "depot", 30, "CN-1")

    with pytest.raises(InputError, match=expected):
        redeem_award(provider, name, kwh, reference)

    assert [row["balance_kwh"] for row in list_rewards(provider, "station")] == [70, 100]


@pytest.mark.parametrize("order", [1, -1])
def test_statements_restore_the_ledger_in_any_order(provider, tmp_path, order):
    add_campaign(provider, 1, {"depot": 100.0})
    statements = [get_statement(provider)]
    redeem_award(provider, "depot", 30, "CN-1")
    add_campaign(provider, 2, {"depot": 50.0})
    statements.append(get_statement(provider))

    with open_provider(seeding.create_provider(tmp_path / "restored", ["depot"])) as restored:
        with restored.database.begin_admin_write() as db:
            for statement in statements[::order] * 2:
                merge_statement(db, statement)

        assert get_statement(restored) == statements[1]
        assert not redeem_award(restored, "depot", 30, "CN-1").is_new
    assert statements[1].includes(statements[0])
    assert not statements[0].includes(statements[1])


def test_erasure_removes_a_former_stations_data_and_keeps_the_ledger(backend_provider):
    provider, names = backend_provider, ["depot", "mall"]
    add_campaign(provider, 1, dict.fromkeys(names, 100.0), reason="a distinctive reason")
    redeem_award(provider, "depot", 30, "CN-1")
    for name in names:
        seeding.add_forecasts(provider, seeding.build_flat_forecast(name, 2))
        seeding.add_cases(provider, name, seeding.build_case(1))
        (provider.directory / "plans" / str(DAY) / name).mkdir(parents=True)
    with pytest.raises(InputError, match="still a member"):
        run_command(provider, "erase", "depot")
    operations.revoke_station(provider, "depot")

    output = run_command(provider, "erase", "depot").stdout

    assert "forecasts 1, plans 1, round results 1, guard reports 1" in output
    assert "Kept: its awards and redemptions" in output
    assert [path.name for path in provider.directory.glob("plans/*/*")] == ["mall"]
    assert not any(b"distinctive" in path.read_bytes() for path in provider.directory.glob("*.db*"))
    assert get_statement(provider).balance_kwh == 70
    operations.reinstate_station(provider, "depot")
    with provider.database.begin_read() as db:
        assert list(forecasts.get_latest_forecasts(db, names)) == ["mall"]
        assert list(guard.list_reports(db)) == ["mall"]
        assert list(history.list_round_reports(db)[0].stations) == ["mall"]
        assert provider.audit.verify(db) == 5

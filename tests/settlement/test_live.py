"""A running provider and stations on real streams."""

from datetime import timedelta

import numpy as np
import pytest

from chargefed.demand.series import DemandSeries
from chargefed.protocol.market_messages import Declaration
from chargefed.protocol.settlement_messages import SpreadsUpdate
from chargefed.runtime.errors import PeerError
from cs_client.handlers.rewards import RewardsHandler
from cs_client.handlers.settlement import SpreadsReceiver
from cs_client.reporting.cost_share import build_cost_share_report
from cs_client.storage.market import Submission, commit_submission, stage_submission
from cs_client.storage.spreads import load_spreads
from csp_server.admin.rewards import redeem_award
from csp_server.admin.settlement_import import withdraw_file
from csp_server.admin.settlement_service import list_overdue_days
from csp_server.storage import declarations
from tests.dashboard.seeding import ZONE, get_tomorrow
from tests.settlement.seeding import add_bid, list_days, list_starts, write_table
from tests.support.in_process_federation import ToyTrainer, create_in_process_federation, wait_until

pytestmark = pytest.mark.anyio


async def test_a_station_computes_its_share_and_follows_a_revision(tmp_path, monkeypatch):
    monkeypatch.setenv("CHARGEFED_TIMEZONE", ZONE)
    days = list_days(get_tomorrow() - timedelta(days=14), 10)
    starts = list_starts(*days)
    # The station is 1 kWh short throughout. The pool is short in 3 of every 4 intervals.
    series = {"roof": DemandSeries("roof", ZONE, 15, int(starts[0]), np.full(len(starts), 5.0))}
    meter = np.resize([12.0, 12, 12, 9], len(starts))
    async with create_in_process_federation(tmp_path) as federation:
        provider = federation.provider
        federation.start_provider()
        connection = await federation.enrol_station("depot")
        directory = connection.store.path
        for day in days:
            add_bid(provider, day, 10)
            mean = np.full(len(list_starts(day)), 4.0)
            quantiles = np.outer(mean, np.linspace(0.6, 1.4, 9))
            stage_submission(
                directory,
                Submission(
                    day,
                    starts=list_starts(day),
                    mean=mean,
                    quantiles=quantiles,
                    import_kwh=mean,
                    site_ids=("roof",),
                ),
            )
            commit_submission(directory, day)
        federation.start_task(connection.run([SpreadsReceiver()]))
        assert federation.run_query(lambda db: list_overdue_days(provider, db)) == days[:6]

        def sum_costs():
            report = build_cost_share_report(directory, series)
            return [
                round(sum(getattr(month.cost, name) for month in report.months) / len(starts), 6)
                for name in (("in_pool", "alone") if report else ())
            ]

        write_table(provider, "meter/first.csv", "start,kwh", starts, meter)
        await wait_until(lambda: sum_costs() == [0.015, 0.03])
        assert federation.run_query(lambda db: list_overdue_days(provider, db)) == []
        write_table(provider, "meter/second.csv", "start,kwh", starts, meter - 4)
        await wait_until(lambda: sum_costs() == [-0.03, 0.03])

        series["roof"].kwh[0] = np.nan
        report = build_cost_share_report(directory, series)
        assert (sum(month.days for month in report.months), report.incomplete_days) == (9, 1)
        assert "Dual imbalance prices hold" in " ".join(report.format_lines())
        for path in ("meter/first.csv", "meter/second.csv"):
            withdraw_file(provider, path)
        await wait_until(lambda: not load_spreads(directory))


async def test_the_signed_statement_has_the_scaled_award_and_each_redemption(tmp_path):
    tables = {"federation": {"budget_share": 0.02, "max_rounds": 2}, "schedule": {"gather_s": 0}}
    async with create_in_process_federation(tmp_path, **tables) as federation:
        federation.start_provider()
        connections = [await federation.enrol_station(name) for name in ("depot", "mall")]
        declaration = Declaration(mode="aggregate", timezone=ZONE, weekly_kwh=5000)
        with federation.provider.database.begin_admin_write() as db:
            declarations.add_declarations(db, {"depot": declaration, "mall": declaration}, 0)
        for connection in connections:
            federation.start_task(connection.run([ToyTrainer(connection), RewardsHandler()]))
        store = connections[0].store

        (award,) = (await wait_until(store.load_awards)).awards
        assert (award.unscaled_kwh, award.kwh) == (1000, pytest.approx(100, abs=0.001))

        redeem_award(federation.provider, "depot", 40, "CN-1")
        (redemption,) = await wait_until(lambda: store.load_awards().redemptions)
        assert (redemption.reference, redemption.kwh) == ("CN-1", 40)


@pytest.mark.parametrize(
    "fields",
    [
        '"sides":"+x"',
        '"sides":"++-","prices":"published"',
        '"sides":"++","prices":"assumed","bid_level":2',
    ],
)
def test_malformed_spreads_are_a_peer_error(fields):
    day = '"day":"2026-01-01","shortage_per_mwh":[1,2],"surplus_per_mwh":[1],"pricing":"dual"'
    payload = '{"days":[{' + day + ',"currency":"EUR",%s}]}'
    assert SpreadsUpdate.from_payload((payload % '"sides":"+-","prices":"assumed"').encode()).days

    with pytest.raises(PeerError):
        SpreadsUpdate.from_payload((payload % fields).encode())

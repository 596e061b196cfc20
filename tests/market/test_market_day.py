"""The market day through the real provider, TLS and station handlers, on a simulated clock."""

import asyncio
import json
from contextlib import asynccontextmanager
from datetime import date, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import sqlalchemy as sa
from pytest import approx

from chargefed.protocol import service_pb2 as pb
from chargefed.protocol.aggregation_messages import AggregationRequest, MaskedVector
from chargefed.runtime.clock import SimulatedClock
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.market_calendar import MarketCalendar
from cs_client.storage.aggregation import load_peers
from cs_client.storage.market import load_market, load_submissions
from csp_server.admin import operations
from csp_server.admin.portfolio_service import explain_missing_bid, load_portfolio
from csp_server.admin.sizes import accept_size
from csp_server.handlers import aggregation, market_day
from csp_server.market.portfolio_table import format_portfolio_json
from csp_server.storage import aggregates, bids, declarations, forecasts, history, registry
from tests.support.in_process_federation import (
    ToyTrainer,
    cancel_task,
    create_in_process_federation,
    wait_until,
)
from tests.support.market import (
    DAY,
    ZONE,
    ConstantForecaster,
    create_handler,
    get_trading_timestamp,
)
from tests.support.subprocess_federation import run_command

pytestmark = pytest.mark.anyio
NEXT_DAY = DAY + timedelta(days=1)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(market_day, "RECONNECT_WAIT_S", 0.3)


class Market:
    """No campaign finishes unless stations are started with `trains=True`."""

    def __init__(self, federation):
        self.federation, self.query = federation, federation.run_query
        self.stations = {}

    def set_time(self, day, hour, minute=0):
        self.federation.clock.set_time(get_trading_timestamp(day, hour, minute) + 1)

    async def start_station(self, name, kwh, *, trains=False, site_count=1, **options):
        connection = await self.federation.enrol_station(name)
        forecaster = ConstantForecaster(kwh, site_count)
        self.stations[name] = station = SimpleNamespace(
            connection=connection, forecaster=forecaster, options=options, trains=trains
        )
        self.restart_station(name)
        await wait_until(lambda: self.get_declaration(name))
        return station

    async def start_stations(self, **kwh):
        for name, value in kwh.items():
            await self.start_station(name, value)

    def restart_station(self, name):
        station = self.stations[name]
        station.handler = create_handler(station.connection, station.forecaster, **station.options)
        trainers = [ToyTrainer(station.connection)] if station.trains else []
        station.task = self.federation.start_task(
            station.connection.run([station.handler, *trainers])
        )

    async def stop_station(self, name):
        await cancel_task(self.stations[name].task)
        await wait_until(lambda: not self.query(registry.get_registration, name).connected)

    def intercept(self, name, kind, transform):
        """Pass the station's next message of `kind` through `transform`. None drops it."""
        connection, seen = self.stations[name].connection, []
        send_message = connection.send_message

        async def send_transformed(message, summary):
            if message.kind == kind and not seen:
                seen.append(message)
                message = transform(message)
            return message is not None and await send_message(message, summary)

        connection.send_message = send_transformed
        return seen

    def get_declaration(self, name):
        return self.query(declarations.get_declaration, name)

    def load_portfolio(self, day=DAY):
        return self.query(lambda db: load_portfolio(self.federation.provider, db, day))

    def get_causes(self, day=DAY):
        return {share.name: share.cause for share in self.load_portfolio(day).shares if share.cause}

    async def wait_for_sum(self, day=DAY):
        (group_sum,) = await wait_until(lambda: self.query(aggregates.load_group_sums, day))
        return sorted(group_sum.weekly_kwh)

    async def collect(self, day=DAY, minute=0):
        self.set_time(day, 11, minute)
        return await self.wait_for_sum(day)

    async def freeze(self, day=DAY):
        self.set_time(day, 11, 30)
        await wait_until(lambda: self.query(bids.get_frozen_bid, day))
        return self.load_portfolio(day)


@asynccontextmanager
async def open_market(root, *, day=DAY, hour=9, rounds=None, min_stations=99, **options):
    clock = SimulatedClock(root / "clock")
    clock.set_time(get_trading_timestamp(day, hour))
    tables = {"schedule": {"min_stations": min_stations}, "federation": {"max_rounds": 1}}
    async with create_in_process_federation(root, clock=clock, **tables, **options) as federation:
        market = Market(federation)
        market.provider_task = federation.start_provider(rounds)
        yield market


async def test_frozen_bid_is_the_sum_and_nothing_changes_it(tmp_path):
    async with open_market(tmp_path) as market:
        await market.start_stations(a=1, b=2)
        await market.start_station("c", 2, site_count=2)
        assert not market.load_portfolio().has_usable_forecast

        assert await market.collect() == ["a", "b", "c"]
        assert market.load_portfolio().state == "provisional"
        frozen = await market.freeze()
        assert (frozen.state, frozen.is_ready, frozen.bid) == ("frozen", True, approx(7, abs=0.01))

        await market.start_station("d", 50)
        operations.revoke_station(market.federation.provider, "a", "operator")
        assert format_portfolio_json(market.load_portfolio()) == format_portfolio_json(frozen)
        assert not market.query(forecasts.get_latest_forecasts)
        (submission,) = load_submissions(tmp_path / "c", DAY, DAY)
        assert (submission.mean, len(submission.site_ids)) == (approx(4), 2)
        assert load_peers(tmp_path / "c", DAY, DAY)[0].peers == ("a", "b")
        records = market.stations["c"].connection.store.open_sent_log().read_records()
        summaries = {record.kind: record.summary for record in records}
        assert set(summaries) - {"enrolment", "confirm"} == {
            "declaration",
            "aggregation_key",
            "masked_vector",
            "mask_seed",
        }
        assert summaries["mask_seed"].endswith("with a, b")

        assert market.query(bids.verify_bids) == 1
        with market.federation.provider.database.begin_write() as db:
            db.execute(bids.bids.update().values(frozen_at=1))
            with pytest.raises(ChargefedError, match="does not match the audit log"):
                bids.verify_bids(db)


async def test_provider_waits_for_an_absent_member_and_then_estimates_it(tmp_path):
    async with open_market(tmp_path) as market:
        await market.start_stations(a=1, b=2, c=1)
        await market.stop_station("c")
        market.set_time(DAY, 11, 10)
        await asyncio.sleep(1)
        assert not market.query(aggregates.list_listed_stations, DAY)

        assert await market.collect(minute=25) == ["a", "b"]
        portfolio = await market.freeze()
        assert (portfolio.mean, portfolio.estimated) == (approx(4, 0.02), approx(1, 0.05))
        assert "whether cs-client runs" in portfolio.shares[2].advice

        market.restart_station("c")
        await wait_until(lambda: market.load_portfolio().shares[2].is_resolved)
        assert not market.load_portfolio().shares[2].advice


@pytest.mark.parametrize("kind", [pb.AGGREGATION_KEY, pb.MASKED_VECTOR], ids=["key", "vector"])
@pytest.mark.parametrize("fault", ["stall", "garbage"])
async def test_member_that_stalls_or_sends_garbage_is_left_out(tmp_path, monkeypatch, kind, fault):
    if fault == "stall":
        monkeypatch.setattr(aggregation, "PHASE_TIMEOUT_S", 3)
    async with open_market(tmp_path) as market:
        await market.start_stations(a=1, b=2, c=1)
        market.intercept(
            "c", kind, lambda m: None if fault == "stall" else m._replace(payload=b"{")
        )
        assert await market.collect() == ["a", "b"]
        assert (await market.freeze()).mean == approx(4, 0.02)
        assert not load_submissions(tmp_path / "c", DAY, DAY)


async def test_random_vector_costs_only_the_freshness_of_its_group(tmp_path):
    def randomize(message):
        vector = MaskedVector.from_payload(message.payload)
        values = np.random.default_rng(0).bytes(len(vector.values))
        return vector.model_copy(update={"values": values}).to_message()

    async with open_market(tmp_path) as market:
        await market.start_stations(a=1, b=2)
        await market.collect()
        await market.freeze()
        market.intercept("b", pb.MASKED_VECTOR, randomize)
        await market.collect(NEXT_DAY)
        portfolio = await market.freeze(NEXT_DAY)
        assert (portfolio.mean, portfolio.is_ready) == (approx(3, 0.01), False)
        assert market.get_causes(NEXT_DAY) == {"a": "implausible", "b": "implausible"}


async def test_stored_seeds_complete_the_sum_after_both_sides_restart(tmp_path):
    async with open_market(tmp_path) as market:
        await market.start_stations(a=1, b=2)
        dropped = market.intercept("b", pb.MASK_SEED, lambda message: None)
        market.set_time(DAY, 11)
        await wait_until(lambda: dropped)
        await market.stop_station("b")
        await wait_until(lambda: market.get_causes() == {"a": "group-failed", "b": "no-reply"})
        await cancel_task(market.provider_task)

        market.federation.start_provider()
        market.restart_station("b")
        assert await market.wait_for_sum() == ["a", "b"]
        assert (await market.freeze()).mean == approx(3, 0.01)


async def test_restarted_stations_refuse_a_provider_that_asks_again_or_for_another_day(tmp_path):
    async with open_market(tmp_path) as market:
        await market.start_stations(a=1, b=2)
        await market.collect()
        await cancel_task(market.provider_task)
        with market.federation.provider.database.begin_write() as db:
            db.execute(aggregates.group_sums.delete())
        await cancel_task(market.stations["a"].task)
        market.restart_station("a")

        market.federation.start_provider()
        await wait_until(lambda: market.get_causes() == dict.fromkeys("ab", "already-unmasked"))

        station = market.stations["a"]
        refusals = market.intercept("a", pb.AGGREGATION_REFUSAL, lambda message: None)
        request = AggregationRequest(request_id=1, day=NEXT_DAY).to_message()
        await station.handler.handle_message(station.connection, request)
        assert json.loads(refusals[0].payload)["reason"] == "wrong-day"


async def test_provider_that_was_down_freezes_what_it_had_for_each_missed_day(tmp_path):
    async with open_market(tmp_path) as market:
        await market.start_stations(a=1, b=2)
        await market.collect()
        await cancel_task(market.provider_task)
        market.set_time(NEXT_DAY, 15)

        market.federation.start_provider()
        await wait_until(lambda: market.query(bids.get_frozen_bid, NEXT_DAY))
        frozen = market.query(bids.list_frozen_bids, DAY - timedelta(days=9), NEXT_DAY)
        assert [(bid.day, bid.estimated_share) for bid in frozen] == [(DAY, 0), (NEXT_DAY, 1)]
        assert market.get_causes(NEXT_DAY) == dict.fromkeys("ab", "not-collected")


async def test_bid_frozen_by_a_clock_that_ran_ahead_is_replaced(tmp_path):
    async with open_market(tmp_path) as market:
        await market.start_stations(a=1, b=2)
        await market.collect()
        await market.freeze()
        for name in "ab":
            await market.stop_station(name)
        assert (await market.freeze(NEXT_DAY)).estimated_share == 1

        market.set_time(NEXT_DAY, 9)
        market.stations["a"].forecaster.update(kwh=2)
        for name in "ab":
            market.restart_station(name)
        await wait_until(lambda: not market.query(bids.get_frozen_bid, NEXT_DAY))
        await market.collect(NEXT_DAY)
        assert (await market.freeze(NEXT_DAY)).mean == approx(4, 0.01)
        assert market.query(bids.verify_bids) == 2


@pytest.mark.parametrize(("hour", "state"), [(8, "provisional"), (15, "late")])
@pytest.mark.parametrize("rounds", [None, 1])
async def test_first_aggregate_follows_the_first_campaign(tmp_path, hour, state, rounds):
    async with open_market(tmp_path, hour=hour, rounds=rounds, min_stations=3) as market:
        for name in "ab":
            await market.start_station(name, 1, trains=True)
        assert not market.query(aggregates.list_listed_stations, DAY)
        await market.start_station("c", 4, trains=True, send_forecasts=True)
        if rounds:
            await asyncio.wait_for(asyncio.shield(market.provider_task), 60)
        else:
            await market.wait_for_sum()
            await wait_until(lambda: market.query(forecasts.get_day_forecasts, DAY))

        portfolio = market.load_portfolio()
        assert (portfolio.state, portfolio.mean) == (state, approx(6, 0.01))
        assert [share.kwh for share in portfolio.shares] == [None, None, approx(4 * 96)]
        assert market.query(history.get_delivered_campaign) == 1
        if state == "late" and not rounds:
            market.set_time(NEXT_DAY, 0)
            await wait_until(lambda: market.query(bids.load_stored_portfolio, DAY))
            assert market.load_portfolio().state == "late"
            assert not market.query(bids.get_frozen_bid, DAY)


async def test_single_station_is_told_the_setting_that_gives_it_a_bid(tmp_path):
    async with open_market(tmp_path) as market:
        await market.start_station("a", 1)
        await market.start_station("b", 1, send_forecasts=False)
        market.set_time(DAY, 11)
        await wait_until(lambda: market.get_causes() == {"a": "no-peers"})
        assert "send_forecasts = true" in explain_missing_bid(market.load_portfolio())
        assert market.get_declaration("b").declaration.weekly_kwh == 0


@pytest.mark.parametrize(
    ("day", "interval_count"), [(date(2026, 3, 29), 92), (date(2026, 10, 25), 100)]
)
async def test_first_station_fixes_the_zone_for_all(tmp_path, day, interval_count):
    async with open_market(tmp_path, day=day) as market:
        await market.start_station("a", 1)
        await market.start_station("b", 2, timezone="Europe/London")
        await market.collect(day)
        portfolio = await market.freeze(day)
        assert (portfolio.timezone, len(portfolio.bid)) == (ZONE, interval_count)
        assert load_market(tmp_path / "b").calendar == MarketCalendar(ZONE, 15)


async def test_tripled_size_needs_the_operator_and_stale_data_is_flagged(tmp_path):
    async with open_market(tmp_path) as market:
        await market.start_stations(a=1, b=1)
        market.stations["b"].forecaster.update(kwh=4, status="stale")
        await wait_until(lambda: market.get_declaration("b").is_size_pending)
        await market.collect()
        assert market.load_portfolio().mean == approx(2, 0.02)

        assert accept_size(market.federation.provider, "b", "operator") == 2700
        portfolio = await market.freeze()
        assert (portfolio.mean, portfolio.is_ready) == (approx(5, 0.01), False)
        assert market.get_causes() == {"b": "stale-data"}


@pytest.mark.parametrize("send_forecasts", ["aggregate", True])
async def test_bid_covers_the_planned_import(tmp_path, send_forecasts):
    import_kwh, submitted_days = np.resize([2.0, 0.0], 96), []

    async def plan_for_bid(day, site_forecasts):
        return SimpleNamespace(import_kwh={"site-0": import_kwh}, prices_digest=b"prices")

    planner = SimpleNamespace(
        plan_for_bid=plan_for_bid, record_submission=lambda day, _: submitted_days.append(day)
    )
    async with open_market(tmp_path) as market:
        for name in "ab":
            await market.start_station(name, 1, planner=planner, send_forecasts=send_forecasts)
        market.set_time(DAY, 11)
        await wait_until(lambda: market.load_portfolio().mean == approx(2 * import_kwh, abs=0.01))
        assert (await market.freeze()).bid == approx(2 * import_kwh, abs=0.01)
        assert submitted_days == [DAY, DAY]


async def test_command_freezes_without_the_provider_and_prints_tradable_lots(tmp_path, monkeypatch):
    async with open_market(tmp_path) as market:
        await market.start_stations(a=30, b=40)
        await market.collect()
        await cancel_task(market.provider_task)
        market.set_time(DAY, 11, 45)
        for name, value in market.federation.clock.environment.items():
            monkeypatch.setenv(name, value)
        command = "csp_server", "portfolio", tmp_path / "provider"

        result = await asyncio.to_thread(
            run_command, *command, "--unit", "MW", "--lot", 0.1, "--json"
        )

        content = json.loads(result.stdout)
        assert (content["state"], content["ready"], content["unit"]) == ("frozen", True, "MW")
        row = content["intervals"][0]
        assert (row["mean"], row["bid"], row["remainder"]) == approx((0.28, 0.3, -0.02), abs=1e-4)
        assert market.query(sa.Connection.scalar, sa.select(sa.func.count(bids.bids.c.day))) == 1

import asyncio
import time
from dataclasses import replace

import numpy as np
import pytest

from chargefed.protocol.handler import Message
from chargefed.protocol.rounds_pb2 import Decline
from chargefed.protocol.service_pb2 import DECLINE
from chargefed.runtime.errors import ChargefedError, InputError
from csp_server.admin import operations
from csp_server.storage import history
from csp_server.storage.tables import control
from tests.support.in_process_federation import (
    ToyTrainer,
    cancel_task,
    create_in_process_federation,
    wait_until,
)

pytestmark = pytest.mark.anyio


async def wait_for_exit(provider_task):
    await asyncio.wait_for(asyncio.shield(provider_task), 60)


def drop_updates_after(last_round):
    return lambda update: update if update.round <= last_round else None


def list_accepted_rounds(federation, name):
    return [
        r.round
        for r in federation.run_query(history.list_round_reports)
        if r.stations[name].accepted
    ]


async def test_invalid_updates_are_rejected_or_capped_without_failing_the_round(tmp_path):
    corruptions = {
        "nan": lambda u: replace(u, scales=u.scales * np.nan),
        "shape": lambda u: replace(u, codes=u.codes[:-1]),
        "stale": lambda u: replace(u, round=99),
        "inflated": lambda u: replace(u, example_count=10**9),
    }
    async with create_in_process_federation(tmp_path, schedule={"min_stations": 7}) as federation:
        provider_task = federation.start_provider(rounds=1)
        for name in ("a", "b", "c"):
            await federation.start_station(name)
        for name, transform_update in corruptions.items():
            await federation.start_station(name, transform_update=transform_update)
        await wait_for_exit(provider_task)

        (report,) = federation.run_query(history.list_round_reports)
        assert all(report.stations[name].accepted for name in "abc")
        for name, cause in [("nan", "NaN"), ("shape", "163 values"), ("stale", "round 99")]:
            assert not report.stations[name].accepted
            assert cause in federation.get_status(name).reason
            assert federation.get_status(name).reward_kwh == 0
        assert "1,000,000,000" in federation.get_status("inflated").reason
        assert np.isfinite(federation.run_query(history.read_state).published.models).all()


async def test_unresponsive_station_does_not_block_rounds_and_can_rejoin(tmp_path):
    async with create_in_process_federation(
        tmp_path, schedule={"min_stations": 3, "grace_s": 0.5}
    ) as federation:
        provider_task = federation.start_provider(rounds=6)
        other_trainers = [
            await federation.start_station(name, transform_update=drop_updates_after(3))
            for name in "ab"
        ]
        unresponsive = await federation.start_station(
            "unresponsive", transform_update=drop_updates_after(1)
        )
        await wait_until(lambda: federation.get_status().round == 3)
        assert "no update" in federation.get_status("unresponsive").reason

        for trainer in (unresponsive, *other_trainers):
            await cancel_task(trainer.task)
            session_count, trainer.transform_update = trainer.session_count, lambda update: update
            federation.start_task(trainer.connection.run([trainer]))
            await wait_until(lambda: trainer.session_count > session_count)  # noqa: B023
        await wait_for_exit(provider_task)
        assert list_accepted_rounds(federation, "unresponsive") == [1, 4, 5, 6]
        assert federation.get_status("unresponsive").trust == 1
        assert federation.get_status("unresponsive").reward_kwh == pytest.approx(
            1000 * 4 / 6, abs=0.1
        )


async def test_round_without_a_quorum_is_not_stored(tmp_path):
    async with create_in_process_federation(
        tmp_path, schedule={"min_stations": 3, "deadline_s": 0.2}
    ) as federation:
        federation.start_provider(rounds=3)
        await federation.start_station("a")
        for name in "bc":
            await federation.start_station(name, transform_update=drop_updates_after(1))
        await wait_until(lambda: federation.get_status().round == 1)
        await asyncio.sleep(1)
        assert federation.get_status().round == 1


async def test_station_revoked_after_uploading_is_excluded_from_the_round(tmp_path):
    async with create_in_process_federation(tmp_path, schedule={"min_stations": 3}) as federation:
        provider_task = federation.start_provider(rounds=1)
        await federation.start_station("a")
        await federation.start_station("b")
        await federation.start_station(
            "revoked",
            transform_update=lambda u: (
                operations.revoke_station(federation.provider, "revoked") or u
            ),
        )
        await wait_for_exit(provider_task)
        assert set(federation.run_query(history.list_round_reports)[0].stations) == {"a", "b"}
        assert set(federation.run_query(history.get_award_totals)) == {"a", "b"}


async def test_restart_resumes_the_campaign_and_pays_awards_once(tmp_path):
    async with create_in_process_federation(tmp_path) as federation:
        provider_task = federation.start_provider(rounds=5)
        trainers = [
            await federation.start_station(name, transform_update=drop_updates_after(2))
            for name in "ab"
        ]
        await wait_until(lambda: federation.get_status().round == 2)
        await cancel_task(provider_task)
        for trainer in trainers:
            trainer.transform_update = lambda update: update
        with pytest.raises(InputError, match="already had 2 rounds"):
            await asyncio.wait_for(federation.run_provider(rounds=2), 30)
        await wait_for_exit(federation.start_provider(rounds=5))
        assert list_accepted_rounds(federation, "a") == [1, 2, 3, 4, 5]
        assert federation.run_query(history.get_award_totals) == {"a": 1000, "b": 1000}

        # Simulate a crash of the provider between its last commit and its exit.
        with federation.provider.database.begin_write() as db:
            history.set_delivered_campaign(db, 0)
        await wait_for_exit(federation.start_provider(rounds=5))
        assert federation.get_status().round == 5
        assert federation.run_query(history.get_award_totals) == {"a": 1000, "b": 1000}


async def test_scheduled_campaigns_prune_old_models_and_allow_rollback(tmp_path):
    schedule = {"retrain_days": 0.2 / 86_400, "keep_models": 3}
    async with create_in_process_federation(
        tmp_path, schedule=schedule, federation={"max_rounds": 2}
    ) as federation:
        provider_task = federation.start_provider()
        for name in "ab":
            await federation.start_station(name)
        await wait_until(lambda: federation.get_status().model_version >= 4)
        await cancel_task(provider_task)
        latest_version = federation.get_status().model_version
        assert [m.version for m in federation.run_query(history.list_models)] == [
            latest_version - 2,
            latest_version - 1,
            latest_version,
        ]

        previous_models = federation.run_query(history.read_model, latest_version - 1).models
        assert not np.array_equal(
            federation.run_query(history.read_state).published.models, previous_models
        )
        assert (
            operations.roll_back_model(federation.provider, latest_version - 1)
            == latest_version + 1
        )
        assert np.array_equal(
            federation.run_query(history.read_state).published.models, previous_models
        )
        with pytest.raises(InputError, match="no model 0"):
            operations.roll_back_model(federation.provider, 0)


async def test_bind_error_names_the_port_in_use(tmp_path):
    async with create_in_process_federation(tmp_path) as federation:
        port = federation.provider.settings.port + 1
        async with await asyncio.start_server(lambda *_: None, "127.0.0.1", port):
            with pytest.raises(ChargefedError, match=f"127.0.0.1:{port}: the port is in use"):
                await federation.run_provider()


async def test_doubled_fleet_starts_a_campaign_before_it_is_due(tmp_path):
    async with create_in_process_federation(tmp_path, federation={"max_rounds": 1}) as federation:
        federation.start_provider()
        for name in "ab":
            await federation.start_station(name)
        await wait_until(lambda: federation.run_query(history.get_delivered_campaign) == 1)
        await federation.start_station("c")
        await wait_until(lambda: federation.get_status("c").connected)
        assert federation.get_status().campaign == 1
        await federation.start_station("d")
        await wait_until(lambda: federation.run_query(history.get_delivered_campaign) == 2)
        assert federation.run_query(history.get_award_totals) == {
            "a": 2000,
            "b": 2000,
            "c": 1000,
            "d": 1000,
        }


async def test_campaign_ends_and_pays_when_all_stations_decline(tmp_path):
    class DecliningTrainer(ToyTrainer):
        async def handle_message(self, connection, message):
            if message.round == 1:
                return await super().handle_message(connection, message)
            payload = Decline(reason="the privacy budget is spent").SerializeToString()
            return await connection.send_message(Message(DECLINE, payload, message.round), "")

    async with create_in_process_federation(tmp_path, federation={"max_rounds": 4}) as federation:
        federation.start_provider()
        for name in "ab":
            connection = await federation.enrol_station(name)
            federation.start_task(connection.run([DecliningTrainer(connection)]))
        assert await wait_until(lambda: federation.run_query(history.get_award_totals)) == {
            "a": 250,
            "b": 250,
        }
        assert "the privacy budget is spent" in federation.get_status("a").reason


async def test_round_is_repeated_after_a_concurrent_rollback(tmp_path):
    requested_rounds = []

    def roll_back_once(update):
        requested_rounds.append(update.round)
        if len(requested_rounds) == 1:
            operations.roll_back_model(federation.provider, 0)
        return update

    async with create_in_process_federation(tmp_path) as federation:
        provider_task = federation.start_provider(rounds=1)
        await federation.start_station("a")
        await federation.start_station("b", transform_update=roll_back_once)
        await wait_for_exit(provider_task)
        assert requested_rounds == [1, 1]


async def test_cancellation_stops_a_provider_that_cannot_write(tmp_path):
    async with create_in_process_federation(tmp_path, schedule={"min_stations": 9}) as federation:
        provider_task = federation.start_provider()
        await federation.start_station("a")
        await wait_until(lambda: federation.get_status("a").connected)
        with federation.provider.database.begin_write() as db:
            db.execute(control.update().values(epoch=99))
        provider_task.cancel()
        await asyncio.wait([provider_task], timeout=20)
        assert provider_task.cancelled()


async def test_campaign_waits_longer_for_a_station_that_has_just_enrolled(tmp_path):
    schedule = {"min_stations": 2, "gather_s": 1}
    async with create_in_process_federation(tmp_path, schedule=schedule) as federation:
        invitation = federation.invite_station("slow")
        federation.start_provider()
        await federation.start_station("depot")
        await wait_until(lambda: federation.get_status("depot").connected)
        await federation.enrol_station("slow", invitation)
        started_at = time.monotonic()

        await federation.start_station("mall")

        await wait_until(lambda: federation.get_status().campaign >= 1)
        assert time.monotonic() - started_at >= 2 * schedule["gather_s"]

"""Revocations and rollbacks during a campaign, on a running provider."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from csp_server.admin import operations
from csp_server.storage import history
from tests.support.in_process_federation import (
    ToyTrainer,
    cancel_task,
    create_in_process_federation,
    wait_until,
)

pytestmark = pytest.mark.anyio


async def test_revocation_and_reinstatement_keep_award_and_trust(tmp_path):
    def answer_until_round_3(update):
        if update.station_id == "cheat" and update.round == 3:
            return replace(update, scales=update.scales * np.nan)
        return update if update.round <= 3 else None

    async with create_in_process_federation(tmp_path, schedule={"min_stations": 3}) as federation:
        provider_task = federation.start_provider(rounds=4)
        trainers = [
            await federation.start_station(name, transform_update=answer_until_round_3)
            for name in ("honest", "cheat", "other")
        ]
        await wait_until(lambda: federation.get_status().round == 3)
        await cancel_task(provider_task)
        members = federation.run_query(history.read_state).members

        for name in ("honest", "cheat"):
            operations.revoke_station(federation.provider, name)
            operations.reinstate_station(federation.provider, name)

        assert federation.run_query(history.read_state).members == members
        assert federation.get_status("cheat").trust < 0.8
        for trainer in trainers:
            trainer.transform_update = lambda update: update
        await asyncio.wait_for(federation.run_provider(rounds=4), 60)
        assert federation.run_query(history.get_award_totals)["honest"] == 1000


async def test_station_that_stays_revoked_gets_no_award(tmp_path):
    def revoke_in_round_2(update):
        if update.round == 2:
            operations.revoke_station(federation.provider, update.station_id)
        return update

    async with create_in_process_federation(tmp_path, schedule={"min_stations": 3}) as federation:
        provider_task = federation.start_provider(rounds=2)
        for name in "ab":
            await federation.start_station(name)
        await federation.start_station("revoked", transform_update=revoke_in_round_2)
        await asyncio.wait_for(asyncio.shield(provider_task), 60)

        assert federation.run_query(history.get_award_totals) == {"a": 1000, "b": 1000}


async def test_late_update_to_a_withdrawn_model_does_not_count(tmp_path):
    is_round_repeated, task_counts = asyncio.Event(), {"fast": 0, "straggler": 0}

    class SequencedTrainer(ToyTrainer):
        async def handle_message(self, connection, message):
            name = connection.credentials.station_id
            task_counts[name] += 1
            match name, task_counts[name]:
                case "fast", 1:
                    operations.roll_back_model(federation.provider, 0)
                case "fast", 2:
                    is_round_repeated.set()
                    await wait_until(lambda: task_counts["straggler"] == 2)
                case "straggler", 1:
                    await is_round_repeated.wait()
            await super().handle_message(connection, message)

    def corrupt_first_update(update):
        is_first = task_counts["straggler"] == 1
        return replace(update, scales=update.scales * np.nan) if is_first else update

    schedule = {"min_stations": 2, "quorum": 0.5, "grace_s": 2}
    async with create_in_process_federation(tmp_path, schedule=schedule) as federation:
        provider_task = federation.start_provider(rounds=1)
        fast = SequencedTrainer(await federation.enrol_station("fast"))
        straggler = SequencedTrainer(
            await federation.enrol_station("straggler"), corrupt_first_update
        )
        for trainer in (fast, straggler):
            federation.start_task(trainer.connection.run([trainer]))
        await asyncio.wait_for(asyncio.shield(provider_task), 60)

        assert task_counts == {"fast": 2, "straggler": 2}
        assert federation.get_status("straggler").trust == 1
        assert federation.run_query(history.get_award_totals) == {"fast": 1000, "straggler": 1000}

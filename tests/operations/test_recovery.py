"""Recovery of revocations, awards and redemptions from the stations after a restore."""

import asyncio
import json
import zlib
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chargefed.protocol.recovery import MAX_STATEMENT_BYTES, decode_evidence, decompress_statement
from chargefed.protocol.service_pb2 import Evidence
from chargefed.runtime.errors import InputError, PeerError
from chargefed.security.identity import Identity
from chargefed.security.revocations import find_new_revocations, sign_revocations
from chargefed.security.statement import Award, Redemption, sign_statement
from cs_client.handlers.rewards import RewardsHandler
from cs_client.storage.revocations import load_revocations, save_revocations
from cs_client.storage.station_store import SignedStatement
from csp_server.admin import operations
from csp_server.admin.rewards import redeem_award
from csp_server.federation.evaluator import AcceptAllEvaluator
from csp_server.federation.round import begin_campaign
from csp_server.handlers import market_day
from csp_server.handlers import recovery as recovery_handler
from csp_server.handlers.recovery import is_recovery_complete
from csp_server.provider import open_provider
from csp_server.service import serve_provider
from csp_server.storage import aggregates, history, ledger, recovery, revocations
from csp_server.storage.backup import restore_backup
from csp_server.storage.ledger_statements import merge_statement
from tests.operations.helpers import write_backup
from tests.support.in_process_federation import (
    ToyTrainer,
    cancel_task,
    create_in_process_federation,
    wait_until,
)
from tests.support.market import ConstantForecaster, create_handler
from tests.support.subprocess_federation import run_command

pytestmark = pytest.mark.anyio

NAMES = "depot", "mall", "quay"
SETTINGS = {
    "schedule": {"min_stations": 1, "gather_s": 0.5},
    "federation": {"min_rounds": 2, "max_rounds": 2},
}


class Scenario:
    """Three enrolled stations, which run only between `start_stations` and `stop_all`."""

    def __init__(self, federation, connections):
        self.federation, self.connections, self._tasks = federation, connections, []

    def start_provider(self):
        self._tasks.append(self.federation.start_provider())

    def start_stations(self, *names):
        for connection in (self.connections[name] for name in names):
            self.start_task(connection.run([ToyTrainer(connection), RewardsHandler()]))

    def start_task(self, coroutine):
        self._tasks.append(self.federation.start_task(coroutine))

    async def stop_all(self):
        while self._tasks:
            await cancel_task(self._tasks.pop())

    async def run_campaign(self):
        self.start_stations(*NAMES)
        provider = self.federation.provider
        schedule = provider.settings.schedule.model_copy(update={"min_stations": len(NAMES)})
        settings = provider.settings.model_copy(update={"schedule": schedule})
        work = serve_provider(replace(provider, settings=settings), AcceptAllEvaluator(), 2)
        await asyncio.wait_for(work, 60)
        await self.stop_all()

    async def wait_for_revocations(self, name, expected_flags):
        def has_expected_flags():
            message = load_revocations(self.connections[name].store.path)
            return message and sorted(message.entries[16::17]) == expected_flags

        await wait_until(has_expected_flags)

    async def wait_for_recovery(self):
        await wait_until(lambda: not self.federation.run_query(recovery.is_recovering))

    @asynccontextmanager
    async def restore(self, backup_file, database_url=None):
        await self.stop_all()
        restore_backup(backup_file, directory := self.federation.root / "restored", database_url)
        with open_provider(directory, self.federation.clock) as self.federation.provider:
            try:
                yield
                self.federation.run_query(self.federation.provider.audit.verify)
            finally:
                await self.stop_all()


@pytest.fixture
async def scenario(tmp_path):
    async with create_in_process_federation(tmp_path, **SETTINGS) as federation:
        invitations = {name: federation.invite_station(name) for name in NAMES}
        provider_task = federation.start_provider()
        connections = {
            name: await federation.enrol_station(name, invitations[name]) for name in NAMES
        }
        await cancel_task(provider_task)
        yield Scenario(federation, connections)


async def test_revoked_station_that_connects_first_gets_no_round(
    scenario, database_url, monkeypatch
):
    monkeypatch.setattr(recovery_handler, "MINORITY_WAIT_S", 0)
    federation, backup_file = scenario.federation, write_backup(scenario.federation)
    operations.revoke_station(federation.provider, "quay")
    scenario.start_provider()
    scenario.start_stations("depot")
    await scenario.wait_for_revocations("depot", [0])
    identifiers = load_revocations(scenario.connections["depot"].store.path).entries
    serial = Identity.from_bytes(scenario.connections["quay"].credentials.identity).serial
    assert serial[:4] not in identifiers

    async with scenario.restore(backup_file, database_url):
        scenario.start_provider()
        scenario.start_stations("quay")
        await wait_until(lambda: federation.get_status("quay").connected)
        await asyncio.sleep(2)
        assert federation.get_status().campaign == 0

        scenario.start_stations("depot", "mall")

        await wait_until(lambda: federation.get_status().round)
        assert federation.get_status("quay").state == "revoked"
        assert "quay" not in federation.run_query(history.list_round_reports)[0].stations
        await scenario.wait_for_revocations("mall", [0])


@pytest.mark.parametrize("order", [("depot", "mall"), ("mall", "depot")])
async def test_old_list_does_not_undo_a_reinstatement(scenario, order):
    federation, backup_file = scenario.federation, write_backup(scenario.federation)
    for name, change, flags in (
        ("depot", operations.revoke_station, [0]),
        ("mall", operations.reinstate_station, [1]),
    ):
        change(federation.provider, "quay")
        scenario.start_provider()
        scenario.start_stations(name)
        await scenario.wait_for_revocations(name, flags)
        await scenario.stop_all()

    async with scenario.restore(backup_file):
        scenario.start_provider()
        for name in order:
            scenario.start_stations(name)
            await wait_until(lambda name=name: federation.get_status(name).connected)

        assert federation.get_status("quay").state == "active"
        await scenario.wait_for_revocations("depot", [1])


async def test_identity_that_was_replaced_after_the_backup_stays_invalid(scenario):
    federation, backup_file = scenario.federation, write_backup(scenario.federation)
    scenario.start_provider()
    scenario.start_stations("depot")
    await federation.enrol_station("quay", directory="new-quay")
    operations.revoke_station(federation.provider, "mall")
    await scenario.wait_for_revocations("depot", [0, 0])

    async with scenario.restore(backup_file):
        scenario.start_provider()
        scenario.start_stations("depot")
        await scenario.wait_for_recovery()

        assert [s.state for s in federation.get_status().stations] == [
            "active",
            "revoked",
            "revoked",
        ]


async def test_awards_and_redemptions_are_recovered_once(scenario, database_url):
    federation = scenario.federation
    await scenario.run_campaign()
    with federation.provider.database.begin_admin_write() as db:
        state = history.read_state(db)
        history.write_state(db, begin_campaign(state, federation.provider.settings.federation))
    backup_file = write_backup(federation)  # Campaign 2 is open.
    await scenario.run_campaign()
    redeem_award(federation.provider, "depot", 1500, "credit note 1")
    await scenario.run_campaign()
    expected = federation.run_query(ledger.list_balances)
    assert [balance.campaigns for balance in expected] == [3, 3, 3]

    async with scenario.restore(backup_file, database_url):
        with pytest.raises(InputError, match="depot has not connected since the restore"):
            redeem_award(federation.provider, "depot", 900, "credit note 2")
        scenario.start_provider()
        scenario.start_stations(*NAMES)
        await scenario.wait_for_recovery()
        await asyncio.sleep(2)

        assert federation.run_query(ledger.list_balances) == expected
        assert (federation.get_status().campaign, federation.get_status().training) == (3, False)
        assert not redeem_award(federation.provider, "depot", 1500, "credit note 1").is_new
        await scenario.stop_all()
        await scenario.run_campaign()
        awards = scenario.connections["depot"].store.load_awards().awards
        assert [award.campaign for award in awards] == [1, 2, 3, 4]
        assert not list(federation.root.glob("*/reward-statement-*.json"))


async def test_old_statement_does_not_undo_a_redemption(scenario):
    await scenario.run_campaign()
    federation, store = scenario.federation, scenario.connections["depot"].store
    redeem_award(federation.provider, "depot", 400, "credit note 1")
    expected = federation.run_query(ledger.list_balances)

    scenario.start_provider()
    scenario.start_stations("depot")

    await wait_until(lambda: store.load_awards().redeemed_kwh == 400)
    assert federation.run_query(ledger.list_balances) == expected


async def test_redemption_is_recovered_after_its_reference_was_reused(scenario):
    await scenario.run_campaign()
    provider = scenario.federation.provider
    redeem_award(provider, "mall", 7, "credit note 1")
    lost = Redemption(reference="Credit note 1", number=1, redeemed_at=1, kwh=400)
    statement = scenario.connections["depot"].store.load_awards()

    with provider.database.begin_admin_write() as db:
        for _ in range(2):
            merge_statement(db, statement.model_copy(update={"redemptions": [lost]}))

        assert [balance.redeemed_kwh for balance in ledger.list_balances(db)] == [400, 7, 0]


async def test_redemption_that_no_station_holds_is_reported(scenario):
    await scenario.run_campaign()
    federation, backup_file = scenario.federation, write_backup(scenario.federation)
    redeem_award(federation.provider, "quay", 1, "credit note 1")
    scenario.start_provider()
    scenario.start_stations("depot")
    store = scenario.connections["depot"].store
    await wait_until(lambda: store.load_awards().last_redemption_number)

    async with scenario.restore(backup_file):
        scenario.start_provider()
        scenario.start_stations(*NAMES)
        await scenario.wait_for_recovery()

        assert federation.run_query(recovery.list_missing_redemptions) == [1]
        with pytest.raises(InputError, match=r"numbered \[1\]"):
            redeem_award(federation.provider, "quay", 1000, "credit note 2")
        redeem_award(federation.provider, "quay", 1, "credit note 1", is_reconciled=True)
        assert redeem_award(federation.provider, "quay", 999, "credit note 2").balance_kwh == 0


async def test_revoked_station_is_not_paid_twice_after_a_restore(scenario):
    await scenario.run_campaign()
    federation, backup_file = scenario.federation, write_backup(scenario.federation)
    operations.revoke_station(federation.provider, "quay")
    redeem_award(federation.provider, "quay", 1000, "final payment")
    scenario.start_provider()
    scenario.start_stations("depot")
    await scenario.wait_for_revocations("depot", [0])

    async with scenario.restore(backup_file):
        scenario.start_provider()
        scenario.start_stations(*NAMES)
        await scenario.wait_for_recovery()

        with pytest.raises(InputError, match="quay is revoked"):
            redeem_award(federation.provider, "quay", 1000, "another final payment")


@pytest.mark.parametrize("defect", ["edited", "station-signed", "other-station", "truncated"])
async def test_invalid_evidence_is_ignored_and_does_not_lock_its_station_out(scenario, defect):
    await scenario.run_campaign()
    federation, depot = scenario.federation, scenario.connections["depot"]
    store, provider = depot.store, federation.provider
    expected = federation.run_query(ledger.list_balances)
    awards = store.load_awards().model_copy(
        update={"awards": [Award(campaign=9, settled_at=1, kwh=5)]}
    )
    key = revocations.get_subject(scenario.connections["mall"].credentials.identity) + bytes(8)
    entries = revocations.RevocationCipher(provider.secrets.audit_key).encrypt_keys({key: False})
    statement = sign_statement(depot.credentials.signer, awards)
    message = sign_revocations(depot.credentials.signer, entries)
    if defect == "edited":
        statement.provider_identity = message.provider_identity = provider.signer.identity.encoded
    elif defect == "other-station":
        statement = sign_statement(provider.signer, awards.model_copy(update={"station": "mall"}))
    SignedStatement.from_protobuf(statement).save(store.statement_file)
    save_revocations(store.path, message)
    if defect == "truncated":
        for path in (store.statement_file, store.path / "revocations.json"):
            path.write_bytes(path.read_bytes()[:40])
    presented_bytes = store.statement_file.read_bytes()

    scenario.start_provider()
    scenario.start_stations("depot")

    await wait_until(lambda: store.statement_file.read_bytes() != presented_bytes)
    assert federation.run_query(ledger.list_balances) == expected
    assert federation.get_status("mall").state == "active"


async def test_no_sum_is_requested_until_the_recovery_ends(scenario):
    await scenario.run_campaign()  # The first sum is then due at once.
    federation, today = scenario.federation, datetime.now(UTC).date()
    async with scenario.restore(write_backup(federation)):
        scenario.start_provider()
        for name in ("depot", "mall"):
            connection = scenario.connections[name]
            scenario.start_task(connection.run([create_handler(connection, ConstantForecaster(1))]))
        await asyncio.sleep(market_day.RECONNECT_WAIT_S + 3)
        assert federation.run_query(aggregates.get_first_sum_day) is None

        scenario.start_stations("quay")

        assert await wait_until(lambda: federation.run_query(aggregates.get_first_sum_day)) > today


async def test_status_names_the_stations_that_a_restore_waits_for(scenario):
    async with scenario.restore(write_backup(scenario.federation)):
        directory = scenario.federation.provider.directory
        operations.revoke_station(scenario.federation.provider, "quay")
        result = run_command("csp_server", "status", directory)
        status = json.loads(run_command("csp_server", "status", directory, "--json").stdout)

    assert "rounds and sums wait for depot, mall" in result.stderr
    assert (status["recovering"], status["absent_since_restore"]) == (True, ["depot", "mall"])


@pytest.mark.parametrize(
    ("presented_count", "awaited_count", "elapsed_s", "expected"),
    [
        (3, 0, 0, True),
        (0, 0, 0, True),
        (3, 1, 99, False),
        (3, 1, 100, True),
        (2, 2, 599, False),
        (2, 9, 600, True),
        (1, 1, 1e9, False),
    ],
)
def test_recovery_ends_without_every_station(presented_count, awaited_count, elapsed_s, expected):
    assert is_recovery_complete(presented_count, awaited_count, elapsed_s) == expected


@given(st.lists(st.dictionaries(st.binary(max_size=1), st.booleans()), max_size=5), st.randoms())
def test_merged_revocations_do_not_depend_on_the_order(lists, random):
    merged = {}
    for entries in random.sample(lists, len(lists)):
        merged |= find_new_revocations(merged, entries)

    assert merged == {key: any(other.get(key) for other in lists) for one in lists for key in one}


@given(st.binary(max_size=60))
def test_evidence_decoders_raise_only_peer_error(content):
    for payload in (content, Evidence(statement=zlib.compress(content)).SerializeToString()):
        with suppress(PeerError):
            assert decompress_statement(decode_evidence(payload)).ByteSize() <= len(content)


def test_statement_that_decompresses_past_the_limit_is_rejected():
    evidence = Evidence(statement=zlib.compress(bytes(MAX_STATEMENT_BYTES + 1)))
    with pytest.raises(PeerError, match="over 2097152 bytes"):
        decompress_statement(evidence)

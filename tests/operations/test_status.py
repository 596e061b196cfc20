"""What `status` says about the provider's process and about duplicated stations."""

import asyncio
import json

import pytest

from chargefed.runtime.files import lock_directory
from cs_client.transport.channel import ProviderEndpoint
from cs_client.transport.connection import ProviderConnection
from csp_server.cli.admin import print_table
from csp_server.connections import registry as connection_registry
from csp_server.storage import registry
from csp_server.storage.leadership import Leadership
from tests.support.in_process_federation import (
    ToyTrainer,
    cancel_task,
    create_in_process_federation,
    wait_until,
)
from tests.support.subprocess_federation import run_command

pytestmark = pytest.mark.anyio


async def test_status_says_whether_the_provider_is_running(tmp_path, database_url):
    async with create_in_process_federation(tmp_path, database_url=database_url) as federation:
        directory, database = federation.provider.directory, federation.provider.database
        federation.invite_station("depot")
        with lock_directory(directory, "provider"):
            (leadership := Leadership(database)).acquire()
            with database.begin_write() as db:
                registry.record_presence(db, {"depot": True}, 0)
            running = run_command("csp_server", "status", directory).stdout
            leadership.release()

        stopped = json.loads(run_command("csp_server", "status", directory, "--json").stdout)

    assert "The provider is running; stations connected: 1." in running
    assert (stopped["running"], stopped["stations"][0]["connected"]) == (False, False)


async def test_directory_that_runs_twice_is_flagged_until_one_copy_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(connection_registry, "DUPLICATE_EXPIRY_S", 5)
    async with create_in_process_federation(tmp_path) as federation:
        federation.start_provider()
        original = await federation.start_station("depot")
        await wait_until(lambda: original.session_count)
        store, credentials = original.connection.store, original.connection.credentials
        endpoint = ProviderEndpoint.from_federation_info(credentials.federation_info)
        copy = ToyTrainer(ProviderConnection(store, credentials, endpoint, federation.clock))
        federation.start_task(copy.connection.run([copy]))

        await wait_until(lambda: "runs in two places" in federation.get_status("depot").reason)
        await asyncio.sleep(3)
        await cancel_task(original.task)

        await wait_until(lambda: "refused" not in federation.get_status("depot").reason)
        assert copy.session_count == 1


def test_escape_sequences_do_not_reach_the_terminal(tmp_path, capsys):
    name = "depot\x1b]0;title\x07\x9b2J"
    print_table(["Site"], [[name]], "")
    rows = [{"site": name, "start": f"2026-01-01 {hour:02}:00", "kwh": 1} for hour in range(24)]
    (export := tmp_path / "export.json").write_text(json.dumps(rows))
    results = [
        run_command("cs_client", "inspect", export, "--timezone", "UTC"),
        run_command("csp_server", "status", tmp_path / name, expected_status=2),
    ]

    for text in (capsys.readouterr().out, *(result.stdout + result.stderr for result in results)):
        assert "depot" in text
        assert not {"\x1b", "\x07", "\x9b"} & set(text)

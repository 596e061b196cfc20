"""Backup of a running provider, and restore on both database backends."""

import asyncio
import json
import random
import shutil
import stat
import zipfile
from contextlib import closing
from datetime import date

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from chargefed.runtime.errors import ChargefedError, InputError
from csp_server.federation.evaluator import AcceptAllEvaluator
from csp_server.provider import open_provider
from csp_server.service import serve_provider
from csp_server.storage.backup import restore_backup
from csp_server.storage.copying import copy_tables
from csp_server.storage.database import KNOWN_VERSIONS, Database
from tests.operations.helpers import (
    FAST_SCHEDULE,
    assert_rounds_are_contiguous,
    create_trained_federation,
    dump_tables,
    write_backup,
)
from tests.support.in_process_federation import (
    cancel_task,
    create_in_process_federation,
    wait_until,
)
from tests.support.subprocess_federation import run_command

pytestmark = pytest.mark.anyio

SAMPLE_VALUES = {int: 2**31 - 1, float: 0.1, bool: True, str: "Straße", bytes: b"\0\xff"}
SAMPLE_VALUES[date] = date(2026, 3, 29)
RESTORE_TABLES = "recovery_stations", "last_restore"
ROOT_PAGE_QUERY = "SELECT rootpage FROM sqlite_master WHERE name = 'stations'"


def fill_empty_tables(database):
    with database.begin_write() as db:
        metadata = sa.MetaData()
        metadata.reflect(db)
        for table in metadata.sorted_tables:
            if db.execute(sa.select(table)).first() is None:
                db.execute(
                    table.insert(), {c.name: SAMPLE_VALUES[c.type.python_type] for c in table.c}
                )


def rewrite_archive(source, target, changes):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name, content in ({n: old.read(n) for n in old.namelist()} | changes).items():
            if content is not None:
                new.writestr(name, content)
    return target


def build_entries_with_file(name):
    index = dict.fromkeys(["settings.toml", "secrets.json", name], 0)
    return {"files.json": json.dumps(index), f"folder/{name}": "x"}


@pytest.fixture(scope="module")
def valid_backup(tmp_path_factory):
    async def create():
        async with create_in_process_federation(tmp_path_factory.mktemp("good")) as federation:
            federation.invite_station("depot")
            return write_backup(federation)

    return asyncio.run(create())


async def test_all_tables_and_files_are_restored_on_both_backends(
    tmp_path, database_url, create_database
):
    async with create_trained_federation(tmp_path, database_url) as federation:
        fill_empty_tables(federation.provider.database)
        (federation.provider.directory / "sites").mkdir()
        (federation.provider.directory / "sites/Große Straße.toml").write_text(
            "grid_limit_kw = 50\n"
        )
        mtime_ns = (federation.provider.directory / "sites/Große Straße.toml").stat().st_mtime_ns
        (federation.provider.directory / "sites/loop").symlink_to("..")
        with (federation.provider.directory / "settings.toml").open("a") as file:
            file.write("# a comment\n")
        file, before = write_backup(federation), dump_tables(federation.provider.database)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert b"database_url" not in zipfile.ZipFile(file).read("folder/settings.toml")

    for name, url in (("on-sqlite", None), ("on-postgresql", create_database())):
        directory = tmp_path / name
        assert restore_backup(file, directory, url).round_number == 3

        assert {stat.S_IMODE(path.stat().st_mode) for path in directory.rglob("*")} == {
            0o600,
            0o700,
        }
        assert (directory / "sites/Große Straße.toml").read_text() == "grid_limit_kw = 50\n"
        assert (directory / "sites/Große Straße.toml").stat().st_mtime_ns == mtime_ns
        assert "# a comment" in (directory / "settings.toml").read_text()
        with open_provider(directory) as restored:
            assert restored.settings == federation.provider.settings.model_copy(
                update={"database_url": url}
            )
            assert restored.secrets == federation.provider.secrets
            after = dump_tables(restored.database)
            assert after.pop("recovery_stations") == [("depot", False), ("mall", False)]
            assert after.pop("last_restore") != before["last_restore"]
            assert after == {
                name: rows for name, rows in before.items() if name not in RESTORE_TABLES
            }
            with (
                pytest.raises(ChargefedError, match="append-only"),
                restored.database.begin_write() as db,
            ):
                db.exec_driver_sql("DELETE FROM ledger")


async def test_mid_campaign_backup_resumes_with_same_stations(tmp_path, database_url):
    async with create_in_process_federation(
        tmp_path, database_url=database_url, schedule=FAST_SCHEDULE
    ) as federation:
        provider_task = federation.start_provider(rounds=100_000)
        stations = [await federation.start_station(name) for name in ("depot", "mall")]
        await wait_until(lambda: federation.get_status().round)
        file = await asyncio.to_thread(write_backup, federation)
        await cancel_task(provider_task)

        last_round = restore_backup(file, tmp_path / "restored", None).round_number
        with open_provider(tmp_path / "restored") as restored:
            await asyncio.wait_for(
                serve_provider(restored, AcceptAllEvaluator(), last_round + 2), 30
            )
            assert_rounds_are_contiguous(restored.database)
            assert len(dump_tables(restored.database)["ledger"]) == len(stations)


async def test_certificate_renewed_after_backup_is_accepted_after_restore(tmp_path):
    async with create_in_process_federation(tmp_path) as federation:
        provider_task = federation.start_provider()
        connection = await federation.enrol_station("depot")
        file, old_certificate = write_backup(federation), connection.credentials.certificate
        connection.credentials = connection.credentials.model_copy(update={"renew_at": 0})
        federation.start_task(connection.run([]))
        await wait_until(lambda: connection.credentials.certificate != old_certificate)
        await cancel_task(provider_task)

        restore_backup(file, tmp_path / "restored", None)
        with open_provider(tmp_path / "restored") as federation.provider:
            provider_task = federation.start_provider()
            depot = await wait_until(
                lambda: (s := federation.get_status("depot")).last_seen and s, 10
            )
            assert depot.connected
            await cancel_task(provider_task)


async def test_backup_with_older_schema_is_migrated(tmp_path, valid_backup):
    old = zipfile.ZipFile(valid_backup).extract("tables.db", tmp_path)
    database = Database(tmp_path / "tables.db", temporary=True)
    with database.begin_write() as db:
        initial_tables = {
            "alembic_version",
            "control",
            "blobs",
            "stations",
            "invitations",
            "rounds",
        }
        initial_tables |= {"verdicts", "ledger", "audit", "models", "forecasts"}
        for name in set(sa.inspect(db).get_table_names()) - initial_tables:
            db.exec_driver_sql(f"DROP TABLE {name}")
        db.exec_driver_sql("ALTER TABLE ledger DROP COLUMN unscaled_kwh")
        db.exec_driver_sql("UPDATE alembic_version SET version_num = '0001'")
    database.close()
    changes = {"tables.db": (tmp_path / old).read_bytes()}

    restore_backup(
        rewrite_archive(valid_backup, tmp_path / "old.zip", changes), tmp_path / "restored", None
    )

    database = Database(tmp_path / "restored/federation.db")
    assert database.get_schema_version() == KNOWN_VERSIONS[-1]
    assert len(dump_tables(database)["stations"]) == 1


async def test_backup_and_restore_never_overwrite(tmp_path, valid_backup, create_database):
    async with create_in_process_federation(
        tmp_path, database_url=(url := create_database())
    ) as federation:
        (tmp_path / "existing").write_text("original")
        with pytest.raises(InputError, match="already exists"):
            write_backup(federation, tmp_path / "existing")
        with pytest.raises(InputError, match="must be outside"):
            write_backup(federation, federation.provider.directory / "backup.zip")
        with pytest.raises(InputError, match="already exists"):
            restore_backup(valid_backup, federation.provider.directory, None)
        with pytest.raises(InputError, match="already holds a federation"):
            restore_backup(valid_backup, tmp_path / "new", url)
    assert (tmp_path / "existing").read_text() == "original"
    assert not (tmp_path / "new").exists()
    for name in ("settings.toml", "federation.db-wal"):
        (directory := tmp_path / f"with-{name}").mkdir()
        (directory / name).write_text("original")
        with pytest.raises(InputError, match="already exists"):
            restore_backup(valid_backup, directory, None)
        assert [path.read_text() for path in directory.iterdir()] == ["original"]


async def test_backup_rejects_corrupt_state(tmp_path):
    async with create_in_process_federation(tmp_path) as federation:
        with federation.provider.database.begin_write() as db:
            db.exec_driver_sql("UPDATE blobs SET checksum = 1 WHERE name = 'state'")
        with pytest.raises(ChargefedError, match="state is damaged"):
            write_backup(federation, tmp_path / "out/backup.zip")
    assert list((tmp_path / "out").iterdir()) == []


async def test_copy_is_a_snapshot_and_does_not_block_writers(tmp_path, database_url):
    async with create_in_process_federation(tmp_path, database_url=database_url) as federation:
        source, invited = federation.provider.database, []
        before = dump_tables(source)

        def invite_during_copy(_, __, statement, *___):
            if statement.startswith("INSERT") and "alembic" not in statement:
                invited.append(federation.invite_station(f"late-{len(invited)}"))

        with closing(Database(tmp_path / "copy.db", temporary=True)) as copy:
            sa.event.listen(copy.engine, "after_cursor_execute", invite_during_copy)
            with copy.begin_write() as target:
                copy_tables(source, target)
            assert invited
            assert dump_tables(copy) == before != dump_tables(source)


async def test_corrupt_page_error_names_source_database(tmp_path):
    async with create_in_process_federation(tmp_path) as federation:
        federation.invite_station("depot")
        page = federation.run_query(lambda db: db.scalar(sa.text(ROOT_PAGE_QUERY)))
        federation.provider.database.close()
        with (federation.provider.directory / "federation.db").open("r+b") as file:
            file.seek((page - 1) * 16384)
            file.write(b"\xff" * 100)
        with pytest.raises(ChargefedError, match=r"provider/federation\.db failed.*restore"):
            write_backup(federation)


async def test_missing_table_error_names_source_database(tmp_path):
    async with create_in_process_federation(tmp_path) as federation:
        with federation.provider.database.begin_write() as db:
            db.exec_driver_sql("DROP TABLE verdicts")
        with pytest.raises(ChargefedError, match=r"provider/federation\.db failed.*verdicts"):
            write_backup(federation)


async def test_full_disk_leaves_no_partial_backup_or_directory(tmp_path, small_disk):
    async with create_in_process_federation(tmp_path) as federation:
        (federation.provider.directory / "prices.csv").write_bytes(
            random.Random(0).randbytes(1 << 20)
        )
        file = write_backup(federation)
        for free_bytes in (0, 100_000, 1_000_000):
            small_disk.fill(free_bytes=free_bytes)
            with pytest.raises((ChargefedError, OSError), match=r"is full|No space"):
                write_backup(federation, small_disk.path / "backup.zip")
            with pytest.raises(ChargefedError, match="bytes of disk space"):
                restore_backup(file, small_disk.path / "restored", None)
            assert [path.name for path in small_disk.path.iterdir()] == ["filler"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"backup.json": '{"format": 2}'}, r"bad\.zip has format version 2.*upgrade"),
        ({"backup.json": None}, "not a Chargefed backup"),
        ({"folder/secrets.json": None}, "damaged"),
        (build_entries_with_file("../../escaped"), "damaged"),
        (build_entries_with_file("federation.db-wal"), "damaged"),
        ({"tables.db": "x" * 999}, "not a database"),
    ],
)
def test_invalid_archive_is_rejected_with_cause(tmp_path, valid_backup, changes, cause):
    file = rewrite_archive(valid_backup, tmp_path / "bad.zip", changes)
    with pytest.raises(ChargefedError, match=cause):
        restore_backup(file, tmp_path / "restored", None)
    assert list(tmp_path.iterdir()) == [file]


def test_archive_corruption_is_rejected_or_has_no_effect(tmp_path, valid_backup):
    archive_bytes, directory = valid_backup.read_bytes(), tmp_path / "restored"

    def restore_files(content):
        shutil.rmtree(directory, ignore_errors=True)
        (tmp_path / "bad.zip").write_bytes(content)
        restore_backup(tmp_path / "bad.zip", directory, None)
        return {
            path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".db"
        }

    expected = restore_files(archive_bytes)

    # Half of the offsets target the ZIP central directory, at the end of the file.
    @given(st.integers(1, 400) | st.integers(1, len(archive_bytes)), st.integers(0, 255))
    def check_corruption(offset_from_end, mask):
        offset = len(archive_bytes) - offset_from_end
        tail = bytes([archive_bytes[offset] ^ mask]) + archive_bytes[offset + 1 :] if mask else b""
        try:
            assert restore_files(archive_bytes[:offset] + tail) == expected
        except ChargefedError:
            assert not directory.exists()

    check_corruption()


async def test_health_backup_and_restore_commands(tmp_path):
    async with create_in_process_federation(tmp_path) as federation:
        directory, file = federation.provider.directory, tmp_path / "backups/first.zip"
        assert (
            "stopped, standing by"
            in run_command("csp_server", "health", directory, expected_status=1).stderr
        )
        federation.start_provider()
        await federation.enrol_station("depot")
        await asyncio.to_thread(run_command, "csp_server", "health", directory)
        await asyncio.to_thread(run_command, "csp_server", "backup", directory, "--out", file)
    assert "round 0" in run_command("csp_server", "restore", file, tmp_path / "restored").stdout

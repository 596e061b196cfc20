"""Storage invariants on both database backends."""

import pkgutil
from contextlib import closing
from importlib import import_module

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from chargefed.runtime.errors import ChargefedError, InputError
from csp_server import storage
from csp_server.provider import open_provider
from csp_server.storage import history, tables
from csp_server.storage.audit import AuditEvent
from csp_server.storage.database import KNOWN_VERSIONS, Database, StoreError, migrate_schema
from tests.operations.helpers import create_trained_federation, dump_tables
from tests.support.in_process_federation import create_in_process_federation

pytestmark = pytest.mark.anyio


def diff_schema(database):
    for module in pkgutil.iter_modules(storage.__path__):  # Each registers its tables.
        import_module(f"{storage.__name__}.{module.name}")
    with database.begin_read() as db:
        return compare_metadata(MigrationContext.configure(db), tables.metadata)


def test_migrations_produce_the_declared_schema(tmp_path, database_url):
    with closing(Database(database_url or tmp_path / "db")) as database:
        with database.begin_write() as db:
            migrate_schema(db, KNOWN_VERSIONS[0])
        assert diff_schema(database)

        database.ensure_current_schema()

        assert diff_schema(database) == []


async def test_newer_schema_is_rejected_and_not_modified(tmp_path, database_url):
    async with create_in_process_federation(tmp_path, database_url=database_url) as federation:
        with federation.provider.database.begin_write() as db:
            db.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
        before = dump_tables(federation.provider.database)

        with pytest.raises(StoreError, match=r"version 9999.*upgrade"):
            open_provider(federation.provider.directory).__enter__()
        with pytest.raises(ChargefedError, match="a newer release has upgraded"):
            await federation.run_provider()  # A standby that started before the upgrade.

        assert dump_tables(federation.provider.database) == before


async def test_ledger_and_audit_log_are_append_only(tmp_path, database_url):
    async with create_trained_federation(tmp_path, database_url) as federation:
        database = federation.provider.database
        before, last_report = (
            dump_tables(database),
            federation.run_query(history.list_round_reports)[-1],
        )
        assert len(before["ledger"]) == 2
        changes = ["UPDATE ledger SET kwh = 0", "DELETE FROM ledger"]
        changes += ["UPDATE audit SET actor = ''", "DELETE FROM audit"]
        for change in changes + ["TRUNCATE ledger", "TRUNCATE audit"] * database.is_postgresql:
            with pytest.raises(StoreError, match="append-only"), database.begin_write() as db:
                db.exec_driver_sql(change)
        with pytest.raises(StoreError, match=r"(?i)unique"), database.begin_write() as db:
            history.add_round(db, last_report, 0)
        with pytest.raises(StoreError, match=r"(?i)unique"), database.begin_write() as db:
            db.exec_driver_sql("INSERT INTO ledger SELECT * FROM ledger")

        assert dump_tables(database) == before


TAMPERING_STATEMENTS = [
    "UPDATE audit SET subject = 'other' WHERE number = 2",
    "UPDATE audit SET at = at + 1 WHERE number = 3",
    "DELETE FROM audit WHERE number = 2",
    "DELETE FROM audit WHERE number = 3",
    "DELETE FROM audit",
    "INSERT INTO audit SELECT 4, at, actor, action, subject, detail, seal FROM audit LIMIT 1",
]


async def test_audit_log_tampering_is_detected_after_later_appends(tmp_path, database_url):
    async with create_in_process_federation(tmp_path, database_url=database_url) as federation:
        federation.invite_station("depot")
        federation.invite_station("mall")
        audit = federation.provider.audit
        assert federation.run_query(audit.verify) == 3
        disable_triggers = ["DROP TRIGGER audit_no_update", "DROP TRIGGER audit_no_delete"]
        if database_url:
            disable_triggers = ["ALTER TABLE audit DISABLE TRIGGER USER"]
        for change in TAMPERING_STATEMENTS:
            with federation.provider.database.begin_write() as db:
                for statement in [*disable_triggers, change]:
                    db.exec_driver_sql(statement)
                with pytest.raises(ChargefedError, match=r"tampered|truncated"):
                    audit.verify(db)
                audit.append(db, AuditEvent("operator", "invite", "park"))
                with pytest.raises(ChargefedError, match=r"tampered|truncated"):
                    audit.verify(db)
                db.rollback()


async def test_read_transaction_is_a_snapshot_and_does_not_block_writers(tmp_path, database_url):
    async with create_in_process_federation(tmp_path, database_url=database_url) as federation:
        with federation.provider.database.begin_read() as db:
            before = history.get_revision(db)
            federation.invite_station("depot")
            assert history.get_revision(db) == before
            assert db.execute(sa.select(tables.stations)).all() == []
        assert federation.run_query(history.get_revision) == before + 1


@pytest.mark.parametrize(
    "url",
    [
        "mysql://csp:hunter2@127.0.0.1/csp",
        "postgresql://csp:x@hunter2@127.0.0.1/csp",
        "postgresql://csp:hunter2@127.0.0.1:port/csp",
        "host=127.0.0.1 password=hunter2",
    ],
)
def test_invalid_url_error_omits_password(url):
    with pytest.raises(InputError, match="must have the form") as exception_info:
        Database(url)
    assert "hunter2" not in str(exception_info.value)


def test_authentication_error_omits_password(cluster):
    url = sa.make_url(cluster.url).set(password="hunter2").render_as_string(hide_password=False)
    with pytest.raises(StoreError, match="password authentication failed") as exception_info:
        Database(url).get_schema_version()
    assert "hunter2" not in str(exception_info.value)


def test_url_options_are_merged_with_default_options(cluster):
    url = cluster.url + "?options=-c%20work_mem%3D7MB"
    with closing(Database(url)) as database, database.begin_read() as db:
        assert db.scalar(sa.text("SHOW work_mem")) == "7MB"
        assert db.scalar(sa.text("SHOW idle_in_transaction_session_timeout")) == "10min"

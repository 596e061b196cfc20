"""A restore that is killed at any of its durable steps."""

import os
import signal
import subprocess
import sys

import pytest

from chargefed.runtime.errors import InputError
from chargefed.runtime.staging import stage_directory
from csp_server.provider import open_provider
from csp_server.storage import registry
from csp_server.storage.backup import restore_backup
from tests.operations.helpers import write_backup
from tests.support.in_process_federation import create_in_process_federation

pytestmark = pytest.mark.anyio

# Kills itself before the rename with index argv[4]. The first one precedes the database's commit.
RESTORE_SCRIPT = """
import itertools, os, signal, sys
from pathlib import Path
from csp_server.storage.backup import restore_backup

indices, rename = itertools.count(), Path.rename

def rename_or_exit(path, target):
    if next(indices) == int(sys.argv[4]):
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(path, target)

Path.rename = rename_or_exit
restore_backup(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] or None)
"""


@pytest.mark.parametrize(("exists", "rename_index"), [(False, 0), (False, 1), (True, 1), (True, 3)])
async def test_killed_restore_can_be_repeated(tmp_path, database_url, exists, rename_index):
    async with create_in_process_federation(tmp_path / "source") as federation:
        federation.invite_station("depot")
        backup_file = write_backup(federation)
    (target := tmp_path / "parent/restored").parent.mkdir()
    if exists:
        target.mkdir()
        (target / "notes.txt").write_text("original")
    arguments = backup_file, target, database_url or "", str(rename_index)

    result = subprocess.run([sys.executable, "-c", RESTORE_SCRIPT, *arguments], check=False)  # noqa: ASYNC221

    assert result.returncode == -signal.SIGKILL
    assert target.exists() == exists
    assert not (target / "secrets.json").exists()
    restore_backup(backup_file, target, database_url)
    assert not list(target.parent.rglob(".*"))
    assert (target / "notes.txt").exists() == exists
    with open_provider(target) as provider, provider.database.begin_read() as db:
        assert registry.list_registrations(db).keys() == {"depot"}


async def test_restored_database_is_not_reused_after_a_write(tmp_path, create_database):
    async with create_in_process_federation(tmp_path) as federation:
        backup_file, url = write_backup(federation), create_database()
    restore_backup(backup_file, tmp_path / "first", url)
    with open_provider(tmp_path / "first") as provider, provider.database.begin_admin_write():
        pass

    with pytest.raises(InputError, match="already holds a federation"):
        restore_backup(backup_file, tmp_path / "second", url)


def test_concurrent_restore_is_refused_and_leaves_the_first_intact(tmp_path):
    with stage_directory(tmp_path / "target", "marker") as staged:
        (staged.content / "marker").touch()
        with (
            pytest.raises(InputError, match="another restore"),
            stage_directory(tmp_path / "target", "marker"),
        ):
            pass
        staged.install()

    assert os.listdir(tmp_path / "target") == ["marker"]  # noqa: PTH208

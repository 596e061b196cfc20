import os
import secrets
import subprocess
from contextlib import suppress

import psycopg
import pytest
import sqlalchemy as sa

from tests.operations.postgres import (
    PostgresCluster,
    create_server_directory,
    find_postgres_bin_directory,
)


@pytest.fixture(scope="session")
def postgres_programs():
    if find_postgres_bin_directory() is None:
        abort_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        abort_test("PostgreSQL is not installed")


@pytest.fixture(scope="session")
def cluster(postgres_programs):
    """A private PostgreSQL server, which tests may crash."""
    with PostgresCluster() as server:
        yield server


@pytest.fixture
def create_database(request):
    """Return a factory of empty databases, on CHARGEFED_TEST_POSTGRES or else on `cluster`."""
    created = []

    def create(server=None, clause=""):
        server = server or os.environ.get("CHARGEFED_TEST_POSTGRES")
        server = server or request.getfixturevalue("cluster").url
        name = f"chargefed_test_{secrets.token_hex(6)}"
        with psycopg.connect(server, autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name} {clause}")
        created.append((server, name))
        return sa.make_url(server).set(database=name).render_as_string(hide_password=False)

    yield create
    for server, name in created:
        with psycopg.connect(server, autocommit=True) as db:
            db.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, create_database):
    return create_database() if request.param == "postgresql" else None


class SmallDisk:
    def __init__(self, path):
        self.path = path

    def fill(self, free_bytes=0):
        with suppress(OSError), (self.path / "filler").open("wb", buffering=0) as filler:
            for _ in range(1000):
                filler.write(bytes(1 << 16))
        os.truncate(self.path / "filler", (self.path / "filler").stat().st_size - free_bytes)

    def delete_filler(self):
        (self.path / "filler").unlink()


@pytest.fixture
def small_disk():
    """Mount a 24 MiB tmpfs."""
    path = create_server_directory()
    mount = ["mount", "-t", "tmpfs", "-o", f"size=24m,mode=700,uid={path.stat().st_uid}", "tmpfs"]
    if subprocess.run([*mount, path], capture_output=True, check=False).returncode:
        path.rmdir()
        pytest.skip("mounting a small file system needs root on Linux")
    yield SmallDisk(path)
    subprocess.run(["umount", "--lazy", path], check=True)
    path.rmdir()

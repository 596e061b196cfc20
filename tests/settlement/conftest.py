import pytest

from csp_server.provider import open_provider
from tests.dashboard.seeding import create_provider
from tests.operations.conftest import (  # noqa: F401 (fixtures)
    cluster,
    create_database,
    database_url,
    postgres_programs,
)


@pytest.fixture
def provider(tmp_path):
    with open_provider(create_provider(tmp_path, ["depot", "mall"])) as provider:
        yield provider


@pytest.fixture
def backend_provider(tmp_path, database_url):  # noqa: F811
    """A provider on SQLite, and one on PostgreSQL."""
    directory = create_provider(tmp_path, ["depot", "mall"], database_url=database_url)
    with open_provider(directory) as provider:
        yield provider

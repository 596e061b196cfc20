import pytest

from chargefed.protocol.market_messages import Declaration
from csp_server.admin.planning import list_planning_problems
from csp_server.provider import open_provider
from csp_server.storage.declarations import add_declarations
from tests.dashboard.seeding import ZONE, create_provider


@pytest.mark.parametrize(("site_count", "expected_count"), [(1, 0), (2, 1)])
def test_one_site_file_for_several_sites_is_reported(tmp_path, site_count, expected_count):
    with open_provider(create_provider(tmp_path, ["mall"])) as provider:
        path = provider.directory / "sites/mall.toml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f'timezone = "{ZONE}"\ngrid_limit_kw = 100\n')
        declaration = Declaration(mode="aggregate", timezone=ZONE, site_count=site_count)
        with provider.database.begin_admin_write() as db:
            add_declarations(db, {"mall": declaration}, 0)
            problems = list_planning_problems(provider, db)

    assert sum("mall.toml" in problem for problem in problems) == expected_count

"""Without dp-accounting, as on Python 3.15, differential privacy fails closed."""

import asyncio
import sys

import pytest
from typer.testing import CliRunner

from chargefed.runtime.errors import InputError
from cs_client.cli.station import app
from cs_client.privacy.budget import validate_privacy_support
from cs_client.privacy.ledger_location import LedgerLocation
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.training.learner_factory import open_learner
from csp_server.admin.provision import invite_stations
from csp_server.simulation.demo_fleet import format_series_csv
from tests.support.in_process_federation import create_in_process_federation


@pytest.fixture(autouse=True)
def block_accountant_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)


def test_station_stops_before_enrolment(tmp_path, simulate_site, monkeypatch):
    async def create_invitation():
        async with create_in_process_federation(tmp_path) as federation:
            return invite_stations(federation.provider, tmp_path / "authority", ["depot"], tmp_path)

    (invitation_path,) = asyncio.run(create_invitation())
    directory, data_path = tmp_path / "depot", tmp_path / "depot.csv"
    data_path.write_text(format_series_csv(simulate_site(12)))
    directory.mkdir()
    (directory / "settings.toml").write_text("[privacy.differential]\n")
    # No provider is listening, so a real enrolment would retry indefinitely.
    monkeypatch.setattr("cs_client.station.enrol_station", lambda *_: pytest.fail("enrolled"))
    arguments = ["run", directory, "--invitation", invitation_path, "--data", data_path]

    result = CliRunner().invoke(app, [*map(str, arguments), "--timezone", "Europe/Berlin"])

    assert isinstance(result.exception, InputError)
    assert "[privacy.differential] requires the dp-accounting package" in str(result.exception)
    assert {path.name for path in directory.iterdir() if path.suffix != ".lock"} == {
        "settings.toml"
    }


def test_learner_does_not_fall_back_to_non_private_training(tmp_path):
    with pytest.raises(InputError, match="dp-accounting"):
        open_learner("depot", PrivacyPolicy(differential={}), LedgerLocation((tmp_path,)))


def test_default_policy_does_not_require_the_accountant(tmp_path):
    validate_privacy_support(PrivacyPolicy())

    assert open_learner("depot", PrivacyPolicy(), LedgerLocation((tmp_path,))).station_id == "depot"

"""The provider's clock, market calendar and versioned files."""

import json
from datetime import UTC, date, datetime

import numpy as np
import pytest
from cryptography import x509

from chargefed.runtime.clock import SYSTEM_CLOCK, SimulatedClock
from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.security.invitation import Invitation
from csp_server import settings
from csp_server.admin import operations, provision
from csp_server.federation.state import create_initial_state
from csp_server.paths import SECRETS_FILE, SETTINGS_FILE
from csp_server.provider import open_provider
from csp_server.storage import history
from csp_server.storage.audit import list_latest_entries
from csp_server.storage.backup import create_backup
from tests.support.in_process_federation import TOY_LAYOUT

DAY_S = 86_400


@pytest.fixture
def clock(tmp_path):
    clock = SimulatedClock(tmp_path / "clock")
    clock.set_time(SYSTEM_CLOCK.now() + 400 * DAY_S)
    return clock


@pytest.fixture
def directory(tmp_path, clock):
    directory = tmp_path / "provider"
    state = create_initial_state(np.zeros(TOY_LAYOUT.size, np.float32), TOY_LAYOUT)
    options = settings.Settings(host="127.0.0.1", timezone="Europe/Berlin")
    provision.create_federation(directory, tmp_path / "authority", options, 15, state, b"", clock)
    return directory


def test_stored_timestamps_come_from_the_provider_clock(tmp_path, directory, clock):
    created_at = clock.now()
    clock.advance(DAY_S)
    with open_provider(directory, clock) as provider:
        (path,) = provision.invite_stations(provider, tmp_path / "authority", ["depot"], tmp_path)
        operations.roll_back_model(provider, 0)
        manifest = create_backup(
            directory, provider.database, tmp_path / "backup.zip", now=provider.clock.now()
        )
        with provider.database.begin_read() as db:
            entries, models = list_latest_entries(db, 10), history.list_models(db)

    def to_day(timestamp):
        return round((timestamp - created_at) / DAY_S)

    assert {e.action: to_day(e.at) for e in entries} == {"init": 0, "invite": 1, "rollback": 1}
    assert [to_day(model.published_at) for model in models] == [0, 1]
    assert to_day(Invitation.load(path).expires_at) == 15
    assert to_day(manifest.taken_at.timestamp()) == 1


def test_root_certificate_is_valid_on_the_system_clock(directory, clock):
    with open_provider(directory, clock) as provider:
        root = x509.load_pem_x509_certificate(provider.secrets.ca_certificate)
    assert root.not_valid_before_utc.timestamp() < SYSTEM_CLOCK.now()


def test_market_calendar_uses_configured_gate_and_timezone(directory):
    with (directory / SETTINGS_FILE).open("a") as file:
        file.write("[schedule]\ngate = 10:30:00\n")
    with open_provider(directory) as provider, provider.database.begin_read() as db:
        calendar = provider.get_market_calendar(db)
    expected = datetime(2026, 6, 30, 8, 30, tzinfo=UTC).timestamp()
    assert calendar.get_gate_timestamp(date(2026, 7, 1)) == expected
    assert len(calendar.list_interval_starts(date(2026, 7, 1))) == 96


@pytest.mark.parametrize("version_line", ["format = 1\n", ""])
def test_older_settings_are_migrated(directory, monkeypatch, version_line):
    def rename_hostname(values):
        return {("host" if key == "hostname" else key): value for key, value in values.items()}

    monkeypatch.setattr(settings, "FORMAT_VERSION", 2)
    monkeypatch.setitem(settings.MIGRATIONS, 1, rename_hostname)
    (directory / SETTINGS_FILE).write_text(f'{version_line}hostname = "localhost"\n')
    with open_provider(directory) as provider:
        assert (provider.settings.format, provider.settings.host) == (2, "localhost")


def test_newer_settings_are_rejected(directory):
    (directory / SETTINGS_FILE).write_text('format = 2\nhostname = "localhost"\n')
    with pytest.raises(ChargefedError, match=r"version 2.*upgrade"), open_provider(directory):
        pass


def test_every_key_of_the_secrets_file_is_required(directory):
    path = directory / SECRETS_FILE
    content = json.loads(path.read_text())
    assert len(content) == 10
    for missing_key in content:
        path.write_text(json.dumps({key: content[key] for key in content.keys() - {missing_key}}))
        with pytest.raises(InputError, match=f"{missing_key}: Field required"):
            open_provider(directory).__enter__()

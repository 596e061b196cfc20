"""What release 0.1.0 stored opens whole and trains on. All fixture data is simulated."""

import io
import json
from dataclasses import astuple
from datetime import datetime
from importlib.util import find_spec

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from safetensors.numpy import load_file

from chargefed.runtime.clock import SimulatedClock
from csp_server.provider import open_provider
from csp_server.simulation.processes import ChildProcesses, find_free_ports
from csp_server.storage.history import read_state
from tests.compatibility.extraction import FIXTURE_DIRECTORY, extract_fixtures
from tests.support.subprocess_federation import run_command, wait_until_blocking

EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
FORECAST_DAY = EXPECTED["forecast_day"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The extracted fixtures, with child processes on a clock just after their generation."""
    extract_fixtures(tmp_path)
    clock = SimulatedClock(tmp_path / "clock")
    clock.set_time(datetime.fromisoformat(EXPECTED["generated_at"]).timestamp() + 60)
    for name, value in clock.environment.items():
        monkeypatch.setenv(name, value)
    return tmp_path


def run_json_command(*arguments):
    return json.loads(run_command(*arguments, "--json").stdout)


def assert_contains(actual, expected):
    """Later releases may add keys, but must keep every released key and value."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == (pytest.approx(expected, 1e-4) if type(expected) is float else expected)


def assert_same_table(actual_csv, expected_csv):
    expected = pl.read_csv(io.StringIO(expected_csv))
    actual = pl.read_csv(io.StringIO(actual_csv)).select(expected.columns)
    assert_frame_equal(actual, expected, rel_tol=1e-3, abs_tol=1e-3)


def assert_provider_is_whole(directory):
    expected = EXPECTED["provider"]
    assert_contains(run_json_command("csp_server", "status", directory), expected["status"])
    assert_contains(run_json_command("csp_server", "rewards", directory), expected["rewards"])
    with open_provider(directory) as provider, provider.database.begin_read() as db:
        state = read_state(db)
        assert provider.audit.verify(db) >= expected["audit_entry_count"]
    for station_id, member in expected["members"].items():
        assert astuple(state.members[station_id])[: len(member)] == tuple(member.values())
    assert astuple(state.progress) == tuple(expected["progress"].values())
    assert_contains(float(abs(state.published.models).sum()), expected["published_absolute_sum"])


def test_provider_directory_opens_whole(root):
    provider, expected = root / "provider", EXPECTED["provider"]

    assert_provider_is_whole(provider)

    for listing, rows in expected["guard"].items():
        assert_contains(run_json_command("csp_server", "guard", listing, provider), rows)
    portfolio = run_json_command("csp_server", "portfolio", provider, "--day", FORECAST_DAY)
    assert_contains(portfolio["stations"], expected["portfolio"]["stations"])


def test_backup_restores_whole(root):
    run_command("csp_server", "restore", FIXTURE_DIRECTORY / "backup.zip", root / "restored")

    assert_provider_is_whole(root / "restored")


@pytest.mark.parametrize("name", ["plain", "private", "poisoner"])
def test_station_directory_opens_whole(root, name):
    """The history of `plain` includes the rows of an export that has been deleted."""
    directory, expected = root / "stations" / name, EXPECTED["stations"][name]
    settings_path = directory / "settings.toml"
    settings = settings_path.read_text() if settings_path.exists() else ""
    settings_path.write_text(f'region = "DE"\n{settings}')  # 0.1.0 knew national holidays only.

    forecast = run_command("cs_client", "forecast", directory, "--day", FORECAST_DAY).stdout
    statement = run_json_command("cs_client", "statement", directory)

    assert_same_table(forecast, expected["forecast_csv"])
    for key in ("station", "standing", "reward_kwh", "awards", "sent"):
        assert_contains(statement[key], expected["statement"][key])


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        ("offline-guard", EXPECTED["offline_guard"]),
        ("stations/guarded", EXPECTED["stations"]["guarded"]["guard"]),
    ],
    ids=["offline", "station"],
)
def test_guard_scans_as_before(root, directory, expected):
    log_path, output_path = root / "traffic" / "scan.csv", root / "scan-output.csv"

    run_command("cs_client", "guard", "scan", root / directory, log_path, "--out", output_path)

    assert_same_table(output_path.read_text(), expected["scan_csv"])


def test_federation_trains_on_and_keeps_trust_and_privacy_spending(root, monkeypatch):
    names = ["plain", "guarded", *(["private"] if find_spec("dp_accounting") else [])]
    provider, port = root / "provider", find_free_ports()
    monkeypatch.setenv("CHARGEFED_PORT", str(port))
    monkeypatch.setenv("CHARGEFED_SCHEDULE__GATHER_S", "0.5")

    with ChildProcesses(root / "logs") as children:
        limits = "--min-stations", len(names), "--rounds", 6
        children.start("provider", "csp_server", "run", provider, *limits)
        for name in names:
            directory = root / "stations" / name
            children.start(name, "cs_client", "run", directory, "--server", f"127.0.0.1:{port}")
        wait_until_blocking(lambda: children.processes["provider"].poll() is not None, 240)
        assert children.processes["provider"].returncode == 0

    status = run_json_command("csp_server", "status", provider)
    stations = {station["name"]: station for station in status["stations"]}
    assert status["round"] == EXPECTED["provider"]["round"] + 2
    assert stations["poisoner"]["trust"] == pytest.approx(0.517, abs=0.001)
    assert (stations["poisoner"]["state"], stations["revoked"]["state"]) == ("dequeued", "revoked")
    assert stations["plain"]["reward_kwh"] > 1000
    (ledger_path,) = (root / "stations" / "plain").rglob("privacy-exposure.safetensors")
    spent = load_file(ledger_path)["spent"].sum(axis=0)[:3]
    assert (spent > EXPECTED["stations"]["plain"]["exposure_sums"]).all()
    if "private" in names:
        audit = run_json_command("cs_client", "audit", root / "stations" / "private")
        expected = EXPECTED["stations"]["private"]["epsilon_spent"]
        assert all(audit["epsilon_spent"][day] >= value for day, value in expected.items())

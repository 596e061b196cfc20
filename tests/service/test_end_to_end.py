"""End-to-end tests with real processes and only the documented commands."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest

from chargefed.runtime.local_time import format_local_time, get_local_day, list_interval_starts
from tests.support.subprocess_federation import (
    TIMEZONE,
    SubprocessFederation,
    run_command,
    wait_until_blocking,
)

STATION_NAMES = ["north", "east", "south", "west"]
DECILES = [f"q{level}" for level in range(10, 100, 10)]


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_four_stations_train_receive_awards_and_forecast_tomorrow(tmp_path):
    with SubprocessFederation(tmp_path, STATION_NAMES, age_days=10) as federation:
        assert {station["state"] for station in federation.get_status()["stations"]} == {"invited"}
        for name in STATION_NAMES:
            federation.start_station(name)
        federation.run_server_command("run", "--min-stations", 4, "--rounds", 5)

        status = federation.get_status()
        assert status["round"] == 5
        for station in status["stations"]:
            assert station["state"] == "active"
            assert station["reward_kwh"] > 0
        # `init` limits a first campaign's awards to 2% of a week of the declared sizes.
        weekly_kwh = (
            sum(
                float(row["kwh"])
                for name in STATION_NAMES
                for row in parse_csv((tmp_path / f"{name}.csv").read_text())[-56 * 24 :]
            )
            / 8
        )
        total_kwh = sum(station["reward_kwh"] for station in status["stations"])
        assert total_kwh == pytest.approx(0.02 * weekly_kwh, rel=0.1)
        assert len(json.loads(federation.run_server_command("rewards", "--json").stdout)) == 4
        assert "The log is whole" in federation.run_server_command("audit").stdout
        assert (
            "already running"
            in federation.run_client_command("run", "north", expected_status=1).stderr
        )
        assert federation.read_log_events("north", "reward statement verified")
    assert {process.returncode for process in federation.processes.values()} == {0}

    rows = parse_csv(federation.run_client_command("forecast", "north").stdout)
    tomorrow = get_local_day(time.time(), TIMEZONE) + timedelta(days=1)
    assert [row["start"] for row in rows] == [
        format_local_time(start, TIMEZONE) for start in list_interval_starts(tomorrow, TIMEZONE, 15)
    ]
    assert sum(float(row["mean"]) for row in rows) > 0
    for row in rows:
        deciles = [float(row[name]) for name in DECILES]
        assert deciles[0] >= 0 and deciles == sorted(deciles)
        assert (row["status"], int(row["model_version"])) == ("stale", status["model_version"])
    federation.run_client_command(
        "forecast", "north", "--day", "2026-10-25", "--out", tmp_path / "long-day.csv"
    )
    assert len(parse_csv((tmp_path / "long-day.csv").read_text())) == 100

    federation.run_client_command("forecast", "north", "--out", tmp_path / "long-day.csv")
    export = (tmp_path / "north.csv").read_text()
    federation.run_client_command(
        "forecast", "north", "--out", tmp_path / "north.csv", expected_status=2
    )
    assert (tmp_path / "north.csv").read_text() == export

    # With its stored options and no provider, a restarted station writes the same forecast.
    forecast_path = tmp_path / "north" / "forecast.csv"
    forecast_path.unlink()
    with federation:
        federation.start("north", "cs_client", "run", tmp_path / "north")
        wait_until_blocking(forecast_path.exists)
    assert [row["mean"] for row in parse_csv(forecast_path.read_text())] == [
        row["mean"] for row in rows
    ]


def test_demo_dequeues_the_poisoner_and_cleans_up_after_sigint(tmp_path):
    temporary_directory, output_path = tmp_path / "tmp", tmp_path / "output.txt"
    temporary_directory.mkdir()
    with output_path.open("w") as file:
        demo = subprocess.Popen(
            [sys.executable, "-m", "csp_server", "demo", "--out", tmp_path / "out"],
            stdout=file,
            env=os.environ
            | {"TMPDIR": str(temporary_directory), "BROWSER": "true", "COLUMNS": "120"},
        )
    try:
        wait_until_blocking(
            lambda: "Dashboard:" in output_path.read_text() or demo.poll() is not None, 300
        )
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0
    finally:
        demo.kill()

    lines = [line.split() for line in output_path.read_text().splitlines() if "%" in line]
    assert len(lines) == 6
    for name, error, _, baseline_error, _, award, state, *_ in lines:
        if name == "poisoner":
            assert (award, state) == ("0", "dequeued")
        else:
            assert state == "active" and float(error) < float(baseline_error)
    assert "Trust" in (tmp_path / "out" / "report.html").read_text()
    assert not list(temporary_directory.glob("chargefed-*"))
    assert not [line for line in read_command_lines() if str(temporary_directory) in line]


def read_command_lines():
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            yield path.read_text(errors="replace")
        except OSError:
            continue


@pytest.mark.parametrize("package", ["csp_server", "cs_client"])
def test_help_imports_no_heavy_library(package):
    result = run_command(package, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"torch", "numpy", "polars", "pydantic", "grpc", "sqlalchemy"}


def test_usage_errors_print_one_line_and_change_no_data(tmp_path):
    def assert_one_line_error(result, cause):
        assert cause in result.stderr
        assert len(result.stderr.splitlines()) == 1

    with SubprocessFederation(tmp_path, ["north"], days=3) as federation:
        secrets, settings = (
            federation.provider / "secrets.json",
            federation.provider / "settings.toml",
        )
        original_secrets, valid_settings = secrets.read_bytes(), settings.read_text()
        assert_one_line_error(
            federation.run_server_command("init", "--host", "localhost", expected_status=2),
            "already holds a federation",
        )
        assert_one_line_error(
            federation.run_server_command("invite", "../up", "--out", tmp_path, expected_status=2),
            "not a valid station name",
        )
        assert_one_line_error(
            federation.run_server_command("revoke", "nobody", expected_status=2),
            "no station 'nobody'",
        )
        assert_one_line_error(
            run_command("csp_server", "status", tmp_path / "none", expected_status=2),
            "holds no federation",
        )
        settings.write_text(valid_settings + "[schedule]\nmin_statoins = 3\n")
        assert_one_line_error(
            federation.run_server_command("run", expected_status=2),
            "schedule.min_statoins: unknown setting",
        )
        settings.write_text(valid_settings.replace("format = 1", "format = 2"))
        assert_one_line_error(
            federation.run_server_command("status", expected_status=1), "format version 2"
        )
        settings.write_text(valid_settings)

        federation.start_provider()
        wait_until_blocking(lambda: federation.read_log_events("provider", "serving"))
        assert_one_line_error(
            federation.run_server_command("run", expected_status=1),
            "another provider is already running",
        )
        assert_one_line_error(
            federation.run_client_command("run", "north", expected_status=2),
            "needs --data and --timezone and --invitation",
        )
        flags = "--timezone", TIMEZONE, "--invitation", tmp_path / "north.invitation"
        assert_one_line_error(
            federation.run_client_command(
                "run", "north", "--data", tmp_path / "no.csv", *flags, expected_status=2
            ),
            "no.csv",
        )
        assert federation.get_status()["stations"][0]["state"] == "invited"
        assert secrets.read_bytes() == original_secrets

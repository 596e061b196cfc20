"""`cs-client forecast --data`, and the rule for `--out`."""

import csv
import json
import subprocess
import sys

import pytest

from chargefed.runtime.errors import InputError
from chargefed.runtime.files import write_result
from tests.station.fleets import HOSTILE_NAME, TIMEZONE, TODAY, simulate_sites, write_export
from tests.support.subprocess_federation import run_command

FORECAST = "site,start,mean,q10,q20,q30\nDepot,2025-06-02T00:00:00+02:00,1,1,1,1\n"
REPORT = json.dumps({"format": 1, "day": "2025-06-02", "stations": []}, indent=2)
PAGE = '<!doctype html>\n<header class="bar"><div><strong>Chargefed</strong></div></header>'


@pytest.fixture
def arguments(tmp_path):
    write_export(tmp_path / "data" / "export.csv", simulate_sites(["Depot", HOSTILE_NAME], 14))
    return "forecast", "--data", tmp_path / "data", "--timezone", TIMEZONE


def test_every_readable_site_is_forecast_without_torch_or_grpc(tmp_path, arguments):
    (tmp_path / "data" / "broken.csv").write_text("site,colour\nPark,green\n")
    command = [sys.executable, "-X", "importtime", "-m", "cs_client", *arguments, f"--day={TODAY}"]

    result = subprocess.run(command, capture_output=True, text=True, check=True)

    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert (len(rows), {row["status"] for row in rows}) == (2 * 96, {"ok"})
    assert "broken.csv" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "polars" in modules
    assert not modules & {"torch", "grpc", "scipy"}


def test_out_replaces_a_forecast_but_not_an_export(tmp_path, arguments):
    output_file, export = tmp_path / "out.csv", "site,start,meter_wh\nDepot,2025-06-01 00:00,5\n"
    for name in ("Depot", "depot"):
        result = run_command("cs_client", *arguments, "--site", name, "--out", output_file)
    assert len(output_file.read_text().splitlines()) == 1 + 96
    assert "marked stale" in result.stderr

    output_file.write_text(export)
    result = run_command("cs_client", *arguments, "--out", output_file, expected_status=2)

    assert "is something else" in result.stderr
    assert output_file.read_text() == export


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--site", "Harbour"], "no site 'Harbour'"),
        (["--day", "1900-01-01"], "between 1990 and 2100"),
        (["--resolution", "7"], "15, 30 or 60"),
        (["--timezone", "Mars"], "unknown time zone"),
        (["station"], "omit DIR"),
    ],
)
def test_invalid_option_is_named(arguments, flags, cause):
    assert cause in run_command("cs_client", *arguments, *flags, expected_status=2).stderr


@pytest.mark.parametrize(
    ("existing", "text"),
    [
        ("site,start,meter_wh\n", FORECAST),
        ("site,start,mean\n", FORECAST),
        ("site,start,mean,q10,q20,q30,my notes\n", FORECAST),
        ("\nsite,start,kwh\n", FORECAST),
        (json.dumps({"format": 1, "signing_key": "secret"}, indent=2), REPORT),
        (json.dumps({"format": 1}, indent=2), REPORT),
        ("[" * 100_000, REPORT),
        ("<!doctype html>\n<table><tr><td>an export</td></tr></table>", PAGE),
        (FORECAST, PAGE),
        (FORECAST, ""),
    ],
    ids=range(10),
)
def test_result_does_not_replace_another_kind_of_file(tmp_path, existing, text):
    (tmp_path / "out").write_text(existing)

    with pytest.raises(InputError, match="is something else"):
        write_result(tmp_path / "out", text)

    assert (tmp_path / "out").read_text() == existing


@pytest.mark.parametrize(
    ("existing", "text"),
    [
        ("", FORECAST),
        ("\ufeff" + FORECAST.replace("\n", "\r\n"), FORECAST),
        ("site,start,mean,q10,q20\n", FORECAST),
        (json.dumps({"format": 1, "day": "2025-06-01"}), REPORT),
        (PAGE + "yesterday", PAGE),
    ],
    ids=range(5),
)
def test_result_replaces_an_earlier_result(tmp_path, existing, text):
    (tmp_path / "out").write_text(existing, encoding="utf-8")

    write_result(tmp_path / "out", text)

    assert (tmp_path / "out").read_text() == text

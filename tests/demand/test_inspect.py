import csv
import json

import pytest
from typer.testing import CliRunner

from chargefed.runtime.errors import InputError
from cs_client.cli.inspect import app

EXPORT = (
    "Where,Card,start,end,kwh\n"
    "=Depot\x1b[2J,SECRET,06/03/2024 10:00,06/03/2024 12:00,8\n"
    "=Depot\x1b[2J,SECRET,06/03/2024 13:00,06/03/2024 14:00,-1\n"
)
FLAGS = ["--timezone", "Europe/Paris", "--column", "site=where", "--date-order", "month-first"]


def run_inspect(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), *FLAGS], catch_exceptions=False).output


def test_the_report_shows_columns_reasons_and_the_week(write_export):
    report = run_inspect(write_export(EXPORT))

    assert "site='Where'" in report
    assert "negative energy" in report and "line 3" in report
    assert "Mon  " + " " * 20 + "████\nTue" in report
    assert "SECRET" not in report and "\x1b" not in report


def test_rows_flag_writes_the_status_of_every_row(write_export, tmp_path):
    run_inspect(write_export(EXPORT), "--rows", tmp_path / "rows.csv")

    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [(row["line"], row["fate"]) for row in rows] == [("2", "kept"), ("3", "negative energy")]
    assert rows[0]["site"].startswith("'=")


def test_json_report_has_the_documented_keys(write_export):
    report = json.loads(run_inspect(write_export(EXPORT), "--json"))

    assert list(report) == [
        "rows", "kept", "set_aside", "sites", "first", "last", "masked_kwh", "coverage", "files",
        "notes",
    ]  # fmt: skip
    assert report["kept"] == {"rows": 1, "kwh": 8}
    assert report["set_aside"] == {"negative energy": {"rows": 1, "kwh": -1}}
    assert list(report["coverage"][0]) == [
        "site", "first", "last", "kwh", "known_share", "dead_meters", "outliers", "outlier_kwh",
        "silent_days",
    ]  # fmt: skip


def test_the_export_is_never_overwritten(write_export):
    path = write_export(EXPORT)

    with pytest.raises(InputError, match="exists and is something else"):
        run_inspect(path, "--rows", path)

"""`guard train` and `guard scan` on valid and invalid tables."""

import json
import shutil
import subprocess
import sys

import polars as pl
import pytest

from chargefed.runtime.errors import ChargefedError, InputError
from cs_client.guard.offline import scan_file, train_file
from cs_client.guard.parsers.reading import read_flows
from tests.guard.traffic import generate_flows, generate_labelled_flows


@pytest.fixture
def scan_text(trained_directory, tmp_path):
    def run(text, **options):
        (tmp_path / "in.csv").write_text(text)
        summary = scan_file(trained_directory, tmp_path / "in.csv", tmp_path / "out.csv", **options)
        return pl.read_csv(tmp_path / "out.csv"), " ".join(summary.notes)

    return run


def test_scan_command_preserves_row_order_and_does_not_import_torch(trained_directory, tmp_path):
    rows = generate_labelled_flows(seed=5, normal=5, flood=5).sample(
        fraction=1, shuffle=True, seed=0
    )
    rows.write_csv(tmp_path / "in.csv")
    arguments = (
        "guard",
        "scan",
        trained_directory,
        tmp_path / "in.csv",
        "--out",
        tmp_path / "out.csv",
    )
    command = [sys.executable, "-X", "importtime", "-m", "cs_client", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert pl.read_csv(tmp_path / "out.csv")["verdict"].to_list() == rows["label"].to_list()
    assert " torch" not in process.stderr


def test_spreadsheet_export_gives_the_same_results(scan_text):
    rows = generate_labelled_flows(normal=20, flood=5, scan=5)
    saved = rows.select(reversed(rows.columns)).rename(str.title)
    saved = saved.with_columns(pl.col("Proto").str.to_uppercase())
    text = "\ufeffFlows\r\n" + saved.write_csv(separator=";", decimal_comma=True)
    assert scan_text(text)[0].drop("line").equals(scan_text(rows.write_csv())[0].drop("line"))


def test_missing_and_extra_columns_are_named(scan_text):
    with pytest.raises(InputError, match=r"lacks columns .*: bytes, proto"):
        scan_text(generate_flows().drop("bytes", "proto").write_csv())
    assert (
        "not trained on: colour"
        in scan_text(generate_flows().with_columns(colour=1).write_csv())[1]
    )


def test_rows_with_invalid_values_get_a_verdict(scan_text):
    results, notes = scan_text(
        "packets,bytes,seconds,errors,limit,proto\n"
        "Infinity,3000,60,0,16,tcp\n40,3000,60,0,16,sctp\n40,3000\n40,lots,60,0,16,tcp\n"
    )
    assert results["missing"].to_list() == [None, None, 3, 1]
    assert results["verdict"][0] != "normal" and results["verdict"][3] == "normal"
    assert "line 5, column 'bytes': 'lots' is not a number" in notes


def test_alerts_from_spoofed_addresses_are_grouped(scan_text, tmp_path):
    sources = [f"10.0.{index // 250}.{index % 250}" for index in range(1000)]
    rows = generate_flows("flood", 1000).with_columns(pl.Series("Source IP", sources))
    scan_text(rows.write_csv(), alerts_path=tmp_path / "eve.json")
    events = [json.loads(line) for line in (tmp_path / "eve.json").read_text().splitlines()]
    assert len(events) <= 25 and sum(event["guard"]["flows"] for event in events) == 1000
    assert events[0]["event_type"] == "alert" and events[0]["src_ip"] == "10.0.0.0"
    assert "packets" in events[0]["guard"]["unusual"]


def test_formulas_are_escaped_in_the_output(scan_text):
    results, _ = scan_text(generate_flows(count=1).with_columns(src_ip=pl.lit("=1+1")).write_csv())
    assert results["src_ip"][0] == "'=1+1"


def test_addresses_ports_and_times_are_not_features(tmp_path):
    rows = generate_labelled_flows(normal=60).with_row_index("id")
    identifiers = {"peer": "10.0.0.1", "Dst Port": 80, "when": "2026-01-01 10:00", "Timestamp": 5}
    features = {"same_src_port_rate": 0.5, "skew": -1e-7}
    rows = rows.with_columns(
        pl.lit(value).alias(name) for name, value in (identifiers | features).items()
    )
    rows.write_csv(tmp_path / "in.csv")
    assert read_flows(tmp_path / "in.csv", {}).features.columns == [
        *generate_flows().columns,
        *features,
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (generate_flows(), "no 'label' column"),
        (
            generate_labelled_flows(normal=10, flood=100),
            "at least 50 benign flows.*found 10.*flood",
        ),
        (generate_flows(count=300).with_row_index("label"), "300 different values"),
    ],
)
def test_train_errors_name_the_cause(tmp_path, rows, message):
    rows.write_csv(tmp_path / "in.csv")
    with pytest.raises(InputError, match=message):
        train_file(tmp_path / "station", tmp_path / "in.csv")


def test_scan_errors_name_the_cause(trained_directory, tmp_path):
    input_path, output_path = trained_directory / "train.csv", tmp_path / "out.csv"
    with pytest.raises(InputError, match="no trained guard"):
        scan_file(tmp_path, input_path, output_path)
    with pytest.raises(InputError, match="would be overwritten"):
        scan_file(trained_directory, input_path, input_path)
    model = shutil.copytree(trained_directory, tmp_path / "copy") / "guard" / "table.safetensors"
    model.write_bytes(model.read_bytes()[:5000])
    with pytest.raises(ChargefedError, match="is damaged"):
        scan_file(tmp_path / "copy", input_path, output_path)


def test_identifier_columns_are_not_features(tmp_path):
    identifiers = (
        "charger,idTag,chargePointId,ChargeBoxID,connectorId,user,userName,domain,dns.query"
    )
    identifiers += ",RFID,Station Name,url"
    rows = "".join(f"{f'north{i % 5},' * 12}tls,{i}\n" for i in range(200))
    (tmp_path / "in.csv").write_text(f"{identifiers},application_name,totalBytes\n{rows}")

    flows = read_flows(tmp_path / "in.csv", {})

    assert flows.features.columns == ["application_name", "totalbytes"]

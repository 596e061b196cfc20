import gzip
import json
from contextlib import suppress
from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chargefed.runtime.errors import InputError
from cs_client.guard.parsers.feed import FlowReader
from cs_client.guard.parsers.log_follower import LogFollower, LogPosition
from cs_client.guard.parsers.network_logs import SuricataParser, ZeekParser
from cs_client.guard.parsers.ocpp import OcppParser
from cs_client.guard.parsers.reading import read_flows, split_numbered_lines
from tests.guard.traffic import (
    START_TIMESTAMP,
    format_ocpp_call,
    generate_flows,
    generate_ocpp_burst,
)

CONNECTION = {
    "ts": 1800000000.5,
    "uid": "C1",
    "id.orig_h": "10.0.0.5",
    "id.orig_p": 40000,
    "id.resp_h": "10.0.0.1",
    "id.resp_p": 443,
    "proto": "tcp",
    "service": None,
    "duration": 1.5,
    "orig_bytes": 300,
    "conn_state": "SF",
    "orig_pkts": 7,
}
ZEEK_HEADER = "#separator \\x09\n#path\tconn\n#fields\t" + "\t".join(CONNECTION) + "\n"
ZEEK_ROW = "\t".join("-" if value is None else str(value) for value in CONNECTION.values()) + "\n"
ZEEK_JSON = json.dumps({key: value for key, value in CONNECTION.items() if value}) + "\n"
EVE_FLOW = (
    '{"timestamp":"2027-01-15T09:00:00.500000+0100","event_type":"flow","src_ip":"10.0.0.5",'
    '"src_port":40000,"dest_ip":"10.0.0.1","dest_port":443,"proto":"TCP","flow":{"age":2,'
    '"pkts_toserver":7,"bytes_toserver":300,"state":"closed","alerted":false},"tcp":{"syn":true}}\n'
)
EVE_OTHER = '{"timestamp":"2027-01-15T09:00:00.000000+0100","event_type":"fileinfo"}\n'


@pytest.fixture
def read_log(tmp_path):
    def run(content):
        (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_flows(tmp_path / "log", {})

    return run


def test_zeek_tsv_json_and_gzip_give_equal_features(read_log):
    tsv = read_log(ZEEK_HEADER + ZEEK_ROW + "#close\t2027\n")
    assert (tsv.schema, tsv.notes) == ("zeek", ())
    assert tsv.features.select("duration", "orig_bytes", "resp_bytes").row(0) == (1.5, 300, 0)
    assert tsv.context.row(0) == (4, 1800000000.5, "10.0.0.5", 40000, "10.0.0.1", 443, 1800000002.0)
    assert read_log(gzip.compress(ZEEK_JSON.encode())).features.equals(tsv.features)


def test_suricata_parser_selects_flow_events(read_log):
    flows = read_log(EVE_OTHER + EVE_FLOW)
    assert (flows.schema, flows.notes, flows.context["time"][0]) == ("suricata", (), 1800000000.5)
    assert flows.features.select("pkts_toserver", "tcp_syn", "tcp_fin").row(0) == (7, 1, 0)


@pytest.mark.parametrize(
    ("header", "row"), [(ZEEK_HEADER, ZEEK_ROW), ("", ZEEK_JSON), ("", EVE_FLOW)]
)
@pytest.mark.parametrize("ending", ["\n", "}\n"])
def test_only_the_truncated_line_is_skipped_and_reported(read_log, header, row, ending):
    flows = read_log(header + row + row[:40] + ending + row)
    assert flows.features.equals(read_log(header + row + row).features)
    assert f"1 cut-off or damaged lines, first line {header.count(chr(10)) + 2}" in flows.notes[0]


def test_nfstream_keeps_only_its_statistics(read_log):
    flows = read_log(
        "id,expiration_id,src_ip,src_mac,src_port,protocol,bidirectional_first_seen_ms,"
        "bidirectional_packets,src2dst_bytes,application_name,requested_server_name\n"
        "0,0,10.0.0.5,00:11:22:33:44:55,40000,6,1800000000500,7,300,TLS,csms.example\n"
    )
    assert (flows.schema, flows.context["time"][0]) == ("nfstream", 1800000000.5)
    assert flows.features.row(0) == (6, 7, 300, "tls")


@pytest.mark.parametrize(
    "line",
    [
        '2027-01-15 08:00:01,250 INFO:ocpp:CP1: receive message [2,"1","Heartbeat",{}]',
        "[INFO] 2027-01-15 08:00:01,250 ws.WebSocketLogger (qtp-1) - "
        '[chargeBoxId=CP1, sessionId=5] Received: [2, "1", "Heartbeat", {}]',
        '[ocpp ] TRACE 2027/01/15 08:00:01 recv CP1: [2,"1","Heartbeat",{}]',
        '{"timestamp":"2027-01-15T09:00:01+01:00","chargePointId":"CP1",'
        '"message":[2,"1","Heartbeat",{}]}',
        '2027-01-15T08:00:01Z,CP1,in,"[2,""1"",""Heartbeat"",{}]"',
        '{"ts":1800000001000,"charger":"CP1","frame":"[2,\\"1\\",\\"Heartbeat\\",{}]"}',
    ],
)
def test_ocpp_messages_are_found_in_common_log_lines(read_log, line):
    flows = read_log(f"starting up\n{line}\n")
    assert flows.context["time", "charger"].rows() == [(START_TIMESTAMP, "CP1")]
    assert flows.features.select("calls", "heartbeats", "unanswered").row(0) == (1, 1, 1)


def test_ocpp_messages_are_counted_per_charger_and_window(read_log):
    schedule = {"chargingRateUnit": "A", "chargingSchedulePeriod": [{"limit": 16}, {"limit": 90}]}
    profile = {"csChargingProfiles": {"chargingSchedule": schedule}}
    flows = read_log(
        generate_ocpp_burst(START_TIMESTAMP, "Heartbeat", 3)
        + format_ocpp_call(
            START_TIMESTAMP + 5, "CP2", "Authorize", response={"idTagInfo": {"status": "Invalid"}}
        )
        + format_ocpp_call(START_TIMESTAMP + 120, "CP1", "SetChargingProfile", profile)
        + format_ocpp_call(START_TIMESTAMP + 121, "CP1", "Reset")[:70]
    )
    assert flows.context["time", "charger"].rows() == [
        (START_TIMESTAMP, "CP1"),
        (START_TIMESTAMP, "CP2"),
        (START_TIMESTAMP + 120, "CP1"),
    ]
    counts = flows.features.select("heartbeats", "refused_tags", "max_limit_a", "malformed")
    assert counts.rows() == [(3, 0, 0, 0), (0, 1, 0, 0), (0, 0, 90, 1)]
    assert flows.notes == ("1 messages are cut off, first line 11",)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@given(st.data(), JSON_VALUES)
def test_parsers_tolerate_any_json_value(data, value):
    ocpp = {"ts": START_TIMESTAMP, "charger": "CP1", "frame": [2, "1", "SetChargingProfile", {}]}
    for parser, record in [
        (ZeekParser(), CONNECTION),
        (SuricataParser(), json.loads(EVE_FLOW)),
        (OcppParser(UTC), ocpp),
    ]:
        mutated = record | {data.draw(st.sampled_from(sorted(record))): value}
        flows = parser.parse_lines(
            split_numbered_lines(f"{json.dumps(mutated)}\n{json.dumps(record)}\n".encode())
        )
        assert (
            len(flows) + (len(parser.flush_windows()) if isinstance(parser, OcppParser) else 0) >= 1
        )


@given(st.lists(st.sampled_from(["write", "half", "rename", "copy", "restart"]), max_size=12))
def test_every_line_is_read_once_through_rotation_and_restarts(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("logs") / "conn.log"
    follower, written, received = LogFollower(path, LogPosition(), 10), b"", b""

    def append_bytes(data):
        nonlocal written
        written += data
        with path.open("ab") as file:
            file.write(data)

    for index, step in enumerate(["write", *steps, "write"]):
        append_bytes(f"line {index}".encode() + b"\n" * (step != "half"))
        if step == "rename":
            path.replace(path.with_suffix(".log.1"))
        elif step == "copy":
            path.with_suffix(".log.1").write_bytes(path.read_bytes())
            path.write_bytes(b"")
        elif step == "restart":
            follower = LogFollower(path, LogPosition(**follower.position.model_dump()), 10)
        if step in ("rename", "copy"):
            append_bytes(f"new {index}\n".encode())
        while chunk := follower.read_chunk():
            received += chunk.data
    assert received == written


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("conn.log", ZEEK_HEADER, ZEEK_ROW),
        ("eve.json", EVE_OTHER, EVE_FLOW),
        ("flows.csv", *generate_flows(count=1).write_csv().splitlines(keepends=True)),
    ],
)
def test_flow_reader_resumes_after_the_header(tmp_path, name, header, row):
    path = tmp_path / name
    path.write_text(header + row)
    first = FlowReader(path, LogPosition(), UTC)
    before = first.read_flows({}, 0)
    path.write_text(header + row + row[:9] + "\n" + row + row[:9])
    after = FlowReader(path, first.follower.position, UTC).read_flows({}, 0)
    assert after.features.equals(before.features) and "skipped 1 " in after.notes[-1]
    assert after.context["line"][0] == before.context["line"][0] + 2


def test_last_ocpp_window_is_flushed_after_a_timeout(tmp_path):
    path = tmp_path / "ocpp.log"
    path.write_text("starting up\n")
    reader = FlowReader(path, LogPosition(), UTC)
    with suppress(InputError):
        reader.read_flows({}, 0)
    path.write_text("starting up\n" + generate_ocpp_burst(START_TIMESTAMP, "Heartbeat", 3))
    assert not reader.read_flows({}, 0) and not reader.read_flows({}, 100)
    assert reader.read_flows({}, 121).features["heartbeats"].to_list() == [3]

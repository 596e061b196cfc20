"""The same simulated traffic, as different programs log it."""

import json
import shutil
from datetime import UTC, datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chargefed.runtime.errors import InputError
from cs_client.guard.offline import scan_file, train_file
from cs_client.guard.parsers.feed import FlowReader
from cs_client.guard.parsers.log_follower import LogPosition
from cs_client.guard.parsers.ocpp import OcppCheckpoint, OcppParser
from cs_client.guard.parsers.reading import read_flows, split_numbered_lines
from tests.guard.traffic import START_TIMESTAMP, generate_flows, generate_ocpp_burst


def format_time(time, pattern="%Y-%m-%dT%H:%M:%SZ"):
    return datetime.fromtimestamp(time, UTC).strftime(pattern)


def generate_messages(window_count):
    for index in range(window_count):
        time = START_TIMESTAMP + 120 * index
        yield time, [2, f"h{index}", "Heartbeat", {}]
        yield time, [3, f"h{index}", {"currentTime": format_time(time)}]
        for number in range(index % 4):
            value = {"timestamp": format_time(time + 30), "sampledValue": [{"value": "7 ] x"}]}
            yield time + 30, [2, f"m{index}.{number}", "MeterValues", {"meterValue": [value]}]
            yield time + 30, [3, f"m{index}.{number}", {}]


def format_text(time, frame, indent=None):
    body = json.dumps(frame, indent=indent)
    return f"{format_time(time, '%F %T')} INFO (MainThread) [ocpp] CP1: receive message {body}\n"


def format_docker(time, text, part_length=16_384):
    parts = [
        line[start : start + part_length]
        for line in text.splitlines(keepends=True)
        for start in range(0, len(line), part_length)
    ]
    records = ({"log": part, "stream": "stdout", "time": format_time(time)} for part in parts)
    return "".join(json.dumps(record) + "\n" for record in records)


def format_untimed(_, frame):
    return f"INFO:ocpp:CP1: send {json.dumps(frame)}\n"


def format_debug(time, frame):
    prefix = f"{format_time(time, '%F %T')} DEBUG (MainThread) [websockets.server]"
    return f"{prefix} < TEXT '{json.dumps(frame)[:20]}...}}]' [99 bytes]\n" + format_text(
        time, frame
    )


SHAPES = {
    "text": format_text,
    "indented": lambda time, frame: format_text(time, frame, 2),
    "wrapped": lambda time, frame: format_text(time, frame).replace(" {", "\n{"),
    "everest": lambda time, frame: (
        f"{format_time(time)}: ChargePoint>CentralSystem Action \n{json.dumps(frame, indent=2)}\n\n"
    ),
    "json": lambda t, frame: json.dumps({"ts": t, "charger": "CP1", "message": frame}) + "\n",
    "coloured": lambda time, frame: format_text(time, frame).replace("CP1", "\x1b[32mCP1\x1b[0m"),
    "carriage-returns": lambda time, frame: format_text(time, frame, 2).replace("\n", "\r"),
    "untimed": format_untimed,
    "debug": format_debug,
    "docker": lambda time, frame: format_docker(time, format_text(time, frame)),
    "docker-untimed": lambda time, frame: format_docker(time, format_untimed(time, frame)),
    "docker-indented": lambda time, frame: format_docker(time, format_text(time, frame, 2)),
    "docker-split": lambda time, frame: format_docker(time, format_text(time, frame), 90),
}


def format_log(shape, messages):
    return "".join(SHAPES[shape](time, frame) for time, frame in messages)


def read_text(directory, text, zone=UTC):
    (directory / "log").write_text(text)
    return read_flows(directory / "log", {}, zone)


@pytest.fixture(scope="module")
def ocpp_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ocpp")
    (directory / "log").write_text(format_log("text", generate_messages(300)))
    train_file(directory, directory / "log")
    return directory


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_features_and_alerts(ocpp_directory, tmp_path, shape):
    flood = [(START_TIMESTAMP + 2310, [2, f"r{n}", "Reset", {}]) for n in range(12)]
    messages = [*generate_messages(20), *flood]
    expected = read_text(tmp_path, format_log("text", messages))

    flows = read_text(tmp_path, format_log(shape, messages))

    assert flows.notes == () and flows.features.equals(expected.features)
    assert flows.context.drop("charger").equals(expected.context.drop("charger"))
    assert set(flows.context["charger"]) == {"" if shape == "everest" else "CP1"}
    summary = scan_file(ocpp_directory, tmp_path / "log", tmp_path / "verdicts.csv")
    assert summary.counts == {"normal": 19, "reset-flood": 1}


@given(
    st.sampled_from(sorted(set(SHAPES) - {"untimed"})), st.lists(st.integers(0, 300), max_size=5)
)
def test_chunk_boundaries_do_not_change_the_features(shape, boundaries):
    lines = split_numbered_lines(format_log(shape, generate_messages(4)).encode())
    parser = OcppParser(UTC)
    parts = [parser.parse_lines(lines[a:b]) for a, b in pairwise([0, *sorted(boundaries), None])]

    features = pl.concat(part.features for part in [*parts, parser.flush_windows()])

    assert features.equals(OcppParser(UTC).parse_lines(lines, is_final=True).features)


def test_ocpp_2_1_frame_types_are_counted(tmp_path):
    frames = [[6, "1", "NotifyPeriodicEventStream", {}], [5, "2", "InternalError", "", {}]]
    flows = read_text(tmp_path, format_log("text", [(START_TIMESTAMP, f) for f in frames]))

    assert flows.features["calls", "errors", "unanswered", "malformed"].rows() == [(1, 1, 0, 0)]


def test_untimed_backlog_uses_frame_times_and_new_lines_the_clock(tmp_path):
    path, now = tmp_path / "log", START_TIMESTAMP + 86_400
    path.write_text(format_log("untimed", generate_messages(100)))
    reader = FlowReader(path, LogPosition(), UTC)
    assert reader.read_flows({}, now).features["heartbeats"].max() == 1
    assert reader.read_flows({}, now) is None

    with path.open("a") as file:
        file.write(format_untimed(None, [2, "1", "Reset", {}]))
    reader.read_flows({}, now + 1)

    assert reader.read_flows({}, now + 200).context["first_seen"].to_list() == [now + 1]


def test_open_window_continues_from_a_checkpoint(tmp_path):
    path = tmp_path / "log"
    path.write_text(first_burst := generate_ocpp_burst(START_TIMESTAMP, "Reset", 6))
    reader = FlowReader(path, LogPosition(), UTC)
    reader.read_flows({}, 0)
    checkpoint = OcppCheckpoint.from_stored(
        json.loads(reader.create_checkpoint().model_dump_json())
    )

    path.write_text(first_burst + generate_ocpp_burst(START_TIMESTAMP + 10, "Reset", 6))
    reader = FlowReader(path, reader.follower.position, UTC, checkpoint)

    assert not reader.read_flows({}, 1000)
    assert reader.read_flows({}, 1121).features["resets", "unanswered"].rows() == [(12, 0)]


def test_mostly_unparseable_log_is_an_error_but_a_malformed_burst_is_a_flow(tmp_path):
    healthy = format_log("text", generate_messages(20))
    with pytest.raises(InputError, match=r"most of .* cannot be parsed.*cut off, first line 1"):
        read_text(tmp_path, "".join(line[:-3] + "\n" for line in healthy.splitlines()))
    with pytest.raises(InputError, match="have no date and time"):
        read_text(tmp_path, format_untimed(None, [2, "1", "Reset", {}]))

    burst = (format_text(START_TIMESTAMP + 2400, [2, "1", "Reset", {}])[:-4] + "\n") * 500
    assert read_text(tmp_path, healthy + burst).features["malformed"][-1] == 500


def test_cicflowmeter_placeholder_is_no_label_and_its_timestamp_is_read(tmp_path):
    text = "Src IP,Timestamp,Flow Duration,Flow IAT Mean,Label\n" + "".join(
        f"10.0.0.5,02/03/2027 01:00:0{second} PM,2000000,5,NeedManualLabel\n" for second in range(3)
    )
    flows = read_text(tmp_path, text, ZoneInfo("Europe/Berlin"))

    start = datetime(2027, 3, 2, 12, tzinfo=UTC).timestamp()
    assert flows.labels is None and flows.context["time", "last_seen"].row(0) == (start, start + 2)
    with pytest.raises(InputError, match="--all-benign"):
        train_file(tmp_path, tmp_path / "log")


@pytest.mark.parametrize("kind", ["normal", "flood"])
@pytest.mark.parametrize(
    "content",
    ["start,kwh\n2027-01-01,3\n", '{"timestamp":"x","event_type":"alert","alert":{}}\n', "a log\n"],
)
def test_scan_replaces_only_its_own_results(trained_directory, tmp_path, kind, content):
    shutil.copytree(trained_directory / "guard", tmp_path / "guard")
    path, other = tmp_path / "in.csv", tmp_path / "other"
    generate_flows(kind, 3).write_csv(path)
    other.write_text(content)
    for _ in range(2):
        scan_file(tmp_path, path, tmp_path / "out.csv", alerts_path=tmp_path / "alerts.json")

    for output_path, alerts_path in [(other, None), (tmp_path / "out.csv", other)]:
        with pytest.raises(InputError, match="exists and is something else"):
            scan_file(tmp_path, path, output_path, alerts_path=alerts_path)
    with pytest.raises(InputError, match="station's own alerts"):
        scan_file(tmp_path, path, tmp_path / "out.csv", alerts_path=tmp_path / "guard/alerts.json")
    assert other.read_text() == content

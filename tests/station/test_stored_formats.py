"""Keys, hashes and signed bytes that must stay those of release 0.1.0."""

import json

import pytest

from chargefed.protocol.detection_rules import Condition, Signature
from chargefed.runtime.errors import ChargefedError
from chargefed.security.invitation import Invitation
from cs_client.storage.credentials import Credentials
from cs_client.storage.sent_log import SentLog
from cs_client.storage.settings import RunOptions
from cs_client.storage.station_store import SignedStatement, TrustStatus
from tests.compatibility.extraction import extract_fixtures


@pytest.fixture(scope="module")
def fixture_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    extract_fixtures(directory)
    return directory


@pytest.mark.parametrize(
    ("pattern", "document_class"),
    [
        ("stations/*/credentials.json", Credentials),
        ("stations/*/standing.json", TrustStatus),
        ("stations/*/reward-statement.json", SignedStatement),
        ("**/*.invitation", Invitation),
    ],
)
def test_released_document_is_saved_with_the_same_content(
    fixture_directory, tmp_path, pattern, document_class
):
    paths = list(fixture_directory.glob(pattern))
    assert paths
    for path in paths:
        document_class.load(path).save(tmp_path / "copy.json")
        assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(path.read_text())


def test_signature_has_the_released_json_and_id():
    conditions = "Flow Bytes/s=1e-7..1e16", "calls>=60", "proto=TCP|udp", "x=1e-5..1.5e300"
    signature = Signature(attack='é "flood"', conditions=map(Condition.from_text, conditions))

    assert signature.canonical_json == (
        '{"attack":"é \\"flood\\"","conditions":['
        '{"feature":"flow_bytes_s","min":1e-7,"max":1e+16,"one_of":[]},'
        '{"feature":"calls","min":60.0,"max":null,"one_of":[]},'
        '{"feature":"proto","min":null,"max":null,"one_of":["tcp","udp"]},'
        '{"feature":"x","min":0.00001,"max":1.5e+300,"one_of":[]}]}'
    )
    assert signature.id == "a39c79bfaa9fa179"


@pytest.mark.parametrize(("site", "expected_sites"), [(None, ()), ("Depot", ("Depot",))])
def test_released_options_are_migrated_whole(fixture_directory, tmp_path, site, expected_sites):
    released = json.loads((fixture_directory / "stations/plain/options.json").read_text())
    (tmp_path / "options.json").write_text(json.dumps(released | {"site": site}))

    options = RunOptions.load(tmp_path / "options.json")

    del released["site"]
    released["reading"] |= {"stamps": None, "select": {}}
    expected = released | {"format": 2, "weather": None, "sites": list(expected_sites)}
    assert json.loads(options.model_dump_json()) == expected


def test_sent_log_has_the_released_keys_and_skips_a_truncated_line(tmp_path):
    path = tmp_path / "1970-02.jsonl"
    path.write_text('{"format": 1, "at": "19')

    SentLog(tmp_path).append_record("update", b"abc", "weights", 4, now=31 * 86_400)

    assert json.loads(path.read_text().splitlines()[1]) == {
        "format": 1,
        "at": "1970-02-01T00:00:00+00:00",
        "kind": "update",
        "round": 4,
        "bytes": 3,
        "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
        "summary": "weights",
    }
    assert [record.timestamp for record in SentLog(tmp_path).read_records()] == [31 * 86_400]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"format": 1, "at": "1970"}', "line 1: expected a JSON object with the keys"),
        ("[1]", "line 1: expected a JSON object with the keys"),
        ('{"format": 2}', "format version 2"),
    ],
)
def test_invalid_sent_log_line_is_reported(tmp_path, line, cause):
    (tmp_path / "1970-01.jsonl").write_text(line + "\n")

    with pytest.raises(ChargefedError, match=cause):
        list(SentLog(tmp_path).read_records())

"""The guard's stored formats. The fixtures hold simulated data written by release 0.1.0."""

import json
from dataclasses import replace

import numpy as np
import pytest

from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.serialization import dump_arrays
from cs_client.guard.detection.calibration import FeatureBounds
from cs_client.guard.model_format import FORMAT_VERSION, dump_model
from cs_client.guard.state import GuardState, load_state
from cs_client.guard.storage import GuardStore
from tests.compatibility.extraction import FIXTURE_DIRECTORY, extract_fixtures
from tests.compatibility.test_release_0_1_0 import assert_contains
from tests.guard.traffic import generate_flows, generate_labelled_flows

EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())["stations"]["guarded"]


@pytest.fixture
def store(tmp_path):
    extract_fixtures(tmp_path)
    return GuardStore(tmp_path / "stations" / "guarded")


def test_released_state_is_migrated_whole(store):
    state = load_state(store.state_path)

    assert_contains(json.loads(state.model_dump_json()), EXPECTED["guard"]["state"] | {"format": 2})
    assert state.neighbours.by_station["neighbour"].pass_count == 1
    assert state.cases[0].case.flow_count == 3


def test_released_examples_load(store):
    label_counts = dict(store.load_examples("table")["label"].value_counts().rows())

    assert label_counts == EXPECTED["guard"]["example_counts"]


def test_released_model_is_rewritten_without_changing_results(store):
    flows = generate_labelled_flows(normal=50, flood=5, overload=5, scan=5)
    released = store.load_models()["table"]

    store.save_model(released)

    rewritten = store.load_models()["table"]
    assert [s.id for s in rewritten.signatures] == EXPECTED["guard"]["engine_signature_ids"]
    assert rewritten.scan_flows(flows).equals(released.scan_flows(flows))
    assert dump_model(rewritten) == dump_model(released)


def test_model_with_allowlist_and_infinite_bounds_round_trips(store):
    model = store.load_models()["table"]
    flows = generate_flows("backup", 5)
    model = replace(model, bounds=FeatureBounds(np.full(4, -np.inf), np.full(4, np.inf)))
    store.save_model(model.allowlist_flows(flows))

    loaded = store.load_models()["table"]

    assert np.isposinf(loaded.bounds.high).all()
    assert np.array_equal(loaded.allowlist, model.encoder.encode(flows))


def test_corrupted_or_newer_model_is_rejected(store):
    path = store.directory / "table.safetensors"
    content = bytearray(dump_model(store.load_models()["table"]))
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ChargefedError, match="checksum"):
        store.load_models()

    path.write_bytes(dump_arrays({}, FORMAT_VERSION + 1))
    with pytest.raises(ChargefedError, match="upgrade"):
        store.load_models()


@pytest.mark.parametrize(
    "key_path",
    [(), ("position",), ("neighbours",), ("neighbours", "known", "neighbour"), ("cases", 0)],
)
def test_missing_or_unknown_state_key_is_an_error(store, key_path):
    content = section = json.loads(load_state(store.state_path).model_dump_json())
    for key in key_path:
        section = section[key]

    def assert_rejected(key):
        store.state_path.write_text(json.dumps(content))
        with pytest.raises(ChargefedError, match=rf"is damaged \(.*{key}"):
            load_state(store.state_path)

    for key in list(section):
        value = section.pop(key)
        assert_rejected(key)
        section[key] = value
    section["surplus"] = 1
    assert_rejected("surplus")


def test_newer_state_is_rejected(store):
    store.state_path.write_text('{"format": 3}')

    with pytest.raises(ChargefedError, match="upgrade"):
        load_state(store.state_path)


def test_new_states_share_no_mutable_defaults():
    GuardState().neighbours.update_offers({"east": []})

    assert GuardState().neighbours.by_station == {}

"""The stored formats of `FederationState` and `Published`.

Each is a set of safetensors arrays, of which "header" holds JSON. The TypedDicts are the JSON's
schema. Their keys are independent of the dataclasses' field names, and every key is required, so
that a missing value is an error and never a default such as 100% trust.

Version 2 adds the checksum of `chargefed.runtime.serialization` to version 1. Version 3 adds the
weather neuron to the forecaster's weights. Version 4 adds challenges and update fingerprints.
"""

import json
from typing import TypedDict

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from chargefed.forecasting.network import LAYOUT, PERCEPTRON_LAYOUT, append_weather_columns
from chargefed.forecasting.round_types import Layout, Weights
from chargefed.runtime.errors import ChargefedError, format_validation_error
from chargefed.runtime.formats import Migrations
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.serialization import Arrays, dump_arrays, load_arrays, parse_safetensors
from csp_server.federation.state import (
    FINGERPRINT_BYTES,
    Challenge,
    FederationState,
    Member,
    Models,
    Progress,
    Published,
)

FORMAT_VERSION = 4

_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)


@with_config(_STRICT)
class _StoredMember(TypedDict):
    excess_error: float
    dequeued_round: int | None
    reason: str
    cluster: int
    probation: int
    credit: float
    baseline: float | None
    challenge: list[tuple[int, float]]  # (weight index, offset); empty without a challenge


@with_config(_STRICT)
class _StoredProgress(TypedDict):
    rounds: int
    planned_rounds: int | None
    steps: int
    loss: float | None
    smoothed_loss: float
    best_loss: float
    best_round: int


@with_config(_STRICT)
class _StateHeader(TypedDict):
    layers: tuple[tuple[int, int], ...]
    version: int  # of the published model
    round: int
    campaign: int
    members: dict[StationId, _StoredMember]
    clustered: int
    progress: _StoredProgress


_STATE_HEADER = TypeAdapter(_StateHeader)
_PUBLISHED_HEADER = TypeAdapter(int)  # the model's version


def dump_state(state: FederationState) -> bytes:
    header: _StateHeader = {
        "layers": state.layout.layers,
        "version": state.published.version,
        "round": state.round,
        "campaign": state.campaign,
        "members": {
            station_id: _encode_member(member) for station_id, member in state.members.items()
        },
        "clustered": state.clustered_count,
        "progress": _encode_progress(state.progress),
    }
    fingerprints = np.frombuffer(state.fingerprints, np.uint8)
    arrays: Arrays = {"published": state.published.models, "fingerprints": fingerprints}
    if models := state.models:
        arrays |= {
            "current": models.current,
            "velocity": models.velocity,
            "average": models.average,
        }
    return _pack_arrays(_STATE_HEADER.dump_json(header), arrays)


def load_state(content: bytes) -> FederationState:
    description = "the stored federation state"
    header, arrays = _unpack_arrays(content, description, _STATE_HEADER)
    layout = Layout(header["layers"])

    def get_weights(key: str) -> Weights:
        return _get_weights(arrays, key, description, layout.size)

    fingerprints = arrays.pop("fingerprints", None)
    if fingerprints is None or fingerprints.nbytes % FINGERPRINT_BYTES:
        raise _build_damage_error(description, "array 'fingerprints' is missing or truncated")
    models = None
    if arrays.keys() - {"published"}:
        models = Models(get_weights("current"), get_weights("velocity"), get_weights("average"))
    return FederationState(
        layout=layout,
        published=Published(header["version"], get_weights("published")),
        round=header["round"],
        campaign=header["campaign"],
        members={
            station_id: _decode_member(member) for station_id, member in header["members"].items()
        },
        clustered_count=header["clustered"],
        progress=_decode_progress(header["progress"]),
        models=models,
        fingerprints=fingerprints.tobytes(),
    )


def dump_published(published: Published) -> bytes:
    header = _PUBLISHED_HEADER.dump_json(published.version)
    return _pack_arrays(header, {"models": published.models})


def load_published(content: bytes) -> Published:
    description = "the stored model"
    version, arrays = _unpack_arrays(content, description, _PUBLISHED_HEADER)
    return Published(version, _get_weights(arrays, "models", description))


def _encode_member(member: Member) -> _StoredMember:
    challenge = member.challenge or Challenge((), ())
    return {
        "excess_error": member.excess_error,
        "dequeued_round": member.dequeued_round,
        "reason": member.reason,
        "cluster": member.cluster,
        "probation": member.probation_rounds,
        "credit": member.trust_sum,
        "baseline": member.baseline_log_loss,
        "challenge": list(zip(challenge.indices, challenge.offsets, strict=True)),
    }


def _decode_member(stored: _StoredMember) -> Member:
    indices = tuple(index for index, _ in stored["challenge"])
    offsets = tuple(offset for _, offset in stored["challenge"])
    return Member(
        excess_error=stored["excess_error"],
        dequeued_round=stored["dequeued_round"],
        reason=stored["reason"],
        cluster=stored["cluster"],
        probation_rounds=stored["probation"],
        trust_sum=stored["credit"],
        baseline_log_loss=stored["baseline"],
        challenge=Challenge(indices, offsets) if indices else None,
    )


def _encode_progress(progress: Progress) -> _StoredProgress:
    return {
        "rounds": progress.rounds,
        "planned_rounds": progress.planned_rounds,
        "steps": progress.steps,
        "loss": progress.loss,
        "smoothed_loss": progress.smoothed_loss,
        "best_loss": progress.best_loss,
        "best_round": progress.best_round,
    }


def _decode_progress(stored: _StoredProgress) -> Progress:
    return Progress(
        rounds=stored["rounds"],
        planned_rounds=stored["planned_rounds"],
        steps=stored["steps"],
        loss=stored["loss"],
        smoothed_loss=stored["smoothed_loss"],
        best_loss=stored["best_loss"],
        best_round=stored["best_round"],
    )


def _pack_arrays(header: bytes, arrays: Arrays) -> bytes:
    return dump_arrays({"header": np.frombuffer(header, np.uint8), **arrays}, FORMAT_VERSION)


def _unpack_arrays[Header](
    content: bytes, description: str, schema: TypeAdapter[Header]
) -> tuple[Header, Arrays]:
    arrays = parse_safetensors(content, description)
    if np.array_equal(arrays.pop("format", []), [1]):
        content = dump_arrays(arrays, 1)  # adds the checksum that `load_arrays` requires
    migrations: Migrations[Arrays] = {1: dict, 2: _add_weather_neuron, 3: _add_challenges}
    arrays = load_arrays(content, description, FORMAT_VERSION, {"header": ()}, migrations)
    try:
        return schema.validate_json(arrays.pop("header").tobytes()), arrays
    except ValidationError as error:
        raise _build_damage_error(description, format_validation_error(error)) from error


def _add_weather_neuron(arrays: Arrays) -> Arrays:
    """Migrate version 2. The weights of any other network than the forecaster are unchanged."""
    weights = {key: array for key, array in arrays.items() if key != "header"}
    if any(array.shape[-1:] != (PERCEPTRON_LAYOUT.size,) for array in weights.values()):
        return arrays
    header = json.loads(arrays["header"].tobytes())
    if isinstance(header, dict):
        header["layers"] = LAYOUT.layers
    migrated = {key: append_weather_columns(array) for key, array in weights.items()}
    return migrated | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}


def _add_challenges(arrays: Arrays) -> Arrays:
    """Migrate version 3. A published model, whose header is its version, is unchanged."""
    header = json.loads(arrays["header"].tobytes())
    if not isinstance(header, dict):
        return arrays
    for member in header["members"].values():
        member["challenge"] = []
    encoded_header = np.frombuffer(json.dumps(header).encode(), np.uint8)
    return arrays | {"header": encoded_header, "fingerprints": np.empty(0, np.uint8)}


def _get_weights(
    arrays: Arrays, key: str, description: str, parameter_count: int | None = None
) -> Weights:
    """Return a finite matrix with one model per row, of `parameter_count` columns if given."""
    weights = arrays.get(key)
    if weights is None or weights.ndim != 2 or parameter_count not in (None, weights.shape[1]):
        raise _build_damage_error(description, f"array {key!r} is missing or has the wrong shape")
    if not np.isfinite(weights).all():
        raise _build_damage_error(description, f"array {key!r} contains NaN or infinity")
    return weights


def _build_damage_error(description: str, cause: str) -> ChargefedError:
    return ChargefedError(f"{description} is damaged ({cause}); restore it from a backup")

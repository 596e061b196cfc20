"""The stored format of a DetectionModel: float32 arrays, and UTF-8 JSON in the array `metadata`.

Version 1 has the same arrays and JSON keys, but no checksum, and holds the JSON in the
safetensors header under the key `guard`.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from chargefed.protocol.detection_rules import Signature
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.formats import migrate_format
from chargefed.runtime.serialization import Arrays, dump_arrays, load_arrays
from cs_client.guard.detection.calibration import FeatureBounds, TailCalibrator
from cs_client.guard.detection.encoding import CategoricalColumn, FlowEncoder
from cs_client.guard.detection.model import (
    AttackFamily,
    DetectionModel,
    Discriminators,
    Network,
    ScoreCalibration,
)

FORMAT_VERSION = 2


def dump_model(model: DetectionModel) -> bytes:
    encoder, discriminators, calibration = model.encoder, model.discriminators, model.calibration
    arrays = {
        "centre": encoder.mean,
        "spread": encoder.scale,
        "median": encoder.median,
        "limit": encoder.infinity_value,
        "knots": encoder.knots,
        "memory": discriminators.benign_vectors,
        "pardoned": model.allowlist,
        "low": model.bounds.low,
        "high": model.bounds.high,
    }
    arrays |= {f"family.{index}": family.examples for index, family in enumerate(model.families)}
    for name, network in [("classifier", discriminators.classifier), ("gan", discriminators.gan)]:
        for index, (weights, bias) in enumerate(network.layers if network else []):
            arrays |= {f"{name}.{index}.weights": weights, f"{name}.{index}.bias": bias}
    metadata = {
        "schema": model.schema,
        "numbers": encoder.numeric_columns,
        "categories": [
            {"name": column.name, "values": column.values, "weights": column.weights}
            for column in encoder.categorical_columns
        ],
        "scales": {
            "odds": _dump_calibrator(calibration.odds_calibrator),
            "novelty": _dump_calibrator(calibration.novelty_calibrator),
            "classifier_share": calibration.classifier_weight,
            "alert_at": calibration.alert_threshold,
            "known_at": calibration.known_attack_threshold,
            "suspect_at": calibration.suspect_threshold,
        },
        "families": [(family.name, family.max_distance) for family in model.families],
        "signatures": [signature.model_dump() for signature in model.signatures],
        "pardon_reach": model.allowlist_radius,
    }
    tensors = {name: array.astype(np.float32) for name, array in arrays.items()}
    return dump_arrays(_attach_metadata(tensors, metadata), FORMAT_VERSION)


def load_model(path: Path) -> DetectionModel:
    try:
        return _build_model(_read_arrays(path))
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ChargefedError(f"{path} is damaged; delete it and train the guard again") from error


def _attach_metadata(arrays: Arrays, metadata: Mapping[str, Any]) -> Arrays:
    return arrays | {"metadata": np.frombuffer(json.dumps(metadata).encode(), np.uint8)}


def _read_arrays(path: Path) -> Arrays:
    """Return the arrays of the current version. Only version 1 has metadata in its header."""
    with safe_open(path, "numpy") as file:
        if not (header := file.metadata()):
            return load_arrays(path.read_bytes(), str(path), FORMAT_VERSION, {})
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    metadata = json.loads(header["guard"])
    migrations = {1: lambda arrays: _attach_metadata(arrays, metadata)}
    return migrate_format(str(path), arrays, metadata["version"], FORMAT_VERSION, migrations)


def _build_model(arrays: Arrays) -> DetectionModel:
    metadata = json.loads(arrays["metadata"].tobytes())
    calibration = metadata["scales"]
    return DetectionModel(
        schema=metadata["schema"],
        encoder=FlowEncoder(
            numeric_columns=metadata["numbers"],
            categorical_columns=[
                CategoricalColumn(column["name"], column["values"], column["weights"])
                for column in metadata["categories"]
            ],
            mean=arrays["centre"],
            scale=arrays["spread"],
            median=arrays["median"],
            infinity_value=arrays["limit"],
            knots=arrays["knots"],
        ),
        discriminators=Discriminators(
            classifier=_build_network(arrays, "classifier"),
            gan=_build_network(arrays, "gan"),
            benign_vectors=arrays["memory"],
        ),
        calibration=ScoreCalibration(
            odds_calibrator=_build_calibrator(calibration["odds"]),
            novelty_calibrator=_build_calibrator(calibration["novelty"]),
            classifier_weight=calibration["classifier_share"],
            alert_threshold=calibration["alert_at"],
            known_attack_threshold=calibration["known_at"],
            suspect_threshold=calibration["suspect_at"],
        ),
        bounds=FeatureBounds(arrays["low"], arrays["high"]),
        families=[
            AttackFamily(name, arrays[f"family.{index}"], max_distance)
            for index, (name, max_distance) in enumerate(metadata["families"])
        ],
        signatures=[Signature.model_validate(signature) for signature in metadata["signatures"]],
        allowlist_radius=metadata["pardon_reach"],
        allowlist=arrays["pardoned"],
    )


def _build_network(arrays: Arrays, name: str) -> Network | None:
    layer_count = sum(key.startswith(f"{name}.") for key in arrays) // 2
    layers = [
        (arrays[f"{name}.{index}.weights"], arrays[f"{name}.{index}.bias"])
        for index in range(layer_count)
    ]
    return Network(layers) if layers else None


def _dump_calibrator(calibrator: TailCalibrator) -> dict[str, Any]:
    return {
        "scores": calibrator.scores,
        "rarities": calibrator.calibrated_scores,
        "decade": calibrator.score_per_decade,
    }


def _build_calibrator(content: Mapping[str, Any]) -> TailCalibrator:
    return TailCalibrator(content["scores"], content["rarities"], content["decade"])

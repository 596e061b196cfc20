"""The provider's held-out examples, on which it evaluates updates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chargefed.forecasting.features import Examples
from chargefed.forecasting.network import BASELINE_COLUMNS, INPUT_COUNT, append_weather_columns
from chargefed.runtime.serialization import Arrays, dump_arrays, load_arrays

REFERENCE_ROWS = 4096

_FORMAT_VERSION = 3


@dataclass(frozen=True)
class Reference:
    """Shuffled examples: every prefix is a uniform sample."""

    examples: Examples

    @classmethod
    def from_site_examples(cls, by_site: Sequence[Examples], seed: int) -> Reference:
        examples = Examples.concatenate(by_site)
        rows = np.random.default_rng(seed).permutation(len(examples))[:REFERENCE_ROWS]
        return cls(examples.take(rows))

    def to_bytes(self) -> bytes:
        examples = self.examples
        arrays: Arrays = {
            "inputs": examples.inputs,
            "targets": examples.targets,
            "days": examples.days,
        }
        return dump_arrays(arrays, _FORMAT_VERSION)

    @classmethod
    def from_bytes(cls, content: bytes) -> Reference:
        shapes = {
            "inputs": (INPUT_COUNT,),
            "targets": (BASELINE_COLUMNS.stop,),
            "days": (),
        }
        arrays = load_arrays(
            content,
            "the reference data",
            _FORMAT_VERSION,
            shapes,
            {1: _drop_sites, 2: _add_weather_inputs},
        )
        return cls(Examples(arrays["inputs"], arrays["targets"], arrays["days"]))


def _drop_sites(arrays: Arrays) -> Arrays:
    """Migrate version 1, which also stored each row's site index."""
    return {key: array for key, array in arrays.items() if key != "sites"}


def _add_weather_inputs(arrays: Arrays) -> Arrays:
    return arrays | {"inputs": append_weather_columns(arrays["inputs"])}

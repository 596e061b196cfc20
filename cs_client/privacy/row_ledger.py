"""Cumulative privacy exposure of each training row, over all rounds.

Independent noise averages out: 100 rounds that target one row reduce its noise by a factor of 10.
Each row's exposure, the sum of (contribution / noise)², is therefore limited per layer. Honest
training accumulates exposure slowly, because it rarely depends much on one row.
"""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.features import Examples
from chargefed.forecasting.network import LAYOUT
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.serialization import Arrays, dump_arrays, load_arrays
from cs_client.privacy.ledger_location import IN_MEMORY, ROW_LEDGER_FILE, LedgerLocation

_FORMAT_VERSION = 2
_STORED_SHAPES: dict[str, tuple[int, ...]] = {"keys": (), "spent": (len(LAYOUT.layers),)}
_EXHAUSTION_THRESHOLD = 0.99  # of max_exposure
_MAX_EXHAUSTED_FRACTION = 0.3  # of a day's rows; the most informative rows are exhausted first


class RowPrivacyLedger:
    """One site's ledger. A charge is written before the update that caused it is returned."""

    def __init__(self, location: LedgerLocation = IN_MEMORY) -> None:
        self._output_files = location.list_output_files(ROW_LEDGER_FILE)
        self._last_spent_day = (location.find_last_spent_day() - date(1970, 1, 1)).days
        self._keys = np.empty(0, np.int64)  # ascending
        self._exposure = np.empty((0, len(LAYOUT.layers)), np.float32)
        self._index_cache: tuple[NDArray[np.int64], NDArray[np.intp]] | None = None
        for path in location.list_existing_files(ROW_LEDGER_FILE):
            keys, exposure = _load_ledger_file(path)
            indices = self._insert_keys(keys)
            self._exposure[indices] = np.maximum(self._exposure[indices], exposure)

    def get_exposure(self, examples: Examples) -> NDArray[np.float32]:
        """Return the exposure of `examples`, with shape (rows, layers)."""
        indices = self._locate_rows(examples)
        return self._exposure.take(indices, axis=0)

    def drop_exhausted_days(self, examples: Examples, max_exposure: float) -> Examples:
        """Drop each day on which over 30% of rows have used 99% of `max_exposure` in layer 0.

        Whole days are dropped because the remaining rows have low demand and would bias the model.
        """
        is_exhausted = self.get_exposure(examples)[:, 0] >= _EXHAUSTION_THRESHOLD * max_exposure
        is_exhausted |= examples.days <= self._last_spent_day
        if not is_exhausted.any():
            return examples
        _, day_index, row_counts = np.unique(examples.days, return_inverse=True, return_counts=True)
        exhausted_days = np.bincount(day_index, is_exhausted) > _MAX_EXHAUSTED_FRACTION * row_counts
        return examples.take(~exhausted_days[day_index]) if exhausted_days.any() else examples

    def charge_rows(self, examples: Examples, rows: NDArray[np.intp], costs: NDArray) -> None:
        """Add `costs`, of shape (rows, layers), to the distinct `rows` of `examples`."""
        indices = self._locate_rows(examples)[rows]
        self._exposure[indices] += costs
        for path in self._output_files:
            content = dump_arrays({"keys": self._keys, "spent": self._exposure}, _FORMAT_VERSION)
            write_atomically(path, content, secret=True)

    def _locate_rows(self, examples: Examples) -> NDArray[np.intp]:
        """Return each row's index in the ledger, inserting new rows with zero exposure."""
        days = examples.days
        if self._index_cache is None or self._index_cache[0] is not days:
            # A row's key is its day and its rank within that day; later data changes neither.
            order = np.argsort(days, kind="stable")
            ranks = np.arange(len(days)) - np.searchsorted(days[order], days[order])
            keys = np.empty_like(days)
            keys[order] = days[order] * 2**32 + ranks
            self._index_cache = days, self._insert_keys(keys)
        return self._index_cache[1]

    def _insert_keys(self, keys: NDArray[np.int64]) -> NDArray[np.intp]:
        """Add the missing `keys` with zero exposure, and return the index of each of `keys`."""
        all_keys = np.union1d(self._keys, keys)
        exposure = np.zeros((len(all_keys), self._exposure.shape[1]), np.float32)
        exposure[np.searchsorted(all_keys, self._keys)] = self._exposure
        self._keys, self._exposure = all_keys, exposure
        return np.searchsorted(all_keys, keys)


class PooledLedger:
    """The ledgers of several sites, for the concatenation of their examples in the same order."""

    def __init__(self, parts: Sequence[tuple[RowPrivacyLedger, Examples]]) -> None:
        self._parts = parts

    def get_exposure(self, examples: Examples) -> NDArray[np.float32]:
        return np.concatenate([ledger.get_exposure(part) for ledger, part in self._parts])

    def charge_rows(self, examples: Examples, rows: NDArray[np.intp], costs: NDArray) -> None:
        offset = 0
        for ledger, part in self._parts:
            is_in_part = (rows >= offset) & (rows < offset + len(part))
            ledger.charge_rows(part, rows[is_in_part] - offset, costs[is_in_part])
            offset += len(part)


def _load_ledger_file(path: Path) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    arrays = load_arrays(
        path.read_bytes(), str(path), _FORMAT_VERSION, _STORED_SHAPES, {1: _add_weather_layer}
    )
    keys, exposure = arrays["keys"], arrays["spent"]
    if keys.shape != exposure.shape[:-1]:
        raise ChargefedError(
            f"{path} is damaged: keys has shape {keys.shape}, but spent has shape {exposure.shape}"
        )
    return keys, exposure


def _add_weather_layer(arrays: Arrays) -> Arrays:
    return arrays | {"spent": np.pad(arrays["spent"], ((0, 0), (0, 1)))}

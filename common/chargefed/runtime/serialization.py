"""Named arrays as safetensors, with a format version and a checksum."""

import zlib
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.formats import Migrations, migrate_format

type Arrays = dict[str, NDArray]


def dump_arrays(arrays: Mapping[str, NDArray], version: int) -> bytes:
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    header = {"format": np.array([version]), "checksum": np.array([_compute_checksum(contiguous)])}
    return safetensors.numpy.save(contiguous | header)


def parse_safetensors(content: bytes, description: str) -> Arrays:
    """Unpack `content` without checking a version or checksum."""
    try:
        return safetensors.numpy.load(content)
    except (SafetensorError, KeyError) as error:  # KeyError: a dtype that NumPy does not have
        raise ChargefedError(f"{description} is damaged: {error}") from error


def load_arrays(
    content: bytes,
    description: str,
    version: int,
    shapes: Mapping[str, tuple[int, ...]],
    migrations: Migrations[Arrays] | None = None,
) -> Arrays:
    """Verify the checksum and migrate to `version`.

    Each array named in `shapes` must then be finite and have those trailing dimensions.
    """
    arrays = parse_safetensors(content, description)
    stored_version, checksum = _pop_scalar(arrays, "format"), _pop_scalar(arrays, "checksum")
    is_newer = isinstance(stored_version, int) and stored_version > version
    if not is_newer and checksum != _compute_checksum(arrays):
        raise ChargefedError(f"{description} is damaged: its checksum is wrong")
    arrays = migrate_format(description, arrays, stored_version, version, migrations)
    for name, shape in shapes.items():
        array = arrays.get(name)
        if array is None or array.shape[array.ndim - len(shape) :] != shape:
            raise ChargefedError(
                f"{description} is damaged: {name} is missing or has the wrong shape"
            )
        if not np.isfinite(array).all():
            raise ChargefedError(f"{description} is damaged: {name} holds NaN or infinity")
    return arrays


def _compute_checksum(arrays: Mapping[str, NDArray]) -> int:
    return zlib.crc32(b"".join(arrays[name].tobytes() for name in sorted(arrays)))


def _pop_scalar(arrays: Arrays, name: str) -> object:
    array = arrays.pop(name, np.empty(0))
    return array.item() if array.size == 1 else None

"""The WEATHER record: the market's weather, or its changes since the session's previous record.

A header has the window's first hour, the first hour sent, and their count. The receiver keeps its
own hours between those two, and drops all others. Each variable follows as the zlib-compressed
differences of 16-bit fixed-point values, which takes about 40 bytes a day.
"""

import struct
import zlib

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.weather import HOUR_S, VARIABLES, Weather, discard_implausible_values
from chargefed.runtime.errors import PeerError

MAX_WINDOW_HOURS = 800 * 24
NO_WEATHER = Weather(0, np.empty((0, len(VARIABLES)), np.float32))

_HEADER = struct.Struct("<III")
_UNITS_PER_VALUE = np.array([10, 100, 10], np.float32)
_UNKNOWN = -(2**15)


def encode_weather(weather: Weather, previous: Weather = NO_WEATHER) -> bytes:
    """Encode `weather` for a receiver that has `previous`."""
    codes = _quantize(weather.values)
    is_unchanged = (codes == _quantize(previous.get_values_at(weather.starts))).all(axis=1)
    retained_count = int(np.append(is_unchanged, False).argmin())
    differences = np.diff(codes[retained_count:].T, prepend=np.int16(0)).astype("<i2")
    first_hour = weather.start // HOUR_S
    header = _HEADER.pack(first_hour, first_hour + retained_count, len(codes) - retained_count)
    return header + zlib.compress(differences.tobytes())


def decode_weather(payload: bytes, previous: Weather = NO_WEATHER) -> Weather:
    """Apply `payload` to `previous`. Implausible values become unknown, with a problem each."""
    try:
        first_hour, first_sent_hour, sent_count = _HEADER.unpack_from(payload)
        if not 0 <= first_sent_hour - first_hour <= MAX_WINDOW_HOURS - sent_count:
            raise ValueError(f"its window is negative or longer than {MAX_WINDOW_HOURS} hours")
        max_size = 2 * len(VARIABLES) * sent_count + 2
        content = zlib.decompressobj().decompress(payload[_HEADER.size :], max_size)
        differences = np.frombuffer(content, "<i2").reshape(len(VARIABLES), sent_count)
    except (struct.error, zlib.error, ValueError) as error:
        raise PeerError(f"malformed weather record: {error}") from error
    codes = differences.cumsum(axis=1, dtype=np.int16).T
    sent = np.where(codes == _UNKNOWN, np.nan, codes / _UNITS_PER_VALUE)
    retained = previous.get_values_at(HOUR_S * np.arange(first_hour, first_sent_hour))
    values = np.concatenate([retained, sent])
    return Weather(first_hour * HOUR_S, *discard_implausible_values(values, "the provider"))


def _quantize(values: NDArray[np.float32]) -> NDArray[np.int16]:
    return np.nan_to_num(np.rint(values * _UNITS_PER_VALUE), nan=_UNKNOWN).astype(np.int16)

"""A station's weather: the owner's own file, or the market's as the provider last relayed it."""

from datetime import date
from pathlib import Path

import numpy as np

from chargefed.demand.weather import VARIABLES, Weather, describe_missing_day
from chargefed.planning.input_directory import FileVersion, ReadResults, read_input_files
from chargefed.protocol.weather_messages import NO_WEATHER, decode_weather
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.serialization import dump_arrays, load_arrays

RELAYED_WEATHER_FILE = "weather.safetensors"

_FORMAT_VERSION = 1
_STORED_SHAPES = {"start": (1,), "values": (len(VARIABLES),), "is_known": (len(VARIABLES),)}


class WeatherSource:
    """Blocking, and not thread-safe."""

    def __init__(self, station_directory: Path, own_file: Path | None, timezone: str) -> None:
        self._path = station_directory / RELAYED_WEATHER_FILE
        self._own_file, self._timezone = own_file, timezone
        self._own_results: ReadResults[Weather] = ReadResults()
        try:
            self._relayed = _load_relayed_weather(self._path)
        except ChargefedError, OSError:
            self._relayed = NO_WEATHER  # The provider sends all of it in every session.

    def apply_record(self, payload: bytes) -> None:
        """Store a WEATHER record. Raises PeerError if it is malformed."""
        previous, self._relayed = self._relayed, decode_weather(payload, self._relayed)
        if not len(self._relayed.values):
            self._path.unlink(missing_ok=True)
        elif self._relayed != previous:
            write_atomically(self._path, _dump_relayed_weather(self._relayed))

    def select_weather(self, day: date) -> tuple[Weather | None, list[str]]:
        """Return the weather for forecasts of `day`, and the problems to report.

        The two sources are never mixed, because their offset would look like a change of weather.
        """
        own, problems = self._read_own_file()
        relayed = self._relayed if len(self._relayed.values) else None
        if own and not own.covers_day(day, self._timezone) and relayed:
            problems.append(f"{self._own_file} does not cover {day}, so the provider's is used")
            own = None
        if weather := own or relayed:
            problems += [*weather.problems, *describe_missing_day(weather, day, self._timezone)]
        return weather, problems

    def _read_own_file(self) -> tuple[Weather | None, list[str]]:
        if self._own_file is None:
            return None, []
        # Deferred, so that a station without its own file does not import the table readers.
        from chargefed.demand.weather_file import read_weather

        try:
            status = self._own_file.stat()
        except OSError as error:
            return None, [f"{self._own_file}: {error.strerror}; the file is not used"]
        version = FileVersion(
            self._own_file, status.st_mtime_ns, status.st_size, status.st_ctime_ns
        )
        self._own_results = results = read_input_files(
            [version], lambda path: read_weather(path, self._timezone), self._own_results
        )
        problems = [f"{error}; the file is not used" for error in results.errors.values()]
        return results.contents.get(version), problems


def _dump_relayed_weather(weather: Weather) -> bytes:
    arrays: dict[str, np.ndarray] = {
        "start": np.array([weather.start]),
        "values": np.nan_to_num(weather.values),
        "is_known": ~np.isnan(weather.values),
    }
    return dump_arrays(arrays, _FORMAT_VERSION)


def _load_relayed_weather(path: Path) -> Weather:
    arrays = load_arrays(path.read_bytes(), str(path), _FORMAT_VERSION, _STORED_SHAPES)
    return Weather(arrays["start"].item(), np.where(arrays["is_known"], arrays["values"], np.nan))

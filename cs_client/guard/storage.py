"""The guard's directory: state, alerts, and per log schema a model and its training examples."""

import io
from pathlib import Path

import polars as pl

from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.formats import migrate_format
from cs_client.guard.detection.model import DetectionModel
from cs_client.guard.model_format import dump_model, load_model

EXAMPLES_FORMAT_VERSION = 1


class GuardStore:
    def __init__(self, station_directory: Path) -> None:
        self.directory = station_directory / "guard"
        self.alerts_path = self.directory / "alerts.json"
        self.state_path = self.directory / "state.json"

    def load_models(self) -> dict[str, DetectionModel]:
        """Return the stored models by log schema."""
        return {path.stem: load_model(path) for path in self._list_model_paths()}

    def get_model_mtimes(self) -> list[int]:
        return [path.stat().st_mtime_ns for path in self._list_model_paths()]

    def save_model(self, model: DetectionModel) -> None:
        path = self.directory / f"{model.schema}.safetensors"
        write_atomically(path, dump_model(model), secret=True)

    def load_examples(self, name: str) -> pl.DataFrame:
        """Return the examples saved as `name`, or a frame without columns if there are none."""
        path = self.directory / f"{name}.parquet"
        if not path.exists():
            return pl.DataFrame()
        content = path.read_bytes()
        try:
            version = int(pl.read_parquet_metadata(io.BytesIO(content))["version"])
            content = migrate_format(str(path), content, version, EXAMPLES_FORMAT_VERSION)
            return pl.read_parquet(content)
        except (pl.exceptions.PolarsError, KeyError, ValueError) as error:
            raise ChargefedError(
                f"{path} is damaged; delete it and train the guard again"
            ) from error

    def save_examples(self, name: str, examples: pl.DataFrame) -> None:
        buffer = io.BytesIO()
        examples.write_parquet(buffer, metadata={"version": str(EXAMPLES_FORMAT_VERSION)})
        write_atomically(self.directory / f"{name}.parquet", buffer.getvalue(), secret=True)

    def _list_model_paths(self) -> list[Path]:
        return sorted(self.directory.glob("*.safetensors"))

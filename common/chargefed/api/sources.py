"""The tables that the Python API accepts, as files for the readers that the commands use."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import polars as pl

from chargefed.runtime.errors import InputError


class ArrowTable(Protocol):
    """A pandas DataFrame, or any other table with the Arrow PyCapsule interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


type FilePath = str | PathLike[str]
type TableSource = FilePath | pl.DataFrame | pl.LazyFrame | ArrowTable
type DemandSource = TableSource | Sequence[FilePath]


@contextmanager
def open_as_paths(source: DemandSource, parameter_name: str) -> Iterator[list[Path]]:
    """Yield the paths of `source`. A DataFrame is written to a private temporary file."""
    if isinstance(source, str | PathLike):
        yield [Path(source)]
    elif isinstance(source, Sequence):
        if not source or not all(isinstance(path, str | PathLike) for path in source):
            raise TypeError(f"a list for {parameter_name} must hold one or more paths")
        yield [Path(path) for path in source]
    else:
        with TemporaryDirectory() as directory:
            path = Path(directory) / "site.table"  # The readers detect the format by content.
            _write_table(source, path, parameter_name)
            try:
                yield [path]
            except InputError as error:
                message = str(error).replace(str(path), f"the DataFrame `{parameter_name}`")
                raise InputError(message) from None


def _write_table(source: Any, path: Path, parameter_name: str) -> None:
    if (pandas := sys.modules.get("pandas")) and isinstance(source, pandas.DataFrame):
        if isinstance(source.index, pandas.DatetimeIndex) and source.index.name is None:
            source = source.rename_axis("start")
        # pandas needs pyarrow for any typed format, and does not depend on it.
        source.to_csv(path, index=any(source.index.names))
    elif isinstance(source, pl.LazyFrame):
        source.sink_parquet(path)
    elif hasattr(source, "__arrow_c_stream__"):
        pl.DataFrame(source).write_parquet(path)
    else:
        type_name = type(source).__name__
        raise TypeError(f"{parameter_name} must be a path or a DataFrame, not {type_name}")

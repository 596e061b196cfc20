from datetime import datetime
from itertools import count

import numpy as np
import pytest

from chargefed.demand.options import ReadOptions
from chargefed.demand.reading import read_demand


@pytest.fixture
def write_export(tmp_path):
    file_numbers = count(1)

    def write_export(content, name=None):
        path = tmp_path / (name or f"export{next(file_numbers)}.csv")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_export


@pytest.fixture
def read_contents(write_export):
    """Return a function that writes each content to a file and reads them as one dataset."""

    def read_contents(*contents, timezone="UTC", minutes=15, now=None, **options):
        paths = [write_export(content) for content in contents]
        return read_demand(
            paths,
            timezone=timezone,
            resolution_minutes=minutes,
            options=ReadOptions(**options),
            now=now,
        )

    return read_contents


@pytest.fixture
def get_kwh_between():
    """Return a function that gets a series' values between two ISO timestamps."""

    def get_kwh_between(series, first, last):
        bounds = (int(datetime.fromisoformat(text).timestamp()) for text in (first, last))
        return series.get_kwh_at(np.arange(*bounds, series.step_s))

    return get_kwh_between

import time
from datetime import UTC, datetime
from io import BytesIO

import numpy as np
import pytest

from cs_client.sites.demand_watcher import DemandWatcher
from cs_client.sites.reader import answer_request
from cs_client.sites.reader_protocol import read_response

ORIGIN = datetime(2024, 1, 1, tzinfo=UTC).timestamp()


class InProcessWatcher(DemandWatcher):
    """Reads in the test's process, which is faster than one subprocess per change."""

    def _run_reader(self, request):
        stream = BytesIO()
        answer_request(request, stream, time.time())
        stream.seek(0)
        return read_response(stream, request)


class StationFixture:
    """A station's directory and its exports. A session is (site, start hour, end hour, kWh)."""

    def __init__(self, root):
        self.data, self.directory = root / "data", root / "station"
        self.data.mkdir()
        self.restart()

    def restart(self, paths=None, *, in_process=True, timezone="UTC", **arguments):
        self.watcher = (InProcessWatcher if in_process else DemandWatcher)(
            [self.data] if paths is None else paths,
            station_directory=self.directory,
            timezone=timezone,
            **arguments,
        )
        return self

    @staticmethod
    def format_hour(hour):
        return f"{datetime.fromtimestamp(ORIGIN + round(hour * 3600), UTC):%Y-%m-%d %H:%M}"

    def format_sessions(self, sessions):
        return "site,start,end,kwh\n" + "".join(
            f"{site},{self.format_hour(start)},{self.format_hour(end)},{kwh}\n"
            for site, start, end, kwh in sessions
        )

    def write(self, name, content):
        text = content if isinstance(content, str) else self.format_sessions(content)
        (self.data / name).write_text(text)
        return self

    def read_totals(self):
        self.watcher.refresh()
        return {
            site_id: round(float(np.nansum(series.kwh)), 6)
            for site_id, series in self.watcher.series_by_site.items()
        }


@pytest.fixture
def station(tmp_path):
    return StationFixture(tmp_path)


@pytest.fixture(scope="session")
def create_station(tmp_path_factory):
    return lambda: StationFixture(tmp_path_factory.mktemp("station"))

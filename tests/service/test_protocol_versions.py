"""The provider's handling of stations of earlier and later releases."""

import pytest
from structlog.testing import capture_logs

from chargefed.protocol.versions import SUPPORTED_VERSIONS, VersionRange
from cs_client.transport import connection
from tests.support.in_process_federation import create_in_process_federation, wait_until

pytestmark = pytest.mark.anyio


def omit_version_range(monkeypatch):
    """Send the hello of release 0.1.0, which has no `versions` field."""
    write_frame = connection._write_frame

    async def write_without_versions(call, frame):
        if frame.HasField("hello"):
            frame.hello.ClearField("versions")
        await write_frame(call, frame)

    monkeypatch.setattr(connection, "_write_frame", write_without_versions)


async def test_station_without_a_version_is_reported_as_outdated_until_upgraded(
    tmp_path, monkeypatch
):
    expected = "the station is outdated"
    omit_version_range(monkeypatch)
    async with create_in_process_federation(tmp_path, schedule={"min_stations": 99}) as federation:
        federation.start_provider()
        with capture_logs() as entries:
            depot = await federation.start_station("depot")
            await wait_until(lambda: any(expected in entry.get("cause", "") for entry in entries))
        await wait_until(lambda: expected in federation.get_status("depot").reason)
        assert depot.session_count == 0

        monkeypatch.undo()
        await wait_until(lambda: federation.get_status("depot").connected)
        assert expected not in federation.get_status("depot").reason


async def test_newer_station_connects_if_the_version_ranges_overlap(tmp_path, monkeypatch):
    versions = VersionRange(SUPPORTED_VERSIONS.maximum, SUPPORTED_VERSIONS.maximum + 1)
    monkeypatch.setattr(connection, "SUPPORTED_VERSIONS", versions)
    async with create_in_process_federation(tmp_path, schedule={"min_stations": 99}) as federation:
        federation.start_provider()
        await federation.start_station("depot")
        await wait_until(lambda: federation.get_status("depot").connected)

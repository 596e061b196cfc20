"""Keeps the demand series of all of a station's sites up to date with its exports and its feed.

A short-lived subprocess, `cs_client.sites.reader`, updates the history and builds the series. That
releases the table library's memory after each read, and no file can crash the station.
"""

import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from chargefed.demand.directories import get_file_fingerprint
from chargefed.demand.options import ReadOptions, validate_read_settings
from chargefed.demand.series import DemandSeries
from chargefed.runtime.clock import load_clock
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import SiteId
from cs_client.sites.history.layout import HistoryLayout
from cs_client.sites.reader_protocol import ReadRequest, ReadResponse, read_response
from cs_client.storage.ocpi_settings import OcpiSettings

READ_TIMEOUT_S = 900
RETRY_DELAY_S = 300  # after any problem, whose cause may pass without a change to a file


class DemandWatcher:
    """Rows persist in `station_directory`, so truncating or deleting an export loses none."""

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        station_directory: Path,
        timezone: str,
        resolution_minutes: int = 15,
        options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
        aliases: Mapping[str, SiteId] | None = None,
        feed: OcpiSettings | None = None,
    ) -> None:
        validate_read_settings(timezone, resolution_minutes, options)
        self._request = ReadRequest(
            paths=sorted(path.absolute() for path in paths),
            station_directory=station_directory.absolute(),
            timezone=timezone,
            resolution_minutes=resolution_minutes,
            options=options,
            aliases=dict(aliases or {}),
        )
        self.series_by_site: Mapping[SiteId, DemandSeries] = {}
        self._read_problems: list[str] = []
        self._layout = HistoryLayout(self._request.station_directory)
        self._poller = None
        if feed:
            # Deferred, so that a station without a feed does not import the HTTP client.
            from cs_client.sites.ocpi_poller import OcpiPoller

            self._poller = OcpiPoller(feed, self._layout, load_clock())
        self._digests: dict[SiteId, str] = {}
        self._fingerprints: dict[Path, tuple[list[int], bool]] | None = None
        self._retry_at = math.inf
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def problems(self) -> list[str]:
        return self._read_problems + (self._poller.problems if self._poller else [])

    def refresh(self) -> bool:
        """Read what is new, blocking until done. Return whether `series_by_site` changed.

        `series_by_site` is replaced, never mutated, and an unchanged series keeps its identity.
        The feed is fetched in the background, and a later call merges its CDRs.
        """
        if self._poller:
            self._poller.start_poll_if_due()
        fingerprints = self._get_fingerprints()
        if fingerprints == self._fingerprints and time.monotonic() < self._retry_at:
            return False
        self._fingerprints, self._retry_at = fingerprints, math.inf
        try:
            response = self._run_reader(self._request.model_copy(update={"digests": self._digests}))
        except (EOFError, OSError) as error:
            self._retry_at = time.monotonic() + RETRY_DELAY_S
            self._read_problems = [f"reading failed ({error}); `cs-client inspect` shows the cause"]
            return False
        self._read_problems = response.problems
        if response.problems:
            self._retry_at = time.monotonic() + RETRY_DELAY_S
        for path in fingerprints.keys() - set(self._layout.list_feed_batches()):
            if path.parent == self._layout.feed_batch_directory:
                del fingerprints[path]  # The subprocess has merged and deleted it.
        if response.digests is None or response.digests == self._digests:
            return False
        self.series_by_site = {
            site_id: response.changed_series.get(site_id) or self.series_by_site[site_id]
            for site_id in response.digests
        }
        self._digests = response.digests
        return True

    def close(self) -> None:
        """Abort a `refresh` that runs in another thread. The history stays consistent."""
        if self._poller:
            self._poller.close()
        if process := self._process:
            process.kill()

    def _get_fingerprints(self) -> dict[Path, tuple[list[int], bool]]:
        """A file can become readable without changing, for example through its directory."""
        try:
            paths = self._request.list_export_files()
        except InputError, OSError:
            paths = []  # The subprocess reports the cause.
        return {
            path: ([] if path.is_dir() else get_file_fingerprint(path), os.access(path, os.R_OK))
            for path in (*self._request.paths, *paths, *self._layout.list_feed_batches())
        }

    def _run_reader(self, request: ReadRequest) -> ReadResponse:
        # -P keeps the working directory, which may be the data directory, off sys.path.
        # stderr is discarded, because it may quote a charging record.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "cs_client.sites.reader"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process:
            assert process.stdin is not None
            assert process.stdout is not None
            self._process, timer = process, threading.Timer(READ_TIMEOUT_S, process.kill)
            timer.daemon = True
            timer.start()
            try:
                process.stdin.write(request.to_bytes())
                process.stdin.close()
                return read_response(process.stdout, request)
            finally:
                timer.cancel()
                process.kill()

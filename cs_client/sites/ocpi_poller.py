"""Fetches CDRs in a background thread, so that a slow feed never delays the export files.

New CDRs are written as batch files, which the reading process merges into the history. The cursor
is a `last_updated` value, and it advances only after those batches are on disk.
"""

import asyncio
import threading
import time
import uuid
from contextlib import suppress

from chargefed.runtime.clock import Clock
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.files import write_atomically
from cs_client.sites.history.layout import (
    ChecksumError,
    HistoryLayout,
    compute_checksum,
    encode_document,
    read_document,
)
from cs_client.sites.ocpi_client import OcpiCrawl
from cs_client.storage.ocpi_settings import OcpiSettings

RETRY_DELAY_S = 60
BATCH_SIZE = 10_000


class OcpiPoller:
    def __init__(self, settings: OcpiSettings, layout: HistoryLayout, clock: Clock) -> None:
        self.problems: list[str] = []
        self._settings, self._layout, self._clock = settings, layout, clock
        # A different URL or a longer history starts from the beginning.
        self._source = compute_checksum(f"{settings.url} {settings.history_days}".encode())
        self._stored_hashes: set[int] = set()  # of the CDRs of the latest crawls
        self._has_cursor = False
        self._thread: threading.Thread | None = None
        self._is_closed = threading.Event()
        self._next_poll_at = time.monotonic()

    def start_poll_if_due(self) -> None:
        is_running = self._thread is not None and self._thread.is_alive()
        if not (is_running or self._is_closed.is_set() or time.monotonic() < self._next_poll_at):
            self._thread = threading.Thread(target=self.poll, name="ocpi", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Stop after the current request."""
        self._is_closed.set()

    def poll(self) -> None:
        """Fetch what is new, blocking until done, and update `problems`."""
        delay_s = min(RETRY_DELAY_S, self._settings.poll_interval_s)
        try:
            self.problems = asyncio.run(self._fetch_cdrs())
            delay_s = self._settings.poll_interval_s
        except ChargefedError as error:
            self.problems = [str(error)]
        except OSError as error:
            self.problems = [f"CDRs cannot be stored in {self._layout.directory}: {error.strerror}"]
        finally:
            self._next_poll_at = time.monotonic() + delay_s

    async def _fetch_cdrs(self) -> list[str]:
        settings, now = self._settings, self._clock.now()
        cursor = self._load_cursor(now)
        date_from = (
            now - settings.history_days * 86400
            if cursor is None
            else cursor - settings.overlap_hours * 3600
        )
        crawl = OcpiCrawl(settings, self._layout.station_directory, date_from)
        batch: dict[int, dict[str, object]] = {}
        received_hashes, latest, earliest_new = set[int](), 0.0, now
        try:
            async for page in crawl.iterate_pages():
                for row in (cdr.to_row() for cdr in page if not cdr.is_reservation):
                    received_hashes.add(row_hash := hash(tuple(row.values())))
                    latest = max(latest, row["updated_at"])
                    if row_hash not in self._stored_hashes:
                        batch[row_hash] = row
                        earliest_new = min(earliest_new, row["updated_at"])
                if len(batch) >= BATCH_SIZE:
                    self._flush_batch(batch)
                if self._is_closed.is_set():
                    return []
        finally:
            self._flush_batch(batch)
        # Rows that move during a crawl can push others past a page boundary. So the cursor passes
        # a period only when a second crawl finds nothing new in it.
        if received_hashes and not crawl.has_repeated_page:
            self._save_cursor(max(cursor or 0, min(latest, earliest_new)))
            self._stored_hashes = received_hashes
        return crawl.problems

    def _flush_batch(self, batch: dict[int, dict[str, object]]) -> None:
        if batch:
            path = self._layout.feed_batch_directory / f"{uuid.uuid7().hex}.cdrs"
            write_atomically(path, encode_document({"cdrs": [*batch.values()]}), secret=True)
            self._stored_hashes.update(batch)
            batch.clear()

    def _load_cursor(self, now: float) -> float | None:
        """The reading process deletes the cursor to have damaged CDRs fetched again."""
        with suppress(FileNotFoundError, ChecksumError):
            document = read_document(self._layout.feed_cursor_file)
            if document["source"] == self._source:
                self._has_cursor = True
                return min(float(document["updated_at"]), now)
        if self._has_cursor:
            self._has_cursor, self._stored_hashes = False, set()
        return None

    def _save_cursor(self, updated_at: float) -> None:
        content = encode_document({"source": self._source, "updated_at": updated_at})
        write_atomically(self._layout.feed_cursor_file, content, secret=True)
        self._has_cursor = True

"""Read new flows from a growing log in any supported format."""

import math
from datetime import tzinfo
from pathlib import Path

from chargefed.runtime.errors import InputError
from cs_client.guard.flows import Flows
from cs_client.guard.parsers.log_follower import LogChunk, LogFollower, LogPosition
from cs_client.guard.parsers.network_logs import ZeekParser
from cs_client.guard.parsers.ocpp import WINDOW_SECONDS, OcppCheckpoint, OcppParser
from cs_client.guard.parsers.reading import (
    HEAD_BYTES,
    CsvParser,
    KnownSchemas,
    LogParser,
    detect_parser,
    split_numbered_lines,
)

MAX_READ_DELAY_S = 30
_TABLE_SUFFIXES = (".csv", ".tsv")


class FlowReader:
    def __init__(
        self,
        path: Path,
        position: LogPosition,
        zone: tzinfo,
        checkpoint: OcppCheckpoint | None = None,
    ) -> None:
        """`checkpoint` is the result of `create_checkpoint` at `position`."""
        self.follower = LogFollower(path, position, HEAD_BYTES)
        self._zone = zone
        self._parser: LogParser | CsvParser | None = (
            OcppParser(zone, checkpoint) if checkpoint else None
        )
        self._last_data_at: float | None = None
        self._caught_up_at = -math.inf

    def create_checkpoint(self) -> OcppCheckpoint | None:
        return self._parser.create_checkpoint() if isinstance(self._parser, OcppParser) else None

    def read_flows(self, known_schemas: KnownSchemas, now: float) -> Flows | None:
        """Return new flows, or None. After an InputError, the next call reads the next chunk."""
        chunk = self.follower.read_chunk()
        if chunk or self._last_data_at is None:
            self._last_data_at = now
        if chunk is None:
            self._caught_up_at = now if self.follower.path.exists() else -math.inf
            # Flush on timeout, because no later line may arrive to close the last windows.
            is_idle = abs(now - self._last_data_at) > WINDOW_SECONDS
            if isinstance(self._parser, OcppParser) and is_idle:
                flows = self._parser.flush_windows()
                return flows if len(flows) or flows.is_unparseable else None
            return None
        if chunk.first_line == 1 and not self._continues_ocpp_log(chunk):
            self._parser = None  # A new file has its own header.
        self._parser = self._parser or self._create_parser(chunk, known_schemas)
        lines = split_numbered_lines(chunk.data, chunk.first_line)
        if not isinstance(self._parser, OcppParser):
            return self._parser.parse_lines(lines)
        # The time of reading is the time of writing only if the log was recently read to its end.
        is_fresh = now - self._caught_up_at <= MAX_READ_DELAY_S
        if is_fresh:
            self._caught_up_at = now
        return self._parser.parse_lines(lines, written_at=now if is_fresh else None)

    def _continues_ocpp_log(self, chunk: LogChunk) -> bool:
        is_table = self.follower.path.suffix.lower() in _TABLE_SUFFIXES
        parser = detect_parser(chunk.head)
        is_ocpp = isinstance(parser, OcppParser) if parser else not is_table
        return is_ocpp and isinstance(self._parser, OcppParser)

    def _create_parser(self, chunk: LogChunk, known_schemas: KnownSchemas) -> LogParser | CsvParser:
        path = self.follower.path
        if path.suffix.lower() in _TABLE_SUFFIXES and not detect_parser(chunk.head):
            return CsvParser(path, chunk.head, known_schemas, self._zone)
        parser = detect_parser(chunk.head, self._zone) or detect_parser(chunk.data, self._zone)
        if parser is None:
            raise InputError(
                f"{path} contains no OCPP-J messages, Suricata events or Zeek connections yet; "
                "the name of a flow table must end in .csv or .tsv"
            )
        if isinstance(parser, ZeekParser):
            parser.parse_lines(
                split_numbered_lines(chunk.head)
            )  # Parse the header when resuming in the middle of the file.
        return parser

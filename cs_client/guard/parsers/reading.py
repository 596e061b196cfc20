"""Detect a log's format, and parse it as a complete file or in chunks."""

import io
import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, tzinfo
from pathlib import Path

import polars as pl

from chargefed.protocol.detection_rules import normalize_feature_name
from chargefed.runtime.errors import InputError
from chargefed.tables.delimited import read_delimited
from chargefed.tables.header import clean_table
from chargefed.tables.reading import read_table
from chargefed.tables.unpacking import read_file_bytes
from cs_client.guard.flows import LABEL, Flows
from cs_client.guard.parsers.network_logs import SuricataParser, ZeekParser
from cs_client.guard.parsers.ocpp import OcppParser
from cs_client.guard.parsers.ocpp_messages import FRAME_PATTERN
from cs_client.guard.parsers.tables import extract_flows

HEAD_BYTES = 2**18

# For each schema that has a model: whether each of its columns is numeric.
type KnownSchemas = Mapping[str, Mapping[str, bool]]
type LogParser = ZeekParser | SuricataParser | OcppParser


def detect_parser(head: bytes, zone: tzinfo = UTC) -> LogParser | None:
    """Return the parser for a log that begins with `head`, or None if it may be a table."""
    text = _decode_text(head[:HEAD_BYTES])
    if re.search(r"(?m)^#fields\t.*\bconn_state\b", text):
        return ZeekParser()
    if re.search(r'(?m)^\{(?=.*"id\.orig_h")(?=.*"conn_state")', text):
        return ZeekParser()
    if re.search(r'(?m)^\{.*"event_type":\s*"(flow|stats|alert)"', text):
        return SuricataParser()
    if re.search(r'(?m)^\{(?=.*"timestamp")(?=.*"event_type")', text) and not FRAME_PATTERN.search(
        text
    ):
        return SuricataParser()
    # Docker wraps each line of a multi-line frame in its own record.
    text = re.sub(r'", ?"stream":.*\n\{"log": ?"', "", text)
    return OcppParser(zone) if FRAME_PATTERN.search(text) else None


def _decode_text(data: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors="replace").read()


def split_numbered_lines(data: bytes, first_line: int = 1) -> pl.DataFrame:
    lines = pl.Series("text", _decode_text(data).split("\n"), pl.String).str.strip_chars(" \r\0")
    return lines.to_frame().with_row_index("line", first_line).filter(pl.col("text") != "")


def format_unparseable_error(path: Path, flows: Flows) -> str:
    advice = "configure its writer to log complete records with a date and time"
    return "; ".join([f"most of {path} cannot be parsed as {flows.schema}", *flows.notes, advice])


def read_flows(path: Path, known_schemas: KnownSchemas, zone: tzinfo = UTC) -> Flows:
    data = read_file_bytes(path)
    parser = detect_parser(data, zone)
    if parser is None:
        del data
        names = {LABEL}.union(*known_schemas.values())
        table = read_table(path, lambda row: any(normalize_feature_name(h) in names for h in row))
        return extract_flows(table, known_schemas, zone)
    lines = split_numbered_lines(data)
    if isinstance(parser, OcppParser):
        flows = parser.parse_lines(lines, is_final=True)
    else:
        flows = parser.parse_lines(lines)
    if flows.is_unparseable:
        raise InputError(format_unparseable_error(path, flows))
    if not len(flows):
        raise InputError("; ".join([f"{path} holds no {flows.schema} flows", *flows.notes]))
    return flows


class CsvParser:
    """Parse a growing table. Its first line is the header; rows of another width are skipped."""

    def __init__(self, path: Path, head: bytes, known_schemas: KnownSchemas, zone: tzinfo) -> None:
        self._zone = zone
        self._path, self._known_schemas = path, dict(known_schemas)
        self._header = _decode_text(head).strip().partition("\n")[0].strip()

    def parse_lines(self, lines: pl.DataFrame) -> Flows:
        separator = max(",;\t|", key=self._header.count)
        lines = lines.filter(pl.col("text") != self._header)
        unquoted = pl.col("text").str.replace_all('"[^"]*"', "")
        width = re.sub('"[^"]*"', "", self._header).count(separator)
        complete = lines.filter(
            unquoted.str.count_matches(separator, literal=True) == width,
            ~unquoted.str.contains('"'),
        )
        flows = Flows("table", pl.DataFrame())
        if complete.height:
            data = "\n".join([self._header, *complete["text"], ""]).encode()
            table = clean_table(read_delimited(self._path, data, lambda _: True))
            table = replace(table, lines=complete["line"].to_numpy()[table.lines - 2])
            flows = extract_flows(table, self._known_schemas, self._zone)
            self._known_schemas[flows.schema] = flows.numeric_by_column
        if skipped := lines.height - complete.height:
            flows = replace(flows, is_unparseable=skipped > complete.height)
            return flows.with_notes(f"skipped {skipped:,} cut-off or damaged lines")
        return flows

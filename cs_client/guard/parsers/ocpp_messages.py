"""Extract OCPP-J messages from text lines, JSON lines, Docker's logs and multi-line frames."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from typing import Any

MAX_FRAME_CHARACTERS = 1 << 20

FRAME_PATTERN = re.compile(r'\[(?:\s|\\n)*[2-6]\s*,(?:\s|\\n)*\\?"')
# The first line of a frame whose message id is on a later line.
_OPEN_FRAME_PATTERN = re.compile(r"\[\s*(?:[2-6]\s*,\s*)?$")
_COLOUR_PATTERN = re.compile(r"\x1b\[[\d;]*m")
_STRING_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*+"')
_JSON_TOKENS_PATTERN = re.compile(r"(?:[\s\[\]{},:\d.eE+-]|true|false|null)*+")
# The `websockets` library repeats each frame at DEBUG level, shortened and without a charger.
_TRANSPORT_PATTERN = re.compile(r"[<>] TEXT ['\"]$")
# EVerest writes one log per charger, and names only the direction and the action.
_DIRECTION_PATTERN = re.compile(r"(?:ChargePoint>CentralSystem|CentralSystem>ChargePoint).*")
_TIMESTAMP_PATTERN = re.compile(
    r"(\d{4})[-/](\d\d)[-/](\d\d)[T\s]\s*(\d\d:\d\d:\d\d)(?:[.,]\d+)?(Z|[+-]\d\d:?\d\d)?"
)
_CHARGER_FIELD_PATTERN = re.compile(
    r"(?i)\b(?:charge_?box|charge_?point|charger|station|cp)_?(?:id)?=([^\s,\]]+)"
)
_TOKEN_PATTERN = re.compile(r'[^\s:,;"\[\]|<>]+')
_LOGGER_TOKEN_PATTERN = re.compile(
    r"(?i)rec(v|eived?)|sen[dt](ing)?|message|json|from|to|in|out|[rt]x|info|debug|trace|ocpp|[-=]+"
)
_TIME_KEYS = ("timestamp", "time", "ts")
_CHARGER_KEYS = (
    "charger",
    "chargerid",
    "chargepoint",
    "chargepointid",
    "chargeboxid",
    "cp",
    "cpid",
)
_FALLBACK_CHARGER_KEYS = ("station", "stationid", "identity")
_FRAME_KEYS = ("message", "frame", "msg", "payload", "data", "raw", "log")
_DECODER = json.JSONDecoder()


@dataclass
class LoggedMessage:
    """`time` is None if the log line has none, and `frame` if it is not valid JSON."""

    line: int
    time: float | None
    charger: str
    frame: Any


@dataclass
class _PartialFrame:
    message: LoggedMessage
    parts: list[str] = field(default_factory=list)
    depth: int = 0
    size: int = 0

    def append_text(self, text: str) -> None:
        self.parts.append(text)
        self.size += len(text)
        unquoted = _STRING_PATTERN.sub("", text)
        self.depth += unquoted.count("[") - unquoted.count("]")


class MessageExtractor:
    """A frame may continue in the next call of `extract_messages`. `zone` is the default zone."""

    def __init__(self, zone: tzinfo) -> None:
        self._zone = zone
        self._partial: _PartialFrame | None = None
        self._previous_text = self._docker_text = ""

    def extract_messages(self, lines: Iterable[tuple[int, str]]) -> Iterator[LoggedMessage]:
        for line, raw_text in lines:
            record = _parse_json_prefix(raw_text) if raw_text.startswith("{") else None
            match record:
                case {"log": str(part), "stream": _, "time": time}:
                    # Docker splits a line at 16 KiB, and only the last part ends in a newline.
                    text = self._docker_text + part
                    is_complete = part.endswith("\n") or len(text) > MAX_FRAME_CHARACTERS
                    self._docker_text = "" if is_complete else text
                    if is_complete and text.strip():
                        yield from self._read_line(line, text.strip(), self.parse_timestamp(time))
                case _:
                    yield from self._read_line(line, raw_text, None)

    def finish_frame(self) -> Iterator[LoggedMessage]:
        """Yield the message of the multi-line frame in progress, complete or not."""
        partial, self._partial = self._partial, None
        if partial and FRAME_PATTERN.match(text := "".join(partial.parts)):
            partial.message.frame = _parse_json_prefix(text)
            yield partial.message

    def _read_line(self, line: int, text: str, time: float | None) -> Iterator[LoggedMessage]:
        text = _COLOUR_PATTERN.sub("", text)
        frame_match = FRAME_PATTERN.search(text)
        if partial := self._partial:
            if not frame_match and _JSON_TOKENS_PATTERN.fullmatch(_STRING_PATTERN.sub("", text)):
                partial.append_text(text)
                if partial.depth <= 0 or partial.size > MAX_FRAME_CHARACTERS:
                    yield from self.finish_frame()
                return
            yield from self.finish_frame()
        previous_text, self._previous_text = self._previous_text, text
        if not (frame_match := frame_match or _OPEN_FRAME_PATTERN.search(text)):
            return
        if text.startswith("{") and isinstance(record := _parse_json_prefix(text), dict):
            message = self._parse_record(line, record)
            message.time = time or message.time
            yield message
            return
        prefix, body = text[: frame_match.start()], text[frame_match.start() :]
        if _TRANSPORT_PATTERN.search(prefix[-10:]):
            return
        if not prefix and not FRAME_PATTERN.search(previous_text):
            prefix = previous_text
        # In a quoted CSV cell, quotes are doubled.
        frame = _parse_json_prefix(body.replace('""', '"') if prefix.endswith('"') else body)
        prefix = prefix[:1000]
        charger = _sanitize_charger_id(_extract_charger_id(prefix))
        message = LoggedMessage(line, time or self.parse_timestamp(prefix), charger, frame)
        if frame is None:
            self._partial = _PartialFrame(message)
            self._partial.append_text(body)
            if self._partial.depth <= 0:
                yield from self.finish_frame()
        else:
            yield message

    def _parse_record(self, line: int, record: dict[str, Any]) -> LoggedMessage:
        fields = {re.sub("[^a-z]", "", key.lower()): value for key, value in record.items()}
        time, charger, frame = (
            next((fields[key] for key in keys if key in fields), "")
            for keys in (_TIME_KEYS, _CHARGER_KEYS + _FALLBACK_CHARGER_KEYS, _FRAME_KEYS)
        )
        if isinstance(frame, str):
            frame_match = FRAME_PATTERN.search(frame)
            start = frame_match.start() if frame_match else len(frame)
            charger = charger or _extract_charger_id(frame[:start][:1000])
            frame = _parse_json_prefix(frame[start:])
        return LoggedMessage(line, self.parse_timestamp(time), _sanitize_charger_id(charger), frame)

    def parse_timestamp(self, value: object) -> float | None:
        if isinstance(value, int | float):
            return (value / 1000 if value > 1e11 else value) if 0 < value < 1e14 else None
        if not (match_result := _TIMESTAMP_PATTERN.search(str(value))):
            return None
        year, month, day, time_of_day, offset = match_result.groups("")
        try:
            timestamp = datetime.fromisoformat(f"{year}-{month}-{day}T{time_of_day}{offset}")
            return (timestamp if offset else timestamp.replace(tzinfo=self._zone)).timestamp()
        except ValueError, OverflowError:
            return None


def _extract_charger_id(prefix: str) -> str:
    if field_match := _CHARGER_FIELD_PATTERN.search(prefix):
        return field_match[1]
    prefix = _DIRECTION_PATTERN.sub("", _TIMESTAMP_PATTERN.sub(" ", prefix))
    tokens = reversed(_TOKEN_PATTERN.findall(prefix))
    return next((token for token in tokens if not _LOGGER_TOKEN_PATTERN.fullmatch(token)), "")


def _sanitize_charger_id(charger: object) -> str:
    return str(charger)[:64].encode(errors="replace").decode()


def _parse_json_prefix(text: str) -> Any:
    try:
        return _DECODER.raw_decode(text)[0]
    except ValueError, RecursionError:
        return None

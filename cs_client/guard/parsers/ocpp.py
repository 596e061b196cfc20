"""Aggregate OCPP-J message logs per charger in two-minute windows. Id tags are never stored."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import tzinfo
from itertools import chain
from typing import Annotated, Any

import polars as pl
from pydantic import Field

from chargefed.protocol.detection_rules import Condition, Signature
from cs_client.guard.flows import FIRST_SEEN, LAST_SEEN, Flows
from cs_client.guard.parsers.ocpp_messages import LoggedMessage, MessageExtractor
from cs_client.guard.stored_model import StoredModel

WINDOW_SECONDS = 120
MAX_CHARGERS = 20_000
MAX_ID_LENGTH = 64  # OCPP-J allows 36 characters.
# The number of latest windows by which a log is judged to be unparseable.
JUDGED_WINDOW_COUNT = 50
# A charger's timestamp advances the clock of a log without times by at most this.
MAX_CLOCK_STEP_S = 86_400

_FEATURE_BY_ACTION = {
    "Heartbeat": "heartbeats",
    "BootNotification": "boots",
    "StatusNotification": "status_notifications",
    "Authorize": "authorizations",
    "StartTransaction": "transaction_events",
    "StopTransaction": "transaction_events",
    "TransactionEvent": "transaction_events",
    "MeterValues": "meter_values",
    "RemoteStartTransaction": "remote_starts",
    "RequestStartTransaction": "remote_starts",
    "RemoteStopTransaction": "remote_stops",
    "RequestStopTransaction": "remote_stops",
    "SetChargingProfile": "charging_profiles",
    "Reset": "resets",
    "UnlockConnector": "unlocks",
    "ChangeConfiguration": "configuration_changes",
    "SetVariables": "configuration_changes",
    "UpdateFirmware": "firmware_updates",
    "DataTransfer": "data_transfers",
}
FEATURES = (
    *("calls", "results", "errors", "malformed", "unanswered", "repeated_ids", "bytes"),
    *dict.fromkeys(_FEATURE_BY_ACTION.values()),
    *("other_calls", "refused_tags", "max_limit_a", "max_limit_w"),
)

# Minimum counts per charger and window, each far above normal use.
BUILT_IN_SIGNATURES = tuple(
    Signature(attack=attack, conditions=(Condition(feature=feature, min=least),))
    for attack, feature, least in [
        ("heartbeat-flood", "heartbeats", 60),
        ("tag-guessing", "refused_tags", 15),
        ("boot-flood", "boots", 20),
        ("remote-start-flood", "remote_starts", 15),
        ("remote-stop-flood", "remote_stops", 15),
        ("reset-flood", "resets", 10),
        ("malformed-messages", "malformed", 20),
        ("message-flood", "calls", 1200),
    ]
)


class Window(StoredModel):
    """One charger's messages in the WINDOW_SECONDS from `start`."""

    start: Annotated[float, Field(alias="start")]
    charger: Annotated[str, Field(alias="charger")]
    first_seen_at: Annotated[float, Field(alias="first")]
    last_seen_at: Annotated[float, Field(alias="last")]
    values: Annotated[dict[str, float], Field(alias="values")]
    call_ids: Annotated[set[str], Field(alias="call_ids")] = Field(default_factory=set)
    response_ids: Annotated[set[str], Field(alias="response_ids")] = Field(default_factory=set)

    @property
    def is_mostly_malformed(self) -> bool:
        values = self.values
        return values["malformed"] > values["calls"] + values["results"] + values["errors"]

    def add_frame(self, frame: Any, time: float) -> None:
        if time > self.last_seen_at:
            self.last_seen_at = time
        elif time < self.first_seen_at:
            self.first_seen_at = time
        values = self.values
        # The length of `repr` is independent of the logger's whitespace and quoting.
        values["bytes"] += 0 if frame is None else len(repr(frame))
        match frame:
            case [2 | 6 as frame_type, str(key), str(action), dict(payload)]:
                values["calls"] += 1
                values[_FEATURE_BY_ACTION.get(action, "other_calls")] += 1
                if frame_type == 2:  # OCPP 2.1's SEND (6) gets no response.
                    values["repeated_ids"] += _normalize_id(key) in self.call_ids
                    self.call_ids.add(_normalize_id(key))
                if action.startswith(("SetChargingProfile", "RemoteStart", "RequestStart")):
                    for unit, limit in _iterate_charging_limits(payload):
                        values[unit] = max(values[unit], limit)
            case [3, str(key), dict(payload)]:
                values["results"] += 1
                self.response_ids.add(_normalize_id(key))
                match payload.get("idTagInfo") or payload.get("idTokenInfo"):
                    case {"status": status} if status != "Accepted":
                        values["refused_tags"] += 1
            case [4 | 5, str(key), *_]:  # CALLERROR, or OCPP 2.1's CALLRESULTERROR.
                values["errors"] += 1
                self.response_ids.add(_normalize_id(key))
            case _:
                values["malformed"] += 1

    def to_row(self) -> list[float]:
        values = self.values | {"unanswered": len(self.call_ids - self.response_ids)}
        return [float(values.get(name, 0)) for name in FEATURES]


class OcppCheckpoint(StoredModel):
    """What a parser needs, besides the log position, to resume after a restart."""

    windows: Annotated[list[Window], Field(alias="windows")] = Field(default_factory=list)
    # Whether each of the latest completed windows was mostly malformed.
    malformed_history: Annotated[list[bool], Field(alias="history")] = Field(default_factory=list)
    clock: Annotated[float | None, Field(alias="clock")] = None


def _normalize_id(message_id: str) -> str:
    """Return an id of bounded length that can be stored as UTF-8."""
    return message_id[:MAX_ID_LENGTH].encode(errors="replace").decode()


def _iterate_charging_limits(payload: dict[str, Any]) -> Iterator[tuple[str, float]]:
    profile = payload.get("csChargingProfiles") or payload.get("chargingProfile")
    schedules = profile.get("chargingSchedule") if isinstance(profile, dict) else None
    for schedule in schedules if isinstance(schedules, list) else [schedules]:
        match schedule:
            case {"chargingRateUnit": "A" | "W" as unit, "chargingSchedulePeriod": list(periods)}:
                for period in periods:
                    match period:
                        case {"limit": int(limit) | float(limit)} if abs(limit) < 1e30:
                            yield f"max_limit_{unit.lower()}", float(limit)


class OcppParser:
    def __init__(self, zone: tzinfo, checkpoint: OcppCheckpoint | None = None) -> None:
        checkpoint = (checkpoint or OcppCheckpoint()).model_copy(deep=True)
        self._extractor = MessageExtractor(zone)
        self._windows = {(window.start, window.charger): window for window in checkpoint.windows}
        self._chargers = {window.charger for window in checkpoint.windows}
        self._malformed_history, self._clock = checkpoint.malformed_history, checkpoint.clock

    def create_checkpoint(self) -> OcppCheckpoint:
        return OcppCheckpoint(
            windows=[window.model_copy(deep=True) for window in self._windows.values()],
            malformed_history=list(self._malformed_history),
            clock=self._clock,
        )

    def parse_lines(
        self, lines: pl.DataFrame, *, written_at: float | None = None, is_final: bool = False
    ) -> Flows:
        """Return the completed windows, or all windows if `is_final`.

        A message without a time gets `written_at` if that is known, and otherwise the latest time
        found inside a frame.
        """
        untimed, damaged, message_count = [], [], 0
        messages = self._extractor.extract_messages(lines.iter_rows())
        for message in self._assign_times(messages, written_at, is_final):
            message_count += 1
            if message.time is None:
                untimed.append(message.line)
                continue
            if message.frame is None:
                damaged.append(message.line)
            self._add_message(message, message.time)
        flows = self.flush_windows(
            math.inf if is_final else (self._clock or 0) - WINDOW_SECONDS - 5
        )
        for line_numbers, problem in [(untimed, "have no date and time"), (damaged, "are cut off")]:
            if line_numbers:
                flows = flows.with_notes(
                    f"{len(line_numbers):,} messages {problem}, first line {line_numbers[0]}"
                )
        return replace(flows, is_unparseable=True) if 2 * len(untimed) > message_count else flows

    def flush_windows(self, before: float = math.inf) -> Flows:
        """Complete the windows that start at or before `before`.

        If most of the latest windows are mostly malformed, the cause is the log's configuration.
        Their `malformed` is then zeroed, and they are kept only if a built-in signature matches.
        """
        windows = [self._windows.pop(key) for key in sorted(self._windows) if key[0] <= before]
        self._chargers = {charger for _, charger in self._windows}
        history = self._malformed_history + [window.is_mostly_malformed for window in windows]
        judged = history[-max(JUDGED_WINDOW_COUNT, len(windows)) :]
        self._malformed_history = history[-JUDGED_WINDOW_COUNT:]
        if is_unparseable := 2 * sum(judged) > len(judged):
            windows = list(_exclude_malformed(windows))
        context = [(w.start, w.charger, w.first_seen_at, w.last_seen_at) for w in windows]
        context_schema = {"time": float, "charger": str, FIRST_SEEN: float, LAST_SEEN: float}
        return Flows(
            "ocpp",
            pl.DataFrame(
                [w.to_row() for w in windows], dict.fromkeys(FEATURES, pl.Float64), orient="row"
            ),
            pl.DataFrame(context, context_schema, orient="row"),
            is_unparseable=is_unparseable,
        )

    def _add_message(self, message: LoggedMessage, time: float) -> None:
        charger = message.charger
        if len(self._chargers) >= MAX_CHARGERS and charger not in self._chargers:
            charger = "(others)"
        self._chargers.add(charger)
        self._clock = time
        key = (time - time % WINDOW_SECONDS, charger)
        if key not in self._windows:
            self._windows[key] = Window(
                start=key[0],
                charger=charger,
                first_seen_at=time,
                last_seen_at=time,
                values=dict.fromkeys(FEATURES, 0.0),
            )
        self._windows[key].add_frame(message.frame, time)

    def _assign_times(
        self, messages: Iterator[LoggedMessage], written_at: float | None, is_final: bool
    ) -> Iterator[LoggedMessage]:
        """Yield `messages`, with a time for those that have none, if one can be inferred."""
        deferred: list[LoggedMessage] = []
        for message in chain(messages, self._extractor.finish_frame() if is_final else ()):
            message.time = message.time or written_at
            if message.time is None:
                deferred.append(message)
            else:
                yield message
        clock, calls = self._clock, dict[tuple[str, str], LoggedMessage]()
        for message in deferred:
            clock = message.time = self._advance_clock(clock, message)
            match message.frame:
                case [2, str(key), *_]:
                    calls[message.charger, key] = message
                case [3, str(key), *_] if call := calls.pop((message.charger, key), None):
                    call.time = clock  # A Heartbeat's time is in its response.
        first_time = next((message.time for message in deferred if message.time), None)
        for message in deferred:
            message.time = message.time or first_time
            yield message

    def _advance_clock(self, clock: float | None, message: LoggedMessage) -> float | None:
        """Return `clock`, set to the server's time or advanced to a charger's time in `message`."""
        match message.frame:
            case [3, _, {"currentTime": str(text)}]:
                return self._extractor.parse_timestamp(text) or clock
            case [
                2,
                _,
                _,
                {"timestamp": str(text)} | {"meterValue": [*_, {"timestamp": str(text)}]},
            ]:
                # A charger may send old, queued messages, or have a wrong clock.
                time = self._extractor.parse_timestamp(text)
                if time and (clock is None or clock < time < clock + MAX_CLOCK_STEP_S):
                    return time
        return clock


def _exclude_malformed(windows: Sequence[Window]) -> Iterator[Window]:
    conditions = [signature.conditions[0] for signature in BUILT_IN_SIGNATURES]
    for window in windows:
        is_mostly_malformed, window.values["malformed"] = window.is_mostly_malformed, 0
        is_flood = any(window.values[c.feature] >= (c.min or 0) for c in conditions)
        if is_flood or not is_mostly_malformed:
            yield window

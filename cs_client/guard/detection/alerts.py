"""Group flagged flows into alerts, in the form of Suricata's EVE JSON."""

import json
import math
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import polars as pl

from chargefed.protocol.detection_rules import NORMAL, UNKNOWN, Signature
from cs_client.guard.detection.model import CLASSIFIER, SIGNATURE, DetectionModel
from cs_client.guard.flows import FIRST_SEEN, LAST_SEEN, Flows

ALERT_TITLE = "Chargefed guard"
GROUP_WINDOW_S = 600
MAX_SOURCES = 20
MAX_FILE_BYTES = 50 * 2**20
_ENDPOINT_KEYS = ("src_ip", "src_port", "dest_ip", "dest_port")

type AlertEvent = dict[str, Any]


@dataclass(frozen=True)
class FlaggedFlow:
    """A flow whose verdict is not normal, with its scan `result` and its log `context`."""

    row_index: int
    result: dict[str, Any]
    context: dict[str, Any]
    unusual_features: dict[str, float | str | None]

    def get_time_range(self, default: float) -> tuple[float, float]:
        """Return the traffic's first and last time, or `default` if the log has no valid time."""
        start, first, last = (
            time if (time := self.context.get(key)) is not None and 0 < time < 1e11 else None
            for key in ("time", FIRST_SEEN, LAST_SEEN)
        )
        first = first or start or default
        return first, max(first, last or first)


def list_flagged_flows(
    flows: Flows,
    results: pl.DataFrame,
    model: DetectionModel | None,
    signatures: Sequence[Signature],
) -> list[FlaggedFlow]:
    """Return the flows whose verdict in `results` is not normal.

    A flow's unusual features are those tested by its matching signature, or else those selected by
    `model`.
    """
    flagged = (results["verdict"] != NORMAL).arg_true()
    rows, results = flows.features[flagged], results[flagged]
    features_by_signature = {
        signature.id: [condition.feature for condition in signature.conditions]
        for signature in [*signatures, *(model.signatures if model else ())]
    }
    unusual_names = model.find_unusual_features(rows) if model else [[]] * rows.height
    columns = {column.name: column.to_numpy() for column in rows}
    row_indices = flagged.to_list()
    records = zip(results.to_dicts(), flows.context[flagged].to_dicts(), unusual_names, strict=True)
    return [
        FlaggedFlow(
            row_indices[index],
            result,
            context,
            {
                n: _to_json_value(columns[n][index])
                for n in features_by_signature.get(result["signature"], names)
            },
        )
        for index, (result, context, names) in enumerate(records)
    ]


def _to_json_value(cell: Any) -> float | str | None:
    if isinstance(cell, str):
        return cell
    return None if math.isnan(cell) else str(cell) if math.isinf(cell) else float(f"{cell:.6g}")


@dataclass
class _AlertGroup:
    example: FlaggedFlow
    start: float
    end: float
    opened_at: float
    flow_count: int = 0
    reported_count: int = 0


@dataclass
class AlertAggregator:
    """Emit one alert per verdict and source, and another after GROUP_WINDOW_S if flows continue."""

    schema: str
    _groups: dict[tuple[str, str, str], _AlertGroup] = field(default_factory=dict)

    def add_flows(self, flagged_flows: Iterable[FlaggedFlow], now: float) -> list[AlertEvent]:
        events: list[AlertEvent] = []
        source_counts = Counter(key[:2] for key in self._groups)
        for flagged_flow in flagged_flows:
            time, last_time = flagged_flow.get_time_range(now)
            verdict = flagged_flow.result["verdict"]
            alert_type = (
                verdict,
                next(iter(flagged_flow.unusual_features), "") if verdict == UNKNOWN else "",
            )
            key = (
                *alert_type,
                flagged_flow.context.get("charger") or flagged_flow.context.get("src_ip") or "",
            )
            if key not in self._groups and source_counts[alert_type] >= MAX_SOURCES:
                key = (*alert_type, "")  # Spoofed addresses must not multiply the alerts.
            group = self._groups.get(key)
            if group is None or abs(time - group.start) > GROUP_WINDOW_S:
                events += self._flush_group(group) if group else []
                source_counts[alert_type] += group is None
                group = self._groups[key] = _AlertGroup(flagged_flow, time, time, now)
            group.flow_count += 1
            group.end = max(group.end, last_time)
        for key, group in list(self._groups.items()):
            is_expired = abs(now - group.opened_at) > GROUP_WINDOW_S
            if is_expired or not group.reported_count:
                events += self._flush_group(group)
            if is_expired:
                del self._groups[key]
        return sorted(events, key=lambda event: event["timestamp"])

    def discard_groups(self, verdicts: Collection[str]) -> None:
        self._groups = {key: group for key, group in self._groups.items() if key[0] not in verdicts}

    def _flush_group(self, group: _AlertGroup) -> list[AlertEvent]:
        count, group.reported_count = group.flow_count - group.reported_count, group.flow_count
        if not count:
            return []
        result, context = group.example.result, group.example.context
        verdict, detector = result["verdict"], result["detector"]
        description = "unusual traffic" if verdict == UNKNOWN else verdict
        return [
            {
                "timestamp": _format_timestamp(
                    group.start if count == group.flow_count else group.end
                ),
                "event_type": "alert",
                **{key: context[key] for key in _ENDPOINT_KEYS if context.get(key) is not None},
                "alert": {
                    "action": "allowed",
                    "gid": 1,
                    # Suricata reserves 1000000 to 1999999 for local rules.
                    "signature_id": 1_000_000 + zlib.crc32(verdict.encode()) % 1_000_000,
                    "rev": 1,
                    "signature": f"{ALERT_TITLE}: {description}",
                    "category": "Unknown Traffic" if verdict == UNKNOWN else "Misc Attack",
                    "severity": {SIGNATURE: 1, CLASSIFIER: 2}.get(detector, 3),
                },
                "guard": {
                    **result,
                    "score": round(result["score"], 3),
                    "log": self.schema,
                    **{key: context[key] for key in ("charger", "line") if key in context},
                    "flows": count,
                    "first": _format_timestamp(group.start),
                    "last": _format_timestamp(group.end),
                    "unusual": group.example.unusual_features,
                },
            }
        ]


def _format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f%z")


def format_eve_lines(events: Iterable[AlertEvent]) -> str:
    return "".join(json.dumps(event) + "\n" for event in events)


def append_alerts(path: Path, events: list[AlertEvent]) -> None:
    """Append `events`. A file over MAX_FILE_BYTES is first rotated to NAME.1 to bound disk use."""
    if not events:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size > MAX_FILE_BYTES:
        path.replace(path.with_name(f"{path.name}.1"))
    with path.open("a", encoding="utf-8") as file:
        file.write(format_eve_lines(events))

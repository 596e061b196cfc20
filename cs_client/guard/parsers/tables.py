"""Flow tables: NFStream's CSV, or any other table of numbers and categories."""

import re
from collections.abc import Mapping
from datetime import tzinfo

import numpy as np
import polars as pl

from chargefed.protocol.detection_rules import (
    MAX_TEXT_LENGTH,
    NORMAL,
    UNKNOWN,
    normalize_feature_name,
)
from chargefed.protocol.guard_messages import MAX_FEATURES
from chargefed.runtime.errors import InputError
from chargefed.tables.numbers import parse_numbers
from chargefed.tables.table import Table, is_blank
from chargefed.tables.times import parse_times
from cs_client.guard.flows import LABEL, LAST_SEEN, Flows, normalize_categories

# CICFlowMeter writes one of these in every row.
_PLACEHOLDER_LABELS = ("needmanuallabel", "no label")

_SOURCE = r"(src|source|orig|id_orig|ipv[46]_src|l4_src)_?"
_DESTINATION = r"(dst|dest|destination|resp|id_resp|ipv[46]_dst|l4_dst)_?"
_ADDRESS, _PORT = r"(ip(_?addr(ess)?)?|addr(ess)?|h)", r"(port|p)"
_CONTEXT_PATTERNS = {
    "src_ip": f"{_SOURCE}{_ADDRESS}|saddr",
    "dest_ip": f"{_DESTINATION}{_ADDRESS}|daddr",
    "src_port": f"{_SOURCE}{_PORT}|sport",
    "dest_port": f"{_DESTINATION}{_PORT}|ds?port",
}
# Identifiers and timestamps: a model would overfit to them, and they must not leave the station.
_IDENTIFIER_HEADER_PATTERN = re.compile(
    "|".join(
        [
            *_CONTEXT_PATTERNS.values(),
            r"(.*_)?(u?id|mac|oui|timestamp|(first|last)_seen(_ms)?|fingerprint)",
            r"(flow_)?(start_?|end_?|s|l)?(time|date|datetime)|ts|index|unnamed.*|column_?\d+",
            r"requested_server_name|user_agent|content_type|host(name)?|splt_.*|system_.*",
            r"charger|charge_?(point|box)|(charging_?)?station|evse|user|driver|customer|account",
            r"(.*_)?(id_?(tag|token)|rfid|emaid|vin|serial(_?number)?|domain|query|ur[il]|sni)",
            r"(charger|charge_?(point|box)|station|evse|user|device|session)_?id(entity)?",
            r"(?!(application|proto(col)?|service)_)(.*_|user|host|file)?name",
            rf"{LABEL}|.*_label|attack(_(cat|category|type|name))?",
        ]
    )
)
_IDENTIFIER_VALUE_PATTERN = (
    r"^(\d{1,3}(\.\d{1,3}){3}|([0-9a-fA-F]{0,4}[:-]){2,}[0-9a-fA-F]*$)|\d:\d\d|@"
)


def extract_flows(
    table: Table, known_schemas: Mapping[str, Mapping[str, bool]], zone: tzinfo
) -> Flows:
    """Convert `table` to flows, with the columns in `known_schemas` if its schema has a model."""
    headers: dict[str, str] = {}
    for header in table.columns:
        if headers.setdefault(name := normalize_feature_name(header), header) != header:
            raise InputError(
                f"{table.path}: columns {headers[name]!r} and {header!r} both map to {name!r}"
            )
    schema = "nfstream" if {"bidirectional_packets", "src2dst_bytes"} <= set(headers) else "table"
    notes = list(table.notes)
    if schema in known_schemas:
        numeric = known_schemas[schema]
        if missing := [name for name in numeric if name not in headers]:
            raise InputError(
                f"{table.path} lacks columns that the guard was trained on: "
                f"{_format_names(missing)}; export them too, or train again without them"
            )
        if extra := [n for n, h in headers.items() if n not in numeric and not _is_identifier(h)]:
            notes.append(
                f"ignored columns that the guard was not trained on: {_format_names(extra)}"
            )
    else:
        numeric = _select_features(table, headers)
        if dropped := [name for name in headers if name not in numeric and name != LABEL]:
            notes.append(f"not used as features: {_format_names(dropped)}")

    columns = {
        name: _parse_numeric_column(table, headers[name], notes)
        if is_number
        else normalize_categories(table.frame[headers[name]])
        for name, is_number in numeric.items()
    }
    labels = _parse_labels(table, headers[LABEL]) if LABEL in headers else None
    context = _extract_context(table, headers) | _extract_times(table, headers, zone, notes)
    return Flows(schema, pl.DataFrame(columns), pl.DataFrame(context), labels, tuple(notes))


def _is_identifier(header: str) -> bool:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", header)
    return any(
        _IDENTIFIER_HEADER_PATTERN.fullmatch(normalize_feature_name(form))
        for form in (header, words)
    )


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def _select_features(table: Table, headers: Mapping[str, str]) -> dict[str, bool]:
    sample = table.filter(np.arange(len(table)) % (len(table) // 20_000 + 1) == 0)
    numeric = {}
    for name, header in headers.items():
        if _is_identifier(header) or not name or len(name) > MAX_TEXT_LENGTH:
            continue
        is_present = ~is_blank(sample.frame[header])
        cells = sample.frame[header].filter(is_present)
        words = cells.filter(cells.cast(pl.Float64, strict=False).is_null())
        if not len(cells) or words.str.contains(_IDENTIFIER_VALUE_PATTERN).sum() > 0.01 * len(
            cells
        ):
            continue
        if (
            np.mean(_parse_numeric_column(sample, header, []).is_not_nan().to_numpy()[is_present])
            >= 0.9
        ):
            numeric[name] = True
        elif cells.n_unique() <= max(20, len(cells) // 4):
            numeric[name] = False
    if not 0 < len(numeric) <= MAX_FEATURES:
        raise InputError(
            f"{table.path} has {len(numeric)} usable feature columns; "
            f"the guard needs between 1 and {MAX_FEATURES}"
        )
    return numeric


def _parse_numeric_column(table: Table, header: str, notes: list[str]) -> pl.Series:
    """Parse column `header`. Infinity is valid: it is the rate of a flow with zero duration."""
    cells = table.frame[header]
    parsed = cells.cast(pl.Float64, strict=False)
    if table.separator != ";" and parsed.null_count() == cells.null_count():
        return parsed.fill_null(np.nan)
    values = np.where(
        np.isinf(parsed.to_numpy()), parsed, parse_numbers(table, header, strict=False)
    )
    if len(invalid_rows := np.flatnonzero(np.isnan(values) & ~is_blank(cells))):
        problem = f"is not a number; {len(invalid_rows):,} such in this column were read as missing"
        notes.append(str(table.build_cell_error(int(invalid_rows[0]), header, problem)))
    return pl.Series(values)


def _parse_labels(table: Table, header: str) -> pl.Series | None:
    """Return `normal`, an attack's name or null for each row, or None if no row has a label."""
    cells, names = table.frame[header], dict[str, str]()
    labels: dict[str, str | None] = {}
    for cell in cells.drop_nulls().unique(maintain_order=True):
        text = "".join(filter(str.isprintable, " ".join(cell.split())))[:MAX_TEXT_LENGTH].strip()
        folded = text.casefold()
        name = NORMAL if folded in (NORMAL, "benign") else names.setdefault(folded, text)
        labels[cell] = None if folded in (UNKNOWN, "", *_PLACEHOLDER_LABELS) else name
    return cells.replace(labels).rename(LABEL) if any(labels.values()) else None


def _extract_context(table: Table, headers: Mapping[str, str]) -> dict[str, pl.Series]:
    context = {"line": pl.Series(table.lines)}
    for role, pattern in _CONTEXT_PATTERNS.items():
        if header := next((h for name, h in headers.items() if re.fullmatch(pattern, name)), None):
            cells = table.frame[header]
            context[role] = cells.cast(pl.Int64, strict=False) if "port" in role else cells
    return context


def _extract_times(
    table: Table, headers: Mapping[str, str], zone: tzinfo, notes: list[str]
) -> dict[str, pl.Series]:
    """Return the flows' start and end times, as far as `table` has them."""

    def read_numbers(name: str) -> pl.Series:
        return table.frame[headers[name]].cast(pl.Float64, strict=False)

    nfstream_names = {
        "time": "bidirectional_first_seen_ms",
        LAST_SEEN: "bidirectional_last_seen_ms",
    }
    if nfstream_names["time"] in headers:
        return {
            k: read_numbers(name) / 1000 for k, name in nfstream_names.items() if name in headers
        }
    if "timestamp" not in headers:
        return {}
    # CICFlowMeter writes day-first dates, and durations in microseconds.
    is_cicflowmeter = {"flow_duration", "flow_iat_mean"} <= set(headers)
    try:
        seconds = parse_times(
            table,
            headers["timestamp"],
            str(zone),
            date_order="day-first" if is_cicflowmeter else None,
        )
    except InputError as error:
        notes.append(f"the flows have no times, because {error}")
        return {}
    times = {"time": pl.Series(seconds, nan_to_null=True)}
    if is_cicflowmeter:
        times[LAST_SEEN] = times["time"] + read_numbers("flow_duration") / 1e6
    return times

"""Zeek's conn.log, as TSV or JSON, and the flow records of Suricata's EVE log."""

import json
from dataclasses import replace

import polars as pl

from cs_client.guard.flows import LAST_SEEN, Flows, normalize_categories

_ZEEK_NUMBERS = (
    "duration",
    "orig_bytes",
    "resp_bytes",
    "missed_bytes",
    "orig_pkts",
    "resp_pkts",
    "orig_ip_bytes",
    "resp_ip_bytes",
)
_ZEEK_CATEGORIES = ("proto", "service", "conn_state")
_ZEEK_ENDPOINTS = {
    "src_ip": "id.orig_h",
    "src_port": "id.orig_p",
    "dest_ip": "id.resp_h",
    "dest_port": "id.resp_p",
}
_ZEEK_FIELDS = ("ts", *_ZEEK_ENDPOINTS.values(), *_ZEEK_CATEGORIES, *_ZEEK_NUMBERS)

_EVE_NUMBERS = ("pkts_toserver", "pkts_toclient", "bytes_toserver", "bytes_toclient", "age")
_EVE_FLAGS = ("syn", "fin", "rst", "psh", "ack", "urg")
_EVE_FIELDS = pl.Struct(
    {
        **dict.fromkeys(
            ("event_type", "timestamp", "proto", "app_proto", *_ZEEK_ENDPOINTS), pl.String
        ),
        "flow": pl.Struct(dict.fromkeys((*_EVE_NUMBERS, "state", "reason"), pl.String)),
        "tcp": pl.Struct(dict.fromkeys(_EVE_FLAGS, pl.Boolean)),
    }
)


class ZeekParser:
    def __init__(self) -> None:
        self._fields: list[str] = []

    def parse_lines(self, lines: pl.DataFrame) -> Flows:
        """Parse `lines`, with columns `line` and `text`. A new header may occur at any line."""
        text = pl.col("text")
        parts = []
        sections = lines.with_columns(section=text.str.starts_with("#fields").cum_sum())
        for section in sections.partition_by("section", include_key=False) or [lines]:
            if section.height and section["text"][0].startswith("#fields"):
                self._fields = section["text"][0].split("\t")[1:]
            parts.append(self._parse_records(section.filter(~text.str.starts_with("#"))))
        records = pl.concat(parts).filter(pl.col("conn_state").is_not_null())
        features = records.select(
            *(_cast_number(pl.col(name)) for name in _ZEEK_NUMBERS),
            pl.col(_ZEEK_CATEGORIES).replace(["-", "(empty)"], ""),
        )
        endpoints = {role: pl.col(name) for role, name in _ZEEK_ENDPOINTS.items()}
        skipped = lines.filter(~text.str.starts_with("#")).join(records, on="line", how="anti")
        flows = _build_flows(
            "zeek", features, records.select("line", time=pl.col("ts"), **endpoints), skipped
        )
        # `ts` is a connection's start, but Zeek writes the record at its end.
        end_times = (flows.context["time"] + features["duration"]).alias(LAST_SEEN)
        return replace(flows, context=flows.context.with_columns(end_times))

    def _parse_records(self, lines: pl.DataFrame) -> pl.DataFrame:
        if not self._fields:
            return _parse_json_records(lines, pl.Struct(dict.fromkeys(_ZEEK_FIELDS, pl.String)))
        cells = pl.col("text")
        complete = lines.with_columns(cells.str.split("\t")).filter(
            cells.list.len() == len(self._fields)
        )
        return complete.select(
            "line",
            *(
                (
                    cells.list.get(self._fields.index(name))
                    if name in self._fields
                    else pl.lit(None, pl.String)
                ).alias(name)
                for name in _ZEEK_FIELDS
            ),
        )


class SuricataParser:
    def parse_lines(self, lines: pl.DataFrame) -> Flows:
        """Parse the flow events in `lines`. Other event types are skipped without a note."""
        is_other_event = pl.col("text").str.contains(r'"event_type":\s*"(?:[^f"]|f[^l])[^"]*"')
        lines = lines.filter(~is_other_event)
        events = _parse_json_records(lines, _EVE_FIELDS)
        records = events.filter(pl.col("event_type") == "flow")
        flow, tcp = pl.col("flow").struct, pl.col("tcp").struct
        features = records.select(
            *(_cast_number(flow.field(name)) for name in _EVE_NUMBERS),
            *(_cast_number(tcp.field(name)).alias(f"tcp_{name}") for name in _EVE_FLAGS),
            pl.col("proto", "app_proto"),
            flow.field("state", "reason"),
        )
        context = records.select("line", *_ZEEK_ENDPOINTS, time=pl.col("timestamp"))
        return _build_flows(
            "suricata", features, context, lines.join(events, on="line", how="anti")
        )


def _cast_number(cells: pl.Expr) -> pl.Expr:
    """Cast `cells` to Float64. Zeek and Suricata omit counts that are zero or not applicable."""
    return cells.cast(pl.Float64, strict=False).fill_null(0)


def _parse_json_records(lines: pl.DataFrame, fields: pl.Struct) -> pl.DataFrame:
    """Parse the `lines` that are JSON objects with `fields`, and drop only the invalid ones."""
    lines = lines.filter(pl.col("text").str.contains(r"^\{.*\}$"))
    try:
        decoded = lines["text"].str.json_decode(fields)
        if len(decoded) == lines.height:
            return lines.select("line").hstack(decoded.struct.unnest())
    except pl.exceptions.PolarsError:
        pass
    is_valid = [_is_record(text, fields) for text in lines["text"]]
    rows = [_coerce_value(json.loads(text), fields) for text in lines["text"].filter(is_valid)]
    decoded = pl.Series(rows, dtype=fields)
    return lines.filter(pl.Series(is_valid)).select("line").hstack(decoded.struct.unnest())


def _is_record(text: str, fields: pl.Struct) -> bool:
    try:
        _coerce_value(json.loads(text), fields)
    except ValueError, AttributeError, RecursionError:
        return False
    return True


def _coerce_value(value: object, dtype: object) -> object:
    if value is None:
        return None
    if isinstance(dtype, pl.Struct):
        return {f.name: _coerce_value(value.get(f.name), f.dtype) for f in dtype.fields}  # type: ignore[attr-defined]
    return value is True if dtype == pl.Boolean else str(value).encode().decode()


def _build_flows(
    schema: str, features: pl.DataFrame, context: pl.DataFrame, skipped: pl.DataFrame
) -> Flows:
    time = pl.col("time")
    timestamp = time.str.replace("Z$", "+0000").str.to_datetime(
        "%Y-%m-%dT%H:%M:%S%.f%z", strict=False
    )
    context = context.with_columns(
        pl.col("src_port", "dest_port").cast(pl.Int64, strict=False),
        time=pl.coalesce(time.cast(pl.Float64, strict=False), timestamp.dt.epoch("ms") / 1000),
    )
    features = features.with_columns(
        normalize_categories(c) for c in features if c.dtype == pl.String
    )
    flows = Flows(schema, features, context, is_unparseable=skipped.height > features.height)
    if not skipped.height:
        return flows
    first = skipped.select(pl.min("line")).item()
    return flows.with_notes(
        f"skipped {skipped.height:,} cut-off or damaged lines, first line {first}"
    )

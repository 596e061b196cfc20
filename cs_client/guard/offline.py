"""Train on a file and scan a file, without a provider."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, tzinfo
from pathlib import Path

import polars as pl

from chargefed.protocol.detection_rules import NORMAL, Signature
from chargefed.runtime.clock import SYSTEM_CLOCK, Clock
from chargefed.runtime.errors import InputError
from chargefed.runtime.files import write_atomically, write_result
from chargefed.tables.writing import format_csv
from cs_client.guard.detection.alerts import (
    ALERT_TITLE,
    AlertAggregator,
    format_eve_lines,
    list_flagged_flows,
)
from cs_client.guard.detection.signature_mining import find_first_match
from cs_client.guard.flows import FIRST_SEEN, LABEL, LAST_SEEN, Flows
from cs_client.guard.parsers.reading import read_flows
from cs_client.guard.state import load_state
from cs_client.guard.storage import GuardStore


@dataclass(frozen=True)
class FlowSummary:
    schema: str
    counts: dict[str, int]
    notes: tuple[str, ...]
    signatures: Sequence[Signature] = ()


def _count_values(names: pl.Series) -> dict[str, int]:
    return dict(sorted(names.value_counts().rows(), key=lambda row: (-row[1], row[0])))


def train_file(
    station_directory: Path, path: Path, *, all_benign: bool = False, zone: tzinfo = UTC
) -> FlowSummary:
    store = GuardStore(station_directory)
    flows = read_flows(path, {}, zone)
    signatures = load_state(store.state_path).list_trusted_signatures(flows.schema)
    if flows.labels is None:
        if flows.schema == "table" and not all_benign:
            raise InputError(
                f"{path} has no {LABEL!r} column with labels; add one, with {NORMAL!r} for benign "
                "flows, or pass --all-benign"
            )
        is_unmatched = find_first_match(signatures, flows.features) < 0
        examples = flows.features.filter(is_unmatched).with_columns(pl.lit(NORMAL).alias(LABEL))
        exclusion_reason = "match a signature"
    else:
        examples = flows.features.with_columns(flows.labels).drop_nulls(LABEL)
        exclusion_reason = "have no label"
    if excluded_count := len(flows) - examples.height:
        flows = flows.with_notes(f"excluded {excluded_count:,} flows that {exclusion_reason}")

    # Deferred so that a bad file is reported before torch loads, and scanning never loads it.
    from cs_client.guard.detection.training import subsample_by_label, train_model

    subsample = subsample_by_label(examples)
    store.directory.mkdir(parents=True, exist_ok=True)
    model = train_model(flows.schema, subsample, signatures)
    store.save_examples(flows.schema, subsample)
    store.save_model(model)
    return FlowSummary(flows.schema, _count_values(examples[LABEL]), flows.notes, model.signatures)


def scan_file(
    station_directory: Path,
    path: Path,
    output_path: Path,
    *,
    alerts_path: Path | None = None,
    zone: tzinfo = UTC,
    clock: Clock = SYSTEM_CLOCK,
) -> FlowSummary:
    if any(target and target.resolve() == path.resolve() for target in (output_path, alerts_path)):
        raise InputError(f"{path} would be overwritten; choose another name for the output")
    if alerts_path and alerts_path.resolve() == output_path.resolve():
        raise InputError(f"--out and --alerts are both {output_path}; choose two names")
    store = GuardStore(station_directory)
    if alerts_path and alerts_path.resolve().parent == store.directory.resolve():
        raise InputError(
            f"{store.directory} holds the station's own alerts; choose another directory"
        )
    models = store.load_models()
    if not models:
        raise InputError(
            f"{station_directory} has no trained guard; run `cs-client guard train` first"
        )
    flows = read_flows(
        path, {schema: model.encoder.numeric_by_column for schema, model in models.items()}, zone
    )
    if flows.schema not in models:
        raise InputError(
            f"{path} holds {flows.schema} flows, but {station_directory} has models only for "
            f"{', '.join(models)} flows; run `cs-client guard train` on such a file"
        )
    model = models[flows.schema]
    state = load_state(store.state_path)
    trusted = state.list_trusted_signatures(flows.schema)
    admitted, provisional = state.neighbours.list_active_signatures()
    results = model.scan_flows(flows.features, trusted, admitted, provisional)
    report = _build_report(flows, results)
    if incomplete_count := report["missing"].count():
        flows = flows.with_notes(
            f"{incomplete_count:,} flows have missing values, which were replaced by benign medians"
        )
    write_result(output_path, report.write_csv(float_precision=5, datetime_format="%FT%TZ"))
    if alerts_path:
        flagged_flows = list_flagged_flows(
            flows, results, model, [*trusted, *admitted, *provisional]
        )
        events = AlertAggregator(flows.schema).add_flows(flagged_flows, clock.now())
        _write_alerts(alerts_path, format_eve_lines(events))
    return FlowSummary(flows.schema, _count_values(results["verdict"]), flows.notes)


def _write_alerts(path: Path, text: str) -> None:
    """Replace only earlier alerts of the guard.

    `write_result` cannot decide this: `text` may be empty, and a Suricata log has the same keys.
    """
    if path.exists():
        is_replaceable = path.is_file()
        if is_replaceable:
            with path.open("rb") as file:
                is_replaceable = all(ALERT_TITLE.encode() in line for line in file)
        if not is_replaceable:
            raise InputError(f"{path} exists and is something else; remove it, or use another name")
    write_atomically(path, text)


def _build_report(flows: Flows, results: pl.DataFrame) -> pl.DataFrame:
    incomplete_columns = [c for c in flows.features if c.dtype != pl.String and c.is_nan().any()]
    missing = sum(
        (c.is_nan().cast(pl.UInt16) for c in incomplete_columns), pl.zeros(len(flows), eager=True)
    )
    report = results.with_columns(missing=missing.cast(pl.UInt16).replace(0, None))
    report = report.hstack(flows.context.drop(FIRST_SEEN, LAST_SEEN, strict=False))
    if "time" in report:
        report = report.with_columns(
            (pl.col("time") * 1000)
            .cast(pl.Int64, strict=False)
            .clip(0, 10**14)
            .cast(pl.Datetime("ms"))
        )
    return report.with_columns(
        _escape_formulas(column) for column in report if column.dtype == pl.String
    )


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Prefix an apostrophe to values that a spreadsheet would evaluate as formulas."""
    values = column.drop_nulls().unique().to_list()
    changed = [v for v in values if format_csv([v], []).lstrip('"').startswith("'") and v[0] != "'"]
    return column.replace(changed, [f"'{value}" for value in changed]) if changed else column

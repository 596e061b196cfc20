"""Detection of timestamps that contradict the time at which the server received their rows."""

from dataclasses import replace

import numpy as np
import polars as pl

from chargefed.demand.records import HOUR
from chargefed.demand.vocabulary import tokenize_header
from chargefed.tables.table import Table
from chargefed.tables.times import TimeColumns, classify_time_column, parse_timestamps

SAMPLE_SIZE = 500
MIN_ROW_COUNT = 3
MIN_AGREEMENT = 0.8
MAX_DELIVERY_DELAY_S = 300
_UTC_SUFFIX = r"(Z| ?UTC|\+00(:?00)?)$"


def repair_false_utc(table: Table, headers: list[str], timezone: str) -> Table:
    """Remove the UTC mark from the columns `headers` if receipt times show them to be local."""
    sample = replace(table, frame=table.frame.head(SAMPLE_SIZE), notes=[])

    def is_marked_utc(header: str) -> bool:
        cells = sample.frame[header].drop_nulls()
        return (
            cells.str.contains(rf"^\d{{4}}-.*{_UTC_SUFFIX}").all()
            and classify_time_column(cells.head(5)) is not None
        )

    def parse_seconds(source: Table, header: str) -> np.ndarray:
        return parse_timestamps(source, [TimeColumns(header)], timezone, swapped=False)[0].seconds

    receipts = [
        header
        for header in table.columns
        if "received" in tokenize_header(header) and header not in headers and is_marked_utc(header)
    ]
    if not receipts or not all(map(is_marked_utc, headers)):
        return table
    unmarked = pl.col(headers).str.replace(_UTC_SUFFIX, "")
    local_sample = replace(sample, frame=sample.frame.with_columns(unmarked))
    for receipt in receipts:
        received = parse_seconds(sample, receipt)
        for header in headers:
            written, local = parse_seconds(sample, header), parse_seconds(local_sample, header)
            rows = ~np.isnan(received - written) & (local != written)
            is_prompt = np.abs(received - local)[rows] <= MAX_DELIVERY_DELAY_S
            if rows.sum() >= MIN_ROW_COUNT and is_prompt.mean() >= MIN_AGREEMENT:
                hours = np.median(np.abs(written - local)[rows]) / HOUR
                table.notes.append(
                    f"{header!r} is marked as UTC, but has a clock error of {hours:g} hours "
                    f"against {receipt!r}; the timestamps are read as local time"
                )
                return replace(table, frame=table.frame.with_columns(unmarked))
        lead_s = (parse_seconds(sample, headers[0]) - received)[~np.isnan(received)]
        if len(lead_s) >= MIN_ROW_COUNT and (lead_s > HOUR / 2).mean() >= MIN_AGREEMENT:
            table.notes.append(
                f"{headers[0]!r} is typically {np.nanmedian(lead_s) / HOUR:.1f} hours after "
                f"{receipt!r}, so one of them has a clock error"
            )
    return table

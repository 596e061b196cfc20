"""Conversion of an IEC 62325 price document, as ENTSO-E publishes it, into a table."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl

from chargefed.runtime.errors import InputError
from chargefed.tables.table import Table
from chargefed.tables.unpacking import MIB

MAX_DOCUMENT_BYTES = 64 * MIB
MAX_PRICE_COUNT = 1_000_000
DAY_AHEAD_CONTRACT = "A01"
VARIABLE_BLOCK_CURVE = "A03"  # omits a point whose price equals that of the previous position
# The coupled auction has cleared quarter-hours since then; earlier ones are from local auctions.
QUARTER_HOUR_AUCTION_START = int(datetime(2025, 9, 30, 22, tzinfo=UTC).timestamp())

_COLUMNS = ("start", "end", "price", "area", "sequence", "unit")
type _Row = tuple[int, int, str, str, str, str]


class PricesNotPublishedError(InputError):
    """The file or response is valid, but contains no price yet."""


def is_xml(content: bytes) -> bool:
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*<(\?xml|\w+_MarketDocument)", content[:200]))


def parse_price_document(content: bytes, path: Path) -> Table:
    if len(content) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} is XML over {MAX_DOCUMENT_BYTES // MIB} MiB; split it")
    if b"<!DOCTYPE" in content:
        raise InputError(f"{path} has a document type declaration; expected an ENTSO-E document")
    rows: list[_Row] = []
    try:
        root = ElementTree.fromstring(content.lstrip())
        for row in _iterate_rows(root):
            rows.append(row)
            if len(rows) > MAX_PRICE_COUNT:
                raise ValueError(f"more than {MAX_PRICE_COUNT:,} prices")
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"{path} is a truncated or invalid price document ({str(error)[:100]}); "
            "download it again"
        ) from error
    if not rows:
        reason = root.findtext(".//{*}Reason/{*}text", "it has no day-ahead time series")
        raise PricesNotPublishedError(f"{path} contains no prices: {reason[:200]!r}")
    frame = _select_resolution(pl.DataFrame(rows, _COLUMNS, orient="row"))
    frame = frame.with_columns(
        pl.from_epoch(pl.col("start", "end"), "s").dt.to_string("%Y-%m-%dT%H:%M:%SZ")
    )
    return Table(path, frame, np.arange(1, frame.height + 1), "point")


def _get_text(element: ElementTree.Element, tag: str, default: str = "") -> str:
    return element.findtext(f".//{{*}}{tag}", default).strip()


def _iterate_rows(root: ElementTree.Element) -> Iterator[_Row]:
    for series in root.iterfind("{*}TimeSeries"):
        contract = _get_text(series, "contract_MarketAgreement.type", DAY_AHEAD_CONTRACT)
        if contract != DAY_AHEAD_CONTRACT:
            continue
        labels = (
            _get_text(series, "in_Domain.mRID"),
            _get_text(series, "classificationSequence_AttributeInstanceComponent.position", "1"),
            f"{_get_text(series, 'currency_Unit.name')}/"
            f"{_get_text(series, 'price_Measure_Unit.name', 'MWH')}",
        )
        fills_gaps = _get_text(series, "curveType") == VARIABLE_BLOCK_CURVE
        for period in series.iterfind("{*}Period"):
            for start, end, price in _iterate_points(period, fills_gaps=fills_gaps):
                yield start, end, price, *labels


def _iterate_points(
    period: ElementTree.Element, *, fills_gaps: bool
) -> Iterator[tuple[int, int, str]]:
    start, end = (_parse_instant(_get_text(period, tag)) for tag in ("start", "end"))
    resolution = re.fullmatch(r"PT([1-9]\d?)([MH])", _get_text(period, "resolution"))
    if not resolution:
        raise ValueError("expected a resolution such as PT15M")
    step_s = int(resolution[1]) * (60 if resolution[2] == "M" else 3600)
    position_count = (end - start) // step_s
    points = sorted(
        (
            int(_get_text(point, "position")),
            _get_text(point, "price.amount") or _get_text(point, "imbalance_Price.amount"),
        )
        for point in period.iterfind("{*}Point")
    )
    stops = [position for position, _ in points[1:]] + [position_count + 1]
    for (first, price), stop in zip(points, stops, strict=False):
        if not 1 <= first <= position_count:
            raise ValueError(f"position {first} is outside its period of {position_count}")
        for position in range(first, max(stop, first + 1) if fills_gaps else first + 1):
            yield start + (position - 1) * step_s, start + position * step_s, price


def _parse_instant(text: str) -> int:
    instant = datetime.fromisoformat(text)
    if not 1990 <= instant.year <= 2200:
        raise ValueError(f"implausible year {instant.year}")
    return int(instant.replace(tzinfo=instant.tzinfo or UTC).timestamp())


def _select_resolution(frame: pl.DataFrame) -> pl.DataFrame:
    """Keep the coupled auction's resolution in each hour that is published in several."""
    start, length = pl.col("start"), pl.col("end") - pl.col("start")
    rank = pl.when(start >= QUARTER_HOUR_AUCTION_START).then(length).otherwise(-length)
    return frame.filter(rank == rank.min().over("area", "sequence", start // 3600))

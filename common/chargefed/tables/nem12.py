"""Reader for NEM12, the Australian format for interval meter data, which has no header."""

import csv
import re
from pathlib import Path

import numpy as np
import polars as pl

from chargefed.runtime.errors import InputError
from chargefed.tables.table import Table

MINUTES_PER_DAY = 1440
# The first letter of a data stream's suffix. The other letters are reactive or apparent energy,
# check meters, voltage and the like.
_QUANTITY_BY_LETTER = {"E": "import", "B": "export"}
_COLUMNS = ("nmi", "nmi suffix", "unit", "date", "step_minutes", "value")


def is_nem12(data: bytes) -> bool:
    return bool(re.match(rb"\s*(100,NEM12,|200,\w+,.*\n300,\d{8},)", data[:1000]))


def read_nem12(path: Path, data: bytes) -> Table:
    """Return one row per interval. An interval of quality N (null) has no value."""
    days: list[tuple[str, str, str, str, int, list[str | None]]] = []
    lines, stream, step_minutes = [], ("", "", ""), 0
    reader = csv.reader(data.decode().splitlines())
    try:
        for fields in reader:
            record_type = fields[0].strip() if fields else ""
            if record_type == "200":
                quantity = _QUANTITY_BY_LETTER.get(fields[4][:1].upper(), "reactive")
                stream = (fields[1], f"{quantity} register {fields[4][1:]}", fields[7])
                if (step_minutes := int(fields[8])) not in (1, 5, 10, 15, 30, 60):
                    raise ValueError(f"an interval length of {step_minutes} minutes")
            elif record_type == "300":
                days.append((*stream, fields[1], step_minutes, _read_day(fields, step_minutes)))
                lines.append(reader.line_num)
            elif record_type == "400" and fields[3].startswith("N"):
                values = days[-1][-1]
                for index in range(max(int(fields[1]), 1) - 1, min(int(fields[2]), len(values))):
                    values[index] = None
    except (ValueError, IndexError, csv.Error) as error:
        cause = "too few fields" if isinstance(error, IndexError) else str(error)[:100]
        raise InputError(
            f"{path}, line {reader.line_num} is not a valid NEM12 record ({cause}); "
            "export the file again"
        ) from error
    types: list[pl.DataType] = [*[pl.String()] * 4, pl.Int64(), pl.List(pl.String)]
    frame = pl.DataFrame(days, dict(zip(_COLUMNS, types, strict=True)), orient="row")
    minutes = pl.int_ranges(0, MINUTES_PER_DAY, pl.col("step_minutes"))
    frame = frame.with_columns(line=pl.Series(lines, dtype=pl.Int64), minute=minutes)
    frame = frame.explode("value", "minute")
    minute = pl.col("minute")
    start = pl.format("{} {}:{}", "date", minute // 60, (minute % 60).cast(pl.String).str.zfill(2))
    cells = frame.select("nmi", "nmi suffix", "unit", start.alias("start"), "value")
    return Table(path, cells, frame["line"].to_numpy().astype(np.int64), separator=",")


def _read_day(fields: list[str], step_minutes: int) -> list[str | None]:
    if not step_minutes:
        raise ValueError("no 200 record precedes it")
    count = MINUTES_PER_DAY // step_minutes
    values, quality = fields[2 : 2 + count], fields[2 + count]
    if not quality[:1].isalpha() or any(value[:1].isalpha() for value in values):
        raise ValueError(f"expected {count} values and a quality flag")
    return [None if quality.startswith("N") else value for value in values]

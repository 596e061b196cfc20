"""CSV output that is safe against formula injection."""

import csv
import io
import math
from collections.abc import Iterable, Sequence

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\n")


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format `header` and `rows` as CSV. None and NaN become empty cells.

    A string that could start a formula is prefixed with an apostrophe, so pass numbers as numbers.
    """
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(_escape_cell, header))
    writer.writerows(map(_escape_cell, row) for row in rows)
    return output.getvalue()


def _escape_cell(value: object) -> object:
    if isinstance(value, str):
        # The csv module leaves a lone carriage return unquoted, where it would start a new row.
        value = value.replace("\r\n", "\n").replace("\r", "\n")
        return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_PREFIXES) else value
    return None if isinstance(value, float) and math.isnan(value) else value

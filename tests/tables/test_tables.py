import gzip
import io
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from chargefed.runtime.errors import InputError
from chargefed.tables.numbers import parse_durations, parse_numbers
from chargefed.tables.reading import read_table
from chargefed.tables.table import Table
from chargefed.tables.times import TimeColumns, parse_times, parse_timestamps
from chargefed.tables.writing import format_csv

CSV = "site,start,kwh\nZürich Süd,2024-06-14 10:00,1.5\nMall,2024-06-14 11:00,2\n"
RECORDS = [
    {"site": "Zürich Süd", "start": "2024-06-14 10:00", "kwh": 1.5},
    {"site": "Mall", "start": "2024-06-14 11:00", "kwh": 2},
]
EXPECTED_TIMESTAMP = datetime(2024, 6, 14, 10, tzinfo=UTC).timestamp()


def build_workbook():
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"default_date_format": "d/m/yy h:mm"}) as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Read me")
        sheet = workbook.add_worksheet()
        sheet.write(0, 1, "Charging report")
        sheet.write_row(2, 1, list(RECORDS[0]))
        for row, record in enumerate(RECORDS, 3):
            start = datetime.fromisoformat(record["start"])
            sheet.write_row(row, 1, [record["site"], start, record["kwh"]])
    return content.getvalue()


def build_parquet():
    content = io.BytesIO()
    pl.read_csv(CSV.encode(), try_parse_dates=True).write_parquet(content)
    return content.getvalue()


CONTENT_BY_FORMAT = {
    "plain": CSV.encode(),
    "bom and crlf": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": ("sep=;\n" + CSV.replace(",", ";").replace(".", ",")).encode("cp1252"),
    "utf-16 tabs": CSV.replace(",", "\t").encode("utf-16"),
    "titles and totals": f"Report,June\nMade,2024-07-01\n\n{CSV},,\nTotal,,3.5".encode(),
    "units row": CSV.replace("kwh\n", "kwh\n,,kWh\n").encode(),
    "joined files": CSV.replace("\nMall", "\nsite,start,kwh\nMall").encode(),
    "padded": CSV.replace(",", " , ").replace("2024-06-14 10:00", '"2024-06-14 10:00"').encode(),
    "gzip": gzip.compress(CSV.encode()),
    "json": json.dumps({"data": RECORDS}, indent=1).encode(),
    "json lines": "\n".join(map(json.dumps, RECORDS)).encode(),
    "workbook": build_workbook(),
    "parquet": build_parquet(),
}


@pytest.mark.parametrize("file_format", CONTENT_BY_FORMAT)
def test_every_format_gives_the_same_table(tmp_path, file_format):
    (tmp_path / "file").write_bytes(CONTENT_BY_FORMAT[file_format])

    table = read_table(tmp_path / "file")

    assert table.frame["site"].to_list() == ["Zürich Süd", "Mall"]
    assert parse_times(table, "start", "UTC").tolist() == [
        EXPECTED_TIMESTAMP,
        EXPECTED_TIMESTAMP + 3600,
    ]
    assert parse_numbers(table, "kwh").tolist() == [1.5, 2]


def test_line_numbers_include_titles_blank_lines_and_multiline_cells(tmp_path):
    (tmp_path / "file").write_text('Title\n\nname,kwh\n"two\nlines",1\n\nb,oops\n')

    with pytest.raises(InputError, match="line 7, column 'kwh': 'oops' is not a number"):
        parse_numbers(read_table(tmp_path / "file"), "kwh")


def build_column_table(*cells):
    frame = pl.DataFrame({"x": cells}, {"x": pl.String})
    return Table(Path("file"), frame, np.arange(len(cells)) + 2, separator=",")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,234", "2,5"], [1.234, 2.5]),
        (["1,234", "2.5"], [1234, 2.5]),
        (["1.234", "2,5"], [1234, 2.5]),
        (["1.234", "7"], [1.234, 7]),
        (["1.234,5", "1 234,5", "1'234,5"], [1234.5] * 3),
        (["−1", "(2)", "3-", "４", "5 kWh", "6e0"], [-1, -2, -3, 4, 5, 6]),
        (["n/e", None, "NaN", "0"], [np.nan] * 3 + [0]),
    ],
)
def test_decimal_mark_is_inferred_per_column(cells, numbers):
    assert parse_numbers(build_column_table(*cells), "x") == pytest.approx(numbers, nan_ok=True)


def test_ambiguous_comma_requires_a_magnitude():
    with pytest.raises(InputError, match="decimal comma or a thousands comma"):
        parse_numbers(build_column_table("1,234"), "x")
    assert parse_numbers(build_column_table("1,234"), "x", magnitude="large") == [1234]


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([",.", ".,", " ,"]))
def test_numbers_round_trip_in_any_locale(cents, marks):
    cells = [f"{c / 100:,.2f}".translate(str.maketrans(",.", marks)) for c in cents]

    assert parse_numbers(build_column_table(*cells), "x").tolist() == [c / 100 for c in cents]


@pytest.mark.parametrize(
    "text",
    ["26:05:00", "26:05", "1 day, 2:05:00", "1d 2h 5m", "26h05", "P1DT2H5M", "1900-01-01 02:05:00"],
)
def test_duration_formats_parse_to_the_same_seconds(text):
    assert parse_durations(pl.Series([text])) == [26 * 3600 + 300]


@pytest.mark.parametrize(
    "text",
    [
        "2024-06-14T10:00:00.000Z",
        "2024/06/14 15:30+0530",
        "Fri, 14 Jun 2024 10:00:00 GMT",
        "Friday, June 14, 2024 at 12:00 PM",
        "Fri Jun 14 2024 12:00:00 GMT+0200 (Central European Summer Time)",
        "Fri Jun 14 12:00:00 CEST 2024",
        "14-Jun-24 3:00 am PDT",
        "14.06.2024 12:00 - 14.06.2024 12:15",
        "2024-06-14 11:00 Europe/London",
        "2024年6月14日 12:00",
        "20240614T100000Z",
        "202406141200",
        "45457.5",
        "1718359200",
    ],
)
def test_timestamp_formats_parse_to_the_same_unix_time(text):
    assert parse_times(build_column_table(text), "x", "Europe/Paris") == [EXPECTED_TIMESTAMP]


@given(
    st.integers(1_262_304_000, 2_051_222_400).map(lambda s: datetime.fromtimestamp(s, UTC)),
    st.sampled_from(["%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d %B %Y %H:%M"]),
    st.sampled_from(["Europe/Dublin", "America/Santiago", "Australia/Lord_Howe"]),
)
def test_local_times_round_trip_in_any_format(first, pattern, zone):
    timestamps = [first.replace(second=0, microsecond=0) + timedelta(days=n) for n in range(15)]
    local = [timestamp.astimezone(ZoneInfo(zone)) for timestamp in timestamps]

    seconds = parse_times(
        build_column_table(*(f"{timestamp:{pattern}}" for timestamp in local)), "x", zone
    )

    assert seconds.tolist() == [timestamp.replace(fold=0).timestamp() for timestamp in local]


def test_format_csv_escapes_formulas():
    text = format_csv(["site", "kwh"], [["=1+1", -2.5], ["a\r@b", float("nan")]])

    assert text == 'site,kwh\n\'=1+1,-2.5\n"a\n@b",\n'


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Noba 👩‍🎨 ✅", "utf-8"),
        ("㎡℃№µ░▒", "utf-8"),
        ("Bjørvika Tromsø Måløy", "cp1252"),
        ("Crèche à Sète", "cp1252"),
        ("A Coruña", "cp1252"),
        ("Malmö Väst", "cp1252"),
        ("Depot", "utf-16-le"),
    ],
)
@pytest.mark.parametrize("rows", [1, 40])
def test_names_round_trip_in_each_encoding(tmp_path, name, encoding, rows):
    text = "site,start,kwh\n" + f"{name},2024-06-14 10:00,1.5\n" * rows
    (tmp_path / "file").write_bytes(text.encode(encoding))

    assert read_table(tmp_path / "file").frame["site"][0] == name


def test_nul_padding_does_not_change_the_detected_encoding(tmp_path):
    text = "site,start,kwh\nZürich Süd\0,2024-06-14 10:00,1.5\nCafé Nord,2024-06-14 11:00,2\n"
    (tmp_path / "file").write_text(text, encoding="utf-8")

    assert read_table(tmp_path / "file").frame["site"].to_list() == ["Zürich Süd", "Café Nord"]


@pytest.mark.parametrize("ending", ["", "Z", ".250+02:00"])
def test_long_iso_columns_read_like_short_ones(ending):
    cells = [f"2024-10-27T{n % 24:02}:{n % 60:02}:07{ending}" for n in range(1200)] + [None]

    def parse_seconds(part):
        return parse_timestamps(build_column_table(*part), [TimeColumns("x")], "Europe/Paris")[
            0
        ].seconds

    assert np.array_equal(parse_seconds(cells)[-200:], parse_seconds(cells[-200:]), equal_nan=True)

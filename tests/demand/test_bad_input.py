import gzip
import io
import zipfile

import pytest
import xlsxwriter

from chargefed.runtime.errors import InputError

VALID_CSV = "site,start,end,kwh\n" + "A,2024-06-14 10:00,2024-06-14 12:00,5\n" * 3


def build_workbook_with_distant_cell():
    content = io.BytesIO()
    with xlsxwriter.Workbook(content) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "start")
        sheet.write(1_000_000, 4000, 1)
    return content.getvalue()


def build_zip_with_two_files():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("a.csv", VALID_CSV)
        archive.writestr("b.csv", VALID_CSV)
    return content.getvalue()


CASES = {
    "empty": ("", "is empty"),
    "header only": ("site,start,kwh\n", "no rows"),
    "no header": (VALID_CSV.split("\n", 1)[1], "no header row"),
    "cut line": (VALID_CSV[:-12], "truncated.*line 4"),
    "cut gzip": (gzip.compress(VALID_CSV.encode())[:-15], "truncated or damaged"),
    "cut json": ('[{"start": "2024-06-14", "kwh"', "truncated JSON"),
    "cut parquet": (b"PAR1" + bytes(50), "damaged Parquet"),
    "cut workbook": (build_workbook_with_distant_cell()[:900], "truncated or damaged"),
    "bad json line": ('{"a": 1}\n{"a": 1}\n{"a": x}\n', "line 3"),
    "image": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 9, "not a table"),
    "web page": ("<!DOCTYPE html><p>Log in</p>\n", "not a table"),
    "prices": ("start,price\n2024-06-14 10:00,50\n2024-06-14 11:00,60\n", "--column kwh=HEADER"),
    "weather": (
        "time,temperature,humidity\n2024-06-14 10:00,20,60\n2024-06-14 11:00,21,50\n",
        "--column kwh=",
    ),
    "unquoted comma": (VALID_CSV + "A,2024-06-14 10:00,2024-06-14 12:00,5,5\n", "line 5 has more"),
    "open quote": (VALID_CSV.replace("A", '"A', 1), "line 2: a quote is never closed"),
    "two energies": (
        "start,end,Grid kWh,Green kWh\n2024-06-14 10:03,2024-06-14 12:00,5,2\n",
        "--column 'kwh=Green kWh' or --column 'kwh=Grid kWh'",
    ),
    "dates only": (
        "site,date,kwh\n" + "".join(f"A,2024-06-{d},5\n" for d in range(13, 20)),
        "time of day",
    ),
    "mixed orders": (
        "start,kwh\n14/06/2024 10:03,1\n06/15/2024 10:00,1\n",
        "line 2.*other dates put the month first",
    ),
    "bare duration": ("start,duration,kwh\n2024-06-14 10:03,700,12\n", "--duration-unit min"),
    "thousands or decimals": (
        'start,end,Energy\n2024-06-14 10:03,2024-06-14 12:00,"18,000"\n',
        "line 2.*thousands comma",
    ),
    "gzip bomb": (gzip.compress(bytes(70 * 2**20), 6), "unpacks to more than 64 MiB"),
    "deep json": ("[" * 100_000, "nested more than 32"),
    "wide header": ("a," * 6000 + "\n1\n", "more than 5,000 columns"),
    "far cell": (build_workbook_with_distant_cell(), "stray cells"),
    "two in a zip": (build_zip_with_two_files(), "holds 2 files"),
    "a century": (
        "start,end,kwh\n2010-06-14 10:00,2010-06-14 11:00,1\n2090-06-14 10:00,2090-06-14 11:00,1\n",
        "more than 30 years",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_invalid_file_error_names_the_file_and_the_cause(read_contents, name):
    content, cause = CASES[name]

    with pytest.raises(InputError, match=rf"export1\.csv.*{cause}"):
        read_contents(content)


def test_a_file_without_a_header_does_not_leak_its_first_row(read_contents):
    with pytest.raises(InputError) as error_info:
        read_contents("CARD4711,Main Street Car Park,2024-06-14 10:00,5\n" * 3)

    assert "CARD4711" not in str(error_info.value)

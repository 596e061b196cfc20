import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from chargefed.demand.reading import read_demand

EXPORTS = [
    ("boulder/2021.csv", "America/Denver", 24_081, 187_366),
    ("boulder/2020.csv", "America/Denver", 19_711, 152_051),
    ("sap", "Europe/Paris", 24_466, 565_809),
    ("acn", "America/Los_Angeles", 1_481, 25_100),
    ("cary", "America/New_York", 20_142, 162_795),
    ("gatech", "America/New_York", 3_395, 19_724),
    ("ocpi", "UTC", 1, 15.342),
]


def read_hourly_series(path, timezone):
    return read_demand([path], timezone=timezone, resolution_minutes=60).series


@pytest.mark.parametrize(("name", "timezone", "rows", "kwh"), EXPORTS)
def test_an_export_is_read_within_one_percent(real_data, name, timezone, rows, kwh):
    dataset = read_demand([real_data / "exports" / name], timezone=timezone)

    assert dataset.row_count == rows
    assert dataset.accepted.kwh == pytest.approx(kwh, rel=0.01)
    assert sum(np.nansum(s.kwh) for s in dataset.iterate_series()) == pytest.approx(kwh, rel=0.01)


def test_inspect_accounts_for_every_row_of_dundee(real_data):
    command = [sys.executable, "-m", "cs_client", "inspect", real_data / "exports/dundee"]
    output = subprocess.check_output([*command, "--timezone", "Europe/London", "--json"])

    report = json.loads(output)
    all_totals = [report["kept"], *report["set_aside"].values()]
    assert report["rows"] == sum(totals["rows"] for totals in all_totals) == 67_112
    assert report["kept"]["kwh"] == pytest.approx(581_771, abs=1)
    assert (report["first"][:10], report["last"][:10]) == ("2017-09-01", "2018-09-06")


def test_the_portals_swapped_dates_give_the_original_series(real_data):
    portal = read_hourly_series(real_data / "exports/dundee-portal", "Europe/London")
    expected = read_hourly_series(real_data / "exports/dundee/cpdata.csv", "Europe/London")

    assert portal.keys() == expected.keys()
    assert all(np.allclose(portal[s].kwh, expected[s].kwh, equal_nan=True) for s in expected)


def test_the_boulder_files_agree_on_when_charging_happened(real_data):
    hours = np.arange(1514790000, 1583020800, 3600)  # January 2018 to February 2020
    totals = []
    for name in ("2020.csv", "2020.xlsx", "2021.csv"):
        sites = read_hourly_series(real_data / "exports/boulder" / name, "America/Denver")
        totals.append(np.nansum([series.get_kwh_at(hours) for series in sites.values()], axis=0))

    assert totals[0] == pytest.approx(totals[1])
    assert np.corrcoef(totals[0], totals[2])[0, 1] > 0.97


def test_fleet_series_values_are_read_exactly(real_data):
    path = real_data / "fleets/sap.csv.gz"

    series = read_hourly_series(path, "Europe/Paris")

    for (site,), rows in pl.read_csv(path).group_by("site"):
        assert np.array_equal(series[site].kwh, rows["kwh"].to_numpy())

"""Ordinary handling of export files neither loses nor doubles history. All data is simulated."""

import os
import random

import polars as pl
import pytest

from chargefed.demand.options import ReadOptions
from cs_client.sites.history.layout import HistoryLayout
from cs_client.sites.history.store import HistoryStore


def build_days(days, site="Depot", hour=10, kwh=12.5):
    return [(site, 24 * day + hour + 0.05, 24 * day + hour + 1, kwh) for day in days]


def format_intervals(station, hours, shift=0, header="site,start,kwh", site="Depot,"):
    rows = (f"{site}{station.format_hour(h + shift)},{1 + h * 37 % 101 / 10}\n" for h in hours)
    return header + "\n" + "".join(rows)


def test_subprocess_serves_every_site_and_keeps_unchanged_series(station):
    watcher = station.restart(in_process=False).write("a.csv", build_days([1])).watcher
    assert (watcher.refresh(), watcher.refresh()) == (True, False)
    depot = watcher.series_by_site["Depot"]

    station.write("b.csv", build_days([1], "Mall", kwh=3))
    (station.data / "S\udcfcd.csv").write_bytes(bytes(range(256)))

    assert station.read_totals() == {"Depot": 12.5, "Mall": 3}
    assert watcher.series_by_site["Depot"] is depot
    assert len(watcher.problems) == 1


def test_subprocess_timeout_retains_the_series(station, monkeypatch):
    station.restart(in_process=False).write("a.csv", build_days([1])).read_totals()
    monkeypatch.setattr("cs_client.sites.demand_watcher.READ_TIMEOUT_S", 0.001)

    assert station.write("b.csv", build_days([2])).read_totals() == {"Depot": 12.5}
    assert "reading failed" in station.watcher.problems[0]


def test_overwrite_with_a_session_that_started_in_the_previous_window(station):
    station.write("latest.csv", [("A", 8, 9, 10), ("A", 20, 21, 30)]).read_totals()

    station.write("latest.csv", [("A", 18, 31, 12), ("A", 33, 34, 5)])

    assert station.read_totals() == {"A": 57}


@pytest.mark.parametrize(("edge", "window_days"), [(1, 1), (2, 1), (2, 2)])
def test_daily_overwrites_with_rounded_values_lose_nothing(station, edge, window_days):
    rng = random.Random(edge + window_days)
    starts = [minute / 60 for minute in sorted(rng.sample(range(12 * 1440), 400))]
    sessions = [(rng.choice("AB"), s, s + rng.randint(1, 14), rng.randint(5, 30)) for s in starts]

    for day in range(1, 14):
        window = [s for s in sessions if 24 * (day - window_days) <= s[edge] < 24 * day]
        totals = station.write("latest.csv", window).read_totals()

    assert totals == {site: sum(s[3] for s in sessions if s[0] == site) for site in "AB"}


@pytest.mark.parametrize("is_rotation_seen", [True, False])
@pytest.mark.parametrize("change", [{"kwh": 10}, {"hour": 11}, {"hour": 13, "kwh": 10}])
@pytest.mark.parametrize("corrected_days", [[0], [3], [5], range(6)])
def test_correction_of_a_rotated_file_replaces(station, change, corrected_days, is_rotation_seen):
    # A file with another name, other times and other energy has nothing left to match.
    is_rotation_seen |= len(change) == 2 and len(corrected_days) == 6
    station.write("s.csv", build_days(range(6))).read_totals()
    (station.data / "s.csv").rename(station.data / "s-1.csv")
    station.write("s.csv", build_days([7], kwh=1))
    if is_rotation_seen:
        assert station.read_totals() == {"Depot": 76}
    rows = [build_days([d], **(change if d in corrected_days else {}))[0] for d in range(6)]

    assert station.write("s-1.csv", rows).read_totals() == {"Depot": 1 + sum(r[3] for r in rows)}


def test_correction_hides_the_copy_in_an_overlapping_file_until_it_is_undone(station):
    station.write("a.csv", build_days([1, 2, 3])).write("b.csv", build_days([3, 4])).read_totals()

    station.write("a.csv", build_days([1, 2]) + build_days([3], kwh=2.5))
    assert station.read_totals() == {"Depot": 40}
    assert station.write("b.csv", build_days([3, 4, 5])).read_totals() == {"Depot": 52.5}
    assert station.write("a.csv", build_days([1, 2, 3])).read_totals() == {"Depot": 62.5}


@pytest.mark.parametrize("change", [{}, {"hour": 11}, {"kwh": 10}])
def test_correction_under_a_new_name_replaces_the_deleted_file(station, change):
    station.write("a.csv", build_days(range(4))).read_totals()
    station.write("fixed.csv", build_days(range(4), **change)).read_totals()

    (station.data / "a.csv").unlink()

    assert station.read_totals() == {"Depot": 4 * change.get("kwh", 12.5)}


def test_deleted_row_is_dropped_but_a_filtered_export_drops_nothing(station):
    station.write("a.csv", build_days(range(10))).read_totals()

    assert station.write("a.csv", build_days([0, 1, 2, *range(4, 10)])).read_totals() == {
        "Depot": 112.5
    }
    assert station.write("a.csv", build_days([0, 5, 9])).read_totals() == {"Depot": 112.5}


@pytest.mark.parametrize(
    "change", [{"site": "North"}, {"hour": 11}, {"hour": 9}, {"site": "North", "hour": 11}]
)
def test_rewritten_window_keeps_the_days_before_it(station, change):
    station.write("a.csv", build_days(range(120))).read_totals()
    station.write("a.csv", build_days(range(30, 120))).read_totals()

    station.write("a.csv", build_days(range(30, 120), **change))

    expected = {change.get("site", "Depot"): 1500}
    assert station.read_totals() == station.restart().read_totals() == expected


@pytest.mark.parametrize("change", [{"site": "North,"}, {"shift": 1}])
def test_rewritten_meter_window_keeps_the_days_before_it(station, change):
    (expected,) = (
        station.write("a.csv", format_intervals(station, range(288))).read_totals().values()
    )
    station.write("a.csv", format_intervals(station, range(72, 288))).read_totals()

    station.write("a.csv", format_intervals(station, range(72, 288), **change))

    assert list(station.read_totals().values()) == [pytest.approx(expected)]


def test_partial_write_loses_no_rows(station):
    content = station.format_sessions(build_days([15, 13, 16, 14]))
    station.write("a.csv", content).read_totals()

    for size in [0, 9, 19, 40, 59, 61, 63, 64, 109, 150, len(content) - 4, len(content) - 2]:
        assert station.write("a.csv", content[:size]).read_totals() == {"Depot": 50}, size


def test_history_stays_when_the_data_moves_and_options_change(station):
    station.write("old.csv", build_days(range(9))).write("new.csv", build_days([9])).read_totals()
    (station.data / "old.csv").unlink()
    moved = station.data.rename(station.data.with_name("moved"))

    for arguments, site in [
        ({}, "Depot"),
        ({"options": ReadOptions(max_session_kwh=90)}, "Depot"),
        ({"timezone": "Europe/Paris"}, "Depot"),
        ({"options": ReadOptions(columns={"site": ""})}, "site"),
        ({"options": ReadOptions(columns={"kwh": "absent"})}, "site"),
        ({}, "Depot"),
    ]:
        assert station.restart([moved], **arguments).read_totals() == {site: 125}, arguments


def test_aliases_merge_spellings_without_changing_the_store(station):
    station.write("a.csv", build_days([1], "North  depot") + build_days([2]))

    assert station.restart(aliases={"north depot": "Depot"}).read_totals() == {"Depot": 25}
    assert len(station.restart().read_totals()) == 2


def test_conflicting_file_does_not_block_other_files(station):
    def format_day(day, kwh):
        return "start,kwh\n" + "".join(f"2024-06-{day} 1{h}:00,{kwh}\n" for h in range(5))

    station.write("a.csv", format_day(13, 1)).read_totals()
    station.write("b.csv", format_day(13, 7)).write("c.csv", format_day(14, 2))

    assert station.read_totals() == {"site": 15}
    assert "b.csv is not used" in station.watcher.problems[0]
    (station.data / "b.csv").unlink()
    assert (station.read_totals(), station.watcher.problems) == ({"site": 15}, [])


def test_file_is_read_again_once_its_permissions_are_fixed(station):
    path = station.write("a.csv", build_days([1])).data / "a.csv"
    path.chmod(0)
    if os.access(path, os.R_OK):
        pytest.skip("permissions do not apply to this user")
    assert station.read_totals() == {}
    assert "a.csv" in station.watcher.problems[0]

    path.chmod(0o600)

    assert (station.read_totals(), station.watcher.problems) == ({"Depot": 12.5}, [])


def test_station_does_not_read_its_own_directory_as_exports(station):
    station.directory = station.data / "station"
    station.restart().write("a.csv", build_days([1, 2])).read_totals()
    station.write("station/forecast.csv", build_days([3], "Mall"))

    assert station.write("a.csv", build_days([1, 2], kwh=5)).read_totals() == {"Depot": 10}
    assert (station.watcher.refresh(), station.watcher.problems) == (False, [])


def test_exports_inside_the_station_directory_are_read(station):
    station.directory = station.data
    station.restart().write("a.csv", build_days([1, 2])).read_totals()

    assert station.write("a.csv", build_days([1, 2], kwh=5)).read_totals() == {"Depot": 10}
    assert station.watcher.problems == []


def test_oldest_session_is_corrected_in_every_field_while_the_file_grows(station):
    station.write("a.csv", build_days(range(6))).read_totals()

    station.write("a.csv", [("Depot", 10.5, 12, 3), *build_days(range(1, 8))])

    assert station.read_totals() == {"Depot": 3 + 7 * 12.5}


def test_rolling_window_that_ends_at_midnight_is_not_shifted(station):
    def write_window(first_hour):
        hours = range(first_hour, first_hour + 48)
        station.write("a.csv", format_intervals(station, hours, header="site,time,kwh"))
        return station.read_totals()["Depot"]

    total = write_window(20)
    assert write_window(25) == total
    assert "--stamps end" in station.watcher.problems[0]

    assert write_window(30) == pytest.approx(sum(1 + h * 37 % 101 / 10 for h in range(20, 78)))
    assert station.watcher.problems == []


@pytest.mark.parametrize(("template", "id_count"), [("{n}8841{n}", 0), ("{n}8841{day}", 6)])
def test_ids_that_recur_in_daily_exports_are_not_stored(station, template, id_count):
    for day in range(2):
        rows = (
            f"{template.format(n=n, day=day)},2024-01-0{day + 1} 1{n}:03,{n}\n" for n in (1, 2, 3)
        )
        station.write("latest.csv", "Transaction ID,start,kwh\n" + "".join(rows))
        assert station.read_totals() == {"site": 6 * (day + 1)}

    segments = (station.directory / "history" / "primary").glob("*.parquet")
    assert sum(pl.read_parquet(path)["id"].count() for path in segments) == id_count


@pytest.mark.parametrize(
    ("header", "values", "expected"),
    [("kwh", [5, 6, 4, 7, 5, 6], 33), ("meter_kwh", [5000, 5006, 5010, 5017, 5022, 5028], 28)],
)
@pytest.mark.parametrize("window", [range(5), range(2, 6)])
def test_corrected_meter_row_replaces(station, header, values, expected, window):
    def write_rows(hours, error=0):
        rows = (f"A,{station.format_hour(h)},{values[h] + error * (h == 3)}\n" for h in hours)
        return station.write("a.csv", f"site,start,{header}\n" + "".join(rows)).read_totals()

    write_rows(range(5), error=2)
    write_rows(window)

    assert write_rows(range(4, 6)) == {"A": expected}
    assert station.watcher.problems == []
    history = HistoryStore(HistoryLayout(station.directory)).load()
    stored = {kwh for export in history.list_exports({}) for kwh in export.records["kwh"]}
    assert stored == set(values)


def test_failed_comparison_is_reported_and_the_history_stays_in_use(station, monkeypatch):
    def fail_comparison(old, new):
        raise pl.exceptions.ComputeError("a charging record")

    station.write("a.csv", build_days([1])).read_totals()
    monkeypatch.setattr("cs_client.sites.history.merging.match_versions", fail_comparison)

    assert station.restart().write("a.csv", build_days([2])).read_totals() == {"Depot": 12.5}
    assert station.watcher.problems[0].endswith("with the history failed with ComputeError")

import gc
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from chargefed.demand.reading import RowTotals
from chargefed.demand.records import Reason
from chargefed.runtime.errors import InputError
from chargefed.tables.table import Table

MONDAY = datetime(2024, 5, 13, tzinfo=UTC)
NAN = np.nan


def build_series_csv(header, values, minutes=60, first=MONDAY):
    rows = (f"{first + timedelta(minutes=minutes * n)},{v}\n" for n, v in enumerate(values))
    return f"{header}\n{''.join(rows)}"


def get_approx_kwh(dataset):
    (series,) = dataset.series.values()
    return pytest.approx(series.kwh.tolist(), nan_ok=True)


def test_the_repeated_hour_is_two_intervals(read_contents):
    text = "start,kwh\n2022-10-30T02:00+02:00,1\n2022-10-30T02:00+01:00,2\n"

    series = read_contents(text, timezone="Europe/Berlin", minutes=60).series["site"]

    assert series.start == datetime(2022, 10, 30, tzinfo=UTC).timestamp()
    assert series.kwh.tolist() == [1, 2]


@pytest.mark.parametrize("direction", [1, -1])
def test_the_repeated_hour_without_offsets_follows_row_order(read_contents, direction):
    rows = [f"2022-10-30 0{hour}:00,{kwh}\n" for hour, kwh in [(1, 5), (2, 1), (2, 2), (3, 4)]]

    dataset = read_contents(
        "time,kwh\n" + "".join(rows[::direction]), timezone="Europe/Berlin", minutes=60
    )

    assert get_approx_kwh(dataset) == [5, 1, 2, 4]


def test_energy_in_a_nonexistent_local_hour_raises(read_contents):
    text = "time,kwh\n" + "".join(f"2024-03-31 0{hour}:00,1\n" for hour in range(5))

    with pytest.raises(InputError, match=r"line 4.*--data-timezone"):
        read_contents(text, timezone="Europe/Berlin")
    assert read_contents(text, timezone="Europe/Berlin", data_timezone="UTC").accepted == RowTotals(
        5, 5
    )


def test_values_and_site_names_are_read_exactly(read_contents):
    kwh = np.random.default_rng(1).gamma(1, 3, 48) * (np.arange(48) % 3 > 0)
    names = ["007", "NA", "Depot", "depot", "=1+1", "Total"]
    rows = [
        f"{name},{MONDAY + timedelta(hours=n)},{v}\n" for name in names for n, v in enumerate(kwh)
    ]

    series = read_contents("site,start,kwh\n" + "".join(rows), minutes=60).series

    assert set(series) == set(names)
    assert all(np.array_equal(one.kwh, kwh) for one in series.values())


def test_blank_and_missing_intervals_are_unknown(read_contents):
    text = build_series_csv("start,kwh", [1, "", 0, "DROP", "n/a", 2])
    text = "".join(line for line in text.splitlines(True) if "DROP" not in line)

    assert get_approx_kwh(read_contents(text, minutes=60)) == [1, NAN, 0, NAN, NAN, 2]


def test_omitted_zero_rows_are_read_as_zero(read_contents):
    rows = [f"2024-05-{day} {hour}:00,5\n" for day in range(13, 20) for hour in (10, 11)]

    kwh = read_contents("start,kwh\n" + "".join(rows), minutes=60).series["site"].kwh

    assert (kwh.sum(), kwh[2]) == (70, 0)


def test_resolutions_convert_both_ways(read_contents):
    assert get_approx_kwh(read_contents(build_series_csv("start,kwh", [4, 8]))) == [1] * 4 + [2] * 4
    assert get_approx_kwh(
        read_contents(build_series_csv("start,kwh", [1, 3, 2, 1, 0, 1, 5], 5))
    ) == [6, 2, NAN]


def test_a_change_of_resolution_within_a_file(read_contents):
    later = build_series_csv("", [1, 0] * 100, 15, MONDAY + timedelta(days=1))

    assert (
        get_approx_kwh(
            read_contents(build_series_csv("start,kwh", [4, 0] * 12) + later, minutes=60)
        )
        == [4, 0] * 12 + [2] * 50
    )


def test_power_is_converted_to_energy_and_requires_a_unit(read_contents):
    assert get_approx_kwh(read_contents(build_series_csv("time,Power (kW)", [8, 4, 0], 15))) == [
        2,
        1,
        0,
    ]
    with pytest.raises(InputError, match="--unit kW"):
        read_contents(build_series_csv("time,load", [8, 4, 0], 15))


def test_end_timestamps_are_converted_to_starts(read_contents):
    assert (
        read_contents(build_series_csv("Interval End,kWh", [1, 2], 15)).series["site"].start
        == MONDAY.timestamp() - 900
    )


@pytest.mark.parametrize(
    "header",
    ["time,Depot,Mall", "time,Depot (kWh),Mall (kWh)", ",Depot,Mall", "start,Depot_kwh,Mall_kwh"],
)
@pytest.mark.parametrize("rows", [["1.5,0", "0,2"], ["1,0", "0,2"]])
def test_one_column_per_site(read_contents, header, rows):
    series = read_contents(build_series_csv(header, rows), minutes=60).series

    assert list(series) == ["Depot", "Mall"]
    assert series["Mall"].kwh.tolist() == [0, 2]


@pytest.mark.parametrize(
    "names", ["Energy Centre,Mall,Car park", "Station 1,Station 2,Total", "50911,50912,50913"]
)
def test_sites_may_be_named_like_columns(read_contents, names):
    sites = read_contents(build_series_csv(f"time,{names}", ["1,0,1", "0,2,2"])).site_ids

    assert sites == sorted(set(names.split(",")) - {"Total"})


def test_chargers_add_up_and_one_missing_makes_the_sum_unknown(read_contents):
    one, two = (
        build_series_csv("time,charger,kwh", ["A,1", "A,2", "A,1"]),
        build_series_csv("", ["B,3", "B,", "B,0"]),
    )

    assert get_approx_kwh(read_contents(one + two, minutes=60)) == [4, NAN, 1]


def test_two_unnamed_sites_are_not_merged(read_contents):
    files = build_series_csv("time,kwh", [1, 2, 1, 0]), build_series_csv("time,kwh", [5, 0, 6, 7])

    with pytest.raises(InputError, match="--site-per-file"):
        read_contents(*files)
    assert len(read_contents(*files, site_per_file=True).site_ids) == 2


def test_sessions_are_not_added_to_a_meter_series(read_contents):
    dataset = read_contents(
        build_series_csv("time,kwh", [3, 2]), "start,end,kwh\n2024-05-13 00:10,2024-05-13 01:20,5\n"
    )

    assert dataset.rejected == {Reason.METERED: RowTotals(1, 5)}


@pytest.mark.parametrize("header", ["time,meter_wh", "timestamp,Register (Wh)", "start,wh"])
def test_register_dropout_rejects_one_reading(read_contents, header):
    dataset = read_contents(build_series_csv(header, [5000000, 0, 5002000], 15))

    assert dataset.accepted.kwh == 2
    assert dataset.rejected == {Reason.GLITCH: RowTotals(1, 0)}
    assert get_approx_kwh(dataset) == [1, 1]


@pytest.mark.parametrize("header", ["time,Zählerstand (Wh)", "start,wh"])
def test_a_register_reset_is_one_unknown_interval(read_contents, header):
    dataset = read_contents(build_series_csv(header, [5000000, 0, 1000, 2000], 15))

    assert dataset.accepted.kwh == 2
    assert get_approx_kwh(dataset) == [NAN, 1, 1]


def test_a_register_spike_and_a_register_over_two_files(read_contents):
    later = build_series_csv("time,meter_kwh", [104, 105], 15, MONDAY + timedelta(hours=1))

    assert (
        get_approx_kwh(
            read_contents(build_series_csv("time,meter_kwh", [100, 101, 9999, 103], 15), later)
        )
        == [1] * 5
    )


def test_energy_across_a_long_gap_has_no_known_time(read_contents):
    later = build_series_csv("", [600, 601], 60, MONDAY + timedelta(hours=30))

    dataset = read_contents(build_series_csv("time,meter_kwh", [100, 101, 102]) + later, minutes=60)

    assert dataset.rejected == {Reason.UNTIMED: RowTotals(1, 498)}
    assert get_approx_kwh(dataset) == [1, 1] + [NAN] * 28 + [1]


def test_ocpp_meter_values_use_only_the_energy_register(read_contents):
    head = "valueTimestamp,value,measurand,unit,phase"
    energy = [f"{wh},Energy.Active.Import.Register,Wh," for wh in (1000, 3000, 4000)]
    power = build_series_csv("", ["7,Power.Active.Import,kW,", "16,Current.Import,A,L1"], 15)

    assert get_approx_kwh(read_contents(build_series_csv(head, energy, 15) + power)) == [2, 1]


def build_busy_weeks(weeks=6):
    day = np.where((np.arange(24) >= 7) & (np.arange(24) < 20), 10.0, 0)
    return np.tile(day, (7 * weeks, 1))


def test_meter_outage_at_a_busy_site_is_masked(read_contents):
    kwh = build_busy_weeks()
    kwh[29:32] = 0

    series = read_contents(build_series_csv("start,kwh", kwh.ravel()), minutes=60).series["site"]

    assert np.isnan(series.kwh.reshape(-1, 24)[29:32]).all()
    assert np.nansum(series.kwh) == kwh.sum()


def test_closed_sundays_quiet_sites_and_christmas_are_zero(read_contents):
    sundays, christmas, quiet = build_busy_weeks(), build_busy_weeks(), np.zeros((42, 24))
    sundays[6::7], christmas[29:38], quiet[:30, 9] = 0, 0, 8
    november = datetime(2024, 11, 25, tzinfo=UTC)

    for kwh, first in [(sundays, MONDAY), (quiet, MONDAY), (christmas, november)]:
        dataset = read_contents(build_series_csv("start,kwh", kwh.ravel(), first=first), minutes=60)
        assert get_approx_kwh(dataset) == kwh.ravel().tolist()


@pytest.mark.parametrize("hour", [29 * 24, 30 * 24 + 12, 32 * 24, 36 * 24])
def test_until_equals_reading_only_the_earlier_rows(read_contents, hour):
    kwh = build_busy_weeks()
    kwh[29:34] = 0
    full_series, truncated_series = (
        read_contents(build_series_csv("start,kwh", part), minutes=60).series["site"]
        for part in (kwh.ravel(), kwh.ravel()[:hour])
    )

    assert np.array_equal(
        full_series.until(truncated_series.end).kwh, truncated_series.kwh, equal_nan=True
    )


def test_grid_is_aligned_to_local_midnight(read_contents):
    midnight = datetime(2024, 5, 13, tzinfo=ZoneInfo("Asia/Kolkata"))

    dataset = read_contents(
        build_series_csv("start,kwh", [1, 2, 0], first=midnight),
        timezone="Asia/Kolkata",
        minutes=60,
    )

    assert dataset.series["site"].start == midnight.timestamp()
    assert get_approx_kwh(dataset) == [1, 2, 0]


@pytest.mark.parametrize("extra", ["hour", "sessions", "Chargers", "Ladevorgänge", "Zone"])
def test_extra_series_columns_are_ignored(read_contents, extra):
    kwh = [n % 5 for n in range(48)]
    rows = [f"{n % 24},{value},2024-07-01 09:30" for n, value in enumerate(kwh)]

    assert (
        get_approx_kwh(
            read_contents(build_series_csv(f"timestamp,{extra},kwh,created_at", rows), minutes=60)
        )
        == kwh
    )


def test_a_later_export_revises_a_named_site(read_contents):
    old = build_series_csv("start,site,kwh", ["A,1", "A,0", "A,1", "A,3"])
    new = build_series_csv("start,site,kwh", ["A,2", "A,1", "A,2", "A,0", "A,1"])

    assert get_approx_kwh(read_contents(new, old, minutes=60)) == [2, 1, 2, 0, 1]


def test_an_unknown_column_that_separates_series_names_the_sites(read_contents):
    text = build_series_csv("time,Πού,kwh", ["a,0", "a,1", "a,0"]) + build_series_csv(
        "", ["b,0", "b,0", "b,0"]
    )

    assert read_contents(text).site_ids == ["a", "b"]


def test_monotonic_column_is_read_as_a_register(read_contents):
    assert read_contents(build_series_csv("time,total_kwh", range(0, 80, 2))).accepted.kwh == 78


def test_power_rating_in_a_site_name_is_not_a_unit(read_contents):
    dataset = read_contents(build_series_csv("time,Depot 22kW,Mall", ["4,1", "0,0"], 15))

    assert dataset.series["Depot 22kW"].kwh.tolist() == [4, 0]


def test_megawatts_are_scaled(read_contents):
    assert get_approx_kwh(read_contents(build_series_csv("time,Power (MW)", [0.2, 0.4], 15))) == [
        50,
        100,
    ]


def test_all_numbered_columns_are_read(read_contents):
    assert (
        read_contents(build_series_csv("time,L1 (kW),L2 (kW)", ["4,8", "0,4"], 15)).accepted.kwh
        == 4
    )


def test_prices_by_bidding_zone_are_not_sites(read_contents):
    text = build_series_csv("time,DE-LU,NL,NO1", ["61.2,60.5,30.1", "58.3,59.9,30.4"])

    with pytest.raises(InputError, match="clearly the energy"):
        read_contents(text)
    assert len(read_contents(text, unit="kwh").site_ids) == 3


def test_easter_is_zero_only_at_a_site_that_has_closing_days(read_contents):
    first = datetime(2024, 2, 26, tzinfo=ZoneInfo("Europe/Oslo")).astimezone(UTC)
    hub, office = build_busy_weeks(), build_busy_weeks()
    hub[31:36] = office[31:36] = office[5::7] = office[6::7] = 0

    hub, office = (
        read_contents(
            build_series_csv("start,kwh", kwh.ravel(), first=first), timezone="Europe/Oslo"
        ).series["site"]
        for kwh in (hub, office)
    )

    assert (len(hub.outages), len(office.outages)) == (1, 0)


def test_a_shutdown_is_zero_from_its_second_year(read_contents):
    kwh = build_busy_weeks(64)
    kwh[56:70] = kwh[56 + 364 : 70 + 364] = 0

    days = (
        read_contents(build_series_csv("start,kwh", kwh.ravel()), minutes=60)
        .series["site"]
        .kwh.reshape(-1, 24)
    )

    assert np.isnan(days[56:70]).all()
    assert (days[56 + 364 : 70 + 364] == 0).all()


def test_isolated_future_row_is_rejected(read_contents):
    now = MONDAY
    text = build_series_csv("start,kwh", [1, 0] * 24, first=now - timedelta(days=10))

    dataset = read_contents(
        text + build_series_csv("", [5], first=now + timedelta(days=30)), now=now.timestamp()
    )

    assert dataset.rejected == {Reason.BAD_DATE: RowTotals(1, 5)}
    assert dataset.series["site"].end < now.timestamp()


def test_reading_releases_each_table_without_garbage_collection(read_contents):
    gc.collect()
    gc.disable()
    try:
        dataset = read_contents("site,start,kwh\nDepot,2025-05-13 08:03,9\n")
        paths = [str(value.path) for value in gc.get_objects() if type(value) is Table]
    finally:
        gc.enable()

    assert dataset.exports[0].path not in paths

import json
from datetime import UTC, datetime, timedelta
from itertools import permutations

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from chargefed.demand.reading import RowTotals
from chargefed.demand.records import Reason
from chargefed.runtime.errors import InputError

HEADER = "start,end,kwh\n"
STEVE_HEADER = (
    "transaction_pk,charge_box_id,start_timestamp,start_value,stop_timestamp,stop_value\n"
)
STEVE_ROW = "7,CB,2024-06-14T08:00:00Z,0,2024-06-14T10:00:00Z,10000\n"


def build_daily_sessions(first, days, hours=(8, 11, 14, 17, 23), date="%Y-%m-%d"):
    """Sessions of 90 minutes and about 10 kWh, the last of which passes midnight."""
    starts = [
        datetime.fromisoformat(first) + timedelta(days=day, hours=hour, minutes=7)
        for day in range(days)
        for hour in hours
    ]
    return [
        f"{start:{date} %H:%M},{start + timedelta(minutes=90):{date} %H:%M},{10 + n % 3}\n"
        for n, start in enumerate(starts)
    ]


def test_start_in_1970_is_rejected(read_contents):
    dataset = read_contents(
        HEADER + "1970-01-01T00:00:00Z,2024-06-04T13:00Z,5\n2024-06-04T10:00Z,2024-06-04T11:00Z,2\n"
    )

    assert dataset.rejected == {Reason.BAD_DATE: RowTotals(1, 5)}
    assert len(dataset.series["site"].kwh) == 4


def test_mistyped_year_is_rejected(read_contents):
    dataset = read_contents(
        HEADER
        + "".join(build_daily_sessions("2024-06-10", 10))
        + "2042-06-14 10:00,2042-06-14 11:00,5\n"
    )

    assert dataset.rejected == {Reason.BAD_DATE: RowTotals(1, 5)}


def test_a_transaction_counts_once_however_often_it_is_exported(read_contents):
    dataset = read_contents(STEVE_HEADER + STEVE_ROW * 2, STEVE_HEADER + STEVE_ROW * 2)

    assert dataset.accepted == RowTotals(1, 10)
    assert dataset.rejected == {Reason.DUPLICATE: RowTotals(3, 30)}


def test_another_version_of_a_transaction_is_a_conflict(read_contents):
    dataset = read_contents(STEVE_HEADER + STEVE_ROW + STEVE_ROW.replace("10000", "12000"))

    assert dataset.accepted == RowTotals(1, 12)
    assert dataset.rejected == {Reason.CONFLICT: RowTotals(1, 10)}


def test_a_reused_transaction_number_is_a_new_session(read_contents):
    others = STEVE_ROW.replace("06-14", "06-15") + STEVE_ROW.replace("CB", "CC")

    assert read_contents(STEVE_HEADER + STEVE_ROW + others).accepted == RowTotals(3, 30)


def test_overlapping_exports_without_numbers_count_once(read_contents):
    rows = build_daily_sessions("2024-06-10", 10)

    assert (
        read_contents(HEADER + "".join(rows[:35]), HEADER + "".join(rows[15:])).accepted.row_count
        == 50
    )


def test_a_charge_still_open_is_pending_and_not_zero(read_contents, get_kwh_between):
    dataset = read_contents(
        HEADER + "2024-06-14 06:00,2024-06-14 07:00,5\n2024-06-14 10:00,,\n"
        "2024-06-14 10:45,2024-06-14 11:00,2\n"
    )

    series = dataset.series["site"]
    assert dataset.rejected == {Reason.PENDING: RowTotals(1, 0)}
    assert (get_kwh_between(series, "2024-06-14T07:00Z", "2024-06-14T10:00Z") == 0).all()
    assert np.isnan(get_kwh_between(series, "2024-06-14T10:00Z", "2024-06-14T11:00Z")).all()


def test_a_later_export_closes_an_open_charge(read_contents):
    dataset = read_contents(
        HEADER + "2024-06-14 10:00,,\n", HEADER + "2024-06-14 10:00,2024-06-14 11:00,2\n"
    )

    assert dataset.series["site"].kwh.tolist() == [0.5] * 4


def build_cdr(name, kwh, **overrides):
    return {
        "country_code": "NL",
        "party_id": "ABC",
        "id": name,
        "session_id": "S1",
        "start_date_time": "2024-06-14T08:00:00",
        "end_date_time": "2024-06-14T12:00:00",
        "cdr_token": {"uid": "SECRET"},
        "cdr_location": {"id": "L1", "name": "Depot", "evse_uid": "1"},
        "total_energy": kwh,
        "total_time": 4,
        "total_parking_time": 3,
    } | overrides


@pytest.mark.parametrize(
    "records",
    list(
        permutations(
            [
                build_cdr("A", 10),
                build_cdr("A-C", 10, credit=True, credit_reference_id="a"),
                build_cdr("B", 8),
            ]
        )
    ),
)
def test_a_credit_cancels_its_record_in_any_order(read_contents, get_kwh_between, records):
    dataset = read_contents(json.dumps(records), timezone="Europe/Amsterdam", minutes=60)

    assert dataset.accepted == RowTotals(1, 8)
    assert get_kwh_between(dataset.series["Depot"], "2024-06-14T08:00Z", "2024-06-14T09:00Z") == [8]


def test_credit_cancels_a_record_in_another_file(read_contents):
    credit = build_cdr("C", 10, credit=True, credit_reference_id="A")

    assert (
        read_contents(
            json.dumps(build_cdr("A", 10)), json.dumps([credit, build_cdr("B", 8)])
        ).accepted.kwh
        == 8
    )


def test_unlabelled_watt_hours_raise_and_the_suggested_flag_works(read_contents):
    text = "start,end,Energy\n2024-06-14 10:00,2024-06-14 12:00,18000\n"

    with pytest.raises(InputError, match=r"looks like Wh.*--unit Wh"):
        read_contents(text)
    assert read_contents(text, unit="wh").accepted.kwh == 18


def test_ambiguous_date_order_error_names_the_flag(read_contents):
    text = HEADER + "01/02/2024 10:00,01/02/2024 11:00,5\n"

    with pytest.raises(InputError, match=r"line 2.*--date-order day-first"):
        read_contents(text)
    start = read_contents(text, date_order="month-first").series["site"].start
    assert start == datetime(2024, 1, 2, 10, tzinfo=UTC).timestamp()


def test_ambiguous_export_uses_the_date_order_of_other_files(read_contents):
    files = [
        HEADER + "".join(build_daily_sessions(day, 1, date="%d/%m/%Y"))
        for day in ("2024-05-31", "2024-06-01")
    ]

    assert len(read_contents(*files).series["site"].kwh) < 3 * 96


def swap_days_and_months(rows):
    def swap_cell(cell):
        return f"{cell[:5]}{cell[8:10]}-{cell[5:7]}{cell[10:]}" if cell[8:10] <= "12" else cell

    cells = (row.split(",") for row in rows)
    return [f"{swap_cell(start)},{swap_cell(end)},{kwh}" for start, end, kwh in cells]


@pytest.mark.parametrize(
    ("days", "hours", "shuffled"),
    [(60, (9,), True), (366, (9,), False), (366, (9, 23), True)],
    ids=["by the calendar", "by row order", "by overnight stays"],
)
def test_swapped_days_and_months_are_swapped_back(read_contents, days, hours, shuffled):
    rows = build_daily_sessions("2024-01-01", days, hours)
    if shuffled:
        np.random.default_rng(0).shuffle(rows)

    clean, repaired = (
        read_contents(HEADER + "".join(rows)),
        read_contents(HEADER + "".join(swap_days_and_months(rows))),
    )

    assert not clean.notes
    assert "swapped back" in repaired.notes[0]
    assert np.array_equal(clean.series["site"].kwh, repaired.series["site"].kwh)


def test_ambiguous_day_month_swap_raises(read_contents):
    text = HEADER + "".join(
        swap_days_and_months(build_daily_sessions("2024-03-01", 12, (8, 10, 12, 14, 16)))
    )

    with pytest.raises(InputError, match="--swapped-dates"):
        read_contents(text)
    assert len(read_contents(text, swapped_dates=True).series["site"].kwh) < 12 * 96


def test_a_gap_between_files_is_unknown_but_a_night_is_not(read_contents, get_kwh_between):
    parts = [
        build_daily_sessions("2024-06-01", 14),
        build_daily_sessions("2024-06-15", 7),
        build_daily_sessions("2024-06-24", 7),
    ]

    series = read_contents(*(HEADER + "".join(part) for part in parts)).series["site"]

    assert not np.isnan(get_kwh_between(series, "2024-06-14T00:00Z", "2024-06-16T00:00Z")).any()
    assert np.isnan(get_kwh_between(series, "2024-06-22T01:00Z", "2024-06-24T08:00Z")).all()


def test_session_across_a_dst_transition_keeps_its_duration(read_contents):
    for start, end, hours in [("03-31 01", "03-31 03", 1), ("10-27 01", "10-27 03", 3)]:
        text = f"{HEADER}2024-{start}:00,2024-{end}:00,30\n"
        series = read_contents(text, timezone="Europe/Berlin", minutes=60).series["site"]
        assert series.kwh == pytest.approx([30 / hours] * hours)


def test_long_session_charges_only_at_its_start(read_contents):
    series = read_contents(HEADER + "2024-06-14 08:00,2024-06-16 08:00,10\n", minutes=60).series[
        "site"
    ]

    assert series.kwh == pytest.approx([10 / 3] * 3)


def test_session_energy_limit_scales_with_the_data(read_contents):
    cars = (
        "".join(build_daily_sessions("2024-06-10", 4)) + "2024-06-14 08:00,2024-06-14 18:00,900\n"
    )
    lorries = "".join(row[:-1] + "0\n" for row in build_daily_sessions("2024-06-10", 4))

    assert read_contents(HEADER + cars).rejected == {Reason.TOO_LARGE: RowTotals(1, 900)}
    assert not read_contents(HEADER + lorries + "2024-06-14 08:00,2024-06-14 18:00,400\n").rejected


SESSIONS = st.lists(
    st.tuples(
        st.sampled_from("AB"), st.integers(0, 3000), st.integers(0, 900), st.integers(-5, 600)
    ),
    min_size=1,
    max_size=12,
)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(SESSIONS, st.randoms(use_true_random=False), st.sampled_from([15, 30, 60]))
def test_energy_is_conserved_in_any_row_order(read_contents, sessions, random, minutes):
    base = datetime(2024, 10, 26, 0, 0, 20, tzinfo=UTC)
    rows = [
        f"{site},{base + timedelta(minutes=offset)},"
        f"{base + timedelta(minutes=offset + duration)},{kwh / 10}\n"
        for site, offset, duration, kwh in sessions + sessions[:2]
    ]
    one, other = (
        read_contents("site," + HEADER + "".join(order), timezone="Europe/Berlin", minutes=minutes)
        for order in (rows, random.sample(rows, len(rows)))
    )

    all_totals = [one.accepted, *one.rejected.values()]
    assert sum(totals.row_count for totals in all_totals) == len(rows)
    assert sum(t.kwh for t in all_totals) == pytest.approx(
        sum(float(r.split(",")[3]) for r in rows)
    )
    assert one.accepted.kwh == pytest.approx(sum(max(0, kwh) for *_, kwh in set(sessions)) / 10)
    assert sum(series.kwh.sum() for series in one.series.values()) == pytest.approx(
        one.accepted.kwh
    )
    assert one.site_ids == other.site_ids
    for site, series in one.series.items():
        assert series.kwh == pytest.approx(other.series[site].kwh)


def test_sessions_on_the_hour_are_not_mistaken_for_a_series(read_contents):
    rows = [f"2024-06-14 {hour}:00,2024-06-14 {hour + 1}:00,7\n" for hour in range(10, 15)]

    assert read_contents(
        HEADER + "".join(rows) + rows[0].replace(",7", ",5")
    ).accepted == RowTotals(6, 40)


def test_a_site_renamed_between_two_exports_counts_once(read_contents):
    old = (
        "site,charger,start,end,kwh\nDepot,CP-01,2024-06-14 10:03,2024-06-14 11:00,5\n"
        "Mall,CP-02,2024-06-14 12:03,2024-06-14 13:00,2\n"
    )

    assert read_contents(old, old.replace("Depot", "North depot")).accepted == RowTotals(2, 7)

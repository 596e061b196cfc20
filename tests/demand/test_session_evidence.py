"""Charging times, meter readings, receipt times and card identifiers in session exports."""

import json

import numpy as np
import pytest

from chargefed.demand.reading import RowTotals
from chargefed.demand.records import Reason
from chargefed.runtime.errors import InputError

ZONE = "Europe/Berlin"
READINGS_HEADER = "transactionId,chargeBoxId,start,stop,meterStart,meterStop"


def build_sessions(header, *templates, day_count=6):
    """Format the templates in turn, one per day, with the date `d` and the day's index `n`."""
    rows = (
        templates[n % len(templates)].format(d=f"2025-05-{13 + n}", n=n) for n in range(day_count)
    )
    return "\n".join([header, *rows, ""])


def format_utc(hour):
    return f"2025-05-13T{hour:02}:00:00"


def build_ocpi_session(**overrides):
    periods = [(8, "PARKING_TIME", 2), (10, "ENERGY", 12), (11, "PARKING_TIME", 5)]
    return {
        "country_code": "DE",
        "party_id": "ABC",
        "id": "1",
        "start_date_time": format_utc(8),
        "end_date_time": format_utc(16),
        "kwh": 12,
        "charging_periods": [
            {"start_date_time": format_utc(hour), "dimensions": [{"type": name, "volume": volume}]}
            for hour, name, volume in periods
        ],
        "status": "COMPLETED",
    } | overrides


def build_sampled_session(energies):
    samples = [
        {"Timestamp": f"{format_utc(9 + n)}Z", "Energy": kwh} for n, kwh in enumerate(energies)
    ]
    times = {"StartDateTime": f"{format_utc(8)}Z", "EndDateTime": f"{format_utc(16)}Z"}
    return json.dumps({"Data": [times | {"Energy": 12, "EnergyDetails": samples}]})


CHARGING_AT_NOON = {
    "a short duration": "Created,Finished,Energy (kWh),Duration\n"
    "2025-05-13 12:00,2025-05-13 18:00,12,1h0m0s\n",
    "charging beside the connection": "Plugged in,Charge start,Charge end,Unplugged,kWh\n"
    "2025-05-13 10:00,2025-05-13 12:00,2025-05-13 13:00,2025-05-13 18:00,12\n",
    "a transfer period": json.dumps(
        {
            "sessionStart": f"{format_utc(6)}Z",
            "sessionEnd": f"{format_utc(16)}Z",
            "sessionEnergy": 12,
            "firstEnergyTransferPeriodStart": f"{format_utc(10)}Z",
            "lastEnergyTransferPeriodEnd": f"{format_utc(11)}Z",
        }
    ),
    "OCPI periods in UTC without Z": json.dumps({"data": [build_ocpi_session()]}),
    "samples": build_sampled_session([0, 0, 12, 0]),
    "cumulative samples": build_sampled_session([0, 0, 12, 12, 12]),
}


@pytest.mark.parametrize("name", CHARGING_AT_NOON)
def test_energy_falls_in_the_stated_charging_time(read_contents, get_kwh_between, name):
    series = read_contents(CHARGING_AT_NOON[name], timezone=ZONE).series["site"]

    assert get_kwh_between(series, "2025-05-13T10:00Z", "2025-05-13T11:00Z").tolist() == [3] * 4
    assert np.nansum(series.kwh) == 12


def test_invalid_session_is_rejected(read_contents):
    sessions = [build_ocpi_session(), build_ocpi_session(id="2", kwh=5, status="INVALID")]

    dataset = read_contents(json.dumps(sessions))

    assert dataset.rejected == {Reason.CANCELLED: RowTotals(1, 5)}


@pytest.mark.parametrize(("gap_kwh", "expected_kwh"), [(0, 40), (100, 60)])
def test_readings_replace_energy_only_if_they_are_continuous(read_contents, gap_kwh, expected_kwh):
    rows = [
        f"2025-05-1{n} 08:03,2025-05-1{n} 12:00,{reading},{reading + 10},{kwh}\n"
        for n, kwh in enumerate([10, 30, 10, 10])
        for reading in [n * (10 + gap_kwh)]
    ]

    dataset = read_contents("start,end,Meter start (kWh),Meter end (kWh),kWh\n" + "".join(rows))

    assert dataset.accepted.kwh == expected_kwh
    assert "1 rows have energy that differs from their meter readings" in dataset.notes[0]


def test_energy_only_between_sessions_is_refused(read_contents):
    text = build_sessions(READINGS_HEADER, "{n},A,{d} 08:03,{d} 11:00,{n}0000,{n}0000")

    with pytest.raises(InputError, match="50 kWh metered between sessions"):
        read_contents(text)


def test_next_reading_closes_a_session_without_a_stop(read_contents):
    text = (
        f"{READINGS_HEADER}\n1,A,2025-05-13 08:03,,1000,\n"
        "2,B,2025-05-13 09:03,2025-05-13 10:00,0,500\n"
        "3,A,2025-05-13 12:03,2025-05-13 13:00,8000,11000\n"
    )

    assert read_contents(text).accepted == RowTotals(3, 10.5)


@pytest.mark.parametrize(
    ("zone", "received", "expected_hour"),
    [(ZONE, 11, 8), ("America/Chicago", 18, 15), (ZONE, 13, 10), (ZONE, 15, 10)],
)
def test_receipt_times_reveal_local_time_marked_as_utc(
    read_contents, zone, received, expected_hour
):
    text = build_sessions(
        "start,end,kwh,received_at", f"{{d}}T10:00:00Z,{{d}}T13:00:00Z,9,{{d}}T{received}:00:20Z"
    )

    dataset = read_contents(text, timezone=zone)

    assert dataset.series["site"].start % 86400 == expected_hour * 3600
    assert any("clock error" in note for note in dataset.notes) == (expected_hour != 10)


TIMES = "{d} 08:03,{d} 11:00,9"
CARD_EXPORTS = {
    "an identifier": build_sessions("start,end,kwh,Identifier", TIMES + ",C0FFEE{n}"),
    "a vehicle": build_sessions("start,end,kwh,Vehicle ID", TIMES + ",C0FFEE{n}"),
    "a reused transaction id": build_sessions("start,end,kwh,Transaction ID", TIMES + ",C0FFEE"),
    "a UID as the id": build_sessions("start,end,kwh,ID", TIMES + ",04C0FFEE11228{n}"),
    "the card within the transaction id": build_sessions(
        "start,end,kwh,Transaction ID,idTag", TIMES + ",T{n}-C0FFEE-X{n},c0ffee-x{n}"
    ),
    "reordered under a second header": build_sessions(
        "site,card,start,end,kwh", "A,C0FFEE," + TIMES
    )
    + build_sessions("card,site,start,end,kwh", "C0FFEE,A," + TIMES),
}


@pytest.mark.parametrize("name", CARD_EXPORTS)
def test_card_identifiers_do_not_reach_the_records(read_contents, name):
    dataset = read_contents(CARD_EXPORTS[name])

    assert dataset.accepted == RowTotals(6, 54)
    assert "C0FFEE" not in (dataset.records.write_csv() + repr(dataset.notes)).upper()


def test_columns_reordered_without_a_header_are_refused(read_contents):
    text = build_sessions(
        "site,card,start,end,kwh", "Depot,C0FFEE," + TIMES, "C0FFEF,Depot," + TIMES
    )

    with pytest.raises(InputError, match="order of its columns") as error_info:
        read_contents(text)
    assert "C0FFE" not in str(error_info.value)


@pytest.mark.parametrize(
    "last_members",
    [{"voided": True}, {"voided": True, "x": float("nan")}, {"voided": True, "place": []}],
)
def test_key_in_only_the_last_json_line_is_read(read_contents, last_members):
    session = {"start": "2025-05-13T08:03Z", "kwh": 1, "place": {"site": "A"}}
    sessions = [session | {"id": n} for n in range(6000)]
    sessions[-1] |= last_members

    dataset = read_contents("\n".join(map(json.dumps, sessions)))

    assert dataset.site_ids == ["A"]
    assert dataset.rejected == {Reason.CANCELLED: RowTotals(1, 1)}


@pytest.mark.parametrize("line", ['{"id": 7, "place": {"site": "A"', "no JSON", '{"id": x}'])
def test_invalid_line_after_the_first_batch_is_reported(read_contents, line):
    lines = [json.dumps({"start": "2025-05-13T08:03Z", "kwh": 1, "place": {"site": "A"}})] * 6000
    lines[5500] = line

    with pytest.raises(InputError, match="line 5501"):
        read_contents("\n".join(lines))

"""One simulated load, two days of quarter-hours, as portals and meters write it."""

import io
import json
import re
import shlex
from datetime import UTC, datetime, timedelta
from itertools import accumulate, pairwise
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import xlsxwriter

from chargefed.demand.flags import parse_read_options
from chargefed.demand.records import Reason
from chargefed.runtime.errors import InputError

ZONE = "Europe/Berlin"
MIDNIGHT = datetime(2025, 5, 19, tzinfo=ZoneInfo(ZONE))
STEP = timedelta(minutes=15)
KWH = [0.06 + (24 <= n % 96 < 70) * (1.5 + 0.3 * (n * 7 % 5)) for n in range(192)]
DAYS = [(MIDNIGHT + timedelta(days=d), KWH[96 * d : 96 * (d + 1)]) for d in range(2)]
READINGS = list(accumulate(KWH, initial=5000))
CLOCKS = [f"{n // 4:02}:{n % 4 * 15:02}" for n in range(97)]


def build_intervals(header, *templates, decimal_comma=False):
    """Format each template per interval, with start `s`, end `e`, `kwh`, `kw`, `wh` and others."""
    lines = []
    for n, kwh in enumerate(KWH):
        start, is_day = MIDNIGHT + n * STEP, 28 <= n % 96 < 88
        numbers = {"kwh": kwh, "kw": 4 * kwh, "third": kwh / 3, "twice": 2 * kwh, "x": n % 7 / 4}
        fields = {
            name: f"{value:.4f}".replace(".", "," if decimal_comma else ".")
            for name, value in numbers.items()
        }
        fields |= {
            "s": start, "e": start + STEP, "wh": round(1000 * kwh), "w": round(4000 * kwh),
            "third_wh": round(1000 * kwh / 3), "number": n % 96 + 1, "mwh": f"{kwh / 1000:.7f}",
            "day": fields["kwh"] if is_day else "", "night": "" if is_day else fields["kwh"],
            "tariff": "Day" if is_day else "Night", "end_clock": CLOCKS[n % 96 + 1],
        }  # fmt: skip
        lines += [template.format(**fields) for template in templates]
    return "\n".join([header, *lines, ""])


def build_readings(header, *templates):
    lines = [
        template.format(
            s=(MIDNIGHT + n * STEP).isoformat(),
            kwh=f"{kwh:.4f}",
            wh=round(1000 * kwh),
            half=f"{kwh / 2:.4f}",
            third=round(1000 * kwh / 3),
            other=70_000 + 900 * n,
        )
        for n, kwh in enumerate(READINGS)
        for template in templates
    ]
    return "\n".join([header, *lines, ""])


def build_day_rows(header, template, separator=","):
    rows = (
        template.format(d=day, values=separator.join(f"{v:.2f}" for v in values), total=sum(values))
        for day, values in DAYS
    )
    return "\n".join([header, *rows, ""])


def build_workbook(text):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content) as workbook:
        sheet = workbook.add_worksheet()
        for row, line in enumerate(text.splitlines()):
            cells = line.split(",")
            sheet.write_row(row, 0, [float(c) if re.fullmatch(r"[\d.]+", c) else c for c in cells])
    return content.getvalue()


S, E = "{s:%Y-%m-%d %H:%M}", "{e:%Y-%m-%d %H:%M}"
REGISTER = "Energy.Active.Import.Register"
OCPP_HEADER = "chargeBoxId,connectorId,timestamp,measurand,phase,location,unit,value"

READABLE = {
    "feed-in rows with alternating tariffs": build_intervals(
        "From;Until;EAN;Register;Volume;Unit",
        S + ";" + E + ';="541400000000000007";Offtake {tariff};{kwh};kWh',
        S + ";" + E + ';="541400000000000007";Injection {tariff};{x};kWh',
        decimal_comma=True,
    ),
    "feed-in and reactive rows, German": build_intervals(
        "Beginn;Richtung;Wert;Einheit",
        S + ";Einspeisung;{x};kWh",
        S + ";Bezug;{kwh};kWh",
        S + ";Bezug;{x};kvarh",
    ),
    "OBIS rows": build_intervals(
        "Zählpunkt;OBIS;von;Wert",
        "DE0001;1-1:1.29.0;" + S + ";{kwh}",
        "DE0001;1-1:2.29.0;" + S + ";{x}",
        "DE0001;1-1:5.29.0;" + S + ";{x}",
    ),
    "power in a row label, newest first": "MPRN,Read Value,Read Type,Read Date and End Time\n"
    + "\n".join(
        build_intervals(
            "",
            "10000000001,{kw},Active Import Interval (kW),{e:%d-%m-%Y %H:%M}",
            "10000000001,{x},Active Export Interval (kW),{e:%d-%m-%Y %H:%M}",
        ).split("\n")[::-1]
    ),
    "gas rows in kWh": build_intervals(
        "Start,Fuel,Consumption (kWh)", S + ",Gas,{twice}", S + ",Electricity,{kwh}"
    ),
    "water rows known by their unit": build_intervals(
        "Start,Meter,Value,UOM", S + ",71,{kwh},KWH", S + ",72,{x},m³"
    ),
    "energy and power rows": build_intervals("start,value,unit", S + ",{kw},kW", S + ",{wh},Wh"),
    "channels as the charger column": build_intervals(
        "start,Channel,kWh", S + ",Import,{kwh}", S + ",Export,{x}"
    ),
    "a charging mode is not a quantity": build_intervals("start,Mode,kWh", S + ",{tariff},{kwh}")
    .replace("Day", "solar")
    .replace("Night", "fast"),
    "a supplier is not a quantity": build_intervals(
        "start,Supplier,kWh", S + ",Northern Gas,{kwh}"
    ),
    "tariff, feed-in and temperature columns": build_intervals(
        "tijd;afname_piek;afname_dal;injectie_piek;injectie_dal;buitentemperatuur",
        E + ";{day};{night};{x};;17,5",
        decimal_comma=True,
    ),
    "numbered tariffs and gas": build_intervals(
        "Start,Electricity 1 (Low Tariff),Electricity 2 (High Tariff),Electricity 1 Returned,Gas",
        S + ",{night},{day},{x},{x}",
    ),
    "tariffs beside their total": build_intervals(
        "Start,Verbrauch HT (kWh),Verbrauch NT (kWh),Verbrauch gesamt (kWh)",
        S + ",{day},{night},{kwh}",
    ),
    "tariffs alone": build_intervals("Start,HP,HC", S + ",{day},{night}"),
    "reactive and apparent columns": build_intervals(
        "Start,kVArh,kWh,kVAh,Voltage (V),Cost", S + ",{x},{kwh},{twice},231.2,{x}"
    ),
    "Spanish hours to 24:00": build_intervals(
        "CUPS;Fecha;Hora;AE_kWh;AS_KWh;REAL/ESTIMADO",
        "ES0031000000000001AB;{s:%d/%m/%Y};{end_clock};{kwh};{x};R",
        decimal_comma=True,
    ),
    "midnight under the previous date": build_intervals(
        "Date,Time,kWh", "{s:%Y-%m-%d},{e:%H:%M},{kwh}"
    ),
    "interval ending": build_intervals(
        "Date,Interval Ending,kWh", "{s:%m/%d/%Y},{end_clock},{kwh}"
    ),
    "numbered periods": build_intervals("Date,Period,kWh", "{s:%Y-%m-%d},{number},{kwh}"),
    "ranges of times": build_intervals(
        "Datum;Zeit;Verbrauch (kWh)", "{s:%d.%m.%Y};{s:%H:%M} - {e:%H:%M};{kwh}"
    ),
    "meter number beside power": build_intervals(
        "Contador,Data,Hora,Consumo (kW)", "4711,{e:%Y/%m/%d,%H:%M},{kw}"
    ),
    "meter number beside an unlabelled value": build_intervals(
        "Meter,Start,Value", "0012345678," + S + ",{kwh}"
    ),
    "two meter numbers are one site": build_intervals(
        "EAN,Start,kWh",
        "871000000000000011," + S + ",{third}",
        "871000000000000012," + S + ",{third}",
        "871000000000000013," + S + ",{third}",
    ),
    "phase columns in Wh": build_intervals(
        "Timestamp,Energy (L1) (Wh),Energy (L2) (Wh),Energy (L3) (Wh)", S + ",{third_wh}" * 3
    ),
    "phase columns beside their total": build_intervals(
        "time,Phase A kWh,Phase B kWh,Phase C kWh,Total energy (kWh)", S + ",{third}" * 3 + ",{kwh}"
    ),
    "phase rows beside their total": build_intervals(
        "start,Line,kWh", *(f"{S},L{n},{{third}}" for n in "123"), S + ",Total,{kwh}"
    ),
    "a total among chargers": build_intervals(
        "start,charger,kWh", *(f"{S},Bay {n},{{third}}" for n in "123"), S + ",Main meter,{kwh}"
    ),
    "unit in a title table": build_intervals(
        "Compteur;Grandeur;Unité;Pas\n0001;Consommation;W;\nHorodate;Valeur",
        "{e:%Y-%m-%dT%H:%M%:z};{w}",
    ),
    "unit in a title table, before a number": build_intervals(
        "Compteur;Grandeur;Unité;Pas\n0001;Consommation;W;15\nHorodate;Valeur",
        "{e:%Y-%m-%dT%H:%M%:z};{w}",
    ),
    "unit in a title line": build_intervals(
        "Lastgang\nAnschlussleistung: 30 kW\nWerte in Wh\n\nBeginn;Wert", S + ";{wh}"
    ),
    "unit in an unnamed column": build_intervals("Start,Value,", S + ",{mwh},MWh"),
    "unit in a JSON envelope": json.dumps(
        {
            "unit": "Wh",
            "readings": [
                {"start": (MIDNIGHT + n * STEP).isoformat(), "value": round(1000 * kwh)}
                for n, kwh in enumerate(KWH)
            ],
        }
    ),
    "day rows with ranges": build_day_rows(
        ";".join(["Giorno", *(f"{a}-{b}" for a, b in pairwise(CLOCKS))]),
        "{d:%d/%m/%Y};{values}",
        ";",
    ),
    "day rows with ends and a total": build_day_rows(
        ",".join(["MPAN,Date,Total kWh", *CLOCKS[1:-1], "00:00"]),
        "1200000000001,{d:%d/%m/%Y},{total:.2f},{values}",
    ),
    "day rows with a total of any name": build_day_rows(
        ",".join(["Date,Consumption", *CLOCKS[:-1]]), "{d:%Y-%m-%d},{total:.0f},{values}"
    ),
    "day rows with numbers": build_day_rows(
        ",".join(["Date", *(f"Q{n}" for n in range(1, 97))]), "{d:%Y-%m-%d},{values}"
    ),
    "day rows per quantity, in a workbook": build_workbook(
        build_day_rows(
            ",".join(["Site report\nDate,Type", *CLOCKS[:-1]]),
            "{d:%Y-%m-%d},Import,{values}\n{d:%Y-%m-%d},Reactive import,{values}",
        )
    ),
    "timestamps across the header": "\n".join(
        [
            ",".join(["entity,unit", *((MIDNIGHT + n * STEP).isoformat() for n in range(192))]),
            ",".join(["sensor.gas,m³", *["0.5"] * 192]),
            ",".join(["sensor.wallbox,kWh", *map(str, KWH)]),
        ]
    ),
    "blocks of generation and consumption": "".join(
        build_intervals(f"\nReadings: Energy {name}\nPeriod,Usage (kWh)", f"{S} to {E},{{{field}}}")
        for name, field in [("Generation", "x"), ("Consumption", "kwh")]
    ),
    "a block with reordered columns": "".join(
        [
            *build_intervals("start,kwh,cost", S + ",{kwh},{x}").splitlines(True)[:97],
            "cost,start,kwh\n",
            *build_intervals("", "{x}," + S + ",{kwh}").splitlines(True)[97:],
        ]
    ),
    "tariff registers": build_readings(
        "time,1.8.1 (kWh),1.8.2 (kWh),2.8.0 (kWh)", "{s},{half},{half},{other}"
    ),
    "tariff registers with words": build_readings(
        "time,Import T1 kWh,Import T2 kWh,Export T1 kWh,Export T2 kWh,L1 max W",
        "{s},{half},{half},{other},{other},3000",
    ),
    "register rows": build_readings(
        "time,Register,Reading (kWh)", "{s},1.8.1,{half}", "{s},1.8.2,{half}", "{s},2.8.0,{other}"
    ),
    "connector 0": build_readings(
        OCPP_HEADER,
        f"A,0,{{s}},{REGISTER},,,kWh,{{kwh}}",
        f"A,1,{{s}},{REGISTER},,,kWh,{{half}}",
        f"A,2,{{s}},{REGISTER},,,kWh,{{half}}",
    ),
    "a constant connector 0": build_readings(
        OCPP_HEADER, f"A,0,{{s}},{REGISTER},,,Wh,0", f"A,1,{{s}},{REGISTER},,,Wh,{{wh}}"
    ),
    "inlet and outlet": build_readings(
        OCPP_HEADER,
        f"A,1,{{s}},{REGISTER},,Inlet,Wh,{{other}}",
        f"A,1,{{s}},{REGISTER},,Outlet,Wh,{{wh}}",
        "A,1,{s},SoC,,EV,Percent,50",
    ),
    "phase registers": build_readings(
        OCPP_HEADER, *(f"A,1,{{s}},{REGISTER},L{n}-N,Outlet,Wh,{{third}}" for n in "123")
    ),
    "phase registers beside their total": build_readings(
        OCPP_HEADER,
        *(f"A,1,{{s}},{REGISTER},L{n},,Wh,{{third}}" for n in "123"),
        f"A,1,{{s}},{REGISTER},,,Wh,{{wh}}",
    ),
    "a multiplier": build_readings(
        "evseId,timestamp,measurand,unitOfMeasure.unit,unitOfMeasure.multiplier,value",
        f"1,{{s}},{REGISTER},Wh,3,{{kwh}}",
    ),
}

# Content, cause, and the number of offers ("... if not") that override the suspicion.
RESOLVABLE = {
    "Wh labelled kWh at a connector": (
        build_readings(OCPP_HEADER, f"A,1,{{s}},{REGISTER},,,kWh,{{wh}}"), "looks like Wh", 1,
    ),
    "W labelled kW": (build_intervals("start,Power (kW)", S + ",{w}"), "looks like W,", 1),
    "kW labelled W": (build_intervals("start,Power (W)", S + ",{kw}"), "looks like kW,", 1),
    "unlabelled Wh in a column per site": (
        build_intervals("start,Depot,Mall", S + ",{wh},0"), "looks like Wh", 1,
    ),
    "an unknown header beside gas and a meter number": (
        build_intervals("start,Meter,Áram,Gas", S + ",00123456,{kwh},{x}"), "clearly the energy", 0,
    ),
    "an unknown header with a unit column": (
        build_intervals("start,Áram,Unit,Temperature", S + ",{wh},Wh,{x}"), "clearly the energy", 0,
    ),
    "equal columns in Wh": (
        build_intervals("start,Import (Wh),Usage (Wh)", S + ",{wh},{wh}.0"), "several columns", 0,
    ),
    "overlapping series": (
        build_intervals("start,Type,kWh", S + ",Consumption,{kwh}", S + ",Grid import,{kwh}"),
        "may overlap",
        0,
    ),
}  # fmt: skip

UNREADABLE = {
    "a forecast": (build_intervals("start,mean,q10,q90,bid", S + ",{kwh}" * 4), "is a forecast"),
    "only feed-in rows": (build_intervals("start,Type,kWh", S + ",Feed-in,{x}"), "no electricity"),
    "only gas by its unit": (build_intervals("start,Usage,Unit", S + ",{x},m3"), "no electricity"),
    "only gas by its title": (
        build_intervals("Gas consumption\nstart,Value,Quality", S + ",{x},ok"),
        "title says",
    ),
    "only a feed-in column": (
        build_intervals("start,Teruglevering (kWh),Temperatuur", S + ",{x},{x}"),
        "kwh=HEADER",
    ),
    "a second table": (
        build_intervals("start,kwh", S + ",{kwh}") + build_intervals("Zeit,Gas", S + ",{x}"),
        "several tables in one file",
    ),
    "a short NEM12 day": ("200,N1,E1,E1,E1,,1,KWH,30,\n300,20250519,1,2,A,,,\n", "line 2.*NEM12"),
}


def assert_true_load(dataset):
    series = dataset.series[dataset.site_ids[0]]
    assert series.start == MIDNIGHT.timestamp()
    assert series.kwh == pytest.approx(KWH, abs=0.004)
    assert dataset.accepted.kwh == pytest.approx(sum(KWH), rel=1e-3)


def parse_offered_options(message):
    flags = re.findall(r"--(column|unit|select|stamps) ('[^']*'|[^\s.]+)", message)
    values = ((name, shlex.split(value)[0]) for name, value in flags)
    return [
        dict(parse_read_options(**{name: [value] if "=" in value else value}))
        for name, value in values
    ]


@pytest.mark.parametrize("name", READABLE)
def test_download_needs_no_option(read_contents, name):
    dataset = read_contents(READABLE[name], timezone=ZONE)

    assert dataset.site_ids == ["site"]
    assert_true_load(dataset)


@pytest.mark.parametrize("name", RESOLVABLE)
def test_offered_options_give_the_true_load(read_contents, name):
    content, cause, alternative_count = RESOLVABLE[name]

    with pytest.raises(InputError, match=cause) as error_info:
        read_contents(content, timezone=ZONE)

    message = str(error_info.value)
    offers = parse_offered_options(message.partition("; if the values are mean power")[0])
    assert message.count("if not") == alternative_count < len(offers)
    for options in offers[: len(offers) - alternative_count]:
        assert_true_load(read_contents(content, timezone=ZONE, **options))


@pytest.mark.parametrize("name", UNREADABLE)
def test_file_without_readable_demand_is_refused(read_contents, name):
    content, cause = UNREADABLE[name]

    with pytest.raises(InputError, match=cause):
        read_contents(content, timezone=ZONE)


def test_partial_day_of_possible_end_stamps_requires_the_option(read_contents):
    text = "".join(build_intervals("time,kwh", E + ",{kwh}").splitlines(True)[:150])

    with pytest.raises(InputError, match="--stamps end if so, or --stamps start"):
        read_contents(text, timezone=ZONE)
    for stamps, start in [("end", MIDNIGHT), ("start", MIDNIGHT + STEP)]:
        series = read_contents(text, timezone=ZONE, stamps=stamps).series["site"]
        assert series.start == start.timestamp()
        assert series.kwh == pytest.approx(KWH[:149])


@pytest.mark.parametrize(("day", "hour_count"), [("2025-03-30", 23), ("2025-10-26", 25)])
@pytest.mark.parametrize("style", ["instant", "wall clock", "number", "day row"])
def test_hour_ending_across_a_clock_change(read_contents, day, hour_count, style):
    zone = ZoneInfo(ZONE)
    first = (datetime.fromisoformat(day).replace(tzinfo=zone) - timedelta(days=1)).astimezone(UTC)
    kwh = [n % 7 + 1 for n in range(24 + hour_count)]
    rows = []
    for n, value in enumerate(kwh):
        start, end = ((first + timedelta(hours=n + k)).astimezone(zone) for k in (0, 1))
        stamp = {
            "instant": f"{end:%Y-%m-%d,%H:%M}",
            "wall clock": f"{start:%Y-%m-%d},{start.hour + 1}:00",
        }.get(style, f"{start:%Y-%m-%d},{n + 1 if n < 24 else n - 23}")
        rows.append(f"{stamp},{value}\n")
    text = "Date,Hour Ending,kWh\n" + "".join(rows)
    if style == "day row":
        cells = [",".join([*map(str, part), "", ""][:25]) for part in (kwh[:24], kwh[24:])]
        header = ",".join(f"H{n}" for n in range(1, 26))
        text = f"Date,{header}\n{rows[0][:10]},{cells[0]}\n{day},{cells[1]}\n"

    series = read_contents(text, timezone=ZONE, minutes=60).series["site"]

    assert (series.start, series.kwh.tolist()) == (first.timestamp(), kwh)


def test_nem12_sums_import_streams_in_standard_time(read_contents):
    def format_stream(suffix, unit, value, quality="A"):
        values = ",".join([str(value)] * 48)
        return f"200,NMI1,E1E2B1Q1,1,{suffix},,7,{unit},30,\n300,20250115,{values},{quality},,,,\n"

    streams = [("E1", "KWH", 2), ("B1", "KWH", 9), ("Q1", "KVARH", 9), ("E2", "WH", 500, "V")]
    text = "100,NEM12,202501160000,A,B\n" + "".join(format_stream(*s) for s in streams)

    dataset = read_contents(
        text + "400,1,46,A,,\n400,47,48,N,,\n900\n", timezone="Australia/Sydney", minutes=30
    )

    series = dataset.series["site"]
    assert series.start == datetime(2025, 1, 14, 14, tzinfo=UTC).timestamp()
    assert series.kwh[:46].tolist() == [2.5] * 46
    assert dataset.rejected[Reason.NOT_DEMAND].row_count == 96


@pytest.mark.parametrize("has_next_row", [True, False])
def test_one_row_in_the_skipped_hour_does_not_refuse_the_file(read_contents, has_next_row):
    clocks = [*CLOCKS[:9], *CLOCKS[13 - has_next_row : 20]]
    text = "start,kwh\n" + "".join(f"2025-03-30 {clock},1\n" for clock in clocks)

    dataset = read_contents(text, timezone=ZONE)

    assert dataset.series["site"].kwh.tolist() == [1] * 16
    assert list(dataset.rejected) == [Reason.SKIPPED_HOUR] * has_next_row


def test_one_row_with_too_many_fields_is_skipped(read_contents):
    lines = build_intervals("start,kwh", S + ",{kwh}").splitlines()
    lines[150] += ",5"

    dataset = read_contents("\n".join([*lines, ""]), timezone=ZONE)

    assert np.flatnonzero(np.isnan(dataset.series["site"].kwh)).tolist() == [149]
    assert "line 151 has more fields" in dataset.notes[0]


def test_sites_exclude_other_quantities_and_their_total(read_contents):
    text = build_intervals(
        "start,Water Street,Solar Park,Campus,Outside temperature", S + ",{kwh},{kwh},{twice},21.5"
    )

    dataset = read_contents(text, timezone=ZONE)

    assert dataset.site_ids == ["Solar Park", "Water Street"]
    assert dataset.accepted.kwh == pytest.approx(2 * sum(KWH))


@pytest.mark.parametrize("noise", [[0.01, -0.02, 0.02], [0.01, 0.02, 0.01]])
def test_noisy_dead_meter_equals_one_with_zeros(read_contents, noise):
    def read_series(dead_values):
        day = [0] * 8 + [9, 11] * 5 + [0] * 6
        rows = enumerate(day * 7 + dead_values * 32 + day)
        text = "".join(f"{MIDNIGHT + timedelta(hours=n)},{kw}\n" for n, kw in rows)
        return read_contents("start,kw\n" + text, timezone=ZONE).series["site"]

    noisy, exact = read_series(noise), read_series([0, 0, 0])

    assert len(noisy.outages) == 1
    assert np.array_equal(noisy.kwh, exact.kwh, equal_nan=True)


def test_samples_that_count_from_zero_are_offset(read_contents):
    rows = [
        f"{MIDNIGHT + timedelta(days=day) + n * STEP},Transaction.{context},{REGISTER},{wh}\n"
        for day, begin in enumerate([900_000, 906_000])
        for n, (context, wh) in enumerate(
            [("Begin", begin), ("", 1000), ("", 3000), ("End", begin + 6000)]
        )
    ]
    text = "timestamp,context,measurand,value\n" + "".join(rows)

    dataset = read_contents(text.replace("Transaction.,", "Sample.Periodic,"), timezone=ZONE)

    assert dataset.series["site"].kwh.tolist() == [1, 2, 3, *[0] * 93, 1, 2, 3]


@pytest.mark.parametrize("day_count", [1, 2])
def test_day_rows_without_a_midnight_column_require_the_option(read_contents, day_count):
    rows = [["Date", *CLOCKS[1:-1]], *([f"{d:%Y-%m-%d}", *map(str, v[:-1])] for d, v in DAYS)]
    text = "".join(",".join(row) + "\n" for row in rows[: day_count + 1])

    with pytest.raises(InputError, match="--stamps end if so"):
        read_contents(text, timezone=ZONE)
    series = read_contents(text, timezone=ZONE, stamps="end").series["site"]
    assert series.start == MIDNIGHT.timestamp()
    assert series.kwh[:95] == pytest.approx(KWH[:95])


def test_series_without_only_its_first_row_is_read_as_starts(read_contents):
    header, _, *rows = build_intervals("time,kwh", S + ",{kwh}").splitlines(True)

    series = read_contents("".join([header, *rows]), timezone=ZONE).series["site"]

    assert series.start == (MIDNIGHT + STEP).timestamp()


@pytest.mark.parametrize(
    ("time_header", "template", "cause"),
    [("Időpont", ",{kwh},{x}", "unknown language"), ("Dátum", ",{day},{night}", "alternate")],
)
def test_unknown_quantities_are_not_read_as_sites(read_contents, time_header, template, cause):
    text = build_intervals(f"{time_header},Vételezés,Betáplálás", S + template)

    with pytest.raises(InputError, match=f"{cause}.*energy=HEADER.*--kind intervals"):
        read_contents(text, timezone=ZONE)
    assert read_contents(text, columns={"energy": "Vételezés"}).site_ids == ["site"]
    assert read_contents(text, kind="intervals").site_ids == ["Betáplálás", "Vételezés"]


def test_unlabelled_watts_are_offered_as_mean_power(read_contents):
    text = build_intervals("start,value", S + ",{w}")

    with pytest.raises(InputError, match="mean power, add --unit W instead"):
        read_contents(text, timezone=ZONE)
    assert_true_load(read_contents(text, timezone=ZONE, unit="w"))

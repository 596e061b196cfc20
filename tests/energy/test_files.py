"""Price files, forecast files and the `plan` command."""

import csv
import json
import os
from datetime import date

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from typer.testing import CliRunner

from chargefed.forecasting.forecast_table import format_forecast_csv
from chargefed.planning.file_planning import read_joined_prices
from chargefed.planning.forecast_file import ForecastFile
from chargefed.planning.price_file import read_prices
from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.runtime.local_time import format_local_time, list_interval_starts
from csp_server.cli.energy import app
from tests.energy.factories import DAY, MIDNIGHT, ZONE, make_forecast, make_price_csv
from tests.support.subprocess_federation import run_command

ENTSOE_HEADER = (
    '"MTU (CET/CEST)","Area","Sequence","Day-ahead Price (EUR/MWh)",'
    '"Intraday Period (CET/CEST)","Intraday Price (EUR/MWh)"\n'
)
SITE_TOML = f'timezone = "{ZONE}"\ngrid_limit_kw = 100\n'


def format_entsoe_row(period, price, sequence="Without Sequence", area="BZN|NL"):
    return f'"{period}","{area}","{sequence}","{price}","",""\n'


def format_plain_prices(*rows):
    return "start,price\n" + "".join(f"2026-01-15 {row}\n" for row in rows)


@pytest.fixture
def parse_prices(tmp_path):
    def parse_text(text, zone=ZONE):
        (tmp_path / "prices.csv").write_text(text)
        return read_prices(tmp_path / "prices.csv", zone)

    return parse_text


@pytest.fixture
def run_plan(tmp_path):
    def run(forecasts, prices, site=SITE_TOML, *flags):
        arguments = ["--out", str(tmp_path / "out"), *flags]
        for name, text in {"forecast": forecasts, "prices": prices, "site": site}.items():
            (tmp_path / name).write_text(text)
            arguments += [f"--{name}", str(tmp_path / name)]
        run.output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
        return json.loads((tmp_path / "out" / "summary.json").read_text())

    return run


def resample_hourly(price_series, count):
    return price_series.resample(MIDNIGHT + 3600 * np.arange(count), 3600)


def test_a_missing_price_is_not_zero_and_zero_is_not_missing(parse_prices):
    price_series = parse_prices(format_plain_prices("00:00,50", "01:00,", "02:00,n/e", "03:00,0"))
    assert resample_hourly(price_series, 4) == approx([50, np.nan, np.nan, 0], nan_ok=True)
    with pytest.raises(InputError, match=r"missing for 2 of 4 intervals .2026-01-15T01:00"):
        price_series.resample_complete(MIDNIGHT + 3600 * np.arange(4), 3600, ZONE)


def test_only_auction_sequence_1_is_used(parse_prices):
    first, second = (f"15/01/2026 0{h}:00:00 - 15/01/2026 0{h + 1}:00:00" for h in (0, 1))
    rows = [(first, 95, "Sequence 2"), (first, 80, "Sequence 1"), (second, 70, "Sequence 2")]
    price_series = parse_prices(
        ENTSOE_HEADER + "".join(format_entsoe_row(*row) for row in rows), "America/Denver"
    )
    assert resample_hourly(price_series, 2) == approx([80, np.nan], nan_ok=True)


def test_hourly_and_quarter_hourly_prices_can_be_mixed(run_plan):
    load = "".join(f"{format_local_time(MIDNIGHT + 900 * n, ZONE)},1\n" for n in range(8))
    table = format_plain_prices("00:00,100", "01:00,10", "01:15,20", "01:30,30", "01:45,40")
    assert run_plan("start,mean\n" + load, table)["cost"] == approx(0.50)


@given(st.sets(st.integers(4, 19), max_size=3))
def test_absent_quarter_hours_have_no_price(tmp_path_factory, absent):
    path = tmp_path_factory.getbasetemp() / "holes.csv"
    path.write_text(
        format_plain_prices(
            *(f"{n // 4}:{n % 4 * 15:02},{n + 10}" for n in range(24) if n not in absent)
        )
    )
    price_series = read_prices(path, ZONE).resample(MIDNIGHT + 900 * np.arange(24), 900)
    assert price_series == approx(
        [np.nan if n in absent else n + 10 for n in range(24)], nan_ok=True
    )


@pytest.mark.parametrize("day", [date(2026, 3, 29), date(2025, 10, 26)])
def test_current_entsoe_layout_is_read_across_dst_changes(parse_prices, day):
    def format_timestamp(timestamp):
        text = format_local_time(timestamp, ZONE)
        label = (" (CEST)" if text.endswith("2:00") else " (CET)") * (text[11:13] in "01 02 03")
        return f"{text[8:10]}/{text[5:7]}/{text[:4]} {text[11:19]}{label}"

    starts = list_interval_starts(day, ZONE, 15)
    rows = (
        format_entsoe_row(f"{format_timestamp(start)} - {format_timestamp(start + 900)}", n)
        for n, start in enumerate(starts)
    )
    assert parse_prices(ENTSOE_HEADER + "".join(rows)).resample_complete(
        starts, 900, ZONE
    ) == approx(range(len(starts)))


def test_older_entsoe_layout_handles_repeated_and_nonexistent_hours(parse_prices):
    def format_day(text, hours):
        return "".join(
            f'"{text} 0{h}:00 - {text} 0{h + 1}:00","{10 + n}"\n' for n, h in enumerate(hours)
        )

    header = '"MTU (CET)","Day-ahead Price [EUR/MWh]"\n'
    price_series = parse_prices(
        header + format_day("31.03.2019", [0, 1, 2, 3]) + format_day("27.10.2019", [0, 1, 2, 2, 3])
    )
    assert price_series.per_mwh.tolist() == [10, 11, 13, 10, 11, 12, 13, 14]
    assert set(price_series.ends - price_series.starts) == {3600}


@pytest.mark.parametrize(
    "text",
    [
        "Datum;Uhrzeit;Preis [€/MWh]\n15.01.2026;00:00;1.050,5\n15.01.2026;01:00;-3,25\n",
        ",DA_price\n2026-01-15 01:00:00+01:00,-3.25\n2026-01-15 00:00:00+01:00,1050.5\n",
        "start,Wholesale price\n2026-01-15 00:00,1050.5\n2026-01-15 01:00,-3.25\n",
        "start (UTC+02:00),price\n2026-01-15 01:00,1050.5\n2026-01-15 02:00,-3.25\n",
        "start (UTC-0100),price\n2026-01-14 22:00,1050.5\n2026-01-14 23:00,-3.25\n",
        "time_utc,price\n2026-01-14 23:00,1050.5\n2026-01-15 00:00,-3.25\n2026-01-15 00:00,-3.25\n",
        "from,to,price\n2026-01-14 18:00,2026-01-15 01:00,1050.5\n"
        "2026-01-15 01:00,2026-01-15 07:00,-3.25\n",
    ],
)
def test_plain_price_table_variants_give_the_same_prices(parse_prices, text):
    assert resample_hourly(parse_prices(text), 2) == approx([1050.5, -3.25])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (format_plain_prices("00:00,0.12", "01:00,0.31"), "looks like per kWh"),
        ("start,price_per_wh\n2026-01-15 00:00,12\n", "wrong unit"),
        ("start (UTC+05:30),price\n2026-01-15 00:00,50\n", "whole hours"),
        ("start (UTC+530),price\n2026-01-15 00:00,50\n", "whole hours"),
        (format_plain_prices("00:00,50", "00:00,60"), "second price"),
        (format_plain_prices("00:00,", "01:00,n/e"), "every price is missing"),
        (format_plain_prices("00:00,50") + "soon,60\n", "line 3.*not a time"),
        ("start,load\n2026-01-15 00:00,50\n", "no price column"),
        ("start,price NL,price BE\n2026-01-15 00:00,50,60\n", "several price columns"),
        (
            ENTSOE_HEADER
            + format_entsoe_row("15/01/2026 00:00", 5)
            + format_entsoe_row("15/01/2026 00:00", 6, area="BE"),
            "areas",
        ),
    ],
)
def test_invalid_price_file_is_rejected_with_its_cause(parse_prices, text, cause):
    with pytest.raises(InputError, match=cause):
        parse_prices(text)


def test_british_clock_time_is_not_utc_in_summer(parse_prices):
    price_series = parse_prices("start (GMT/BST),price\n2026-07-15 12:00,50\n")
    assert format_local_time(price_series.starts[0], "UTC") == "2026-07-15T11:00:00+00:00"


@pytest.mark.parametrize(
    "window",
    [
        'start = "17:00"\nend = "20:00"\ndays = []',
        'start = 2026-01-12T17:00:00\nend = 2026-01-18T20:00:00\ndays = ["mon"]',
    ],
)
def test_ineffective_limit_window_days_are_rejected(run_plan, window):
    site = f"{SITE_TOML}[[limits]]\ngrid_limit_kw = 50\n{window}\n"
    with pytest.raises(InputError, match="days"):
        run_plan(format_forecast_csv([make_forecast("depot", 1)]), make_price_csv(DAY, 50), site)


def test_small_prices_are_accepted_when_the_header_says_mwh(parse_prices):
    assert resample_hourly(
        parse_prices("start,price_per_mwh\n2026-01-15 00:00,0.12\n"), 1
    ) == approx([0.12])


def test_the_published_files_agree_with_each_other(real_data):
    export, series = (
        read_prices(real_data / "prices" / f"{kind}-nl-2023.csv", "UTC")
        for kind in ("entsoe", "plain")
    )
    assert len(series.starts) == 8760
    assert len(export.starts) == 8759  # It lacks the repeated autumn hour.
    assert series.resample(export.starts, 3600) == approx(export.per_mwh)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (["00:00,1,1,2", "01:00,,1,2"], "line 3.*missing"),
        (["00:00,1,1,2", "01:00,-1,1,2"], "negative"),
        (["00:00,1,1,2", "01:00,1,3,2"], "in order"),
        (["00:00,1,1,2", "01:00,1,1,2", "03:00,1,1,2"], "T02:00.* is missing"),
        (["00:00,1,1,2", "00:00,2,1,2"], "twice"),
        (["00:00,1,1,2", "00:07,1,1,2"], "7 minutes"),
        (["00:00,1,1,2"], "only interval"),
    ],
)
def test_invalid_forecast_is_rejected_with_its_cause(tmp_path, rows, cause):
    path = tmp_path / "forecast.csv"
    path.write_text("start,mean,q10,q90\n" + "".join(f"2026-01-15 {row}\n" for row in rows))
    with pytest.raises(InputError, match=cause):
        ForecastFile(path).read_demand("site", ZONE)


@pytest.mark.parametrize(
    ("day", "intervals", "duration"),
    [(date(2026, 3, 29), 92, 82800), (date(2025, 10, 26), 100, 90000)],
)
def test_plan_covers_23_and_25_hour_days(run_plan, tmp_path, day, intervals, duration):
    summary = run_plan(
        format_forecast_csv([make_forecast("depot", 1, day=day, minutes=15)]),
        make_price_csv(day, 100),
    )
    output_directory = tmp_path / "out"
    assert summary["cost"] == approx(intervals * 0.1)
    assert len((output_directory / "plan.csv").read_text().splitlines()) == 1 + intervals
    profile = json.loads((output_directory / "ocpp16" / "site.json").read_text())[
        "csChargingProfiles"
    ]
    assert profile["chargingSchedule"]["duration"] == duration


def test_prices_for_another_day_write_no_output(tmp_path):
    files = {
        "forecast": format_forecast_csv([make_forecast("depot", 1)]),
        "prices": make_price_csv(date(2026, 1, 14), 50),
        "site": SITE_TOML,
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    flags = [part for name in [*files, "out"] for part in (f"--{name}", tmp_path / name)]
    assert (
        "no prices for the day needed"
        in run_command("csp_server", "plan", *flags, expected_status=2).stderr
    )
    assert not (tmp_path / "out").exists()


def test_forecast_over_seven_days_requires_the_day_flag(run_plan):
    weeks = format_forecast_csv(
        make_forecast("depot", n, day=date(2026, 1, n)) for n in range(1, 20)
    )
    with pytest.raises(InputError, match="--day"):
        run_plan(weeks, make_price_csv(DAY, 50))
    assert (
        run_plan(weeks, make_price_csv(DAY, 50), SITE_TOML, "--day", str(DAY))["demand_kwh"]
        == 15 * 24
    )


def test_unsafe_site_names_are_escaped_in_paths_csv_and_html(run_plan, tmp_path):
    names = ["..", "=1+1", "</script><b>"]
    table = format_forecast_csv(make_forecast(name, 200, status="stale") for name in names)
    summary = run_plan(table, make_price_csv(DAY, 50))
    output_directory = tmp_path / "out"
    assert {site["site"] for site in summary["sites"]} == set(names)
    assert summary["shortfall_kwh"] == approx(3 * 24 * 100)
    assert len(list(output_directory.glob("ocpp16/*/site.json"))) == 3
    assert "'=1+1" in {
        row[0] for row in csv.reader((output_directory / "plan.csv").read_text().splitlines())
    }
    assert "marked stale" in run_plan.output
    assert "cannot be served" in run_plan.output

    run_plan(table, make_price_csv(DAY, 50), SITE_TOML + 'name = "</script><b>"')
    assert "</script><b>" not in (output_directory / "plan.html").read_text()


def test_control_characters_are_removed_from_site_names(tmp_path):
    (tmp_path / "forecast.csv").write_text(format_forecast_csv([make_forecast("a\x1b[2Jb", 1)]))
    assert ForecastFile(tmp_path / "forecast.csv").site_ids == ["a [2Jb"]


def test_unicode_forms_of_a_site_name_are_one_site(tmp_path):
    rows = "caf\u00e9,2026-01-15 00:00,1\ncafe\u0301,2026-01-15 01:00,1\n"
    (tmp_path / "forecast.csv").write_text("site,start,mean\n" + rows)
    assert ForecastFile(tmp_path / "forecast.csv").site_ids == ["caf\u00e9"]


def test_a_new_plan_removes_its_old_profiles_but_not_the_users_files(run_plan, tmp_path):
    inputs = format_forecast_csv([make_forecast("depot", 1)]), make_price_csv(DAY, 50)
    run_plan(*inputs, SITE_TOML + '[[chargers]]\nid = "old"\nmax_kw = 11\n')
    (tmp_path / "out" / "ocpp16" / "mine.json").write_text("{}")
    run_plan(*inputs, SITE_TOML + '[[chargers]]\nid = "new"\nmax_kw = 11\n')
    assert {path.stem for path in (tmp_path / "out" / "ocpp16").iterdir()} == {"mine", "new"}


def test_plan_files_keep_their_released_keys(run_plan, tmp_path):
    summary = run_plan(format_forecast_csv([make_forecast("depot", 1)]), make_price_csv(DAY, 50))
    assert (tmp_path / "out" / "plan.csv").read_text().splitlines()[0] == (
        "site,start,price_per_mwh,demand_kw,charging_kw,battery_kw,grid_kw,grid_limit_kw,"
        "grid_cap_kw,safe_limit_kw,charger_limit_kw,battery_kwh,reserve_kwh,waiting_kwh,"
        "shortfall_kwh"
    )
    assert ",".join(summary) == (
        "format,cost,unmanaged_cost,peak_kw,unmanaged_peak_kw,demand_kwh,shortfall_kwh,"
        "at_risk_kwh,profile_cut_kwh,imbalance_cost,saving,demand_charge,"
        "unmanaged_demand_charge,outdated,sites,preflight,profiles,withdrawn_profiles"
    )


@pytest.mark.parametrize("zone", ["Europe/London", "America/Denver"])
def test_site_zone_that_disagrees_with_the_forecast_is_refused(run_plan, zone):
    forecast = format_forecast_csv([make_forecast("depot", 1, zone=zone)])
    with pytest.raises(InputError, match=r"is \+01:00, but the forecast's is"):
        run_plan(forecast, make_price_csv(DAY, 50, zone))


@pytest.mark.parametrize("suffix", ["Z", "+00:00"])
def test_forecast_in_utc_fits_any_zone(run_plan, suffix):
    starts = list_interval_starts(DAY, ZONE, 60)
    rows = "".join(f"{format_local_time(start, 'UTC')[:19]}{suffix},1\n" for start in starts)
    assert run_plan("start,mean\n" + rows, make_price_csv(DAY, 50))["demand_kwh"] == 24


def test_grid_limit_in_megawatts_is_refused(run_plan):
    forecast = format_forecast_csv([make_forecast("depot", 30)])
    with pytest.raises(InputError, match="kW, not MW"):
        run_plan(forecast, make_price_csv(DAY, 50), SITE_TOML.replace("100", "0.1"))


def test_last_hour_in_london_is_planned_on_a_marked_estimate(run_plan, tmp_path):
    forecast = format_forecast_csv([make_forecast("depot", 1, zone="Europe/London")])
    site = SITE_TOML.replace(ZONE, "Europe/London")
    summary = run_plan(forecast, make_price_csv(DAY, [70] + [50] * 23), site)
    assert summary["cost"] == approx(23 * 0.05 + 0.07)
    assert summary["sites"][0]["price_estimated_from"] == "2026-01-15T23:00:00+00:00"
    assert "is an estimate" in run_plan.output
    assert "is an estimate" in (tmp_path / "out" / "plan.html").read_text()


@pytest.mark.parametrize("zone", [ZONE, "Europe/London"])
def test_truncated_auction_day_is_not_estimated(run_plan, zone):
    forecast = format_forecast_csv([make_forecast("depot", 1, zone=zone)])
    truncated = "".join(make_price_csv(DAY, 50).splitlines(keepends=True)[:-1])
    with pytest.raises(InputError, match="price is missing"):
        run_plan(forecast, truncated, SITE_TOML.replace(ZONE, zone))


def test_directory_of_daily_prices_is_joined_and_the_newest_file_wins(tmp_path):
    for age, (day, price) in enumerate([(15, 60), (15, 50), (16, 70)]):
        (tmp_path / f"{age}.csv").write_text(make_price_csv(date(2026, 1, day), price))
        os.utime(tmp_path / f"{age}.csv", (MIDNIGHT - age, MIDNIGHT - age))
    assert resample_hourly(read_joined_prices(tmp_path, ZONE), 48).tolist() == [60] * 24 + [70] * 24


@pytest.mark.parametrize("name", ["plan.csv", "plan.html", "summary.json"])
def test_plan_does_not_overwrite_another_file_in_its_output_directory(run_plan, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("start,kwh\n2026-01-15 00:00,5\n")
    with pytest.raises(InputError, match=name):
        run_plan(format_forecast_csv([make_forecast("depot", 1)]), make_price_csv(DAY, 50))
    assert (tmp_path / "out" / name).read_text().startswith("start,kwh")


def test_plan_in_a_newer_format_is_not_overwritten(run_plan, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "summary.json").write_text('{"format": 2, "profiles": []}')
    with pytest.raises(ChargefedError, match="format version 2"):
        run_plan(format_forecast_csv([make_forecast("depot", 1)]), make_price_csv(DAY, 50))
    assert not (tmp_path / "out" / "plan.csv").exists()


def test_start_column_is_found_by_its_content_when_its_name_is_unknown(parse_prices):
    text = "Zeitpunkt,price\n2026-01-15 00:00,50\n2026-01-15 01:00,60\n"
    assert resample_hourly(parse_prices(text), 2) == approx([50, 60])

"""The `settlement` command on files in the provider's directory."""

from datetime import date, timedelta

import numpy as np
import pytest

from chargefed.runtime.errors import InputError
from csp_server.admin import settlement_import, settlement_service
from csp_server.admin.portfolio_service import load_portfolio
from csp_server.market.portfolio_table import format_portfolio_csv
from tests.settlement.seeding import (
    DAY,
    add_bid,
    build_profile,
    format_table,
    list_days,
    list_starts,
    run_command,
    settle_day,
    settle_month,
    write_table,
)

STARTS = list_starts(DAY)
METER = np.r_[np.full(48, 12.0), np.full(48, 9.0)]  # 96 kWh short, then 48 kWh of surplus


@pytest.fixture
def metered_provider(provider):
    add_bid(provider, DAY, 10)
    write_table(provider, "meter/june.csv", "start,kwh", STARTS, METER)
    return provider


def test_without_price_files_the_penalties_in_the_settings_apply(metered_provider):
    day = settle_day(metered_provider)

    assert (day["state"], day["position"], day["prices"]) == ("settled", "bid", "assumed")
    assert (day["bid_kwh"], day["meter_kwh"], day["imbalance_kwh"]) == (960, 1008, 144)
    assert day["cost"] == pytest.approx(144 * 0.03)
    text = run_command(metered_provider, "settlement", "--month", "2025-06").stdout
    assert "assumed prices" in text
    assert "Dual imbalance prices hold" in text
    with metered_provider.database.begin_read() as db:
        assert load_portfolio(metered_provider, db, DAY).state == "settled"


@pytest.mark.parametrize(
    ("header", "prices", "pricing", "cost"),
    [
        ("start,shortage_price,surplus_price", (150, 80), "dual", 96 * 0.05 + 48 * 0.02),
        ("start,long,short", (80, 150), "dual", 5.76),
        ("start,+ Imbalance Price [EUR/MWh],- Imbalance Price [EUR/MWh]", (80, 150), "dual", 5.76),
        (
            "start,System Sell Price,System Buy Price,Net Imbalance Volume",
            (150, 150, 7),
            "single",
            2.4,
        ),
        ("start,price", (150,), "single", 48 * 0.05),
        ("start,imbalance_price,day_ahead_price", (50, 100), "single", -48 * 0.05),
    ],
)
def test_published_prices_give_the_cost(metered_provider, header, prices, pricing, cost):
    write_table(metered_provider, "prices/day.csv", "start,price", STARTS[::4], 100)
    write_table(metered_provider, "imbalance/day.csv", header, STARTS, *prices)

    month = settle_month(metered_provider)

    (day,) = month["days"]
    assert (month["pricing"], day["prices"], month["refused_files"]) == (pricing, "published", [])
    assert day["cost"] == pytest.approx(cost)
    assert day["energy_cost"] + day["imbalance_charge"] == pytest.approx(100.8 + cost)
    assert bool(month["warnings"]) == (pricing == "single")


def test_a_missing_price_leaves_the_cost_unknown(metered_provider):
    write_table(metered_provider, "imbalance/a.csv", "start,price", STARTS, 150)
    day = settle_day(metered_provider)
    assert (day["cost"], day["imbalance_charge"]) == (None, pytest.approx(7.2))
    assert day["warnings"] == ["the day-ahead price is missing, so the cost is unknown"]


@pytest.mark.parametrize(
    ("header", "step", "value"),
    [
        ("start,position_mw", 4, 0.048),
        ("start,Volume (MWh),Price (EUR/MWh)", 1, 0.012),
        ("start,kw", 1, 48),
        ("start,traded_kwh", 4, 48),
        ("start,Wh", 1, 12_000),
    ],
)
def test_a_traded_position_replaces_the_bid(metered_provider, header, step, value):
    columns = [value, 80][: header.count(",")]
    write_table(metered_provider, "positions/a.csv", header, STARTS[::step], *columns)

    day = settle_day(metered_provider)

    assert (day["position"], day["bid_kwh"]) == ("traded", 960)
    assert [day["position_kwh"], day["shortage_kwh"], day["surplus_kwh"]] == pytest.approx(
        [1152, 0, 144]
    )


def test_the_rounded_download_is_a_position_in_either_unit(metered_provider):
    with metered_provider.database.begin_read() as db:
        portfolio = load_portfolio(metered_provider, db, DAY)

    def upload(*form):
        content = format_portfolio_csv(portfolio, *form).encode()
        settlement_import.upload_file(metered_provider, "positions", "bid.csv", content, "api")

    upload("kWh", 4)
    assert settle_day(metered_provider)["position_kwh"] == 96 * 12
    upload("MW", 0.025)
    assert settle_day(metered_provider)["position_kwh"] == pytest.approx(96 * 12.5)
    upload("MW")
    assert settle_day(metered_provider)["position_kwh"] == pytest.approx(960)

    (metered_provider.directory / "positions" / "options.toml").write_text('unit = "mwh"')
    with pytest.raises(InputError, match="cells say mw"):
        upload("MW", 0.01)


def test_a_revision_settles_again_and_withdrawing_it_restores_the_first(backend_provider):
    provider = backend_provider
    add_bid(provider, DAY, 10)
    write_table(provider, "meter/first.csv", "start,kwh", STARTS, METER)
    assert settle_day(provider)["revisions"] == []

    write_table(provider, "meter/corrected.csv", "start,kwh", STARTS[:48], 10)

    day = settle_day(provider)
    assert (day["shortage_kwh"], day["surplus_kwh"]) == (0, 48)
    assert [revision["previous_kwh"] for revision in day["revisions"]] == [1008]
    run_command(provider, "imports", "--withdraw", "meter/corrected.csv")
    assert settle_day(provider)["shortage_kwh"] == 96
    assert "corrected" not in run_command(provider, "imports").stdout
    assert "withdraw-file" in run_command(provider, "audit").stdout


def test_values_outlive_a_file_that_is_overwritten_or_deleted(metered_provider):
    settle_month(metered_provider)
    next_day = DAY + timedelta(days=1)
    path = write_table(metered_provider, "meter/june.csv", "start,kwh", list_starts(next_day), 5)
    settle_month(metered_provider)
    path.unlink()

    days = settle_month(metered_provider)["days"]

    assert [(day["state"], day["meter_kwh"]) for day in days] == [
        ("settled", 1008),
        ("no-bid", 480),
    ]


@pytest.mark.parametrize("gap", ["rows", "cells", "one meter"])
def test_a_gap_is_marked_and_never_settled(provider, gap):
    add_bid(provider, DAY, 10)
    is_known = ~np.isin(np.arange(96), [40, 41])
    with_gap = np.where(is_known, METER, np.nan)
    arguments = {
        "rows": ("start,kwh", STARTS[is_known], METER[is_known]),
        "cells": ("start,kwh", STARTS, with_gap),
        "one meter": ("start,North (kWh),South (kWh)", STARTS, with_gap / 2, METER / 2),
    }
    write_table(provider, "meter/a.csv", *arguments[gap])

    month = settle_month(provider)

    (day,) = month["days"]
    assert (day["state"], day["meter_kwh"], day["cost"]) == ("incomplete", None, None)
    assert any("the first on line 42" in text for text in month["warnings"]) == (gap != "rows")
    assert "lacks 2 of 96 intervals, from 10:00" in day["warnings"][0]
    assert (month["total"]["settled_days"], month["total"]["cost"]) == (0, None)


def test_zeros_are_placeholders_unless_the_operator_accepts_them(provider):
    add_bid(provider, DAY, 10)
    write_table(provider, "meter/a.csv", "start,kwh", STARTS, 0)

    month = settle_month(provider)
    assert month["days"][0]["state"] == "frozen"
    assert "only zeros" in month["refused_files"][0]

    (provider.directory / "meter/options.toml").write_text("accept_implausible = true")
    assert settle_day(provider)["surplus_kwh"] == 960


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_a_wrong_unit_is_refused_and_revises_nothing(metered_provider, factor):
    settle_month(metered_provider)
    write_table(metered_provider, "meter/wrong.csv", "start,kwh", STARTS, factor * METER)

    month = settle_month(metered_provider)

    assert month["refused_files"][0].startswith("meter/wrong.csv: wrong unit?")
    assert month["total"]["meter_kwh"] == 1008


@pytest.mark.parametrize(("name", "is_listed"), [("wrong.csv", False), ("june.csv", True)])
def test_a_deleted_refused_file_is_listed_only_if_it_left_values(metered_provider, name, is_listed):
    settle_month(metered_provider)
    path = write_table(metered_provider, f"meter/{name}", "start,kwh", STARTS, 1000 * METER)
    assert settle_month(metered_provider)["refused_files"]

    path.unlink()

    assert (name in run_command(metered_provider, "imports").stdout) == is_listed
    assert settle_month(metered_provider)["total"]["meter_kwh"] == 1008


def test_a_mostly_estimated_bid_is_noted(provider):
    add_bid(provider, DAY, 10, estimated_share=0.75)

    assert "75% of the bid was estimated" in settle_day(provider)["notes"]


def test_power_under_an_energy_header_is_marked(provider):
    add_bid(provider, DAY, 10)
    write_table(provider, "meter/a.csv", "start,kwh", STARTS, 4 * METER)

    assert "4.2 times the expected energy" in settle_day(provider)["warnings"][0]


def test_a_wrong_zone_is_refused_until_the_options_name_it(provider):
    days = list_days(DAY, 3)
    for day in days:
        add_bid(provider, day, build_profile(day))
    arguments = "start,kwh", list_starts(*days), 1.1 * build_profile(*days)
    write_table(provider, "meter/a.csv", *arguments, zone="UTC", has_offset=False)

    (problem,) = settle_month(provider)["refused_files"]
    assert "2 h earlier" in problem
    assert 'data_timezone = "ZONE"' in problem

    (provider.directory / "meter/options.toml").write_text('data_timezone = "UTC"')
    total = settle_month(provider)["total"]
    assert (total["settled_days"], total["surplus_kwh"]) == (3, 0)


def test_a_large_pool_and_a_net_export_are_valid(provider):
    add_bid(provider, DAY, 40_000)
    write_table(provider, "meter/a.csv", "start,mwh", STARTS, np.r_[-1.5, np.full(95, 40)])

    assert settle_day(provider)["surplus_kwh"] == pytest.approx(41_500)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "meter/bad.csv"),
        (b"\x00\x01\x02" * 50, "meter/bad.csv"),
        (b"start,colour\n2025-06-10 00:00,red\n", "energy"),
        (
            format_table("start,kwh", STARTS[[0, 1, 2, 3, 3]], np.arange(5.0)).encode(),
            "second value",
        ),
    ],
)
def test_a_bad_file_is_named_and_does_not_affect_the_others(metered_provider, content, expected):
    (metered_provider.directory / "meter/bad.csv").write_bytes(content)

    month = settle_month(metered_provider)

    assert expected in month["refused_files"][0]
    assert month["total"]["settled_days"] == 1


@pytest.mark.parametrize("first_day", [date(2025, 3, 1), date(2025, 10, 1)])
def test_a_month_with_a_clock_change_agrees_with_a_plain_loop(provider, first_day):
    rng, days = np.random.default_rng(first_day.month), list_days(first_day, 31)
    starts, bid = list_starts(*days), build_profile(*days)
    meter = (bid * rng.gamma(9, 1 / 9, len(bid))).round(3)
    day_ahead = rng.uniform(-20, 150, len(bid)).round(2)
    shortage, surplus = day_ahead + rng.integers(0, 60, len(bid)), day_ahead - 12
    for day in days:
        add_bid(provider, day, build_profile(day))
    write_table(provider, "meter/a.csv", "start,kwh", starts, meter, has_offset=False)
    header = "start,shortage_price,surplus_price,day_ahead_price"
    write_table(provider, "imbalance/a.csv", header, starts, shortage, surplus, day_ahead)
    expected = 0
    for bought, used, spot, high, low in zip(bid, meter, day_ahead, shortage, surplus, strict=True):
        bill = bought * spot + (used - bought) * (high if used > bought else low)
        expected += (bill - used * spot) / 1000

    month = settle_month(provider, first_day)

    total = month["total"]
    assert (total["settled_days"], total["compared_days"], month["warnings"]) == (31, 28, [])
    assert total["cost"] == pytest.approx(expected)
    assert total["compared_cost"] < total["baseline_cost"]


def test_a_late_total_is_no_position(provider):
    add_bid(provider, DAY, 10, state="late")
    write_table(provider, "meter/a.csv", "start,kwh", STARTS, METER)

    day = settle_day(provider)

    assert (day["state"], day["bid_kwh"], day["cost"]) == ("late", None, None)


@pytest.mark.parametrize("text", ["2025-13", "2025", "June", "2025-06-01", "", "0000-01"])
def test_an_invalid_month_is_refused(text):
    with pytest.raises(InputError, match="YYYY-MM"):
        settlement_service.parse_month(text)

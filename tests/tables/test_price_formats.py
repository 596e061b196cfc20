"""The same simulated prices, in the formats of exchanges and feeds."""

import gzip
import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chargefed.planning.price_file import parse_prices
from chargefed.planning.price_formats import get_eic_code
from chargefed.planning.price_xml import PricesNotPublishedError
from chargefed.runtime.errors import InputError

ZONE = "Europe/Berlin"
MIDNIGHT = datetime(2026, 2, 17, tzinfo=ZoneInfo(ZONE))
HOUR = timedelta(hours=1)
PRICES = [60.0, 60.0, -5.5, 0.0, *(80.0 + n // 3 for n in range(20))]
HOURS = [((MIDNIGHT + n * HOUR).astimezone(UTC), price) for n, price in enumerate(PRICES)]


def build_table(header, template, prices=PRICES):
    rows = (
        template.format(
            s=MIDNIGHT + n * HOUR,
            e=MIDNIGHT + (n + 1) * HOUR,
            n=n + 1,
            p=p,
            ct=p / 10,
            kwh=p / 1000,
        )
        for n, p in enumerate(prices)
    )
    return "\n".join([header, *rows, ""])


def build_time_series(prices, minutes=60, sequence=1):
    points = "".join(
        f"<Point><position>{n + 1}</position><price.amount>{price}</price.amount></Point>"
        for n, price in enumerate(prices)
        if not n or price != prices[n - 1]
    )
    tag = "classificationSequence_AttributeInstanceComponent.position"
    end = MIDNIGHT + len(prices) * timedelta(minutes=minutes)
    return (
        f"<TimeSeries><{tag}>{sequence}</{tag}><curveType>A03</curveType><Period><timeInterval>"
        f"<start>{MIDNIGHT.isoformat()}</start><end>{end.isoformat()}</end></timeInterval>"
        f"<resolution>PT{minutes}M</resolution>{points}</Period></TimeSeries>"
    )


def build_document(*parts):
    return f'<?xml version="1.0"?><Document xmlns="urn:example">{"".join(parts)}</Document>'


def parse_text(text, **keywords):
    return parse_prices(text.encode(), "prices", ZONE, **keywords)


FORMATS = {
    "cents": build_table("start,price (ct)", "{s},{ct}"),
    "øre per kWh": build_table("Fra;Pris (øre/kWh)", "{s};{ct}"),
    "pence in a unit column": build_table("start,price,unit", "{s},{ct},p/kWh"),
    "per kWh": build_table("time_start,time_end,EUR_per_kWh", "{s},{e},{kwh}"),
    "unit in the title": build_table("Prices in ct/kWh\nstart,price", "{s},{ct}"),
    "hour ending": build_table("Delivery Date,Hour Ending,Price", "{s:%m/%d/%Y},{n:02}:00,{p}"),
    "numbered hours": build_table("Data,Ora,Prezzo", "{s:%Y%m%d},{n},{p}"),
    "end timestamps": build_table("Interval end,Price", "{e},{p}"),
    "times from and to": build_table("Datum;von;bis;Preis", "{s:%d.%m.%Y;%H:%M};{e:%H:%M};{p}"),
    "an unnamed series": build_table(",0", "{s},{p}"),
    "a date above its hours": build_table(
        "Prices\nMTU,BZN|NL,\n,Day-ahead Price,Currency\n,[EUR/MWh],\n17.02.2026,,",
        "{s:%H:%M} - {e:%H:%M},{p},EUR",
    ),
    "a row per day": "Date,{}\n2026-02-17,{}\n".format(
        ",".join(f"Hour {n}" for n in range(1, 25)), ",".join(map(str, PRICES))
    ),
    "parallel arrays": json.dumps(
        {"unix_seconds": [int(s.timestamp()) for s, _ in HOURS], "price": PRICES, "unit": "EUR/MWh"}
    ),
    "entries beside a daily mean": json.dumps(
        {
            "deliveryDateCET": "2026-02-17",
            "multiAreaEntries": [
                {"deliveryStart": str(s), "deliveryEnd": str(s + HOUR), "entryPerArea": {"NL": p}}
                for s, p in HOURS
            ],
            "areaAverages": [{"areaCode": "NL", "price": 70}],
        }
    ),
    "milliseconds": json.dumps(
        {
            "data": [
                {"start_timestamp": int(s.timestamp()) * 1000, "marketprice": p, "unit": "Eur/MWh"}
                for s, p in HOURS
            ]
        }
    ),
    "XML with two auctions": build_document(
        build_time_series([95] * 96, 15, sequence=2), build_time_series(PRICES)
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_format_gives_the_true_prices(name):
    prices = parse_text(FORMATS[name])

    assert prices.starts.tolist() == [start.timestamp() for start, _ in HOURS]
    assert set(prices.ends - prices.starts) == {3600}
    assert prices.per_mwh == pytest.approx(PRICES)


@given(st.lists(st.sampled_from([-1.5, 7, 80]), min_size=1, max_size=100))
def test_variable_block_curve_restores_repeated_prices(expected):
    content = gzip.compress(build_document(build_time_series(expected, 15)).encode())

    assert parse_prices(content, "response", ZONE).per_mwh.tolist() == expected


@pytest.mark.parametrize(
    "text",
    [
        build_table("start,Belgien [€/MWh],Deutschland/Luxemburg [€/MWh]", "{s},1,{p}"),
        build_table("start,area,price", "{s},BE,1\n{s},DE-LU,{p}"),
    ],
)
def test_several_areas_require_the_setting(text):
    with pytest.raises(InputError, match="--area"):
        parse_text(text)
    for area in ("DE-LU", get_eic_code("de-lu")):
        assert parse_text(text, area=area).per_mwh.tolist() == PRICES


def test_day_of_zeros_is_missing_but_adjacent_zeros_are_prices():
    published = [*PRICES[:-1], 0]

    prices = parse_text(build_table("start,price", "{s},{p}", published + [0] * 24))

    assert prices.per_mwh.tolist() == published


@pytest.mark.parametrize(
    ("text", "error_type", "cause"),
    [
        (build_table("start,price", "{s},0"), PricesNotPublishedError, "every price is 0"),
        (
            build_document("<Reason><text>No data</text></Reason>"),
            PricesNotPublishedError,
            "No data",
        ),
        ('{"unix_seconds": [], "price": [], "unit": "EUR/MWh"}', PricesNotPublishedError, "no rec"),
        (build_table("start,Sequence,price", "{s},Sequence 2,{p}"), InputError, "sequence 2"),
        (build_table("start,price (EUR/kWh)", "{s},{ct}"), InputError, "wrong unit"),
        (build_document(build_time_series(PRICES))[:-30], InputError, "truncated"),
        ('<?xml version="1.0"?><!DOCTYPE a><a/>', InputError, "type declaration"),
    ],
)
def test_unusable_prices_are_refused(text, error_type, cause):
    with pytest.raises(error_type, match=cause):
        parse_text(text)

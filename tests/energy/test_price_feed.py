"""Both price feeds against local servers, and the problems that price files cause."""

import asyncio
import json
from contextlib import asynccontextmanager
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from pydantic import ValidationError

from chargefed.planning.price_selection import select_plan_prices
from chargefed.planning.price_settings import PriceSettings
from chargefed.protocol.planning_messages import PriceRelay
from chargefed.runtime.errors import PeerError
from chargefed.runtime.http_client import FeedClient
from chargefed.runtime.local_time import format_local_time, list_interval_starts
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.data_sources.input_files import InputFileCache
from csp_server.data_sources.planning_relays import build_price_relay
from csp_server.data_sources.price_feed import PriceFeed
from csp_server.data_sources.price_feed_status import load_feed_error
from tests.energy.factories import DAY, MIDNIGHT, ZONE, make_price_csv
from tests.energy.stations import DAY_S, HOUR_S, write_input_file

TOKEN, AFTERNOON, TOMORROW = "secret-token-1234", MIDNIGHT + 14 * HOUR_S, DAY + timedelta(days=1)
NO_DATA_XML = (
    "<Acknowledgement_MarketDocument><Reason><code>999</code>"
    "<text>No matching data found</text></Reason></Acknowledgement_MarketDocument>"
)


def format_answer(feed, hour_count):
    """Quarter-hours from `MIDNIGHT`, priced at 10 plus the hour's index."""
    if feed == "energy-charts":
        quarters = range(4 * hour_count)
        seconds, prices = [MIDNIGHT + 900 * n for n in quarters], [10 + n // 4 for n in quarters]
        return json.dumps({"unix_seconds": seconds, "price": prices, "unit": "EUR/MWh"})
    if not hour_count:
        return NO_DATA_XML
    start, end = (format_local_time(MIDNIGHT + n * HOUR_S, "UTC")[:16] for n in (0, hour_count))
    points = "".join(
        f"<Point><position>{4 * n + 1}</position><price.amount>{10 + n}</price.amount></Point>"
        for n in range(hour_count)
    )
    return (
        "<Publication_MarketDocument><TimeSeries><currency_Unit.name>EUR</currency_Unit.name>"
        "<price_Measure_Unit.name>MWH</price_Measure_Unit.name><curveType>A03</curveType><Period>"
        f"<timeInterval><start>{start}Z</start><end>{end}Z</end></timeInterval>"
        f"<resolution>PT15M</resolution>{points}</Period></TimeSeries></Publication_MarketDocument>"
    )


class FeedServer:
    """Answers with `status` and `body`, or never if `body` is None."""

    def __init__(self):
        self.status, self.body, self.queries = 200, "", []

    async def handle_request(self, reader, writer):
        target = (await reader.readuntil(b"\r\n\r\n")).decode().split()[1]
        self.queries.append(dict(parse_qsl(urlsplit(target).query)))
        if self.body is not None:
            head = f"HTTP/1.1 {self.status} X\r\nContent-Length: {len(self.body)}\r\n\r\n"
            writer.write((head + self.body).encode())
        await reader.read()
        writer.close()


@asynccontextmanager
async def serve_feed(feed, directory, timeout_s=30):
    server = FeedServer()
    async with await asyncio.start_server(server.handle_request, "127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/prices"
        token = TOKEN if feed == "entsoe" else None
        server.settings = PriceSettings(feed=feed, area="DE-LU", url=url, token=token)
        client = FeedClient(feed, timeout_s=timeout_s, max_attempts=2, first_retry_delay_s=0.01)
        yield server, PriceFeed(server.settings, directory / "prices", client)


def build_relay(directory, now=AFTERNOON, zone=ZONE):
    files = InputFileCache(directory).load_prices(zone)
    return build_price_relay(files, MarketCalendar(zone, 60), now)


@pytest.mark.anyio
@pytest.mark.parametrize("feed", ["entsoe", "energy-charts"])
async def test_feed_stores_tomorrows_prices_once_they_are_published(tmp_path, feed):
    async with serve_feed(feed, tmp_path) as (server, price_feed):
        for hour_count in (24, 48):
            server.body = format_answer(feed, hour_count)
            assert await price_feed.fetch_missing_days(AFTERNOON) == ""
            assert len(list((tmp_path / "prices").iterdir())) == hour_count // 24
    relay = build_relay(tmp_path)
    prices = relay.to_prices().resample(MIDNIGHT + HOUR_S * np.arange(48), HOUR_S)
    assert prices.tolist() == list(range(10, 58))
    assert not relay.problems
    expected_queries = {
        "energy-charts": {"bzn": "DE-LU", "start": "2026-01-07T23:00Z", "end": "2026-01-16T23:00Z"},
        "entsoe": {
            "documentType": "A44",
            "in_Domain": "10Y1001A1001A82H",
            "out_Domain": "10Y1001A1001A82H",
            "periodStart": "202601072300",
            "periodEnd": "202601162300",
            "contract_MarketAgreement.type": "A01",
            "classificationSequence_AttributeInstanceComponent.position": "1",
            "securityToken": TOKEN,
        },
    }
    assert server.queries[0] == expected_queries[feed]


@pytest.mark.anyio
@pytest.mark.parametrize("feed", ["entsoe", "energy-charts"])
@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (503, "down", "HTTP status 503"),
        (401, TOKEN, "HTTP status 401"),
        (302, "", "redirects are not followed"),
        (200, None, "did not answer"),
        (200, "", "has no prices"),
        (200, 0, "has no prices"),
        (200, 30, "price is missing for 18 of 24"),
        (200, "<html>maintenance</html>", "the answer of"),
    ],
)
async def test_feed_reports_a_failure_and_recovers(tmp_path, feed, status, body, cause):
    async with serve_feed(feed, tmp_path, 0.3 if body is None else 30) as (server, price_feed):
        server.status = status
        server.body = format_answer(feed, body) if isinstance(body, int) else body
        error = await price_feed.fetch_missing_days(AFTERNOON)
        assert cause in error
        assert TOKEN not in error
        assert load_feed_error(tmp_path / "prices", server.settings) == error
        assert not list(tmp_path.glob(f"prices/*{TOMORROW}*"))
    async with serve_feed(feed, tmp_path) as (server, price_feed):
        server.body = format_answer(feed, 48)
        assert await price_feed.fetch_missing_days(AFTERNOON) == ""
        assert load_feed_error(tmp_path / "prices", server.settings) == ""
    assert build_relay(tmp_path).runs[-1].end == MIDNIGHT + 2 * DAY_S


@pytest.mark.parametrize(
    "values", [{"feed": "entsoe", "area": "NL"}, {"feed": "energy-charts"}, {"token": TOKEN}]
)
def test_incomplete_feed_settings_are_refused(values):
    with pytest.raises(ValidationError, match="need"):
        PriceSettings(**values)


@pytest.mark.parametrize(
    ("kept_lines", "day", "cause"),
    [
        (range(20), TOMORROW, "missing for 5 of 24 intervals (2026-01-16T19:00"),
        ([*range(9), *range(10, 25)], TOMORROW, "missing for 1 of 24 intervals (2026-01-16T08:00"),
        (range(25), TOMORROW.replace(year=2025), "its prices run from 2025-01-16"),
    ],
)
def test_broken_price_file_is_relayed_with_its_cause(tmp_path, kept_lines, day, cause):
    write_input_file(tmp_path / "prices" / "today.csv", make_price_csv(DAY, 50))
    assert not build_relay(tmp_path).problems
    lines = make_price_csv(day, 50).splitlines(keepends=True)
    write_input_file(tmp_path / "prices" / "new.csv", "".join(lines[n] for n in kept_lines))
    (problem,) = build_relay(tmp_path).problems
    assert "new.csv" in problem
    assert cause in problem


def test_absent_prices_become_a_problem_four_hours_after_the_gate(tmp_path):
    write_input_file(tmp_path / "prices" / "today.csv", make_price_csv(DAY, 50))
    assert "no prices for the day" in build_relay(tmp_path, MIDNIGHT + 17 * HOUR_S).problems[0]


def test_helsinki_day_is_joined_from_two_auction_days(tmp_path):
    zone = "Europe/Helsinki"
    for day, price in [(DAY - timedelta(days=1), 40), (DAY, 50)]:
        write_input_file(tmp_path / "prices" / f"{day}.csv", make_price_csv(day, price))
    relay = build_relay(tmp_path, MIDNIGHT + 8 * HOUR_S, zone)
    prices = select_plan_prices(
        relay.to_prices(), list_interval_starts(DAY, zone, 60), HOUR_S, zone
    )
    assert prices.per_mwh.tolist() == [40] + [50] * 23
    assert not relay.problems


@pytest.mark.parametrize(
    "runs",
    [
        [{"start": 10, "step_s": 0, "per_mwh": [1]}],
        [{"start": 10, "step_s": 60, "per_mwh": [1e300]}],
        [{"start": 10, "step_s": 60, "per_mwh": [1]}] * 2,
        [{"start": 10, "step_s": 60, "per_mwh": [1] * 20_001}],
    ],
)
def test_malformed_price_relay_is_refused(runs):
    with pytest.raises(PeerError):
        PriceRelay.from_payload(json.dumps({"runs": runs}).encode())

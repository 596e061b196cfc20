"""From a local Open-Meteo server, through the real provider and stream, to a station."""

import json
import threading
from contextlib import suppress
from datetime import date
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from chargefed.demand.weather import PRECIPITATION, TEMPERATURE, Weather
from chargefed.demand.weather_file import format_weather_csv
from chargefed.demand.weather_settings import WeatherSettings
from chargefed.forecasting.simulated_weather import simulate_weather
from chargefed.protocol.weather_messages import NO_WEATHER, decode_weather, encode_weather
from chargefed.runtime.clock import SimulatedClock
from chargefed.runtime.errors import PeerError
from chargefed.runtime.http_client import FeedClient
from chargefed.runtime.market_calendar import MarketCalendar
from cs_client.handlers.weather import WeatherHandler
from cs_client.sites.weather_source import WeatherSource
from csp_server.data_sources.weather import WeatherDirectory, update_feed_file
from tests.support.in_process_federation import create_in_process_federation, wait_until

DAY_S = 86_400
TODAY = 1_893_456_000  # 2030-01-01 in UTC
TOMORROW = date(2030, 1, 2)
CALENDAR = MarketCalendar("UTC", 60)


class OpenMeteoHandler(BaseHTTPRequestHandler):
    """The temperature is the latitude plus `server.offset_c`. It rains from 05:00 to 06:00."""

    def do_GET(self):
        server, query = self.server, dict(parse_qsl(urlsplit(self.path).query))
        server.queries.append(query)
        first, end = -int(query["past_days"]), int(query["forecast_days"])
        times = range(server.today + first * DAY_S, server.today + end * DAY_S, 3600)
        units = {"temperature_2m": "°C", "precipitation": "mm", "wind_speed_10m": "m/s"}
        locations = [
            {
                "hourly_units": units,
                "hourly": {
                    "time": list(times),
                    "temperature_2m": [float(latitude) + server.offset_c] * len(times),
                    "precipitation": [2.0 * (time % DAY_S == 6 * 3600) for time in times],
                    "wind_speed_10m": [None] * len(times),
                },
            }
            for latitude in query["latitude"].split(",")
        ]
        body = json.dumps(locations if len(locations) > 1 else locations[0])
        self.send_response(server.status)
        self.end_headers()
        self.wfile.write(server.transform_body(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), OpenMeteoHandler) as server:
        server.queries, server.today, server.offset_c = [], TODAY, 0
        server.status, server.transform_body = 200, str
        server.url = f"http://127.0.0.1:{server.server_port}/v1/forecast"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch_and_load(server, tmp_path):
    settings = WeatherSettings(locations=[(10, 5), (20, 5)], url=server.url, api_key="secret-key")

    async def fetch():
        client = FeedClient("Open-Meteo", max_attempts=1)
        await update_feed_file(tmp_path, settings, server.today, client)
        return WeatherDirectory(tmp_path, settings).load(CALENDAR, server.today)

    return fetch


def build_constant_weather(temperature_c, end_day):
    hour_count = 24 * (10 + end_day)
    return Weather(TODAY - 10 * DAY_S, np.tile(np.float32([temperature_c, 0, 3]), (hour_count, 1)))


@pytest.mark.anyio
async def test_feed_averages_locations_and_extends_its_history(server, fetch_and_load):
    await fetch_and_load()
    server.today, server.offset_c = TODAY + 5 * DAY_S, 1

    market = await fetch_and_load()

    assert [query["past_days"] for query in server.queries] == ["92", "8"]
    assert server.queries[0]["apikey"] == "secret-key"
    assert (market.weather.start, market.problems) == (TODAY - 92 * DAY_S, ())
    assert market.weather.values[[0, -1], TEMPERATURE].tolist() == [15, 16]
    assert market.weather.values[4:7, PRECIPITATION].tolist() == [0, 2, 0]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("status", "transform_body", "cause"),
    [
        (429, str, "HTTP status 429"),
        (200, lambda body: body[:500], "unexpected answer"),
        (200, lambda body: body.replace("m/s", "km/h"), "unexpected answer"),
        (200, lambda body: body.replace("[null,", "["), "unexpected answer"),
        (200, lambda body: body.replace("10.0", "283.0"), "temperature_c is not used"),
    ],
)
async def test_bad_answer_is_reported_and_keeps_the_stored_weather(
    server, fetch_and_load, status, transform_body, cause
):
    before = await fetch_and_load()
    server.status, server.transform_body = status, transform_body

    after = await fetch_and_load()

    assert after.weather == before.weather
    assert cause in after.problems[0]
    assert "secret-key" not in after.problems[0]


def test_key_is_not_sent_over_plain_http():
    with pytest.raises(ValidationError, match="unencrypted"):
        WeatherSettings(locations=[(0, 0)], url="http://weather.invalid/", api_key="key")


def test_invalid_file_and_late_weather_are_reported_beside_a_valid_file(tmp_path):
    (tmp_path / "weather").mkdir()
    (tmp_path / "weather" / "late.csv").write_text(format_weather_csv(build_constant_weather(5, 1)))
    (tmp_path / "weather" / "notes.csv").write_text("a,b\n1,2\n")

    market = WeatherDirectory(tmp_path, None).load(CALENDAR, TODAY)

    assert market.weather == build_constant_weather(5, 1)
    assert "notes.csv has no weather column" in market.problems[0]
    assert "no weather for 2030-01-02" in market.problems[1]


@pytest.mark.anyio
async def test_station_gets_the_feeds_weather_and_its_revisions(server, tmp_path):
    clock, received = SimulatedClock(tmp_path / "clock"), []
    clock.set_time(TODAY + 3600)
    table = {"locations": [[10, 5]], "url": server.url}
    async with create_in_process_federation(tmp_path, clock=clock, weather=table) as federation:
        federation.start_provider()
        connection = await federation.enrol_station("depot")
        source = WeatherSource(connection.store.path, None, "UTC")
        federation.start_task(
            connection.run([WeatherHandler(source, CALENDAR, clock, received.append)])
        )

        async def relay_temperature(temperature_c, hour):
            server.offset_c = temperature_c - 10
            clock.set_time(TODAY + hour * 3600)

            def is_stored():
                weather, _ = WeatherSource(connection.store.path, None, "UTC").select_weather(
                    TOMORROW
                )
                return weather and weather.values[-1, TEMPERATURE] == temperature_c

            await wait_until(is_stored)

        await relay_temperature(10, hour=1)
        await relay_temperature(11, hour=8)
        await wait_until(lambda: len(received) == 2)

    assert received[0].values[[0, -1], TEMPERATURE].tolist() == [10, 10]
    assert received[1].values[[0, -1], TEMPERATURE].tolist() == [10, 11]


@pytest.mark.anyio
async def test_revision_after_the_issue_time_waits_for_midnight(tmp_path):
    clock, received = SimulatedClock(tmp_path / "clock"), []
    source = WeatherSource(tmp_path, None, "UTC")
    handler = WeatherHandler(source, CALENDAR, clock, received.append)

    for hour, temperature_c in [(9, 1), (11, 2), (13, 3), (23, 4), (25, 5)]:
        clock.set_time(TODAY + hour * 3600)
        source.apply_record(encode_weather(build_constant_weather(temperature_c, 4)))
        await handler.update_weather()

    assert [weather.values[0, TEMPERATURE] for weather in received] == [1, 2, 5]


def test_own_file_is_used_only_while_it_is_valid_and_covers_the_day(tmp_path):
    path, relayed = tmp_path / "own.csv", build_constant_weather(5, 4)
    source = WeatherSource(tmp_path, path, "UTC")
    source.apply_record(encode_weather(relayed))

    def select_with_file(text):
        path.write_text(text)
        return source.select_weather(TOMORROW)

    assert source.select_weather(TOMORROW)[0] == relayed
    own = build_constant_weather(9, 2)
    assert select_with_file(format_weather_csv(own)) == (own, [])
    weather, (problem,) = select_with_file(format_weather_csv(build_constant_weather(9, 1)))
    assert (weather, "does not cover 2030-01-02" in problem) == (relayed, True)
    weather, (problem,) = select_with_file("start,temperature_c\n2030-01-02 00:00,900\n")
    assert (weather, "check its unit" in problem) == (relayed, True)


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 200), st.integers(0, 9)), max_size=6))
def test_any_sequence_of_records_reproduces_the_senders_weather(windows):
    base = simulate_weather(10, end=TOMORROW, timezone="UTC", seed=0)
    sent = received = NO_WEATHER
    for first, count, seed in windows:
        values = base.values[first : first + count].copy()
        values[np.random.default_rng(seed).random(values.shape) < 0.01] = np.nan
        weather = Weather(base.start + 3600 * first, values)

        received, sent = decode_weather(encode_weather(weather, sent), received), weather

        assert received == weather


def test_records_are_small():
    weather = simulate_weather(410, end=TOMORROW, timezone="UTC", seed=0)
    previous = weather.select_period(weather.start, weather.end - 7 * DAY_S)

    assert len(encode_weather(weather)) < 25_000
    assert len(encode_weather(weather, previous)) < 600


@given(st.integers(0, 200), st.binary(min_size=1, max_size=8))
def test_corrupt_record_raises_peer_error_or_gives_plausible_values(index, replacement):
    payload = bytearray(encode_weather(simulate_weather(1, end=TOMORROW, timezone="UTC", seed=0)))
    payload[index : index + len(replacement)] = replacement

    with suppress(PeerError):
        assert not (np.abs(decode_weather(bytes(payload)).values) > 310).any()

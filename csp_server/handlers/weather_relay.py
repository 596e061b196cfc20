"""Fetches the market's weather and relays it, so that no station reveals where its sites are."""

import asyncio
import math

import structlog

from chargefed.demand.weather import HOUR_S, Weather
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import WEATHER
from chargefed.protocol.weather_messages import NO_WEATHER, encode_weather
from chargefed.runtime.http_client import FeedClient
from chargefed.runtime.tasks import run_until_first_completed
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.data_sources.open_meteo import FEED_NAME
from csp_server.data_sources.weather import MarketWeather, WeatherDirectory, update_feed_file

POLL_INTERVAL_S = 30
FEED_RETRY_DELAY_S = 900

log = structlog.get_logger()


class WeatherRelay(MessageHandler[StationConnection]):
    def __init__(self, context: ServerContext, client: FeedClient | None = None) -> None:
        self._context, self._client = context, client or FeedClient(FEED_NAME)
        self._directory = WeatherDirectory(context.provider.directory, context.settings.weather)
        # None until the first read, so that a restart does not withdraw the stations' weather.
        self._weather: Weather | None = None
        self._full_payload = b""
        self._logged_problems: tuple[str, ...] = ()

    def on_connect(self, connection: StationConnection) -> None:
        if self._weather is not None:
            connection.send(Message(WEATHER, self._full_payload))

    async def run(self) -> None:
        fetch_finished = asyncio.Event()
        await run_until_first_completed(
            self._poll_feed(fetch_finished), self._poll_directory(fetch_finished)
        )

    async def _poll_feed(self, fetch_finished: asyncio.Event) -> None:
        context = self._context
        if (settings := context.settings.weather) is None:
            return await super().run()
        fetched_at, delay_s = -math.inf, 0.0
        while True:
            # A clock that was set back also makes a fetch due.
            if not fetched_at <= (now := context.clock.now()) < fetched_at + delay_s:
                directory = context.provider.directory
                has_succeeded = await update_feed_file(directory, settings, now, self._client)
                interval_s = settings.poll_interval_hours * HOUR_S
                fetched_at, delay_s = now, interval_s if has_succeeded else FEED_RETRY_DELAY_S
                fetch_finished.set()
            await asyncio.sleep(context.clock.poll_interval_s)

    async def _poll_directory(self, fetch_finished: asyncio.Event) -> None:
        clock = self._context.clock
        while True:
            fetch_finished.clear()
            now = clock.now()
            self._relay_weather(await asyncio.to_thread(self._load_weather, now))
            await run_until_first_completed(
                fetch_finished.wait(),
                clock.sleep_until(now + POLL_INTERVAL_S),
                asyncio.sleep(POLL_INTERVAL_S),
            )

    def _load_weather(self, now: float) -> MarketWeather:
        provider = self._context.provider
        with provider.database.begin_read() as db:
            calendar = provider.get_market_calendar(db)
        return self._directory.load(calendar, now)

    def _relay_weather(self, market: MarketWeather) -> None:
        for problem in market.problems:
            if problem not in self._logged_problems:
                log.warning("a problem with the weather", cause=problem)
        self._logged_problems = market.problems
        if (weather := market.weather or NO_WEATHER) == self._weather:
            return
        message = Message(WEATHER, encode_weather(weather, self._weather or NO_WEATHER))
        self._weather, self._full_payload = weather, encode_weather(weather)
        for connection in self._context.connections.values():
            connection.send(message)

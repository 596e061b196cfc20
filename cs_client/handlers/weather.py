"""Receives the market's weather, watches the owner's file, and passes one of them on."""

import asyncio
from collections.abc import Callable

import structlog

from chargefed.demand.weather import Weather
from chargefed.forecasting.model import compute_issue_time
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import WEATHER
from chargefed.runtime.clock import Clock
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.runtime.tasks import run_until_first_completed
from cs_client.sites.weather_source import WeatherSource
from cs_client.transport.connection import ProviderConnection

POLL_INTERVAL_S = 30

log = structlog.get_logger()


class WeatherHandler(MessageHandler[ProviderConnection]):
    message_types = (WEATHER,)

    def __init__(
        self,
        source: WeatherSource,
        calendar: MarketCalendar,
        clock: Clock,
        set_weather: Callable[[Weather | None], None],
    ) -> None:
        self._source, self._calendar, self._clock = source, calendar, clock
        self._set_weather = set_weather
        self._source_lock = asyncio.Lock()
        self._weather: Weather | None = None  # as last passed to `set_weather`
        self._logged_problems: list[str] = []

    async def handle_message(self, connection: ProviderConnection, message: Message) -> None:
        async with self._source_lock:
            await asyncio.to_thread(self._source.apply_record, message.payload)
        await self.update_weather()

    async def run(self) -> None:
        while True:
            next_poll_at = self._clock.now() + POLL_INTERVAL_S
            await self.update_weather()
            await run_until_first_completed(
                self._clock.sleep_until(next_poll_at), asyncio.sleep(POLL_INTERVAL_S)
            )

    async def update_weather(self) -> None:
        now, timezone = self._clock.now(), self._calendar.timezone
        day = self._calendar.get_delivery_day(now)
        async with self._source_lock:
            weather, problems = await asyncio.to_thread(self._source.select_weather, day)
        for problem in problems:
            if problem not in self._logged_problems:
                log.warning("a problem with the weather", cause=problem)
        self._logged_problems = problems
        # A forecast that was issued with weather is final, so later revisions wait for midnight.
        is_final = (
            self._weather is not None
            and now >= compute_issue_time(day, timezone)
            and self._weather.covers_day(day, timezone)
        )
        if weather != self._weather and not is_final:
            self._weather = weather
            self._set_weather(weather)

"""Keeps the forecasts of all sites current, with or without a session, for the other handlers.

Reading, forecasting and training each have their own thread, so none of them waits for another.
"""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import structlog

from chargefed.demand.series import DemandSeries
from chargefed.demand.weather import Weather
from chargefed.forecasting.adaptation import adapt_to_series
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.forecasting.model import SiteModel
from chargefed.forecasting.network import LAYOUT
from chargefed.protocol import codec
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import MODEL
from chargefed.runtime.clock import Clock
from chargefed.runtime.errors import ChargefedError, PeerError
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.runtime.tasks import run_until_first_completed
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.sites.site_forecasts import SiteForecasts
from cs_client.sites.station_sites import StationSites
from cs_client.transport.connection import ProviderConnection

POLL_INTERVAL_S = 10
# The sites that are adapted before the forecasts are written. The others follow in the background.
EAGER_ADAPTATION_COUNT = 8
BACKGROUND_ADAPTATION_COUNT = 100  # between two writes of the forecasts

log = structlog.get_logger()


class StationForecaster(MessageHandler[ProviderConnection]):
    message_types = (MODEL,)

    def __init__(self, sites: StationSites, privacy: PrivacyPolicy, clock: Clock) -> None:
        self._sites, self._privacy, self._clock = sites, privacy, clock
        self._subscribers: list[Callable[[], object]] = []
        self._update_requested = asyncio.Event()
        self._adaptation_lock = asyncio.Lock()
        self._logged_problems: set[str] = set()
        # Only this executor's thread uses `_forecasts`.
        self._executor = ThreadPoolExecutor(1, "forecasting")
        self._forecasts = SiteForecasts(sites.store, sites.calendar)

    @property
    def series_by_site(self) -> Mapping[SiteId, DemandSeries]:
        """The served sites' demand, which is NaN during declared closures."""
        return self._sites.series_by_site

    def subscribe(self, callback: Callable[[], object]) -> None:
        """Call `callback` on the event loop whenever a forecast for the next day has changed."""
        self._subscribers.append(callback)

    def set_weather(self, weather: Weather | None) -> None:
        self._sites.set_weather(weather)
        self._update_requested.set()

    async def get_forecasts(
        self, calendar: MarketCalendar, day: date
    ) -> Mapping[SiteId, DayForecast]:
        """Return each site's forecast for `day` of `calendar`. Empty until there is a model."""
        return await self._run_in_executor(
            lambda: self._forecasts.compute_forecasts(calendar, day, self._clock.now())
        )

    async def handle_message(self, connection: ProviderConnection, message: Message) -> None:
        version, weights = codec.decode_model(message.payload)
        try:
            self._privacy.validate_model(weights, LAYOUT)
        except PeerError as error:
            log.error("model refused; the last one stands", version=version, cause=str(error))
            return
        model = SiteModel.from_shared_weights(weights, version)
        # Later messages wait for this, so background adaptations must not delay it.
        async with self._adaptation_lock:
            if await self._run_in_executor(lambda: self._forecasts.set_shared_model(model)):
                await self._run_in_executor(lambda: self._adapt_sites(EAGER_ADAPTATION_COUNT))
                await self._write_files()
        self._update_requested.set()

    async def run(self) -> None:
        await run_until_first_completed(self._poll_data(), self._poll_forecasts())

    async def _poll_data(self) -> None:
        while True:
            next_poll_at = self._clock.now() + POLL_INTERVAL_S
            if await self._sites.refresh_in_thread():
                log.info("new data read", sites=len(self._sites.sites))
                self._update_requested.set()
            problems = set(self._sites.problems)
            for problem in sorted(problems - self._logged_problems):
                log.warning("a problem with the data; its earlier content stands", cause=problem)
            self._logged_problems = problems
            await self._wait_for_poll(next_poll_at)

    async def _poll_forecasts(self) -> None:
        while True:
            self._update_requested.clear()
            next_poll_at, site_count = self._clock.now() + POLL_INTERVAL_S, EAGER_ADAPTATION_COUNT
            try:
                while await self._update_forecasts(site_count):
                    site_count = BACKGROUND_ADAPTATION_COUNT
            except (ChargefedError, OSError) as error:
                log.error("cannot update the forecast; the last one stands", cause=str(error))
            await run_until_first_completed(
                self._wait_for_poll(next_poll_at), self._update_requested.wait()
            )

    async def _wait_for_poll(self, timestamp: float) -> None:
        # The timeout ends the wait if the clock is set back.
        await run_until_first_completed(
            self._clock.sleep_until(timestamp), asyncio.sleep(POLL_INTERVAL_S)
        )

    async def _update_forecasts(self, max_site_count: int) -> bool:
        """Adapt up to `max_site_count` sites and write the files. Return whether sites remain."""
        has_remaining_sites = True
        for _ in range(max_site_count):
            # One job per site, so that `get_forecasts` waits for at most one adaptation.
            async with self._adaptation_lock:
                has_remaining_sites = await self._run_in_executor(lambda: self._adapt_sites(1))
            if not has_remaining_sites:
                break
        await self._write_files()
        return has_remaining_sites

    async def _write_files(self) -> None:
        if await self._run_in_executor(lambda: self._forecasts.write_files(self._clock.now())):
            for callback in self._subscribers:
                callback()

    def _adapt_sites(self, max_count: int) -> bool:
        """Return whether more sites need an adaptation."""
        sites, shared_model = self._forecasts.list_unadapted_sites(), self._forecasts.shared_model
        if shared_model is None:
            return False
        for site in sites[:max_count]:
            self._forecasts.set_adapted_model(site, adapt_to_series(shared_model, site.series))
        return len(sites) > max_count

    async def _run_in_executor[Result](self, function: Callable[[], Result]) -> Result:
        def run_on_current_sites() -> Result:
            self._forecasts.set_sites(self._sites.sites)
            return function()

        return await asyncio.get_running_loop().run_in_executor(
            self._executor, run_on_current_sites
        )

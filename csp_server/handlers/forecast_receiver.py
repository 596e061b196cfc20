"""Validation and storage of the stations' day-ahead forecasts."""

from datetime import date

import structlog
from sqlalchemy import Connection

from chargefed.protocol import codec
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.service_pb2 import FORECAST
from chargefed.runtime.batching import BatchWorker
from chargefed.runtime.errors import PeerError
from chargefed.runtime.local_time import get_local_day
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.storage import forecasts
from csp_server.storage.forecasts import ReceivedForecast

MAX_DAYS_AHEAD = 2
BATCH_INTERVAL_S = 0.5

log = structlog.get_logger()


class ForecastReceiver(MessageHandler[StationConnection]):
    """Store forecasts in batches. A station resends its forecast after a crash of the provider."""

    message_types = (FORECAST,)

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._worker = BatchWorker(self._store_forecasts, interval_s=BATCH_INTERVAL_S)
        self._last_pruned_day: date | None = None

    async def handle_message(self, connection: StationConnection, message: Message) -> None:
        station_id, now = connection.station_id, self._context.clock.now()
        forecast = codec.validate_forecast(codec.decode_forecast(message.payload, station_id))
        timezone = self._context.settings.timezone or forecast.timezone
        calendar = self._context.provider.build_calendar(timezone)
        if forecast.resolution_minutes != calendar.resolution_minutes:
            raise PeerError(
                f"the forecast for {forecast.day} has a resolution of "
                f"{forecast.resolution_minutes} minutes, expected {calendar.resolution_minutes}"
            )
        if not 0 <= (forecast.day - get_local_day(now, forecast.timezone)).days <= MAX_DAYS_AHEAD:
            log.warning("forecast ignored", station=station_id, day=str(forecast.day))
            return
        is_late = now > calendar.get_freeze_timestamp(forecast.day)
        # With `is_late` in the key, a late forecast never replaces one from before the freeze.
        key = station_id, forecast.day, is_late
        self._worker.submit(ReceivedForecast(forecast, int(now), is_late), key)
        self._context.metrics.forecasts.inc()

    async def run(self) -> None:
        await self._worker.run()

    async def flush(self) -> None:
        await self._worker.flush()

    async def _store_forecasts(self, batch: list[ReceivedForecast]) -> None:
        day_count = self._context.settings.schedule.keep_forecast_days
        latest_day = max(item.forecast.day for item in batch)
        is_new_day, self._last_pruned_day = latest_day != self._last_pruned_day, latest_day

        def write_batch(db: Connection) -> None:
            forecasts.add_forecasts(db, batch)
            if is_new_day:
                forecasts.prune_forecasts(db, day_count)

        await self._context.store.write(write_batch)

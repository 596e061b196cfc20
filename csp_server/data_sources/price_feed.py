"""Fetching day-ahead prices from ENTSO-E or Energy-Charts into the provider's `prices/`."""

import asyncio
import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from chargefed.planning.price_selection import AUCTION_TIMEZONE, slice_prices
from chargefed.planning.price_settings import PriceSettings
from chargefed.planning.prices import Prices
from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.http_client import FeedClient, FeedError
from chargefed.runtime.local_time import (
    format_local_time,
    get_local_day,
    get_local_timestamp,
    list_interval_starts,
)
from csp_server.data_sources.price_feed_status import save_feed_error

FEED_NAMES = {"entsoe": "ENTSO-E", "energy-charts": "Energy-Charts"}
DEFAULT_URLS = {
    "entsoe": "https://web-api.tp.entsoe.eu/api",
    "energy-charts": "https://api.energy-charts.info/price",
}
# Germany's and Austria's answers otherwise include a second, local auction.
AREAS_WITH_TWO_AUCTIONS = ("10Y1001A1001A82H", "10YAT-APG------L")
PAST_DAY_COUNT = 7  # fetched if missing, so that settlement has prices after an outage
EARLIEST_PUBLICATION_HOUR = 12  # in `AUCTION_TIMEZONE`, on the day before delivery
RETAINED_FILE_COUNT = 60


class PriceFeed:
    """Writes one file per complete auction day, and never fetches a day that it has."""

    def __init__(
        self, settings: PriceSettings, directory: Path, client: FeedClient | None = None
    ) -> None:
        if not (settings.feed and settings.area):
            raise ValueError("settings.feed and settings.area are required")
        self._settings, self._feed, self._area = settings, settings.feed, settings.area
        self._directory, self._client = directory, client or FeedClient(FEED_NAMES[settings.feed])

    async def fetch_missing_days(self, now: float) -> str:
        """Return the cause of a failure, which is stored for the dashboard, or an empty string."""
        error = ""
        if days := self._list_missing_days(now):
            try:
                content = await self._fetch_days(days[0], days[-1])
                await asyncio.to_thread(self._store_days, content, days, now)
            except (ChargefedError, OSError) as cause:
                error = f"the price feed failed: {cause}"
                if token := self._settings.token:
                    error = error.replace(token.get_secret_value(), "<token>")
        save_feed_error(self._directory, self._settings, error)
        return error

    def _list_missing_days(self, now: float) -> list[date]:
        today = get_local_day(now, AUCTION_TIMEZONE)
        has_auction = now >= get_local_timestamp(today, AUCTION_TIMEZONE, EARLIEST_PUBLICATION_HOUR)
        days = (today + timedelta(days=n) for n in range(-PAST_DAY_COUNT, 1 + has_auction))
        return [day for day in days if not self._get_path(day).exists()]

    def _get_path(self, day: date) -> Path:
        return self._directory / f"feed-{re.sub(r'[^A-Za-z0-9]+', '-', self._area)}-{day}.csv"

    async def _fetch_days(self, first_day: date, last_day: date) -> bytes:
        start, end = (
            datetime.fromtimestamp(get_local_timestamp(day, AUCTION_TIMEZONE), UTC)
            for day in (first_day, last_day + timedelta(days=1))
        )
        if self._settings.token and self._feed == "entsoe":
            code = _get_eic_code(self._area)
            params = {
                "documentType": "A44",
                "in_Domain": code,
                "out_Domain": code,
                "periodStart": f"{start:%Y%m%d%H%M}",
                "periodEnd": f"{end:%Y%m%d%H%M}",
                "contract_MarketAgreement.type": "A01",
                "securityToken": self._settings.token.get_secret_value(),
            }
            if code in AREAS_WITH_TWO_AUCTIONS:
                params["classificationSequence_AttributeInstanceComponent.position"] = "1"
        else:
            params = {
                "bzn": self._area,
                "start": f"{start:%Y-%m-%dT%H:%MZ}",
                "end": f"{end:%Y-%m-%dT%H:%MZ}",
            }
        try:
            url = str(self._settings.url or DEFAULT_URLS[self._feed])
            return (await self._client.fetch(url, params)).content
        except FeedError as error:
            if error.status == 404 and self._feed == "energy-charts":
                return b""  # Its answer for a period without prices.
            raise

    def _store_days(self, content: bytes, days: list[date], now: float) -> None:
        """Raise InputError if today's prices are absent, or today's or tomorrow's are partial."""
        from chargefed.planning.price_file import parse_prices
        from chargefed.planning.price_xml import PricesNotPublishedError

        name, prices = f"the answer of {self._client.name}", None
        with suppress(PricesNotPublishedError):
            prices = parse_prices(content, name, AUCTION_TIMEZONE) if content.strip() else None
        today, errors = get_local_day(now, AUCTION_TIMEZONE), []
        for day in days:
            starts = list_interval_starts(day, AUCTION_TIMEZONE, 60)
            day_prices = prices and slice_prices(prices, starts[0], starts[-1] + 3600)
            try:
                if day_prices:
                    day_prices.resample_complete(starts, 3600, AUCTION_TIMEZONE)
                    write_atomically(self._get_path(day), _format_price_csv(day_prices))
                elif day == today:
                    raise InputError(f"{name} has no prices for {self._area} on {day}")
            except InputError as error:
                errors += [error] if day >= today else []
        paths = sorted(self._directory.glob("feed-*.csv"), key=lambda p: p.stat().st_mtime_ns)
        for path in paths[:-RETAINED_FILE_COUNT]:
            path.unlink()
        if errors:
            raise errors[0]


def _get_eic_code(area: str) -> str:
    from chargefed.planning.price_formats import get_eic_code

    if (code := get_eic_code(area)) is None:
        raise InputError(f"prices.area = {area!r} is unknown; give its 16-character EIC code")
    return code


def _format_price_csv(prices: Prices) -> str:
    rows = zip(prices.starts.tolist(), prices.ends.tolist(), prices.per_mwh.tolist(), strict=True)
    return "start,end,price_per_mwh\n" + "".join(
        f"{format_local_time(start, 'UTC')},{format_local_time(end, 'UTC')},{price:.6f}\n"
        for start, end, price in rows
    )

"""Fetching the market's weather from Open-Meteo's forecast API."""

from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator

from chargefed.demand.weather import HOUR_S, PRECIPITATION, Weather, discard_implausible_values
from chargefed.demand.weather_settings import WeatherSettings
from chargefed.runtime.errors import format_validation_error
from chargefed.runtime.http_client import FeedClient, FeedError

FEED_NAME = "Open-Meteo"
FREE_URL = "https://api.open-meteo.com/v1/forecast"
CUSTOMER_URL = "https://customer-api.open-meteo.com/v1/forecast"
MAX_PAST_DAYS = 92  # the API's limit
FORECAST_DAYS = 4  # from today in UTC, so the delivery day survives a day without the feed

_MAX_HOURS = 24 * (MAX_PAST_DAYS + 16)
_MAX_ERROR_LENGTH = 200


class _Units(BaseModel):
    temperature_2m: Literal["°C"]
    precipitation: Literal["mm"]
    wind_speed_10m: Literal["m/s"]


class _Hourly(BaseModel):
    time: list[int] = Field(min_length=2, max_length=_MAX_HOURS)
    temperature_2m: list[float | None]
    precipitation: list[float | None]
    wind_speed_10m: list[float | None]

    @property
    def columns(self) -> tuple[list[float | None], ...]:
        return self.temperature_2m, self.precipitation, self.wind_speed_10m

    @model_validator(mode="after")
    def _validate_grid(self) -> Self:
        first, count = self.time[0], len(self.time)
        is_hourly = self.time == list(range(first, first + count * HOUR_S, HOUR_S))
        if not (is_hourly and 0 < first < 2**33) or {*map(len, self.columns)} != {count}:
            raise ValueError("expected one value of each variable for each of consecutive hours")
        return self


class _Location(BaseModel):
    hourly_units: _Units
    hourly: _Hourly


# The answer is a list only for several locations.
_RESPONSE: TypeAdapter[_Location | list[_Location]] = TypeAdapter(_Location | list[_Location])


async def fetch_weather(settings: WeatherSettings, past_days: int, client: FeedClient) -> Weather:
    """Return the mean over `settings.locations`, or raise FeedError."""
    latitudes, longitudes = zip(*settings.locations, strict=True)
    params = {
        "latitude": ",".join(map(str, latitudes)),
        "longitude": ",".join(map(str, longitudes)),
        "hourly": ",".join(_Units.model_fields),
        "wind_speed_unit": "ms",
        "timeformat": "unixtime",
        "past_days": str(past_days),
        "forecast_days": str(FORECAST_DAYS),
    }
    if settings.api_key:
        params["apikey"] = settings.api_key.get_secret_value()
    url = str(settings.url or (CUSTOMER_URL if settings.api_key else FREE_URL))
    return parse_response((await client.fetch(url, params)).content)


def parse_response(content: bytes) -> Weather:
    try:
        response = _RESPONSE.validate_json(content)
    except ValidationError as error:
        cause = format_validation_error(error)[:_MAX_ERROR_LENGTH]
        raise FeedError(f"{FEED_NAME} sent an unexpected answer: {cause}") from error
    tables = [item.hourly for item in (response if isinstance(response, list) else [response])]
    if not tables or any(table.time != tables[0].time for table in tables):
        raise FeedError(f"{FEED_NAME} sent no location, or different hours for the locations")
    rows = np.concatenate([np.array(table.columns, float).T for table in tables])
    values, problems = discard_implausible_values(rows, FEED_NAME)
    # An hour that one location lacks is unknown: the others' mean would look like a change.
    values = values.reshape(len(tables), -1, values.shape[1]).mean(axis=0)
    # Its precipitation is the sum over the hour that ends at the timestamp.
    values[:, PRECIPITATION] = np.append(values[1:, PRECIPITATION], np.float32(np.nan))
    if np.isnan(values).all():
        raise FeedError("; ".join(problems) or f"{FEED_NAME} sent only null values")
    return Weather(tables[0].time[0] // HOUR_S * HOUR_S, values, problems)

"""The provider's `[weather]` table. Its presence enables the Open-Meteo feed."""

from typing import Annotated, Self

from pydantic import Field, HttpUrl, SecretStr, model_validator

from chargefed.runtime.documents import StrictModel

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")

type Latitude = Annotated[float, Field(ge=-90, le=90)]
type Longitude = Annotated[float, Field(ge=-180, le=180)]


class WeatherSettings(StrictModel):
    # The market's weather is their mean.
    locations: tuple[tuple[Latitude, Longitude], ...] = Field(min_length=1, max_length=20)
    api_key: SecretStr | None = None
    url: HttpUrl | None = None  # default: the customer service with `api_key`, else the free one
    poll_interval_hours: float = Field(default=3, ge=0.25, le=24)

    @model_validator(mode="after")
    def _validate_key_transport(self) -> Self:
        url = self.url
        if self.api_key and url and url.scheme == "http" and url.host not in _LOOPBACK_HOSTS:
            raise ValueError("an http url would send api_key unencrypted; use https")
        return self

"""The `[prices]` table of the provider's settings."""

from typing import Literal, Self

from pydantic import Field, HttpUrl, SecretStr, model_validator

from chargefed.runtime.documents import StrictModel


class PriceSettings(StrictModel):
    feed: Literal["entsoe", "energy-charts"] | None = None
    area: str | None = Field(default=None, min_length=1, max_length=100)
    token: SecretStr | None = None
    url: HttpUrl | None = None  # default: the feed's public address

    @model_validator(mode="after")
    def _validate_feed(self) -> Self:
        if self.feed and not self.area:
            raise ValueError(f"feed = {self.feed!r} needs area, such as DE-LU")
        if self.feed == "entsoe" and not self.token:
            raise ValueError("feed = 'entsoe' needs token")
        if not self.feed and (self.token or self.url):
            raise ValueError("token and url need feed")
        return self

"""The provider's `settings.toml`, overridden by CHARGEFED_* environment variables.

The field names are the documented keys. To rename one, increment `FORMAT_VERSION` and add a
migration to `MIGRATIONS`.
"""

import ipaddress
from datetime import time
from typing import Any, Self

from pydantic import BaseModel, Field, field_validator, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from chargefed.demand.weather_settings import WeatherSettings
from chargefed.planning.price_settings import PriceSettings
from chargefed.protocol.market_messages import MAX_LEAD_MINUTES
from chargefed.protocol.network import DEFAULT_PORT, is_loopback
from chargefed.runtime.documents import StrictModel
from chargefed.runtime.formats import Migrations, migrate_format
from chargefed.runtime.local_time import find_zone
from chargefed.runtime.market_calendar import (
    DEFAULT_COLLECT_LEAD_MINUTES,
    DEFAULT_FREEZE_LEAD_MINUTES,
    DEFAULT_GATE,
)
from csp_server.federation.policy import Policy
from csp_server.market.settings import MarketSettings

FORMAT_VERSION = 1
MIGRATIONS: Migrations[dict[str, Any]] = {}


class _VersionHeader(BaseModel):
    format: int = 1  # A hand-written file may omit the key.


class ScheduleSettings(StrictModel):
    min_stations: int = Field(default=2, ge=1)
    gather_s: float = Field(default=10, ge=0)  # start a round after this long with no new station
    deadline_s: float = Field(default=120, gt=0)
    quorum: float = Field(default=0.5, gt=0, le=1)  # fraction of the requested updates
    grace_s: float = Field(default=10, ge=0)  # wait for further updates after the quorum
    retrain_days: float = Field(default=7, gt=0)
    gate: time = DEFAULT_GATE  # local time on the day before delivery
    collect_lead_minutes: int = Field(default=DEFAULT_COLLECT_LEAD_MINUTES, le=MAX_LEAD_MINUTES)
    freeze_lead_minutes: int = Field(default=DEFAULT_FREEZE_LEAD_MINUTES, ge=0)
    keep_models: int = Field(default=10, ge=2)
    keep_rounds: int = Field(default=2000, ge=100)  # of the results per station
    keep_forecast_days: int = Field(default=400, ge=14)

    @model_validator(mode="after")
    def _validate_lead_times(self) -> Self:
        if self.collect_lead_minutes <= self.freeze_lead_minutes:
            raise ValueError(
                f"collect_lead_minutes ({self.collect_lead_minutes}) must be greater than "
                f"freeze_lead_minutes ({self.freeze_lead_minutes})"
            )
        return self


class LimitSettings(StrictModel):
    certificate_days: float = Field(default=30, gt=0, le=3650)
    invitation_days: float = Field(default=14, gt=0, le=3650)
    connections: int = Field(default=10_000, ge=1)
    records_per_s: float = Field(default=20, gt=0)  # per station, excluding updates
    failed_enrolments_per_minute: int = Field(default=30, ge=1)  # per peer address


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        frozen=True, extra="forbid", env_prefix="CHARGEFED_", env_nested_delimiter="__"
    )

    format: int = FORMAT_VERSION
    host: str  # the host name or IP address that stations connect to
    port: int = Field(default=DEFAULT_PORT, ge=1, le=65533)
    listen: str | None = None
    dashboard_listen: str = "127.0.0.1"
    database_url: str | None = Field(default=None, repr=False)
    timezone: str | None = None  # of the market; default: that of the first station
    schedule: ScheduleSettings = ScheduleSettings()
    limits: LimitSettings = LimitSettings()
    federation: Policy = Policy()
    market: MarketSettings = MarketSettings()
    prices: PriceSettings = PriceSettings()
    weather: WeatherSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate_format(cls, values: dict[str, Any]) -> dict[str, Any]:
        version = _VersionHeader.model_validate(values).format
        values = migrate_format("the settings file", values, version, FORMAT_VERSION, MIGRATIONS)
        return values | {"format": FORMAT_VERSION}

    @field_validator("host", "listen", "dashboard_listen")
    @classmethod
    def _validate_host(cls, host: str | None) -> str | None:
        if host is not None and not all(
            label.isascii() and label.replace("-", "").replace("_", "").isalnum()
            for label in host.split(".")
        ):
            try:
                ipaddress.ip_address(host)
            except ValueError:
                raise ValueError(
                    "expected a host name or IP address without scheme or port"
                ) from None
        return host

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str | None) -> str | None:
        return name and find_zone(name).key

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings

    @property
    def listen_host(self) -> str:
        return self.listen or (self.host if is_loopback(self.host) else "::")

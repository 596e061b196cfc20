"""The `[ocpi]` table of a station's `settings.toml`."""

from ipaddress import ip_address
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from chargefed.runtime.documents import StrictModel


class OcpiSettings(StrictModel):
    url: str  # of the sender's CDRs module
    token_file: Path  # relative to the station's directory
    token_encoding: Literal["auto", "base64", "plain"] = "auto"
    poll_interval_s: float = Field(default=900, ge=1)
    overlap_hours: float = Field(default=48, ge=1, le=24 * 366)
    history_days: int = Field(default=730, ge=1, le=3660)
    page_size: int = Field(default=1000, ge=1, le=10_000)
    timeout_s: float = Field(default=60, gt=0, le=3600)

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("expected a URL such as https://example.com/ocpi/2.2.1/cdrs")
        if parts.username or parts.password:
            raise ValueError("the URL must not contain credentials; put the token in token_file")
        if parts.scheme == "http" and not _is_loopback(parts.hostname):
            raise ValueError("http would send the token unencrypted; use https")
        return url.strip()


def _is_loopback(hostname: str) -> bool:
    try:
        return ip_address(hostname).is_loopback
    except ValueError:
        return hostname == "localhost"

"""A station's configuration: the stored options of `run`, and the optional `settings.toml`."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from chargefed.demand.options import ReadOptions
from chargefed.runtime.documents import Document, StrictModel
from chargefed.runtime.formats import Migrations
from chargefed.runtime.identifiers import SiteId
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.storage.ocpi_settings import OcpiSettings
from cs_client.storage.site_settings import Region, SiteTables


def _migrate_single_site(fields: dict[str, Any]) -> dict[str, Any]:
    site = fields.pop("site", None)
    return fields | {"sites": [site] if site else []}


class RunOptions(Document):
    """`options.json`. The aliases are its keys."""

    migrations: ClassVar[Migrations[dict[str, Any]]] = {1: _migrate_single_site}

    format: int = 2
    data: Annotated[tuple[Path, ...], Field(alias="data")] = ()
    timezone: Annotated[str, Field(alias="timezone")]
    sites: Annotated[tuple[str, ...], Field(alias="sites")] = ()  # empty: every site
    read_options: Annotated[ReadOptions, Field(alias="reading")] = ReadOptions()
    invitation: Annotated[Path | None, Field(alias="invitation")] = None
    # HOST:PORT, which overrides the address in the invitation
    server: Annotated[str | None, Field(alias="server")] = None
    traffic_log: Annotated[Path | None, Field(alias="traffic_log")] = None
    weather_file: Annotated[Path | None, Field(alias="weather")] = None
    learning_hours: Annotated[float, Field(alias="learning_hours", ge=0)] = 168


class StationSettings(StrictModel):
    """`settings.toml`."""

    region: Region | None = None  # whose holidays the sites observe
    privacy: PrivacyPolicy = PrivacyPolicy()
    sites: SiteTables = Field(default_factory=dict)
    ocpi: OcpiSettings | None = None

    def get_site_aliases(self) -> dict[str, SiteId]:
        """Map each alias to the site that its rows belong to."""
        return {alias: SiteId(name) for name, site in self.sites.items() for alias in site.aliases}

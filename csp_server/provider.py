"""An open provider directory: its settings, secrets, database and clock."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import sqlalchemy as sa
from pydantic import Field

from chargefed.runtime.clock import SYSTEM_CLOCK, Clock
from chargefed.runtime.documents import Document
from chargefed.runtime.errors import InputError
from chargefed.runtime.files import read_toml
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.security.identity import Identity, PublicParameters
from chargefed.security.invitation import FederationInfo
from chargefed.security.signing import Signer
from csp_server.certificates import CertificateAuthority
from csp_server.paths import DATABASE_FILE, SECRETS_FILE, SETTINGS_FILE
from csp_server.settings import Settings
from csp_server.storage import declarations, forecasts
from csp_server.storage.audit import AuditLog
from csp_server.storage.database import Database, StoreError
from csp_server.storage.tables import control


class Secrets(Document):
    """The schema of `SECRETS_FILE`, which `init` writes once."""

    federation: str = Field(alias="federation")
    resolution_minutes: int = Field(alias="resolution_minutes")
    public: PublicParameters = Field(alias="public")
    identity: bytes = Field(alias="identity")
    ca_certificate: bytes = Field(alias="ca_certificate")
    ca_key: bytes = Field(alias="ca_key", repr=False)
    signing_key: bytes = Field(alias="signing_key", repr=False)
    decryption_key: bytes = Field(alias="decryption_key", repr=False)
    audit_key: bytes = Field(alias="audit_key", repr=False)


@dataclass(frozen=True)
class Provider:
    directory: Path
    settings: Settings
    secrets: Secrets
    database: Database
    clock: Clock = SYSTEM_CLOCK

    @cached_property
    def audit(self) -> AuditLog:
        return AuditLog(self.secrets.audit_key, self.clock)

    @cached_property
    def signer(self) -> Signer:
        return Signer(Identity.from_bytes(self.secrets.identity), self.secrets.signing_key)

    @cached_property
    def ca(self) -> CertificateAuthority:
        return CertificateAuthority(self.secrets.federation, self.secrets.ca_key)

    @property
    def federation_info(self) -> FederationInfo:
        return FederationInfo(
            federation=self.secrets.federation,
            host=self.settings.host,
            port=self.settings.port,
            resolution_minutes=self.secrets.resolution_minutes,
            ca_certificate=self.secrets.ca_certificate,
            public=self.secrets.public,
        )

    def get_timezone(self, db: sa.Connection) -> str:
        """Return the time zone of the delivery day and of the times shown to the operator."""
        return self.find_timezone(db) or "UTC"

    def find_timezone(self, db: sa.Connection) -> str | None:
        """Return the market's time zone, or None if neither the settings nor a station fixed it."""
        return (
            self.settings.timezone
            or declarations.get_market_zone(db)
            or forecasts.get_most_common_timezone(db)
        )

    def get_market_calendar(self, db: sa.Connection) -> MarketCalendar:
        return self.build_calendar(self.get_timezone(db))

    def build_calendar(self, timezone: str) -> MarketCalendar:
        """Combine the federation's resolution and schedule with `timezone`."""
        schedule = self.settings.schedule
        return MarketCalendar(
            timezone,
            self.secrets.resolution_minutes,
            schedule.gate,
            schedule.collect_lead_minutes,
            schedule.freeze_lead_minutes,
        )


@contextmanager
def open_provider(directory: Path, clock: Clock = SYSTEM_CLOCK) -> Iterator[Provider]:
    if not (directory / SECRETS_FILE).is_file():
        raise InputError(f"{directory} holds no federation; create one with `csp-server init`")
    settings = read_toml(directory / SETTINGS_FILE, Settings)
    secrets = Secrets.load(directory / SECRETS_FILE)
    if not settings.database_url and not (directory / DATABASE_FILE).is_file():
        raise StoreError(f"{directory / DATABASE_FILE} is missing; restore a backup")
    database = Database(settings.database_url or directory / DATABASE_FILE)
    try:
        database.ensure_current_schema()
        with database.begin_read() as db:
            stored_federation = db.scalar(sa.select(control.c.federation))
        if stored_federation != secrets.federation:
            raise StoreError(
                f"the database belongs to another federation than {directory}: "
                f"expected {secrets.federation}, got {stored_federation}"
            )
        yield Provider(directory, settings, secrets, database, clock)
    finally:
        database.close()

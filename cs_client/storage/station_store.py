"""The files in a station's directory."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, ValidationError

from chargefed.forecasting.first_model import load_first_model
from chargefed.forecasting.model import SiteModel
from chargefed.protocol.rounds_pb2 import Statement
from chargefed.runtime.documents import Document
from chargefed.runtime.errors import ChargefedError, InputError, format_validation_error
from chargefed.runtime.files import read_toml
from chargefed.runtime.identifiers import SiteId
from chargefed.security.statement import Awards, verify_statement
from cs_client.storage.adapted_models import parse_adapted_models
from cs_client.storage.credentials import Credentials
from cs_client.storage.sent_log import SentLog
from cs_client.storage.settings import RunOptions, StationSettings


class TrustStatus(Document):
    """`standing.json`: the latest trust value from the provider. The aliases are its keys."""

    round: Annotated[int, Field(alias="round")]
    trust: Annotated[float, Field(alias="trust")]
    dequeued: Annotated[bool, Field(alias="dequeued")]
    reason: Annotated[str, Field(alias="reason")]


class Departure(Document):
    """`left.json`. While it exists, the station does not run."""

    left_at: int
    is_confirmed: bool = False  # The provider has revoked the station.


class SignedStatement(Document):
    """`reward-statement.json`: the statement as it was received. The aliases are its keys."""

    text: Annotated[str, Field(alias="text")]
    provider_identity: Annotated[bytes, Field(alias="provider_identity")]
    signature: Annotated[bytes, Field(alias="signature")]

    @classmethod
    def from_protobuf(cls, statement: Statement) -> Self:
        return cls(
            text=statement.text,
            provider_identity=statement.provider_identity,
            signature=statement.signature,
        )

    def to_protobuf(self) -> Statement:
        return Statement(
            text=self.text, provider_identity=self.provider_identity, signature=self.signature
        )


@dataclass(frozen=True)
class StationStore:
    path: Path

    @property
    def options_file(self) -> Path:
        return self.path / "options.json"

    @property
    def credentials_file(self) -> Path:
        return self.path / "credentials.json"

    @property
    def shared_model_file(self) -> Path:
        """The federation's published model."""
        return self.path / "shared-model.safetensors"

    @property
    def model_file(self) -> Path:
        """The published model after adaptation to each site."""
        return self.path / "model.safetensors"

    @property
    def forecast_file(self) -> Path:
        return self.path / "forecast.csv"

    @property
    def trust_status_file(self) -> Path:
        return self.path / "standing.json"

    @property
    def statement_file(self) -> Path:
        return self.path / "reward-statement.json"

    @property
    def departure_file(self) -> Path:
        return self.path / "left.json"

    def load_departure(self) -> Departure | None:
        return Departure.load(self.departure_file) if self.departure_file.exists() else None

    def open_sent_log(self) -> SentLog:
        return SentLog(self.path / "sent")

    def load_options(self) -> RunOptions:
        if not self.options_file.is_file():
            raise InputError(f"{self.path} holds no station; start one with `cs-client run`")
        return RunOptions.load(self.options_file)

    def merge_options(self, *, forget: bool, **overrides: object) -> RunOptions:
        """Apply the `overrides` that are not None to the stored options, or to none if `forget`."""
        values = dict(self.load_options()) if self.options_file.exists() and not forget else {}
        values |= {name: value for name, value in overrides.items() if value is not None}
        required = [
            *([] if self.load_settings().ocpi else ["data"]),
            "timezone",
            *([] if self.credentials_file.exists() else ["invitation"]),
        ]
        if missing := [f"--{name}" for name in required if not values.get(name)]:
            raise InputError(f"a station's first run needs {' and '.join(missing)}")
        try:
            return RunOptions.model_validate(values)
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from error

    def load_settings(self) -> StationSettings:
        path = self.path / "settings.toml"
        return read_toml(path, StationSettings) if path.exists() else StationSettings()

    def load_credentials(self) -> Credentials:
        if not self.credentials_file.is_file():
            raise InputError(
                f"{self.path} holds no enrolled station; run `cs-client run` with --invitation"
            )
        return Credentials.load(self.credentials_file)

    def load_shared_model(self) -> SiteModel:
        if not self.shared_model_file.is_file():
            raise ChargefedError(f"{self.path} has no model yet; `cs-client run` fetches one")
        return _parse_file(self.shared_model_file, SiteModel.from_bytes)

    def load_adapted_models(self, site_ids: Collection[SiteId]) -> dict[SiteId, SiteModel]:
        """Return the adaptation of each of `site_ids` that has one."""
        if not self.model_file.exists():
            return {}
        return _parse_file(self.model_file, lambda content: parse_adapted_models(content, site_ids))

    def load_site_models(self, site_ids: Collection[SiteId]) -> dict[SiteId, SiteModel]:
        """Return each site's adaptation or, until it has one, the shipped model."""
        return dict.fromkeys(site_ids, load_first_model()) | self.load_adapted_models(site_ids)

    def load_trust_status(self) -> TrustStatus | None:
        path = self.trust_status_file
        return TrustStatus.load(path) if path.exists() else None

    def load_awards(self) -> Awards | None:
        """Verify the stored reward statement again and return its awards. None without a file."""
        if not self.statement_file.exists():
            return None
        statement = SignedStatement.load(self.statement_file).to_protobuf()
        credentials = self.load_credentials()
        return verify_statement(
            statement, credentials.federation_info.public, credentials.signer.identity
        )


def _parse_file[Content](path: Path, parse: Callable[[bytes], Content]) -> Content:
    try:
        return parse(path.read_bytes())
    except ChargefedError as error:
        raise ChargefedError(f"{path}: {error}") from error

"""The station's private keys and certificate. The keys are never sent."""

from functools import cached_property
from typing import Annotated

from pydantic import Field

from chargefed.runtime.documents import Document
from chargefed.runtime.identifiers import StationId
from chargefed.security.identity import Identity
from chargefed.security.invitation import FederationInfo
from chargefed.security.signing import Signer


class Credentials(Document):
    """`credentials.json`. The aliases are its keys."""

    federation_info: Annotated[FederationInfo, Field(alias="card")]
    identity: Annotated[bytes, Field(alias="identity")]
    signing_key: Annotated[bytes, Field(alias="signing_key", repr=False)]
    tls_key: Annotated[bytes, Field(alias="tls_key", repr=False)]
    certificate: Annotated[bytes, Field(alias="certificate")]
    renew_at: Annotated[float, Field(alias="renew_at")]

    @cached_property
    def signer(self) -> Signer:
        return Signer(Identity.from_bytes(self.identity), self.signing_key)

    @property
    def station_id(self) -> StationId:
        return StationId(self.signer.identity.name)

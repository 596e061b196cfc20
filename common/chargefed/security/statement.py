"""A station's awards and redemptions, signed by the provider. Aliases are the JSON keys."""

from typing import Annotated

from pydantic import Field, ValidationError

from chargefed.protocol.rounds_pb2 import Statement
from chargefed.runtime.documents import Document, StrictModel
from chargefed.runtime.errors import PeerError, format_validation_error
from chargefed.security.encoding import encode_fields
from chargefed.security.identity import Identity, PublicParameters
from chargefed.security.signing import SignedMessage, Signer, verify_signature


class Award(StrictModel):
    campaign: Annotated[int, Field(alias="campaign")]
    settled_at: Annotated[int, Field(alias="settled_at")]
    kwh: Annotated[float, Field(alias="kwh")]
    # Before the provider's budget scaled it. None for an award that format version 1 recorded.
    unscaled_kwh: Annotated[float | None, Field(alias="unscaled_kwh")] = None


class Redemption(StrictModel):
    reference: Annotated[str, Field(alias="reference")]  # unique in the federation
    number: Annotated[int, Field(alias="number")]  # counts the federation's redemptions from 1
    redeemed_at: Annotated[int, Field(alias="redeemed_at")]
    kwh: Annotated[float, Field(alias="kwh")]


class Awards(Document):
    """Every entry of one station's ledger. Entries are only ever added.

    Version 2 added only optional keys, so the signed text of version 1 is parsed unchanged.
    """

    format: int = 2
    federation: Annotated[str, Field(alias="federation")]
    station: Annotated[str, Field(alias="station")]
    awards: Annotated[list[Award], Field(alias="awards")]
    redemptions: Annotated[list[Redemption], Field(alias="redemptions")] = []  # noqa: RUF012
    # Of any station. It shows a restored provider that another station's redemption is missing.
    last_redemption_number: Annotated[int, Field(alias="last_redemption_number")] = 0

    @property
    def total_kwh(self) -> float:
        return sum(award.kwh for award in self.awards)

    @property
    def redeemed_kwh(self) -> float:
        return sum(redemption.kwh for redemption in self.redemptions)

    @property
    def balance_kwh(self) -> float:
        return round(self.total_kwh - self.redeemed_kwh, 3)

    def includes(self, other: Awards) -> bool:
        """Return whether every award and redemption of `other` is in this statement too."""
        return {*other.awards, *other.redemptions} <= {*self.awards, *self.redemptions}


def sign_statement(signer: Signer, awards: Awards) -> Statement:
    text = awards.model_dump_json()
    signature = signer.sign_message(encode_fields("statement", text))
    return Statement(text=text, provider_identity=signer.identity.encoded, signature=signature)


def verify_statement(statement: Statement, public: PublicParameters, station: Identity) -> Awards:
    provider = Identity.from_bytes(statement.provider_identity)
    signed = SignedMessage(
        provider, encode_fields("statement", statement.text), statement.signature
    )
    if provider.role != "provider" or not verify_signature(public, signed):
        raise PeerError("the reward statement does not carry the provider's signature")
    try:
        awards = Awards.model_validate_json(statement.text)
    except ValidationError as error:
        raise PeerError(f"malformed reward statement: {format_validation_error(error)}") from error
    if (awards.federation, awards.station) != (station.federation, station.name):
        raise PeerError(
            f"the reward statement is for station {awards.station!r} of federation "
            f"{awards.federation!r}, not for {station.name!r} of {station.federation!r}"
        )
    return awards

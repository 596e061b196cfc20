"""Signing a station's detection rules with its identity key, so that no relay can alter them."""

from chargefed.protocol.detection_rules import Signature
from chargefed.protocol.guard_messages import Offer
from chargefed.runtime.errors import PeerError
from chargefed.runtime.identifiers import StationId
from chargefed.security.encoding import encode_fields
from chargefed.security.identity import Identity, PublicParameters
from chargefed.security.signing import SignedMessage, Signer, verify_signature


def sign_offer(signer: Signer, signatures: tuple[Signature, ...]) -> Offer:
    proof = signer.sign_message(_encode_offer(signatures))
    return Offer(identity=signer.identity.encoded, signatures=signatures, proof=proof)


def verify_offer(offer: Offer, public: PublicParameters, federation: str, now: float) -> StationId:
    """Return the signer of `offer`. Raise PeerError unless it is a station of `federation`."""
    identity = Identity.from_bytes(offer.identity)
    identity.check_validity(federation, "station", now)
    signed = SignedMessage(identity, _encode_offer(offer.signatures), offer.proof)
    if not verify_signature(public, signed):
        raise PeerError(f"the offer names {identity.name} as its author, but was not signed by it")
    return StationId(identity.name)


def _encode_offer(signatures: tuple[Signature, ...]) -> bytes:
    return encode_fields("guard-offer", *(signature.canonical_json for signature in signatures))

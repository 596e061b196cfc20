"""Issuance of station certificates: for an invitation, over a live stream, or after expiry."""

import asyncio
import hashlib

from sqlalchemy import Connection

from chargefed.protocol import service_pb2 as pb
from chargefed.protocol.codec import parse_protobuf
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.runtime.clock import SYSTEM_CLOCK
from chargefed.runtime.errors import PeerError
from chargefed.runtime.identifiers import StationId
from chargefed.security import tls
from chargefed.security.handshake import check_clock_skew, encode_renewal_transcript
from chargefed.security.identity import AuthenticationError, Identity
from chargefed.security.signing import SignedMessage, verify_signature
from csp_server.certificates import StationCertificate
from csp_server.connections.authorization import authorize_certificate
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import StationConnection
from csp_server.storage import registry, revocations
from csp_server.storage.audit import AuditEvent
from csp_server.storage.registry import Registration


class StationRejectedError(PeerError):
    """A rejection that can be attributed to `station_id`, and is shown in its status."""

    def __init__(self, station_id: StationId, reason: str) -> None:
        super().__init__(reason)
        self.station_id = station_id


class EnrolmentHandler(MessageHandler[StationConnection]):
    message_types = (pb.CERTIFICATE_REQUEST,)

    def __init__(self, context: ServerContext) -> None:
        self._context = context

    async def enrol_station(self, request: pb.EnrolRequest) -> pb.EnrolReply:
        registration, reply = await self._context.store.write(
            lambda db: self._redeem_invitation(db, request)
        )
        self._context.connections.update_registration(registration)
        return reply

    async def renew_expired_certificate(self, request: pb.RenewRequest) -> pb.Certificate:
        """Require signatures by both the expired certificate's key and the identity's key."""
        identity, old_pem = Identity.from_bytes(request.identity), request.old_certificate_pem
        provider, now = self._context.provider, self._context.clock.now()
        certificate = provider.ca.verify_station_certificate(old_pem)
        transcript = encode_renewal_transcript(
            request.identity, request.time, old_pem, request.request_pem
        )
        tls.verify_possession(old_pem, transcript, request.tls_signature)
        try:
            identity.check_validity(provider.secrets.federation, "station", now)
            self.authorize_station(identity, certificate)
            check_clock_skew(request.time, now, "station")
            signed = SignedMessage(identity, transcript, request.identity_signature)
            if not await asyncio.to_thread(verify_signature, provider.secrets.public, signed):
                raise AuthenticationError
        except PeerError as error:
            raise StationRejectedError(certificate.station_id, str(error)) from error
        await self.record_certificate_use(certificate)
        pem = self._issue_certificate(request.request_pem, identity, certificate.generation + 1)
        return pb.Certificate(pem=pem)

    async def handle_message(self, connection: StationConnection, message: Message) -> None:
        request = parse_protobuf(pb.CertificateRequest, message.payload)
        generation = connection.certificate.generation + 1
        pem = self._issue_certificate(request.pem, connection.identity, generation)
        connection.send(Message(pb.CERTIFICATE, pb.Certificate(pem=pem).SerializeToString()))

    def authorize_station(self, identity: Identity, certificate: StationCertificate) -> None:
        """Raise PeerError unless `certificate` is authorized and `identity` is the enrolled one."""
        station_id = certificate.station_id
        self._context.connections.authorize_certificate(certificate)
        if self._context.store.registrations[station_id].identity != identity.encoded:
            raise PeerError(f"this is not the identity that {station_id} enrolled with")

    async def record_certificate_use(self, certificate: StationCertificate) -> None:
        """Register a renewed `certificate` on first use, which invalidates earlier generations."""
        context, station_id = self._context, certificate.station_id

        def replace_certificate(db: Connection) -> Registration:
            authorize_certificate(registry.get_registration(db, station_id), certificate)
            context.provider.audit.append(db, AuditEvent(station_id, "renew", station_id))
            return _store_certificate(db, certificate)

        if context.store.registrations[station_id].fingerprint != certificate.fingerprint:
            context.connections.update_registration(await context.store.write(replace_certificate))

    def _redeem_invitation(
        self, db: Connection, request: pb.EnrolRequest
    ) -> tuple[Registration, pb.EnrolReply]:
        provider = self._context.provider
        invitation = registry.find_invitation(db, hashlib.sha256(request.auth).digest())
        registration = invitation and registry.get_registration(db, invitation.name)
        if not invitation or not registration:
            raise PeerError("this invitation is unknown or was replaced by a newer one")
        station_id, pem = registration.station_id, invitation.certificate
        if registration.revoked:
            reason = f"{station_id} is revoked; ask the provider's operator"
            raise StationRejectedError(station_id, reason)
        if revocations.get_subject(invitation.identity) in revocations.list_revoked_subjects(db):
            reason = f"this invitation of {station_id} was revoked or replaced; ask for a new one"
            raise StationRejectedError(station_id, reason)
        if pem:
            # The request is idempotent for the same key, because the reply may have been lost.
            certified_key = tls.load_certificate(pem).public_key()
            if certified_key != tls.extract_requested_key(request.request_pem):
                reason = f"the invitation of {station_id} has already been used"
                raise StationRejectedError(station_id, reason)
        elif provider.clock.now() > invitation.expires:
            reason = f"the invitation of {station_id} has expired; ask for a new one"
            raise StationRejectedError(station_id, reason)
        else:
            identity = Identity.from_bytes(invitation.identity)
            pem = self._issue_certificate(request.request_pem, identity, generation=1)
            registry.mark_invitation_used(db, station_id, pem)
            registry.replace_identity(db, registration, invitation.identity)
            registration = _store_certificate(db, provider.ca.verify_station_certificate(pem))
            provider.audit.append(db, AuditEvent(station_id, "enrol", station_id))
        return registration, pb.EnrolReply(certificate_pem=pem, sealed_key=invitation.sealed_key)

    def _issue_certificate(self, request_pem: bytes, identity: Identity, generation: int) -> bytes:
        # The TLS library checks validity against the system's clock, and the handshake against
        # the provider's, which may be simulated. The certificate must be valid on both.
        latest = max(self._context.clock.now(), SYSTEM_CLOCK.now())
        expires_at = latest + self._context.settings.limits.certificate_days * 86_400
        return self._context.provider.ca.issue_station_certificate(
            request_pem, identity, generation, expires_at
        )


def _store_certificate(db: Connection, certificate: StationCertificate) -> Registration:
    return registry.update_registration(
        db,
        certificate.station_id,
        fingerprint=certificate.fingerprint,
        certificate_expires=certificate.expires,
        generation=certificate.generation,
    )

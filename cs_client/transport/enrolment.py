"""Requests on the enrolment port: the first certificate, and renewal of an expired one."""

import grpc
import structlog
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from chargefed.protocol import service_pb2 as pb
from chargefed.protocol.codec import sanitize_text
from chargefed.protocol.network import ENROLMENT_PORT_OFFSET
from chargefed.protocol.service_pb2_grpc import EnrolmentStub
from chargefed.runtime.clock import Clock
from chargefed.runtime.errors import InputError, PeerError
from chargefed.runtime.files import write_atomically
from chargefed.security import tls
from chargefed.security.handshake import HANDSHAKE_TIMEOUT_S, encode_renewal_transcript
from chargefed.security.identity import AuthenticationError, Identity
from chargefed.security.invitation import Invitation
from cs_client.storage.credentials import Credentials
from cs_client.storage.station_store import StationStore
from cs_client.transport.channel import ProviderEndpoint, format_rpc_error, is_certificate_error
from cs_client.transport.retry import RetryableError, create_retry_policy

log = structlog.get_logger()


async def enrol_station(
    store: StationStore, invitation: Invitation, endpoint: ProviderEndpoint, clock: Clock
) -> Credentials:
    """Exchange `invitation` for credentials and store them. Retry until the provider replies."""
    # The key is stored first: after a lost reply, the provider accepts only the same key again.
    key_file = store.path / "enrolment.key"
    if not key_file.exists():
        write_atomically(key_file, tls.generate_key(), secret=True)
    key = key_file.read_bytes()
    request_pem = tls.create_certificate_request(key)
    request = pb.EnrolRequest(auth=invitation.auth_token, request_pem=request_pem)
    store.open_sent_log().append_record(
        "enrolment", request_pem, "the invitation and a public key", now=clock.now()
    )
    reply: pb.EnrolReply = await create_retry_policy()(_request_enrolment, endpoint, request)
    signing_key = invitation.unwrap_key(reply.sealed_key)
    identity = Identity.from_bytes(invitation.identity)
    if not invitation.federation_info.public.verify_signing_key(identity, signing_key):
        raise AuthenticationError
    credentials = Credentials(
        federation_info=invitation.federation_info,
        identity=invitation.identity,
        signing_key=signing_key,
        tls_key=key,
        certificate=reply.certificate_pem,
        renew_at=_compute_renewal_time(reply.certificate_pem, clock.now()),
    )
    credentials.save(store.credentials_file, secret=True)
    key_file.unlink()
    log.info("enrolled", station=credentials.station_id)
    return credentials


async def renew_expired_certificate(
    store: StationStore, old_credentials: Credentials, endpoint: ProviderEndpoint, clock: Clock
) -> Credentials:
    key, now = tls.generate_key(), int(clock.now())
    request_pem = tls.create_certificate_request(key)
    transcript = encode_renewal_transcript(
        old_credentials.identity, now, old_credentials.certificate, request_pem
    )
    request = pb.RenewRequest(
        identity=old_credentials.identity,
        time=now,
        old_certificate_pem=old_credentials.certificate,
        request_pem=request_pem,
        identity_signature=old_credentials.signer.sign_message(transcript),
        tls_signature=tls.prove_possession(old_credentials.tls_key, transcript),
    )
    async with endpoint.open_channel(ENROLMENT_PORT_OFFSET) as channel:
        # Without this check, each retry during an outage would add an unsent request to the log.
        await HealthStub(channel).Check(HealthCheckRequest(), timeout=HANDSHAKE_TIMEOUT_S)
        store.open_sent_log().append_record(
            "certificate_request", request_pem, "a new public key", now=clock.now()
        )
        reply = await EnrolmentStub(channel).Renew(request, timeout=HANDSHAKE_TIMEOUT_S)
    return install_certificate(store, old_credentials, key, reply.pem, clock.now())


def install_certificate(
    store: StationStore, old_credentials: Credentials, key: bytes, certificate: bytes, now: float
) -> Credentials:
    """Store and return `old_credentials` with the new TLS `key` and its `certificate`."""
    if tls.load_certificate(certificate).public_key() != tls.load_key(key).public_key():
        raise PeerError("the provider's renewed certificate does not match the requested key")
    renew_at = _compute_renewal_time(certificate, now)
    credentials = old_credentials.model_copy(
        update={"tls_key": key, "certificate": certificate, "renew_at": renew_at}
    )
    credentials.save(store.credentials_file, secret=True)
    log.info("certificate renewed")
    return credentials


async def _request_enrolment(endpoint: ProviderEndpoint, request: pb.EnrolRequest) -> pb.EnrolReply:
    try:
        async with endpoint.open_channel(ENROLMENT_PORT_OFFSET) as channel:
            return await EnrolmentStub(channel).Enrol(request, timeout=HANDSHAKE_TIMEOUT_S)
    except grpc.aio.AioRpcError as error:
        cause = format_rpc_error(error)
        if error.code() == grpc.StatusCode.PERMISSION_DENIED or is_certificate_error(error):
            raise InputError(f"cannot enrol: {sanitize_text(cause)}") from error
        raise RetryableError(cause) from error


def _compute_renewal_time(certificate: bytes, now: float) -> float:
    """The midpoint between `now` and the expiry of `certificate`."""
    return (now + tls.get_expiry_time(certificate)) / 2

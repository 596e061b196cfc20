"""The provider's two gRPC ports, and its automatically renewed server certificate."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from chargefed.protocol import service_pb2_grpc as stubs
from chargefed.protocol.network import (
    CONNECTION_OPTIONS,
    ENROLMENT_PORT_OFFSET,
    MAX_RECORD_BYTES,
    format_address,
)
from chargefed.runtime.clock import SYSTEM_CLOCK
from chargefed.runtime.errors import ChargefedError
from chargefed.security import tls
from csp_server.connections.context import ServerContext
from csp_server.provider import Provider
from csp_server.rpc.enrolment import EnrolmentServicer
from csp_server.rpc.streams import FederationServicer

MAX_ENROLMENT_BYTES = 8 * 1024


class _ServerCertificateProvider:
    """Called by gRPC at every TLS handshake. Returns None while the certificate is current.

    The key exists only in memory. The validity period follows the system's clock, because only
    the TLS library checks it.
    """

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._issued_at = self._renew_at = 0.0

    def __call__(self) -> grpc.ServerCertificateConfiguration | None:
        provider, now = self._provider, SYSTEM_CLOCK.now()
        if self._issued_at <= now < self._renew_at:
            return None
        lifetime_s = provider.settings.limits.certificate_days * 86_400
        self._issued_at, self._renew_at, key = now, now + lifetime_s / 3, tls.generate_key()
        certificate = provider.ca.issue_provider_certificate(
            key, provider.settings.host, now + lifetime_s
        )
        return grpc.ssl_server_certificate_configuration(
            [(key, certificate)], provider.secrets.ca_certificate
        )


@asynccontextmanager
async def open_ports(
    context: ServerContext, federation: FederationServicer, enrolment: EnrolmentServicer
) -> AsyncIterator[None]:
    layout, port = context.store.state.layout, context.settings.port
    # The margin admits an update of the wrong shape, so that screening rejects it with a reason.
    max_update_bytes = layout.size + 4 * layout.neuron_count + 2 * MAX_RECORD_BYTES
    async with AsyncExitStack() as stack:
        federation_server = _create_server(
            context.provider, port, max_update_bytes, mutual_tls=True
        )
        stack.push_async_callback(federation_server.stop, None)
        stubs.add_FederationServicer_to_server(federation, federation_server)
        await federation_server.start()
        enrolment_server = _create_server(
            context.provider, port + ENROLMENT_PORT_OFFSET, MAX_ENROLMENT_BYTES, mutual_tls=False
        )
        stack.push_async_callback(enrolment_server.stop, None)
        stubs.add_EnrolmentServicer_to_server(enrolment, enrolment_server)
        await enrolment_server.start()
        yield


def _create_server(
    provider: Provider, port: int, max_bytes: int, *, mutual_tls: bool
) -> grpc.aio.Server:
    max_connections = provider.settings.limits.connections
    server = grpc.aio.server(
        options=[
            *CONNECTION_OPTIONS,
            # A fixed flow-control window saves one ping per record.
            ("grpc.http2.bdp_probe", False),
            ("grpc.http2.lookahead_bytes", 1 << 20),
            ("grpc.so_reuseport", 0),  # Otherwise two providers could bind the same port.
            ("grpc.max_receive_message_length", max_bytes),
            ("grpc.max_concurrent_streams", 2),
            ("grpc.max_allowed_incoming_connections", max_connections),
            # By default gRPC cancels calls at random once 1,000 are pending.
            ("grpc.server.max_pending_requests", max_connections),
            ("grpc.server.max_pending_requests_hard_limit", 2 * max_connections),
            ("grpc.server_handshake_timeout_ms", 30_000),
            ("grpc.max_connection_idle_ms", 30_000),
            *([] if mutual_tls else [("grpc.max_connection_age_ms", 30_000)]),
            ("grpc.max_connection_age_grace_ms", 20_000),
        ]
    )
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    certificate = _ServerCertificateProvider(provider)
    credentials = grpc.dynamic_ssl_server_credentials(certificate(), certificate, mutual_tls)
    listen_address = format_address(provider.settings.listen_host, port)
    try:
        server.add_secure_port(listen_address, credentials)
    except RuntimeError as error:
        raise ChargefedError(
            f"cannot listen on {listen_address}: the port is in use, or the address is not local"
        ) from error
    return server

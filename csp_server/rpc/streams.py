"""The gRPC servicer of the stations' streams: the handshake, then encrypted records."""

import asyncio
import time
from collections import Counter, defaultdict
from typing import NoReturn

import grpc
from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext

from chargefed.protocol.network import MAX_RECORD_BYTES
from chargefed.protocol.recovery import decode_evidence
from chargefed.protocol.service_pb2 import DECLINE, UPDATE, Frame
from chargefed.runtime.errors import PeerError
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.tasks import run_until_first_completed
from chargefed.security.envelope import RecordCipher, Session
from chargefed.security.handshake import (
    CONFIRMATION,
    HANDSHAKE_TIMEOUT_S,
    ProviderHandshake,
    verify_confirmation,
)
from chargefed.security.transport import Recipient
from csp_server.certificates import StationCertificate
from csp_server.connections.context import ServerContext
from csp_server.connections.station_connection import MAX_SESSION_S, StationConnection
from csp_server.handlers.enrolment import EnrolmentHandler
from csp_server.handlers.recovery import RecoveryHandler
from csp_server.rpc.throttle import ConcurrencyLimiter, EventLoopThrottle, TokenBucket
from csp_server.rpc.verifier import HandshakeVerifier
from csp_server.storage.database import StoreError

CONFIRMATION_TIMEOUT_S = 300  # for the largest evidence at 16 kbit/s
SLOW_ROUND_TRIP_S = 0.2  # A link is slow if both round trips of the handshake take longer.
MAX_STREAMS_PER_STATION = 4
HANDSHAKES_PER_S = 1
MAX_HANDSHAKE_BURST = 10
RECORD_BURST_S = 5
MAX_CONCURRENT_HANDSHAKES = 128
HANDSHAKE_SLOT_TIMEOUT_S = 2
MAX_STEPS_PER_ITERATION = 8


class StreamClosedError(Exception):
    """The station closed its stream."""


class StreamAbortedError(Exception):
    """The provider ends the stream with `status` and `reason`.

    gRPC's `abort` would create a reference cycle that retains the stream and its buffers.
    """

    def __init__(self, status: grpc.StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class FederationServicer:
    def __init__(
        self, context: ServerContext, enrolment: EnrolmentHandler, recovery: RecoveryHandler
    ) -> None:
        self._context, self._enrolment, self._recovery = context, enrolment, recovery
        secrets, records_per_s = context.provider.secrets, context.settings.limits.records_per_s
        identity = context.provider.signer.identity
        self._recipient = Recipient(secrets.public, identity, secrets.decryption_key)
        self.verifier = HandshakeVerifier(secrets.public, context.clock)
        # A round or a restart makes all streams ready at once, which would stall the event loop.
        self._throttle = EventLoopThrottle(MAX_STEPS_PER_ITERATION)
        self._handshake_limiter = ConcurrencyLimiter(
            MAX_CONCURRENT_HANDSHAKES, HANDSHAKE_SLOT_TIMEOUT_S
        )
        # The keys come from certificates of the federation's CA, which bounds their number.
        self._stream_counts: Counter[tuple[StationId, bool]] = Counter()
        self._handshake_buckets = defaultdict[tuple[StationId, bool], TokenBucket](
            lambda: TokenBucket(HANDSHAKES_PER_S, MAX_HANDSHAKE_BURST)
        )
        self._record_buckets = defaultdict[StationId, TokenBucket](
            lambda: TokenBucket(records_per_s, records_per_s * RECORD_BURST_S)
        )

    async def Join(self, _: object, call: ServicerContext) -> None:
        """Serve one stream. A PeerError's text goes to both the station and the operator."""
        station_id = None
        try:
            (certificate_pem,) = call.auth_context()["x509_pem_cert"]
            certificate = self._context.provider.ca.verify_station_certificate(certificate_pem)
            station_id = certificate.station_id
            await self._serve_stream(certificate, call)
        except StreamClosedError:
            return
        except StreamAbortedError as error:
            status, reason = error.status, str(error)
        except PeerError as error:
            status, reason = grpc.StatusCode.PERMISSION_DENIED, str(error)
            self._context.connections.record_rejection(station_id, reason)
        except StoreError:
            status, reason = grpc.StatusCode.UNAVAILABLE, "the provider's database is unavailable"
        call.set_code(status)
        call.set_details(reason)

    async def _serve_stream(
        self, certificate: StationCertificate, call: ServicerContext
    ) -> NoReturn:
        # Unauthorized certificates have separate limits, so that a stolen one cannot lock out
        # its replacement.
        key = certificate.station_id, self._context.connections.is_authorized(certificate)
        bucket = self._handshake_buckets[key]
        if self._stream_counts[key] >= MAX_STREAMS_PER_STATION or bucket.get_available_tokens() < 1:
            reason = (
                f"too many connections: a station may have {MAX_STREAMS_PER_STATION} at once "
                f"and open {HANDSHAKES_PER_S} per second"
            )
            self._context.connections.record_rejection(certificate.station_id, reason)
            raise StreamAbortedError(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        bucket.consume_token()
        self._stream_counts[key] += 1
        try:
            try:
                async with (
                    self._handshake_limiter.acquire_slot(),
                    asyncio.timeout(HANDSHAKE_TIMEOUT_S) as deadline,
                ):
                    connection, session = await self._perform_handshake(certificate, call, deadline)
            except TimeoutError:
                reason = "the handshake timed out"
                raise StreamAbortedError(grpc.StatusCode.DEADLINE_EXCEEDED, reason) from None
            await self._run_session(connection, session, call)
        finally:
            self._stream_counts[key] -= 1

    async def _perform_handshake(
        self, certificate: StationCertificate, call: ServicerContext, deadline: asyncio.Timeout
    ) -> tuple[StationConnection, Session]:
        """Authenticate the station and negotiate the protocol version, or raise PeerError."""
        clock, station_id = self._context.clock, certificate.station_id
        if clock.now() > certificate.expires:  # A TLS connection can outlive its certificate.
            raise PeerError(f"the certificate of {station_id} has expired")
        handshake = ProviderHandshake(self._context.provider.signer, self._recipient)
        frame, hello_s = await self._exchange_frames(call, Frame(challenge=handshake.challenge))
        hello = handshake.parse_hello(frame.hello, station_id, certificate.fingerprint, clock.now())
        identity = hello.signed.identity
        self._enrolment.authorize_station(identity, certificate)
        accept, session = await self.verifier.verify_hello(handshake, hello)
        await self._throttle.acquire()
        reply = session.downstream.encrypt_messages(CONFIRMATION)
        reply.accept.CopyFrom(accept)
        deadline.reschedule(asyncio.get_running_loop().time() + CONFIRMATION_TIMEOUT_S)
        frame, confirmation_s = await self._exchange_frames(call, reply)
        evidence = decode_evidence(verify_confirmation(session.upstream, frame))
        await self._enrolment.record_certificate_use(certificate)
        expires_at = min(certificate.expires, identity.not_after, int(clock.now()) + MAX_SESSION_S)
        connection = StationConnection(identity, certificate, expires_at)
        connection.instance_id = evidence.instance_id
        connection.is_slow = min(hello_s, confirmation_s) > SLOW_ROUND_TRIP_S
        await self._recovery.store_evidence(connection, evidence)
        return connection, session

    async def _exchange_frames(self, call: ServicerContext, frame: Frame) -> tuple[Frame, float]:
        """Send `frame`, and return the reply with the round-trip time in seconds."""
        sent_at = time.monotonic()
        await _write_frame(call, frame)
        return await self._read_frame(call), time.monotonic() - sent_at

    async def _run_session(
        self, connection: StationConnection, session: Session, call: ServicerContext
    ) -> NoReturn:
        self._context.connections.add_connection(connection)
        reason = "the stream ended"
        try:
            await run_until_first_completed(
                self._receive_messages(connection, session.upstream, call),
                self._send_messages(connection, session.downstream, call),
                connection.closed_event.wait(),
            )
        except PeerError as error:
            reason = str(error)
            raise
        finally:
            # Sending the status blocks if the station has stopped reading, so this comes first.
            self._context.connections.remove_connection(connection, reason)
        raise StreamAbortedError(grpc.StatusCode.ABORTED, connection.close_reason or reason)

    async def _receive_messages(
        self, connection: StationConnection, cipher: RecordCipher, call: ServicerContext
    ) -> None:
        while True:
            frame = await self._read_frame(call)
            if len(frame.records) > 1:
                raise PeerError(f"expected one record per frame, got {len(frame.records)}")
            (message,) = cipher.decrypt_frame(frame)
            if message.kind not in (UPDATE, DECLINE):  # These are limited to one per task.
                if len(message.payload) > MAX_RECORD_BYTES:
                    raise PeerError(f"a record is larger than {MAX_RECORD_BYTES} bytes")
                await asyncio.sleep(self._record_buckets[connection.station_id].consume_token())
            await self._context.dispatcher.dispatch_message(connection, message)
            del frame, message  # Otherwise every idle stream would retain its last update.

    async def _send_messages(
        self, connection: StationConnection, cipher: RecordCipher, call: ServicerContext
    ) -> None:
        while True:
            await connection.wait_for_messages()
            await self._throttle.acquire()
            if messages := connection.pop_messages():
                await _write_frame(call, cipher.encrypt_messages(*messages))

    async def _read_frame(self, call: ServicerContext) -> Frame:
        try:
            frame = await call.read()
        except DecodeError as error:
            raise PeerError("malformed frame") from error
        except grpc.aio.BaseError as error:
            raise StreamClosedError from error
        if frame is grpc.aio.EOF:
            raise StreamClosedError
        await self._throttle.acquire()
        return frame


async def _write_frame(call: ServicerContext, frame: Frame) -> None:
    try:
        await call.write(frame)
    except grpc.aio.BaseError as error:
        raise StreamClosedError from error

"""The station's single outbound stream, which reconnects until the station is stopped."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import grpc
import structlog
from grpc.aio import StreamStreamCall

from chargefed.protocol import service_pb2 as pb
from chargefed.protocol.codec import parse_protobuf
from chargefed.protocol.handler import Message, MessageHandler, build_dispatch_table
from chargefed.protocol.recovery import INSTANCE_ID_BYTES
from chargefed.protocol.service_pb2_grpc import FederationStub
from chargefed.protocol.versions import SUPPORTED_VERSIONS, ProtocolVersionError
from chargefed.runtime.clock import Clock
from chargefed.runtime.errors import ChargefedError, PeerError
from chargefed.runtime.tasks import restart_on_failure, run_until_first_completed
from chargefed.security import tls
from chargefed.security.envelope import RecordCipher, Session
from chargefed.security.handshake import (
    HANDSHAKE_TIMEOUT_S,
    MAX_CLOCK_SKEW_S,
    StationHandshake,
    verify_confirmation,
)
from cs_client.storage.credentials import Credentials
from cs_client.storage.station_store import StationStore
from cs_client.transport.channel import ProviderEndpoint, format_rpc_error
from cs_client.transport.enrolment import install_certificate, renew_expired_certificate
from cs_client.transport.evidence import load_evidence, store_revocations
from cs_client.transport.retry import RetryableError, create_retry_policy

CHALLENGE_TIMEOUT_S = 120  # A restarted provider queues the handshakes of a large fleet.
STABLE_SESSION_S = 5  # A session that lasts longer resets the backoff.
MIN_RENEWAL_DELAY_S = 1
VERSION_RETRY_DELAY_S = (150, 300)  # Only an upgrade resolves a protocol version mismatch.

type StationHandler = MessageHandler[ProviderConnection]

log = structlog.get_logger()


class ProviderConnection:
    """A ChargefedError or OSError from a handler ends the session, and the station reconnects."""

    def __init__(
        self,
        store: StationStore,
        credentials: Credentials,
        endpoint: ProviderEndpoint,
        clock: Clock,
    ) -> None:
        self.store = store
        self.credentials = credentials
        self.clock = clock
        self._endpoint = endpoint
        self._instance_id = secrets.token_bytes(INSTANCE_ID_BYTES)
        self._sent_log = store.open_sent_log()
        self._write_lock = asyncio.Lock()
        self._active_stream: tuple[StreamStreamCall, RecordCipher] | None = None
        self._pending_tls_key: bytes | None = None
        self._connected_at: float | None = None  # monotonic; None until the handshake completes

    async def run(self, handlers: Sequence[StationHandler]) -> None:
        await run_until_first_completed(
            self._maintain_connection(handlers),
            *(restart_on_failure(handler.run) for handler in handlers),
        )

    async def send_message(self, message: Message, summary: str) -> bool:
        """Log `message` with `summary` of its content, and send it. False without a session."""
        async with self._write_lock:
            if self._active_stream is None:
                return False
            call, cipher = self._active_stream
            kind = pb.Kind.Name(message.kind).lower()
            self._sent_log.append_record(
                kind, message.payload, summary, message.round, now=self.clock.now()
            )
            try:
                await call.write(cipher.encrypt_messages(message))
            except grpc.aio.AioRpcError, asyncio.InvalidStateError:
                return False  # `_dispatch_messages` gets the same error, and reports it.
            except asyncio.CancelledError:
                # gRPC also raises this when the call is closed during the write.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                return False
            return True

    async def _maintain_connection(self, handlers: Sequence[StationHandler]) -> None:
        while True:
            async for attempt in create_retry_policy():
                with attempt:
                    await self.attempt_session(handlers)
                if self._connected_at and time.monotonic() - self._connected_at > STABLE_SESSION_S:
                    attempt.retry_state.attempt_number = 1

    async def attempt_session(self, handlers: Sequence[StationHandler]) -> None:
        """Run one session, and convert its failure to RetryableError."""
        started_at, self._connected_at = time.monotonic(), None
        try:
            return await self._run_session(handlers)
        except ProtocolVersionError as error:
            cause = f"{error}; until then, forecasts use the stored model"
            raise RetryableError(cause, VERSION_RETRY_DELAY_S) from None
        except grpc.aio.AioRpcError as error:
            cause = format_rpc_error(error)
        except TimeoutError:
            cause = "the handshake with the provider timed out"
        except (ChargefedError, OSError) as error:
            cause = str(error)
        # A slow failure may indicate overload, so up to its duration is added to the delay.
        duration_s = 0 if self._connected_at else time.monotonic() - started_at
        raise RetryableError(cause, (0, duration_s))

    async def _run_session(self, handlers: Sequence[StationHandler]) -> None:
        """Return only after a certificate renewal, which needs a new channel."""
        if not tls.is_valid_at(self.credentials.certificate, self.clock.now()):
            self.credentials = await renew_expired_certificate(
                self.store, self.credentials, self._endpoint, self.clock
            )
        credentials = self.credentials
        async with self._endpoint.open_channel(
            key=credentials.tls_key, certificate=credentials.certificate
        ) as channel:
            call = FederationStub(channel).Join()
            session = await perform_handshake(call, credentials, self.clock, self._load_evidence)
            self._active_stream, self._pending_tls_key = (call, session.upstream), None
            self._connected_at = time.monotonic()
            log.info("connected", station=credentials.station_id, protocol=session.protocol_version)
            try:
                for handler in handlers:
                    handler.on_connect(self)
                await run_until_first_completed(
                    self._dispatch_messages(call, session.downstream, handlers),
                    self._request_renewal(),
                )
            finally:
                self._active_stream = None
                for handler in handlers:
                    handler.on_disconnect(self)

    def _load_evidence(self) -> bytes:
        payload = load_evidence(self.store, self._instance_id)
        summary = "a random process number, and the provider's signed revocations and statement"
        self._sent_log.append_record("confirm", payload, summary, now=self.clock.now())
        return payload

    async def _dispatch_messages(
        self, call: StreamStreamCall, cipher: RecordCipher, handlers: Sequence[StationHandler]
    ) -> None:
        dispatch_table = build_dispatch_table(handlers)
        while True:
            for message in cipher.decrypt_frame(await read_frame(call)):
                if message.kind == pb.CERTIFICATE and (key := self._pending_tls_key):
                    certificate = parse_protobuf(pb.Certificate, message.payload).pem
                    self.credentials = install_certificate(
                        self.store, self.credentials, key, certificate, self.clock.now()
                    )
                    return
                if message.kind == pb.SYNC:
                    await self.send_message(Message(pb.SYNC), "an acknowledgement")
                elif message.kind == pb.REVOCATIONS:
                    public = self.credentials.federation_info.public
                    await asyncio.to_thread(store_revocations, self.store, public, message.payload)
                elif handler := dispatch_table.get(message.kind):
                    await handler.handle_message(self, message)

    async def _request_renewal(self) -> None:
        await asyncio.sleep(MIN_RENEWAL_DELAY_S)
        # `renew_at` is the certificate's midpoint. One issued in the future would last too long.
        renew_at = self.credentials.renew_at
        issued_at = 2 * renew_at - tls.get_expiry_time(self.credentials.certificate)
        while issued_at - MAX_CLOCK_SKEW_S <= (now := self.clock.now()) < renew_at:  # noqa: ASYNC110
            await asyncio.sleep(min(renew_at - now, self.clock.poll_interval_s))
        self._pending_tls_key = tls.generate_key()
        request = pb.CertificateRequest(pem=tls.create_certificate_request(self._pending_tls_key))
        message = Message(pb.CERTIFICATE_REQUEST, request.SerializeToString())
        await self.send_message(message, "a new public key")
        await asyncio.Event().wait()


async def perform_handshake(
    call: StreamStreamCall,
    credentials: Credentials,
    clock: Clock,
    get_evidence: Callable[[], bytes] = bytes,
) -> Session:
    # gRPC's own connect timeout is shorter, so this bounds only the wait in the provider's queue.
    async with asyncio.timeout(CHALLENGE_TIMEOUT_S):
        challenge = (await read_frame(call)).challenge
    public = credentials.federation_info.public
    fingerprint = tls.compute_fingerprint(credentials.certificate)
    try:
        handshake = StationHandshake(
            public, credentials.signer, fingerprint, challenge, clock.now(), SUPPORTED_VERSIONS
        )
    except ProtocolVersionError:
        await _report_versions(call)
        raise
    async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
        await _write_frame(call, pb.Frame(hello=handshake.hello))
        reply = await read_frame(call)
        session = handshake.verify_accept(reply.accept, clock.now())
        verify_confirmation(session.downstream, reply)
    confirmation = Message(pb.CONFIRM, get_evidence())
    await _write_frame(call, session.upstream.encrypt_messages(confirmation))
    return session


async def _report_versions(call: StreamStreamCall) -> None:
    """Send a hello with only the version range, so that the provider records the mismatch too."""
    hello = pb.Hello(versions=SUPPORTED_VERSIONS.to_protobuf())
    with suppress(grpc.aio.AioRpcError, PeerError, TimeoutError):
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            await _write_frame(call, pb.Frame(hello=hello))
            await read_frame(call)  # Closing the channel before the rejection could drop the hello.


async def read_frame(call: StreamStreamCall) -> pb.Frame:
    frame = await call.read()
    if frame is grpc.aio.EOF:
        raise PeerError(await call.details() or "the provider closed the stream")
    if frame is None:
        raise PeerError("malformed frame")
    return frame


async def _write_frame(call: StreamStreamCall, frame: pb.Frame) -> None:
    try:
        await call.write(frame)
    except asyncio.InvalidStateError as error:
        raise PeerError(await call.details() or "the provider closed the stream") from error

"""The gRPC servicer of the enrolment port, which requires no client certificate."""

import asyncio
from collections.abc import Awaitable, Callable

import grpc
from cachetools import LRUCache
from grpc.aio import ServicerContext

from chargefed.protocol import service_pb2 as pb
from chargefed.runtime.errors import PeerError
from csp_server.connections.context import ServerContext
from csp_server.handlers.enrolment import EnrolmentHandler, StationRejectedError
from csp_server.rpc.throttle import TokenBucket
from csp_server.storage.database import StoreError

MAX_TRACKED_ADDRESSES = 10_000


class EnrolmentServicer:
    def __init__(self, context: ServerContext, enrolment: EnrolmentHandler) -> None:
        self._context, self._enrolment = context, enrolment
        self._failure_buckets: LRUCache[str, TokenBucket] = LRUCache(MAX_TRACKED_ADDRESSES)
        self._request_lock = asyncio.Lock()

    async def Enrol(self, request: pb.EnrolRequest, call: ServicerContext) -> pb.EnrolReply:
        return await self._handle_request(self._enrolment.enrol_station, request, call)

    async def Renew(self, request: pb.RenewRequest, call: ServicerContext) -> pb.Certificate:
        return await self._handle_request(self._enrolment.renew_expired_certificate, request, call)

    async def _handle_request[Request, Reply](
        self,
        handler: Callable[[Request], Awaitable[Reply]],
        request: Request,
        call: ServicerContext,
    ) -> Reply:
        # Only failures consume tokens, so that many stations behind one address can enrol at once.
        limit = self._context.settings.limits.failed_enrolments_per_minute
        peer_address = call.peer().rpartition(":")[0]
        bucket = self._failure_buckets.setdefault(peer_address, TokenBucket(limit / 60, limit))
        status, details = grpc.StatusCode.RESOURCE_EXHAUSTED, "too many failed attempts"
        # Without the lock, unauthenticated requests could fill the database executor's queue
        # ahead of rounds and revocations.
        async with self._request_lock:
            try:
                if bucket.get_available_tokens() >= 1:
                    return await handler(request)
            except asyncio.CancelledError:
                bucket.consume_token()  # Otherwise a client could evade the limit by cancelling.
                raise
            except PeerError as error:
                bucket.consume_token()
                station_id = error.station_id if isinstance(error, StationRejectedError) else None
                self._context.connections.record_rejection(station_id, str(error))
                status, details = grpc.StatusCode.PERMISSION_DENIED, str(error)
            except StoreError:
                status = grpc.StatusCode.UNAVAILABLE
                details = "the provider's database is unavailable"
        raise await call.abort(status, details)

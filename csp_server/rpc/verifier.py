"""Batch verification of the signatures of concurrent handshakes."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from chargefed.protocol.service_pb2 import Accept
from chargefed.runtime.batching import BatchWorker
from chargefed.runtime.clock import Clock
from chargefed.runtime.errors import PeerError
from chargefed.security.envelope import Session
from chargefed.security.handshake import ProviderHandshake, UnverifiedHello
from chargefed.security.identity import AuthenticationError, PublicParameters
from chargefed.security.signing import verify_batch

MAX_BATCH_SIZE = 128
BATCH_INTERVAL_S = 0.1  # A batch of 5 costs three times as much per hello as a full batch.

type _VerificationResult = tuple[Accept, Session] | PeerError


class _VerificationRequest(NamedTuple):
    handshake: ProviderHandshake
    hello: UnverifiedHello
    future: asyncio.Future[_VerificationResult]


class HandshakeVerifier:
    def __init__(self, public: PublicParameters, clock: Clock) -> None:
        self._public, self._clock = public, clock
        self._worker = BatchWorker(
            self._process_batch, max_batch_size=MAX_BATCH_SIZE, interval_s=BATCH_INTERVAL_S
        )

    async def verify_hello(
        self, handshake: ProviderHandshake, hello: UnverifiedHello
    ) -> tuple[Accept, Session]:
        """Wait for the batch that includes `hello`. Raise PeerError if `hello` is invalid."""
        future: asyncio.Future[_VerificationResult] = asyncio.get_running_loop().create_future()
        self._worker.submit(_VerificationRequest(handshake, hello, future))
        result = await future
        if isinstance(result, PeerError):
            raise result
        return result

    async def run(self) -> None:
        await self._worker.run()

    async def _process_batch(self, requests: list[_VerificationRequest]) -> None:
        requests = [request for request in requests if not request.future.cancelled()]
        results = await asyncio.to_thread(self._verify_requests, requests)
        for request, result in zip(requests, results, strict=True):
            if not request.future.cancelled():
                request.future.set_result(result)

    def _verify_requests(
        self, requests: Sequence[_VerificationRequest]
    ) -> list[_VerificationResult]:
        validity = verify_batch(self._public, [request.hello.signed for request in requests])
        results: list[_VerificationResult] = []
        for request, is_valid in zip(requests, validity, strict=True):
            try:
                if not is_valid:
                    raise AuthenticationError
                results.append(request.handshake.accept_hello(request.hello, self._clock.now()))
            except PeerError as error:
                results.append(error)
        return results

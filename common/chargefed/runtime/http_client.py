"""HTTP GET for the data feeds, with a deadline, a size limit and retries.

URLs and headers may hold tokens, so no error message contains them and no redirect is followed.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus

import httpx2
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

from chargefed.runtime.errors import ChargefedError

MAX_RESPONSE_BYTES = 64 << 20


class FeedError(ChargefedError):
    """A request failed. `status` is the HTTP status, or None if no complete response arrived."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        return self.status in (None, HTTPStatus.TOO_MANY_REQUESTS) or (self.status or 0) >= 500


@dataclass(frozen=True)
class FeedResponse:
    content: bytes
    next_url: str | None  # from the Link header; the caller decides whether to follow it


@dataclass(frozen=True)
class FeedClient:
    name: str  # identifies the feed in error messages
    timeout_s: float = 60  # per attempt, for the whole response
    max_attempts: int = 3
    first_retry_delay_s: float = 1

    async def fetch(
        self,
        url: str,
        params: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> FeedResponse:
        """Return the body of a 2xx response, or raise FeedError."""
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda e: isinstance(e, FeedError) and e.is_transient),
            stop=stop_after_attempt(self.max_attempts),
            wait=wait_exponential(self.first_retry_delay_s),
            reraise=True,
        )
        return await retrying(self._fetch_once, url, params, headers)

    async def _fetch_once(
        self, url: str, params: Mapping[str, str] | None, headers: Mapping[str, str] | None
    ) -> FeedResponse:
        try:
            uses_proxy = httpx2.URL(url).scheme == "https"  # A proxy could read a plain request.
            async with (
                asyncio.timeout(self.timeout_s),
                httpx2.AsyncClient(timeout=None, trust_env=uses_proxy) as client,
                client.stream("GET", url, params=params, headers=headers) as response,
            ):
                return await self._read_response(response)
        except TimeoutError:
            raise FeedError(f"{self.name} did not answer within {self.timeout_s:g} s") from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise FeedError(f"the request to {self.name} failed: {type(error).__name__}") from None

    async def _read_response(self, response: httpx2.Response) -> FeedResponse:
        status = response.status_code
        if not response.is_success:
            detail = "; redirects are not followed, so configure the final URL"
            raise FeedError(
                f"{self.name} answered with HTTP status {status}{detail * response.is_redirect}",
                status,
            )
        content = bytearray()
        async for chunk in response.aiter_bytes():
            content += chunk
            if len(content) > MAX_RESPONSE_BYTES:
                raise FeedError(
                    f"{self.name} sent more than {MAX_RESPONSE_BYTES >> 20} MiB", status
                )
        return FeedResponse(bytes(content), response.links.get("next", {}).get("url"))

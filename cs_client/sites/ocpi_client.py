"""Paging through the sender interface of an OCPI 2.2.1 CDRs module.

The token goes only to the configured URL's origin, and no message quotes a response or a link.
"""

import base64
import re
import uuid
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

from httpx2 import URL, InvalidURL
from pydantic import BaseModel, ValidationError

from chargefed.runtime.errors import InputError
from chargefed.runtime.http_client import FeedClient, FeedError
from cs_client.sites.ocpi_cdr import Cdr
from cs_client.storage.ocpi_settings import OcpiSettings

FEED_NAME = "the OCPI feed"
FIRST_RETRY_DELAY_S = 1.0
MAX_PAGES = 200_000
MAX_REPEATED_PAGES = 3  # in a row
MAX_TOKEN_BYTES = 4096


class _AuthenticationError(FeedError):
    """The server refused a request in a way that a wrongly encoded token would explain."""


class _Envelope(BaseModel):
    status_code: int
    data: list[Any] | None = None


class OcpiCrawl:
    """One pass over the CDRs that were updated since `date_from`."""

    def __init__(self, settings: OcpiSettings, station_directory: Path, date_from: float) -> None:
        self.problems: list[str] = []
        self.has_repeated_page = False
        self._settings = settings
        self._client = FeedClient(
            FEED_NAME, settings.timeout_s, first_retry_delay_s=FIRST_RETRY_DELAY_S
        )
        token = _read_token(station_directory / settings.token_file.expanduser())
        encodings = {"base64": base64.b64encode(token).decode(), "plain": token.decode()}
        self._tokens = [
            text for name, text in encodings.items() if settings.token_encoding in (name, "auto")
        ]
        self._correlation_id = str(uuid.uuid4())
        self._first_url = URL(settings.url).copy_merge_params(
            {
                "date_from": f"{datetime.fromtimestamp(date_from, UTC):%Y-%m-%dT%H:%M:%SZ}",
                "offset": 0,
                "limit": settings.page_size,
            }
        )

    async def iterate_pages(self) -> AsyncIterator[list[Cdr]]:
        """Yield each page's valid CDRs. Raise FeedError if the last page cannot be reached."""
        url, page_hashes = self._first_url, set[int]()
        repeat_count = received_count = invalid_count = 0
        for _ in range(MAX_PAGES):
            items, link = await self._fetch_page(url)
            cdrs = [cdr for item in items if (cdr := Cdr.parse_or_none(item))]
            page_hash = hash((len(items), *(cdr.qualify_id(cdr.id) for cdr in cdrs)))
            is_repeat = page_hash in page_hashes and (bool(cdrs) or not items)
            repeat_count = repeat_count + 1 if is_repeat or not cdrs else 0
            self.has_repeated_page |= is_repeat and bool(cdrs)
            page_hashes.add(page_hash)
            received_count += len(items)
            invalid_count += 0 if is_repeat else len(items) - len(cdrs)
            yield cdrs
            # A server may omit the Link header, so a full page is never taken to be the last.
            if link is None and len(items) != self._settings.page_size:
                break
            if repeat_count >= MAX_REPEATED_PAGES and is_repeat:
                raise FeedError(f"{FEED_NAME} repeats its pages; check the server's Link header")
            url = (
                self._resolve_link(url, link)
                if link
                else self._first_url.copy_set_param("offset", received_count)
            )
        else:
            raise FeedError(f"{FEED_NAME} has over {MAX_PAGES:,} pages; lower ocpi.history_days")
        if self.has_repeated_page:
            self.problems.append(f"{FEED_NAME} repeated a page, so the period is fetched again")
        if invalid_count:
            self.problems.append(
                f"{FEED_NAME} sent {invalid_count:,} CDR(s) without a valid id, location, start, "
                "energy or last_updated, which are not used"
            )

    def _resolve_link(self, url: URL, link: str) -> URL:
        """Behind a proxy, a server may link to its internal name. Only the query is used then."""
        try:
            target = url.join(link)
        except InvalidURL:
            raise FeedError(f"{FEED_NAME} sent an invalid Link header") from None
        if (target.scheme, target.netloc, target.userinfo) == (url.scheme, url.netloc, b""):
            return target
        problem = f"{FEED_NAME} links to another host; its pages are requested from ocpi.url"
        if problem not in self.problems:
            self.problems.append(problem)
        return self._first_url.copy_merge_params(target.params)

    async def _fetch_page(self, url: URL) -> tuple[list[Any], str | None]:
        """OCPI 2.2.1 specifies a Base64 token, but many servers expect it plain."""
        if len(self._tokens) > 1:
            try:
                page = await self._request_page(url)
            except _AuthenticationError:
                del self._tokens[0]
            else:
                del self._tokens[1:]
                return page
        return await self._request_page(url)

    async def _request_page(self, url: URL) -> tuple[list[Any], str | None]:
        headers = {
            "Authorization": f"Token {self._tokens[0]}",
            "X-Request-ID": str(uuid.uuid4()),
            "X-Correlation-ID": self._correlation_id,
        }
        try:
            response = await self._client.fetch(str(url), headers=headers)
        except FeedError as error:
            if error.status in (
                HTTPStatus.BAD_REQUEST,
                HTTPStatus.UNAUTHORIZED,
                HTTPStatus.FORBIDDEN,
            ):
                raise _AuthenticationError(f"{error}; check ocpi.token_file") from None
            raise
        try:
            envelope = _Envelope.model_validate_json(response.content)
        except ValidationError:
            raise FeedError(f"{FEED_NAME} sent no OCPI list of CDRs; check ocpi.url") from None
        # 1xxx is success, 2xxx an error of the client and 3xxx an error of the server.
        if (status_class := envelope.status_code // 1000) != 1:
            error_type = _AuthenticationError if status_class == 2 else FeedError
            raise error_type(f"{FEED_NAME} answered with OCPI status {envelope.status_code}")
        return envelope.data or [], response.next_url


def _read_token(path: Path) -> bytes:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            token = file.read(MAX_TOKEN_BYTES).strip()
    except OSError as error:
        # The path is not quoted, in case the token itself was entered as the path.
        raise InputError(f"ocpi.token_file cannot be read: {error.strerror}") from None
    if not re.fullmatch(r"[!-~]+", token):
        raise InputError("ocpi.token_file must hold only the token, in printable ASCII")
    return token.encode()

"""The dashboard's routes. Each page's values are also served as JSON under /api."""

import shlex
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import structlog
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from chargefed.rendering import render
from chargefed.runtime.errors import ChargefedError, InputError, format_validation_error
from csp_server.admin import settlement_import
from csp_server.dashboard import actions, exports
from csp_server.dashboard.access import SESSION_LIFETIME_S, Authenticator, Session
from csp_server.dashboard.actions import Form
from csp_server.dashboard.pages import (
    audit,
    guard,
    overview,
    portfolio,
    rewards,
    settlement,
    stations,
)
from csp_server.dashboard.queries import Query
from csp_server.dashboard.request_context import (
    DashboardCaches,
    NotFoundError,
    RequestContext,
    Values,
)
from csp_server.paths import TOKEN_FILE
from csp_server.provider import Provider

FORMAT = 1
MAX_BODY_BYTES = 16 * 1024
MAX_UPLOAD_BYTES = 32 << 20
UPLOAD_PATHS = ("/settlement/upload", "/api/settlement/upload")

_ASSETS = {
    path.name: path
    for path in (
        render.STYLES,
        render.PLOTS,
        render.PLOTLY,
        *Path(__file__).with_name("static").iterdir(),
    )
}
_HEADERS = {
    # plotly.js styles what it draws inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

Endpoint = Callable[[Request], Awaitable[Response]]

log = structlog.get_logger()


def build_app(provider: Provider, metrics: Callable[[], str | None]) -> Starlette:
    endpoints = _Endpoints(provider, metrics)
    pages: list[tuple[str, str, Callable[..., Values]]] = [
        ("/stations", "stations", stations.build_stations_page),
        ("/stations/{name}", "station", stations.build_station_page),
        ("/settlement", "settlement", settlement.build_settlement_page),
        ("/rewards", "rewards", rewards.build_rewards_page),
        ("/guard", "guard", guard.build_guard_page),
        ("/audit", "audit", audit.build_audit_page),
    ]
    read_routes = [
        ("/", endpoints.create_page_endpoint("overview", overview.build_overview_page)),
        ("/api/overview", endpoints.create_page_endpoint("overview", overview.build_overview_page)),
        *(
            (prefix + path, endpoints.create_page_endpoint(template, page))
            for path, template, page in pages
            for prefix in ("", "/api")
        ),
        ("/portfolio", endpoints.create_page_endpoint("portfolio", portfolio.build_portfolio_page)),
        ("/api/portfolio", endpoints.create_download_endpoint(exports.export_portfolio_json)),
        ("/portfolio.csv", endpoints.create_download_endpoint(exports.export_portfolio_csv)),
        ("/rewards.csv", endpoints.create_download_endpoint(exports.export_rewards_csv)),
        ("/redemptions.csv", endpoints.create_download_endpoint(exports.export_redemptions_csv)),
        ("/settlement.csv", endpoints.create_download_endpoint(exports.export_settlement_csv)),
        ("/metrics", endpoints.serve_metrics),
    ]
    write_routes = [
        (prefix + path, endpoints.create_action_endpoint(apply_action, redirect_path))
        for path, apply_action, redirect_path in actions.ROUTES
        for prefix in ("", "/api")
    ]
    write_routes += [(path, endpoints.upload_file) for path in UPLOAD_PATHS]
    write_routes.append(("/logout", endpoints.log_out))
    return Starlette(
        routes=[
            Route("/login", endpoints.log_in, methods=["GET", "POST"]),
            Route("/static/{name}", _serve_asset),
            *(
                Route(path, endpoints.require_authentication(endpoint))
                for path, endpoint in read_routes
            ),
            *(
                Route(
                    path,
                    endpoints.require_authentication(endpoint),
                    methods=["POST"],
                    max_body_size=MAX_UPLOAD_BYTES if path in UPLOAD_PATHS else None,
                )
                for path, endpoint in write_routes
            ),
        ],
        middleware=[
            Middleware(BaseHTTPMiddleware, dispatch=_add_headers),
            Middleware(RequestBodyLimitMiddleware, MAX_BODY_BYTES),
        ],
        exception_handlers=dict.fromkeys(
            (HTTPException, ChargefedError, Exception), endpoints.render_error
        ),
    )


class _Endpoints:
    def __init__(self, provider: Provider, metrics: Callable[[], str | None]) -> None:
        self._provider, self._metrics = provider, metrics
        self._authenticator = Authenticator(provider.directory / TOKEN_FILE, provider.clock)
        self._caches = DashboardCaches()
        self._renderer = render.PageRenderer("csp_server.dashboard")
        self._renderer.compile_templates()
        # Cookies ignore ports, so two providers on one host must not share a name.
        self._cookie = f"chargefed-{provider.settings.port}"

    def require_authentication(self, endpoint: Endpoint) -> Endpoint:
        async def authenticate_request(request: Request) -> Response:
            scheme, _, bearer_token = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() == "bearer":
                if not self._authenticator.is_valid_token(bearer_token):
                    raise HTTPException(401, f"that is not the token in {TOKEN_FILE}")
            elif session := self._authenticator.get_session(request.cookies.get(self._cookie, "")):
                request.state.session = session
                if request.method == "POST":
                    _require_own_origin(request)
                    if not session.has_form_key((await _read_form(request)).get("form_key", "")):
                        raise HTTPException(403, "this form is out of date; reload its page")
            elif _is_api_request(request):
                raise HTTPException(401, f"send the token in {TOKEN_FILE} as a bearer token")
            else:
                return RedirectResponse("/login", 303)
            return await endpoint(request)

        return authenticate_request

    def create_page_endpoint(self, template: str, read: Callable[..., Values]) -> Endpoint:
        def respond(request: Request, context: RequestContext) -> Response:
            values = read(context, **request.path_params)
            if _is_api_request(request):
                values.pop("figures", None)
                return _build_json_response({"timezone": context.zone, **values})
            return self._render_html(
                request,
                template,
                zone=context.zone,
                query=context.query,
                now=self._provider.clock.now(),
                directory=shlex.quote(str(self._provider.directory.absolute())),
                link=partial(_build_link, request),
                **values,
            )

        return self._create_read_endpoint(respond)

    def create_download_endpoint(
        self, build_response: Callable[[RequestContext], Response]
    ) -> Endpoint:
        return self._create_read_endpoint(lambda _, context: build_response(context))

    def create_action_endpoint(
        self, apply_action: Callable[..., None], redirect_path: str
    ) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            actor, names = _get_actor(request), request.path_params
            if not all(name.isprintable() for name in names.values()):
                raise HTTPException(404)
            await run_in_threadpool(
                apply_action, self._provider, actor, await _read_form(request), **names
            )
            if _is_api_request(request):
                return _build_json_response({"done": True})
            path = redirect_path.format(name=quote(names.get("name", "")))
            return RedirectResponse(path + _build_link(request).removesuffix("?"), 303)

        return endpoint

    async def upload_file(self, request: Request) -> Response:
        kind = (await _read_form(request)).get("kind", "")
        async with request.form() as form:  # Already parsed; leaving closes the temporary file.
            if not isinstance(file := form.get("file"), UploadFile):
                raise InputError("send the file as the field `file` of a multipart form")
            name, content = file.filename or "", await file.read()
        path = await run_in_threadpool(
            settlement_import.upload_file, self._provider, kind, name, content, _get_actor(request)
        )
        if _is_api_request(request):
            return _build_json_response({"done": True, "path": path})
        return RedirectResponse("/settlement" + _build_link(request).removesuffix("?"), 303)

    async def serve_metrics(self, _: Request) -> Response:
        if (text := self._metrics()) is None:
            raise HTTPException(503, "the provider has stopped reporting")
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def log_in(self, request: Request) -> Response:
        if request.method != "POST":
            return self._render_html(request, "login", wrong=False)
        _require_own_origin(request)
        if not (
            session := self._authenticator.log_in((await _read_form(request)).get("token", ""))
        ):
            return self._render_html(request, "login", 401, wrong=True)
        response = RedirectResponse("/", 303)
        secure = request.headers.get("Origin", "").startswith("https:")
        response.set_cookie(
            self._cookie,
            session.cookie,
            SESSION_LIFETIME_S,
            secure=secure,
            httponly=True,
            samesite="strict",
        )
        return response

    async def log_out(self, request: Request) -> Response:
        if session := _get_session(request):
            self._authenticator.log_out(session)
        response = RedirectResponse("/login", 303)
        response.delete_cookie(self._cookie)
        return response

    def render_error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        elif isinstance(error, InputError):
            status, message = 404 if isinstance(error, NotFoundError) else 400, str(error)
        elif isinstance(error, ChargefedError):
            status, message = 503, str(error)
        else:
            log.error("a page failed", path=request.url.path, exc_info=error)
            status, message = 500, "this page failed; the provider's log has the cause"
        if _is_api_request(request):
            response = _build_json_response({"error": message}, status)
        else:
            heading = HTTPStatus(status).phrase
            response = self._render_html(request, "error", status, heading=heading, message=message)
        if status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _create_read_endpoint(
        self, respond: Callable[[Request, RequestContext], Response]
    ) -> Endpoint:
        def read(request: Request) -> Response:
            try:
                query = Query.model_validate({k: v for k, v in request.query_params.items() if v})
            except ValidationError as error:
                raise InputError(
                    f"the address is wrong: {format_validation_error(error)}"
                ) from error
            with self._provider.database.begin_read() as db:
                blocking = _is_api_request(request)
                return respond(
                    request, RequestContext(self._provider, self._caches, db, query, blocking)
                )

        return lambda request: run_in_threadpool(read, request)

    def _render_html(
        self, request: Request, name: str, status: int = 200, **values: Any
    ) -> Response:
        session = _get_session(request)
        form_key = session.form_key if session else None
        text = self._renderer.render(f"{name}.html", page=name, form_key=form_key, **values)
        return HTMLResponse(text, status)


async def _add_headers(request: Request, call_next: RequestResponseEndpoint) -> Response:
    response = await call_next(request)
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def _serve_asset(request: Request) -> Response:
    if not (path := _ASSETS.get(request.path_params["name"])):
        raise HTTPException(404)
    response = StaticFiles().file_response(path, path.stat(), request.scope)
    response.headers["Cache-Control"] = "no-cache"
    return response


def _require_own_origin(request: Request) -> None:
    """Another port of this host counts as the same site, and its requests carry the cookie."""
    if request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
        raise HTTPException(403, "this request came from another site, so nothing was changed")


async def _read_form(request: Request) -> Form:
    if request.headers.get("Content-Type", "").startswith("application/json"):
        # It would parse as an empty form, and an edited signature would be silently lost.
        raise HTTPException(415, "send the fields as a form, not as JSON")
    form = await request.form(max_files=int(request.scope["path"] in UPLOAD_PATHS), max_fields=10)
    return {name: value for name, value in form.items() if isinstance(value, str)}


def _get_session(request: Request) -> Session | None:
    return getattr(request.state, "session", None)


def _get_actor(request: Request) -> str:
    return "dashboard" if _get_session(request) else "api"


def _is_api_request(request: Request) -> bool:
    return request.scope["path"].startswith(("/api/", "/metrics"))


def _build_link(request: Request, **changes: object) -> str:
    """The current query string, with `changes` applied."""
    return "?" + urlencode({k: v for k, v in {**request.query_params, **changes}.items() if v})


def _build_json_response(values: Values, status: int = 200) -> Response:
    text = to_json({"format": FORMAT, **values}, inf_nan_mode="null")
    return Response(text, status, media_type="application/json")

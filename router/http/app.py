"""Several HTTP APIs as one ASGI application."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from splitserve.common.base.errors import RequestError
from splitserve.router.core.json_input import Json
from splitserve.router.http.api import HttpApi, Operation
from splitserve.router.http.bodies import json_response
from splitserve.router.http.docs_page import render_page
from splitserve.router.http.errors import UnknownRouteError, error_response
from splitserve.router.http.openapi import openapi
from splitserve.router.http.response_headers import with_headers

_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


class HttpApp:
    def __init__(self, own: HttpApi, *others: HttpApi) -> None:
        """`own` also guards and answers the paths that no API has. No web page may call it."""
        self._own, self._apis = own, (*others, own)
        self._operations = [(api, o) for api in self._apis for o in api.operations()]
        documents = [
            (own, Operation("GET", "/openapi.json", self._openapi, "", needs_key=False)),
            (own, Operation("GET", "/docs", self._docs, "", needs_key=False)),
        ]
        self._routes = [
            (Route(o.path, o.handler, methods=[o.method]), api, o.needs_key)
            for api, o in self._operations + documents
        ]
        handlers = dict.fromkeys((RequestError, HTTPException, Exception), _handle_error)
        self._app = Starlette(routes=[r for r, _, _ in self._routes], exception_handlers=handlers)
        self._app.router.default = _refuse_unknown_route
        self._for_pages = _with_cors(self._guarded, own.settings.allowed_origins)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for api in self._apis:
                await stack.enter_async_context(api.running())
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, api, needs_key = max(self._routes, key=lambda r: r[0].matches(scope)[0].value)
        if (match := route.matches(scope)[0]) is Match.NONE:
            api, needs_key = self._own, True
        scope["api"], scope["needs_key"] = api, needs_key
        scope["send_body"] = send  # for a stream, whose chunks no middleware needs to see
        scope["other_methods"] = self._methods(scope) if match is Match.PARTIAL else None
        # A browser's preflight bears no key, so CORS comes before the guard.
        app = self._guarded if api is self._own else self._for_pages
        await app(scope, receive, with_headers(scope, send, api.router.quotas))

    def _methods(self, scope: Scope) -> list[str]:
        routes = (route for route, _, _ in self._routes if route.matches(scope)[0] is Match.PARTIAL)
        return sorted({method for route in routes for method in route.methods or ()})

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["needs_key"]:
                scope["tenant"] = scope["api"].authorize(Request(scope))
            if scope["other_methods"]:
                allowed = ", ".join(scope["other_methods"])
                message = f"{scope['path']:.200} takes {allowed}, not {scope['method']}"
                raise HTTPException(405, message, {"Allow": allowed})
        except HTTPException as refusal:
            await _answer(scope, refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _openapi(self, request: Request) -> Response:
        return json_response(self._document)

    async def _docs(self, request: Request) -> Response:
        return HTMLResponse(self._page, headers=_PAGE_HEADERS)

    @cached_property
    def _document(self) -> Json:
        return openapi(self._operations)

    @cached_property
    def _page(self) -> str:
        return render_page(self._document)


def _with_cors(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["*"],
    )


def _answer(scope: Scope, error: Exception) -> Response:
    return error_response(error, scope["api"].error_body(error))


async def _handle_error(request: Request, error: Exception) -> Response:
    return _answer(request.scope, error)


async def _refuse_unknown_route(scope: Scope, receive: Receive, send: Send) -> None:
    await _answer(scope, UnknownRouteError(scope["method"], scope["path"]))(scope, receive, send)

"""Several HTTP APIs as one ASGI application."""

from functools import cached_property

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from splitserve.common.base.errors import RequestError
from splitserve.router.core.json_input import Json
from splitserve.router.http.api import HttpApi, Operation
from splitserve.router.http.bodies import json_response
from splitserve.router.http.docs_page import render_page
from splitserve.router.http.errors import UnknownRouteError, error_response
from splitserve.router.http.openapi import openapi

_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


class HttpApp:
    def __init__(self, own: HttpApi, *others: HttpApi) -> None:
        """`own` also guards and answers the paths that no API has."""
        self._own = own
        self._operations = [(api, o) for api in (*others, own) for o in api.operations()]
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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, api, needs_key = max(self._routes, key=lambda r: r[0].matches(scope)[0].value)
        if (match := route.matches(scope)[0]) is Match.NONE:
            api, needs_key = self._own, True
        scope["api"] = api
        try:
            if needs_key:
                api.authorize(Request(scope))
            if match is Match.PARTIAL:
                allowed = ", ".join(route.methods or ())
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


def _answer(scope: Scope, error: Exception) -> Response:
    return error_response(error, scope["api"].error_body(error))


async def _handle_error(request: Request, error: Exception) -> Response:
    return _answer(request.scope, error)


async def _refuse_unknown_route(scope: Scope, receive: Receive, send: Send) -> None:
    await _answer(scope, UnknownRouteError(scope["method"], scope["path"]))(scope, receive, send)

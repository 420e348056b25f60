"""Serves the status page. Its files hold no data, so they need no key."""

from functools import cache, partial
from importlib.resources import files
from pathlib import PurePath

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from splitserve.router.http.api import Operation

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # The browser then reaches no other host, and refuses to turn any string into markup.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_operations() -> list[Operation]:
    route = partial(Operation, "GET", handler=_serve, needs_key=False)
    return [
        route("/", summary="Shows the status page.", media_type="text/html"),
        route("/static/{name}", summary="Gives one of that page's files.", media_type="*/*"),
    ]


async def _serve(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if (content := _files().get(name)) is None:
        raise HTTPException(404)
    return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES.get(PurePath(name).suffix))


@cache
def _files() -> dict[str, bytes]:
    folder = files("splitserve.router.api.admin") / "static"
    return {file.name: file.read_bytes() for file in folder.iterdir()}

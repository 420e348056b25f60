"""Which clients may use which routes."""

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from splitserve.common.base.addresses import is_loopback
from splitserve.common.rpc.bearer import bears
from splitserve.common.rpc.channels import Access
from splitserve.common.rpc.tls import Tls
from splitserve.router.api.openai.errors import error_response
from splitserve.router.core.settings import FrontendSettings

_OPEN_PATHS = {"/", "/health", "/livez", "/metrics", "/docs", "/openapi.json"}
_NEEDS_API_KEY = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`"
_NEEDS_ADMIN_KEY = "this route needs the --admin-key. Send it as `Authorization: Bearer KEY`"
_NO_ADMIN = "admin routes are off, as the router listens beyond loopback. Start it with --admin-key"


def client_access(settings: FrontendSettings) -> Access:
    cert, key = settings.tls_cert, settings.tls_key
    tls = Tls.for_clients(cert, key) if cert and key else None
    return Access(settings.api_key, _NEEDS_API_KEY, tls)


class KeyCheck:
    """ASGI middleware. It refuses before any of the body is read."""

    def __init__(self, app: ASGIApp, settings: FrontendSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope)
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        settings = self._settings
        key, message = settings.api_key, _NEEDS_API_KEY
        if _is_admin(scope["method"], scope["path"]):
            if settings.admin_key:
                key, message = settings.admin_key, _NEEDS_ADMIN_KEY
            elif not is_loopback(settings.host):
                return HTTPException(403, _NO_ADMIN)
        if key is None or scope["path"] in _OPEN_PATHS or scope["path"].startswith("/static/"):
            return None
        if bears(dict(scope["headers"]).get(b"authorization", b""), key):
            return None
        return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def _is_admin(method: str, path: str) -> bool:
    changes_a_worker = path.startswith("/v1/workers/") and method not in ("GET", "HEAD")
    return changes_a_worker or path.startswith("/v1/admin/")

"""The keys and the certificate with which the router meets its clients."""

from starlette.exceptions import HTTPException
from starlette.requests import Request

from splitserve.common.rpc.bearer import bears
from splitserve.common.rpc.channels import Access
from splitserve.common.rpc.tls import Tls
from splitserve.router.core.settings import FrontendSettings

NEEDS_API_KEY = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`"


def client_access(settings: FrontendSettings) -> Access:
    cert, key = settings.tls_cert, settings.tls_key
    tls = Tls.for_clients(cert, key) if cert and key else None
    return Access(settings.api_key, NEEDS_API_KEY, tls)


def require_bearer(request: Request, key: str | None, refusal: str) -> None:
    if key and not bears(dict(request.headers.raw).get(b"authorization", b""), key):
        raise HTTPException(401, refusal, {"WWW-Authenticate": "Bearer"})

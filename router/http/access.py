"""The keys and the certificate with which the router meets its clients."""

from starlette.exceptions import HTTPException
from starlette.requests import Request

from splitserve.common.rpc.bearer import bearer_of, is_secret
from splitserve.common.rpc.channels import Access
from splitserve.common.rpc.tls import Tls
from splitserve.router.core.callers import Callers
from splitserve.router.core.settings import FrontendSettings
from splitserve.router.core.tenants import Tenant

NEEDS_API_KEY = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`"
_NOT_FOR_TENANTS = "this route is not for tenants. It needs the router's --api-key or --admin-key"


def client_access(settings: FrontendSettings, callers: Callers) -> Access:
    cert, key = settings.tls_cert, settings.tls_key
    tls = Tls.for_clients(cert, key) if cert and key else None
    return Access(None, NEEDS_API_KEY, tls, callers.with_key if callers.needs_key else None)


def key_of(request: Request) -> str:
    return bearer_of(dict(request.headers.raw).get(b"authorization", b""))


def bears_admin_key(request: Request, settings: FrontendSettings) -> bool:
    return settings.admin_key is not None and is_secret(settings.admin_key, key_of(request))


def unauthorized(refusal: str) -> HTTPException:
    return HTTPException(401, refusal, {"WWW-Authenticate": "Bearer"})


def tenant_of(request: Request) -> Tenant:
    """For a route that needs a key."""
    tenant: Tenant = request.scope["tenant"]
    return tenant


def require_operator(tenant: Tenant) -> Tenant:
    if not tenant.is_operator:
        raise HTTPException(403, _NOT_FOR_TENANTS)
    return tenant

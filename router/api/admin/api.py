"""The server's own routes, and who may use those that change the fleet."""

from starlette.exceptions import HTTPException
from starlette.requests import Request

from splitserve.common.base.addresses import is_loopback
from splitserve.router.api.admin.control import ControlRoutes
from splitserve.router.api.admin.observe import StatusRoutes
from splitserve.router.api.admin.status_page import page_operations
from splitserve.router.http.access import require_bearer
from splitserve.router.http.api import HttpApi, Operation

_NEEDS_ADMIN_KEY = "this route needs the --admin-key. Send it as `Authorization: Bearer KEY`"
_NO_ADMIN = "admin routes are off, as the router listens beyond loopback. Start it with --admin-key"


class AdminApi(HttpApi):
    def operations(self) -> list[Operation]:
        status, control = StatusRoutes(self.router), ControlRoutes(self.router.fleets)
        return [*status.operations(), *page_operations(), *control.operations()]

    def authorize(self, request: Request) -> None:
        path = request.scope["path"]
        changes_a_worker = path.startswith("/v1/workers/") and request.method not in ("GET", "HEAD")
        if changes_a_worker or path.startswith("/v1/admin/"):
            if self.settings.admin_key:
                return require_bearer(request, self.settings.admin_key, _NEEDS_ADMIN_KEY)
            if not is_loopback(self.settings.host):
                raise HTTPException(403, _NO_ADMIN)
        return super().authorize(request)

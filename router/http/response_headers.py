"""What every response has: its tenant's limits, and the client's label or else the request's id."""

from starlette.datastructures import Headers
from starlette.types import Message, Scope, Send

from splitserve.router.pipeline.quotas import Quotas
from splitserve.router.telemetry.timeline import REQUEST_ID_KEY, client_label, new_request_id

_HEADERS = REQUEST_ID_KEY, "request-id"  # Anthropic's clients read the second


def with_headers(scope: Scope, send: Send, quotas: Quotas) -> Send:
    """A handler that has an id for the request puts it in the scope, as "request_id"."""

    async def labelling(message: Message) -> None:
        if message["type"] == "http.response.start":
            label = client_label(Headers(scope=scope)) or scope.get("request_id")
            own = dict.fromkeys(_HEADERS, label or new_request_id())
            own |= quotas.headers(scope["tenant"]) if "tenant" in scope else {}
            added = ((name.encode(), value.encode()) for name, value in own.items())
            message = {**message, "headers": [*message["headers"], *added]}
        await send(message)

    return labelling

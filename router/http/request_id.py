"""Every response has an X-Request-Id: the client's own label, or else the request's id."""

from starlette.datastructures import Headers
from starlette.types import Message, Scope, Send

from splitserve.router.telemetry.timeline import REQUEST_ID_KEY, client_label, new_request_id

_HEADERS = REQUEST_ID_KEY.encode(), b"request-id"  # Anthropic's clients read the second


def with_request_id(scope: Scope, send: Send) -> Send:
    """A handler that has an id for the request puts it in the scope, as "request_id"."""

    async def labelling(message: Message) -> None:
        if message["type"] == "http.response.start":
            label = client_label(Headers(scope=scope)) or scope.get("request_id")
            value = (label or new_request_id()).encode()
            message = {**message, "headers": [*message["headers"], *((h, value) for h in _HEADERS)]}
        await send(message)

    return labelling

"""The routes of Anthropic's API, its key and its errors."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from splitserve.common.base.errors import ContextLengthError
from splitserve.router.api.anthropic import answers
from splitserve.router.api.anthropic.bodies import CountTokensBody, MessagesBody
from splitserve.router.api.anthropic.renderer import MessageRenderer
from splitserve.router.core.tenants import Tenant
from splitserve.router.http.access import (
    NEEDS_API_KEY,
    key_of,
    tenant_of,
    unauthorized,
)
from splitserve.router.http.api import HttpApi, Operation
from splitserve.router.http.bodies import json_response
from splitserve.router.http.errors import error_body, status_and_code

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_FIELD_NAMES = {
    "stop": "stop_sequences",
    "thinking_token_budget": "thinking",
    "continue_final_message": "messages",
}
_TOO_LONG = "prompt is too long"  # Claude Code compacts its history when it reads these words
# The client's tool runner asks for a thread by default, and on this code goes on without one.
_NO_THREADS = {"error_code": "thread_unsupported_request"}


class AnthropicApi(HttpApi):
    error_type = answers.MessageError

    def operations(self) -> list[Operation]:
        turns = {"messages": [{"role": "user", "content": "Name three planets."}]}
        create = partial(self.generate, MessagesBody, MessageRenderer)
        return [
            Operation("POST", "/v1/messages", create, "Answers a conversation, as Anthropic does.",
                      answers.Message, MessagesBody, turns | {"max_tokens": 16}),
            Operation("POST", "/v1/messages/count_tokens", self._count, "Counts its tokens.",
                      answers.MessageTokens, CountTokensBody, turns),
        ]  # fmt: skip

    def authorize(self, request: Request) -> Tenant:
        for key in request.headers.get("x-api-key", "").strip(), key_of(request):
            if tenant := self.callers.with_key(key):
                return tenant
        raise unauthorized(f"{NEEDS_API_KEY} or `x-api-key: KEY`")

    def error_body(self, error: Exception) -> answers.MessageError:
        kind = _ERROR_TYPES.get(status_and_code(error)[0], "invalid_request_error")
        usual = error_body(error, _FIELD_NAMES).error
        own = answers.MessageErrorDetails(kind, usual.message)
        if isinstance(error, ContextLengthError):
            own.message = own.message.replace(": ", f": {_TOO_LONG}: ", 1)
        elif usual.param == "thread":
            own.details = _NO_THREADS
        return answers.MessageError(own)

    async def _count(self, request: Request) -> Response:
        body, chat = await self.read(request, CountTokensBody, CountTokensBody.conversation)
        tokens = await self.router.tokenize(body.model, chat, None, tenant_of(request))
        return json_response(answers.MessageTokens(len(tokens.token_ids)))

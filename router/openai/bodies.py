"""The JSON bodies of the two generation routes."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from splitserve.common.errors import InvalidRequestError
from splitserve.common.sampling.params import MAX_LOGPROBS
from splitserve.router.request import Conversation, Request

_COMPLETION_DEFAULT_MAX_TOKENS = 16
_MAX_MESSAGES = 16384

# Parameters that would change the output and are not implemented, with the values that ask for
# nothing. Any other value is refused, where an unknown parameter is ignored.
_UNSUPPORTED: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "repetition_penalty": [1],
    "min_p": [0],
    "min_tokens": [0],
    "logit_bias": [{}],
    "prompt_logprobs": [],
    "response_format": [{"type": "text"}],
    "structured_outputs": [],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "chat_template_kwargs": [{}],
}


def _whole_float_as_int(value: object) -> object:
    """JSON has one number type, and some encoders write 8 as 8.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole_float_as_int)]


class _Json(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class StreamOptions(_Json):
    include_usage: bool | None = None


class Body(_Json):
    """In every field, null means unset."""

    model: str | None = None
    max_tokens: Integer | None = None
    max_completion_tokens: Annotated[Integer, Field(ge=1)] | None = None
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    seed: Integer | None = None
    stop: Annotated[list[str], Field(fail_fast=True)] | str | None = None
    stop_token_ids: Annotated[list[int], Field(fail_fast=True)] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    # An empty salt is most likely an unset variable, and would share the cache with everybody.
    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    priority: Integer | None = None
    timeout: float | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise _invalid_request(error) from None
        for name, value in (body.model_extra or {}).items():
            if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
                raise InvalidRequestError(name, "is not supported")
        return body

    @abstractmethod
    def request(self) -> Request: ...

    def _max_tokens(self, default: int | None) -> int | None:
        given = self.max_completion_tokens or self.max_tokens
        return default if given is None else given

    def _request(self, given: str | list[int] | Conversation, **sampling: int | None) -> Request:
        shared = self.model_dump(include={"temperature", "top_k", "top_p", "seed"})
        return Request(
            model=self.model,
            input=given,
            sampling={
                key: value for key, value in (shared | sampling).items() if value is not None
            },
            stop=[self.stop] if isinstance(self.stop, str) and self.stop else list(self.stop or ()),
            stop_token_ids=self.stop_token_ids or [],
            ignore_eos=bool(self.ignore_eos),
            cache_salt=self.cache_salt or "",
            priority=self.priority or 0,
            timeout=self.timeout,
        )


class CompletionBody(Body):
    prompt: str | list[Any]
    logprobs: Integer | None = None

    def request(self) -> Request:
        max_tokens = self._max_tokens(default=_COMPLETION_DEFAULT_MAX_TOKENS)
        return self._request(self._single_prompt(), max_tokens=max_tokens, logprobs=self.logprobs)

    def _single_prompt(self) -> str | list[int]:
        prompt = self.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            [prompt] = prompt
        if isinstance(prompt, str) or set(map(type, prompt)) <= {int}:
            return prompt
        raise InvalidRequestError("prompt", "must be one string, or one list of token ids")


class TextPart(_Json):
    type: Literal["text"]
    text: str


class ChatMessage(_Json):
    role: str
    content: Annotated[list[TextPart], Field(fail_fast=True)] | str | None = None

    def for_template(self) -> dict[str, Any]:
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return {**(self.model_extra or {}), "role": self.role, "content": text}


class ChatBody(Body):
    messages: Annotated[list[ChatMessage], Field(fail_fast=True, max_length=_MAX_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: Annotated[Integer, Field(ge=0, le=MAX_LOGPROBS)] | None = None

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
        return self._request(
            Conversation([message.for_template() for message in self.messages]),
            max_tokens=self._max_tokens(default=None),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )


def _invalid_request(error: ValidationError) -> InvalidRequestError:
    first = error.errors(include_input=False)[0]
    if not first["loc"]:
        return InvalidRequestError(None, f"the body must be a JSON object: {first['msg']}")
    field, *inside = first["loc"]
    # Pydantic also lists the members of a union, such as "str" and "list[int]".
    members = [part for part in inside if part == "str" or "[" in str(part)]
    path = ".".join(str(part) for part in inside if part not in members)
    problem = first["msg"]
    if inside and inside[-1] in members:
        problem = "must be a string or a list"
    return InvalidRequestError(str(field), f"{problem} (at {path})" if path else problem)

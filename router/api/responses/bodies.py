"""The JSON body of each route."""

from typing import Annotated, Literal

from pydantic import Field

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.sampling.params import MAX_LOGPROBS
from splitserve.router.api.responses.items import (
    AnyItem,
    Item,
    ItemReference,
    MessageItem,
    ToolsItem,
    messages_of,
)
from splitserve.router.api.responses.tools import AnyTool, ToolChoice, Tools, plain_tools
from splitserve.router.core.conversation import MAX_MESSAGES, Conversation, Effort
from splitserve.router.core.errors import UnsupportedFieldError
from splitserve.router.core.json_input import Json, check_document
from splitserve.router.core.request import Request
from splitserve.router.core.structured_output import StructuredOutput
from splitserve.router.http.bodies import WHOLE, Body, Integer, Items, JsonObject, asking_for
from splitserve.router.http.options import SamplingBody

_LOGPROBS = "message.output_text.logprobs"


class ReasoningParam(JsonObject):
    effort: Effort | None = None
    """It gets the nearest level that the chat template has. none turns thinking off."""
    summary: Literal["auto", "concise", "detailed"] | None = None
    """Whatever this says, a reasoning item's summary is the whole thinking."""
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    """current_turn drops the thinking before the user's last message. Else the template decides."""


class PromptCacheOptions(JsonObject):
    unsupported = asking_for("a response without output", prewarm=[False])


class TextFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    """A JSON schema. It is enforced whatever `strict` says."""
    strict: bool | None = None

    def structured_output(self) -> StructuredOutput | None:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise InvalidRequestError("text", "a format has a schema if its type is json_schema")
        kind = "json" if self.type == "json_schema" else self.type
        return None if kind == "text" else StructuredOutput.of("text", kind, self.schema_)

    def echo(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        return self.model_dump(by_alias=True) | {"name": self.name or "", "strict": True}


class TextParam(JsonObject):
    format: TextFormat | None = None
    """JSON, with or without a schema."""


class InputBody(Body):
    unsupported = {  # noqa: RUF012
        **asking_for("a conversation object", conversation=[]),
        **asking_for("a prompt kept by the server", prompt=[]),
        **asking_for("a response in the background", background=[False]),
        **asking_for("compaction without a call to /compact", context_management=[[]]),
        **asking_for("moderation", moderation=[]),
    }

    input: str | Annotated[list[Item], Field(fail_fast=True, max_length=MAX_MESSAGES)] | None = None
    """What the user says, or the conversation's items, oldest first."""
    instructions: str | None = None
    """A system message that comes first. A later response does not inherit it."""
    previous_response_id: str | None = None
    """A stored response, whose input and output come before this input."""
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    """Whether the model must call one. Default: auto."""
    parallel_tool_calls: bool | None = None
    """Whether a reply may hold several calls. Default: true."""
    max_tool_calls: Integer | None = None
    """1 allows one call. A higher limit is for hosted tools, and has no effect."""
    reasoning: ReasoningParam | None = None
    thinking_token_budget: Integer | None = None
    """The thinking is closed after this many tokens."""
    chat_template_kwargs: Json | None = None
    """Further variables for the chat template."""

    @property
    def items(self) -> list[AnyItem]:
        if isinstance(self.input, str):
            return [MessageItem(role="user", content=self.input)]
        return self.input or []

    @property
    def needs_store(self) -> bool:
        refers = any(isinstance(item, ItemReference) for item in self.items)
        return refers or bool(self.previous_response_id)

    @property
    def all_tools(self) -> list[AnyTool]:
        """One that an item declares again replaces the earlier one."""
        added = (tool for item in self.items if isinstance(item, ToolsItem) for tool in item.tools)
        latest = {tool.name: tool for tool in added}
        return [*(latest.pop(tool.name, tool) for tool in self.tools or ()), *latest.values()]

    def conversation(self) -> Conversation:
        choice = self.tool_choice or "auto"
        messages = messages_of(self.instructions, self.items)
        if self.reasoning and self.reasoning.context == "current_turn":
            asked = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=0)
            for message in messages[:asked]:
                message.pop("reasoning_content", None)
        return Conversation(
            messages,
            list(plain_tools(self.all_tools)),
            choice if isinstance(choice, str) else choice.plain(),
            self.parallel_tool_calls is not False and self.max_tool_calls != 1,
            self.chat_template_kwargs or {},
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            thinking_budget=self.thinking_token_budget,
        )


class ResponseBody(InputBody, SamplingBody):
    max_output_tokens: Integer | None = None
    """The most tokens in the reply. It ends earlier if the context is full."""
    text: TextParam | None = None
    include: Items[str] | None = None
    """message.output_text.logprobs adds log probabilities. The other values change nothing."""
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS), WHOLE] | None = None
    """With this many alternatives."""
    store: bool | None = None
    """Keep the response, so that it can be read or continued. Default: true."""
    metadata: Json | None = None
    """It is returned as it is, as are the next two."""
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    """Every prompt is cached, whatever these say."""

    @property
    def format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat(type="text", schema=None)

    def request(self) -> Request:
        check_document(self.metadata or {}, "metadata")
        chat = self.conversation()
        logprobs = (self.top_logprobs or 0) if _LOGPROBS in (self.include or ()) else None
        if logprobs is not None and chat.callable_tools:
            problem = "cannot be combined with tools, as only a message has a place for them"
            raise UnsupportedFieldError("include", f"{_LOGPROBS} {problem}")
        return self.request_for(
            chat,
            {"max_tokens": self.max_output_tokens, "logprobs": logprobs},
            structured_output=self.format.structured_output(),
            fits_max_tokens=True,
        )

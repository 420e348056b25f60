"""The fields that describe a conversation."""

from typing import Annotated, Literal

from pydantic import Field

from splitserve.router import conversation
from splitserve.router.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, Named
from splitserve.router.json_input import Json
from splitserve.router.openai.schema import Items, Object


class TextPart(Object):
    type: Literal["text"]
    text: str


class RefusalPart(Object):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class CalledFunction(Object):
    name: str
    arguments: str | Json | None = None
    """A JSON object."""


class PastCall(Object):
    id: str | None = None
    function: CalledFunction


class ChatMessage(Object):
    role: str
    content: str | Items[TextPart | RefusalPart] | None = None
    """Parts are joined by newlines."""
    name: str | None = None
    tool_calls: Items[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    def plain(self) -> Json:
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return self.model_dump(exclude={"content"}, exclude_none=True) | {"content": text}


class Function(Object):
    name: str
    description: str | None = None
    parameters: Json | None = None
    """A JSON schema of an object."""
    strict: bool | None = None
    """Enforce that schema even when tool_choice is auto."""


class Tool(Object):
    type: Literal["function"] | None = None
    function: Function


class FunctionName(Object):
    name: str


class NamedChoice(Object):
    type: Literal["function"] | None = None
    function: FunctionName


Messages = Annotated[list[ChatMessage], Field(fail_fast=True, max_length=MAX_MESSAGES)]


class ChatFields(Object):
    tools: Annotated[list[Tool], Field(fail_fast=True, max_length=MAX_TOOLS)] | None = None
    """Functions that the assistant may call."""
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    """Whether it must. Default: auto."""
    parallel_tool_calls: bool | None = None
    """Whether a reply may hold several calls. Default: true."""
    chat_template_kwargs: Json | None = None
    """Further variables for the chat template, such as enable_thinking."""
    add_generation_prompt: bool | None = None
    """Open the assistant's turn. Default: unless the last message is continued."""
    continue_final_message: bool | None = None
    """Go on with the last message."""

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        choice = self.tool_choice or "auto"
        functions = [tool.function for tool in self.tools or ()]
        return Conversation(
            [message.plain() for message in messages],
            [
                conversation.Tool(f.name, f.description or "", f.parameters, bool(f.strict))
                for f in functions
            ],
            Named(choice.function.name) if isinstance(choice, NamedChoice) else choice,
            self.parallel_tool_calls is not False,
            self.chat_template_kwargs or {},
            self.add_generation_prompt,
            bool(self.continue_final_message),
        )

"""The fields that describe a conversation."""

from typing import Annotated, Literal

from pydantic import Field

from splitserve.router.api.openai.messages import ChatMessage, Tool
from splitserve.router.core.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, NamedTool
from splitserve.router.core.json_input import Json
from splitserve.router.http.bodies import JsonObject


class FunctionName(JsonObject):
    name: str


class NamedChoice(JsonObject):
    type: Literal["function"] | None = None
    function: FunctionName


Messages = Annotated[list[ChatMessage], Field(fail_fast=True, max_length=MAX_MESSAGES)]


class ChatFields(JsonObject):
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
        return Conversation(
            [message.plain(place) for place, message in enumerate(messages)],
            [tool.plain() for tool in self.tools or ()],
            NamedTool(choice.function.name) if isinstance(choice, NamedChoice) else choice,
            self.parallel_tool_calls is not False,
            self.chat_template_kwargs or {},
            self.add_generation_prompt,
            bool(self.continue_final_message),
        )

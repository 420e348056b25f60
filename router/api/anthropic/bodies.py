"""The JSON body of each route."""

from typing import Annotated, Literal

from pydantic import Field

from splitserve.router.api.anthropic.messages import InputMessage, TextBlock
from splitserve.router.api.anthropic.tools import Tool, ToolUseChoice
from splitserve.router.core.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, Effort
from splitserve.router.core.json_input import Json
from splitserve.router.core.request import Request
from splitserve.router.core.structured_output import StructuredOutput
from splitserve.router.core.transcript import Reply, Transcript
from splitserve.router.http.bodies import WHOLE, Body, Integer, Items, JsonObject, asking_for
from splitserve.router.http.options import SamplingBody
from splitserve.router.http.unions import known_types

# Claude Code puts it first, for Anthropic's accounting. It differs between conversations, and so
# would keep them from sharing their cached system prompt.
_BILLING_HEADER = "x-anthropic-billing-header:"


class ThinkingConfig(JsonObject):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    """The last two turn thinking off."""
    budget_tokens: Integer | None = None
    """The thinking is closed after this many tokens."""
    display: str | None = None
    """With omitted, a thinking block has no text, and its signature carries the thinking."""


class OutputFormat(JsonObject):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(JsonObject):
    unsupported = asking_for("a budget that the model is told of", task_budget=[])

    effort: Effort | None = None
    """It gets the nearest level that the chat template has."""
    format: OutputFormat | None = None
    """The reply must follow this schema."""


class KeptTurns(JsonObject):
    type: Literal["thinking_turns", "all"]
    value: Annotated[int, Field(ge=0), WHOLE] = 1


class ClearThinking(JsonObject):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns | None = None
    """The latest turns, whose thinking stays. Default: 1."""

    def apply(self, transcript: Transcript) -> None:
        keep = self.keep or KeptTurns(type="thinking_turns")
        if keep == "all" or keep.type == "all":
            return
        later_turns = 0
        has_thought = False
        for entry in reversed(transcript.entries):
            if isinstance(entry, Reply):
                has_thought |= any(entry.thinking)
                if later_turns >= keep.value:
                    entry.thinking.clear()
            elif entry["role"] == "user":
                later_turns, has_thought = later_turns + has_thought, False


Edit = Annotated[
    ClearThinking,
    known_types(ClearThinking, "context_management", "an edit", "Edit the messages yourself"),
]


class ContextManagement(JsonObject):
    edits: Annotated[list[Edit], Field(max_length=1)] | None = None


class CountTokensBody(Body):
    unsupported = {  # noqa: RUF012
        **asking_for("tools that the server runs", mcp_servers=[[]], container=[]),
        **asking_for("a conversation kept by the server", thread=[]),
        **asking_for(
            "an earlier reply to go on", resumption=[{"type": "enabled"}, {"type": "disabled"}]
        ),
        **asking_for("a summary of the conversation", compaction=[]),
    }

    messages: Annotated[list[InputMessage], Field(fail_fast=True, max_length=MAX_MESSAGES)]
    """The conversation, oldest first. If the assistant's is last, the model goes on with it."""
    system: str | Items[TextBlock] | None = None
    """Blocks are joined by newlines."""
    tools: Annotated[list[Tool], Field(fail_fast=True, max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingConfig | None = None
    """Default: disabled, unless output_config has an effort."""
    output_config: OutputConfig | None = None
    context_management: ContextManagement | None = None
    chat_template_kwargs: Json | None = None
    """Further variables for the chat template."""

    def conversation(self) -> Conversation:
        messages = self._messages()
        changes = dict(change for message in self.messages for change in message.tool_changes())
        choice = self.tool_choice or ToolUseChoice(type="auto")
        tools = [
            tool.plain()
            for tool in self.tools or ()
            if changes.get(tool.name, not tool.defer_loading or tool.name == choice.name)
        ]
        ends_in_reply = bool(messages) and messages[-1]["role"] == "assistant"
        return Conversation(
            messages,
            tools,
            choice.plain(),
            not choice.disable_parallel_tool_use,
            self.chat_template_kwargs or {},
            continue_final_message=ends_in_reply,
            reasoning_effort=self._effort(),
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def _messages(self) -> list[Json]:
        transcript = Transcript()
        texts = (
            [self.system] if isinstance(self.system, str) else [b.text for b in self.system or ()]
        )
        if system := "\n".join(text for text in texts if not _is_billing_header(text)):
            transcript.say("system", system)
        asked = max((i for i, m in enumerate(self.messages) if m.role == "user"), default=0)
        for place, message in enumerate(self.messages):
            if place >= asked or message.clear_at != "next_user_message":
                message.add_to(transcript, place)
        for edit in (self.context_management and self.context_management.edits) or ():
            edit.apply(transcript)
        return transcript.messages()

    def _effort(self) -> Effort | Literal["on"]:
        level = self.output_config.effort if self.output_config else None
        if self.thinking is None:  # such a client takes the first block for the answer
            return level or "none"
        return (level or "on") if self.thinking.type in ("enabled", "adaptive") else "none"


class MessagesBody(CountTokensBody, SamplingBody):
    max_tokens: Integer | None = None
    """The most tokens in the reply. It ends earlier if the context is full."""
    stop_sequences: Items[str] | None = None
    """The text ends before the first of these."""
    output_format: OutputFormat | None = None
    """The older name of output_config.format."""

    def request(self) -> Request:
        field, form = "output_format", self.output_format
        if self.output_config and self.output_config.format:
            field, form = "output_config", self.output_config.format
        return self.request_for(
            self.conversation(),
            {"max_tokens": self.max_tokens},
            stop=self.stop_sequences or [],
            structured_output=form and StructuredOutput.of(field, "json", form.schema_),
            usage_in_first_message=True,
            fits_max_tokens=True,
        )


def _is_billing_header(text: str) -> bool:
    return text.startswith(_BILLING_HEADER) and "\n" not in text

"""How models mark their thinking and their tool calls, and the state that a reply begins in."""

from dataclasses import dataclass
from typing import Literal

from splitserve.router.core.conversation import Conversation, Tool
from splitserve.router.core.request import Request
from splitserve.router.text.tool_formats.base import ToolFormat

THINK_START, THINK_END = "<think>", "</think>"
THINKING_SWITCHES = ("enable_thinking", "thinking")  # in Qwen's templates and in DeepSeek's

# "begun": the chat template has opened the thinking, so the model only closes it.
ThinkingState = Literal["never", "optional", "begun"]


@dataclass(frozen=True, slots=True)
class ReplyMarkup:
    """What one reply may hold beside plain text."""

    thinking: ThinkingState = "never"
    tool_format: ToolFormat | None = None
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    several_calls: bool = True
    # What a continued message already holds, from the point that `thinking` describes. The
    # reply's whole form is this, followed by what is generated.
    given: str = ""

    @property
    def markers(self) -> list[str]:
        """The parser must see these even where they are special tokens."""
        markers = [] if self.thinking == "never" else [THINK_START, THINK_END]
        if self.tool_format is not None:
            markers += [self.tool_format.opener, *self.tool_format.markers]
        return markers


def find_beginning(chat: Conversation, prompt: str, thinks: bool) -> tuple[ThinkingState, str]:
    """The `thinking` and the `given` of the reply's `ReplyMarkup`."""
    if chat.continue_final_message and chat.messages[-1].get("role") != "assistant":
        return "never", ""
    given = _as_in_prompt(_continued_text(chat), prompt)
    before, start = prompt.removesuffix(given).rstrip(), given.lstrip()
    # Some templates write an empty thought before a message, even one that opens its own.
    if thinks and start and THINK_START.startswith(start[: len(THINK_START)]):
        is_open = before.endswith(THINK_START) and THINK_START not in start
        return "begun" if is_open else "optional", given
    if before.endswith(THINK_START):
        return "begun", given
    if prompt.endswith(THINK_END) and not given:
        return "begun", THINK_END  # the blank line after it is yet to come, and is not the answer's
    if before.endswith(THINK_END):
        return "never", given.lstrip("\n")
    return "optional" if thinks else "never", given


def begins_a_text(request: Request) -> bool:
    """Then its first token reads as in `decode`, and has no space to join it to the prompt.

    A form is matched against the tokens' own bytes, so those stay as they are.
    """
    chat = request.input
    return (
        isinstance(chat, Conversation)
        and not _continued_text(chat)
        and request.structured_output is None
    )


def _continued_text(chat: Conversation) -> str:
    """A message that has thinking and no content is still thinking."""
    last = chat.messages[-1] if chat.continue_final_message else {}
    return last.get("content") or last.get("reasoning_content") or ""


def _as_in_prompt(content: str, prompt: str) -> str:
    """Templates trim a message, and rewrite or drop the thinking in it."""
    for text in (content, content.rpartition(THINK_END)[2].lstrip("\n")):
        for trimmed in (text, text.rstrip(), text.lstrip(), text.strip()):
            if prompt.endswith(trimmed):
                return trimmed
    return content

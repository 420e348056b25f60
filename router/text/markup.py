"""How models mark their thinking and their tool calls, and the state that a reply begins in."""

from dataclasses import dataclass
from typing import Literal

from splitserve.router.core.conversation import Conversation, Tool
from splitserve.router.core.request import Request
from splitserve.router.text.markers import markers_in
from splitserve.router.text.thinking_formats import THINK_TAGS, ThinkingFormat
from splitserve.router.text.tool_formats.base import ToolFormat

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
    thinking_format: ThinkingFormat = THINK_TAGS
    withholds_tools: bool = False  # the prompt shows more than `tools`, so a grammar must limit it

    @property
    def markers(self) -> list[str]:
        """The parser must see these even where they are special tokens."""
        thought = "" if self.thinking == "never" else self.thinking_format.write("")
        return [*markers_in(thought), *(self.tool_format.markers if self.tool_format else ())]


def find_beginning(
    chat: Conversation,
    prompt: str,
    thinks: bool,
    thinking_format: ThinkingFormat = THINK_TAGS,
    text_header: str = "",
) -> tuple[ThinkingState, str]:
    """The `thinking` and the `given` of the reply's `ReplyMarkup`."""
    if chat.continue_final_message and chat.messages[-1].get("role") != "assistant":
        return "never", ""
    opener, end = thinking_format.start, thinking_format.end
    given = _as_in_prompt(_continued_text(chat), prompt, end)
    before, start = prompt.removesuffix(given).rstrip(), given.lstrip()
    if text_header and before.endswith(text_header):
        return "never", text_header + given
    # Some templates write an empty thought before a message, even one that opens its own.
    if thinks and start and opener.startswith(start[: len(opener)]):
        is_open = before.endswith(opener) and opener not in start
        return "begun" if is_open else "optional", given
    if before.endswith(opener):
        return "begun", given
    if text_header:  # all its messages end as thinking does
        return "optional", given
    if prompt.endswith(end) and not given:
        return "begun", end  # the blank line after it is yet to come, and is not the answer's
    if before.endswith(end):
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


def _as_in_prompt(content: str, prompt: str, thinking_end: str) -> str:
    """Templates trim a message, and rewrite or drop the thinking in it."""
    for text in (content, content.rpartition(thinking_end)[2].lstrip("\n")):
        for trimmed in (text, text.rstrip(), text.lstrip(), text.strip()):
            if prompt.endswith(trimmed):
                return trimmed
    return content

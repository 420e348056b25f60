"""How models mark their thinking and their tool calls."""

from dataclasses import dataclass, replace
from typing import Literal

from splitserve.router.core.conversation import Tool

THINK, UNTHINK = "<think>", "</think>"
ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
THINKING_SWITCHES = ("enable_thinking", "thinking")  # in Qwen's templates and in DeepSeek's

# "begun": the chat template has opened the thinking, so the model only closes it.
Thinking = Literal["never", "optional", "begun"]


@dataclass(frozen=True, slots=True)
class ToolFormat:
    opener: str
    closer: str = ""
    padding: str = ""  # between those and the call
    separator: str = ""
    arguments_key: str = "arguments"
    opener_is_optional: bool = False  # at the start of a reply
    in_a_list: bool = False  # one opener, and a JSON array of all the calls
    name_first: bool = False  # name[ARGS]{...}, in place of {"name": ..., "arguments": {...}}


HERMES = ToolFormat("<tool_call>", "</tool_call>", padding="\n", separator="\n")
LLAMA3 = ToolFormat(
    "<|python_tag|>", separator="; ", arguments_key="parameters", opener_is_optional=True
)
MISTRAL = ToolFormat("[TOOL_CALLS]", separator=", ", in_a_list=True)
MISTRAL_WITH_ARGS = replace(MISTRAL, separator="", in_a_list=False, name_first=True)


@dataclass(frozen=True, slots=True)
class Markup:
    """What one reply may hold beside plain text."""

    thinking: Thinking = "never"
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
        markers = [] if self.thinking == "never" else [THINK, UNTHINK]
        if self.tool_format is not None:
            markers += [self.tool_format.opener, self.tool_format.closer, ARGS, CALL_ID]
        return markers

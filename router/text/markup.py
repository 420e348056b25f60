"""How models mark their thinking and their tool calls."""

from dataclasses import dataclass
from typing import Literal

from splitserve.router.core.conversation import Tool
from splitserve.router.text.tool_formats.base import ToolFormat

THINK, UNTHINK = "<think>", "</think>"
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
        markers = [] if self.thinking == "never" else [THINK, UNTHINK]
        if self.tool_format is not None:
            markers += [self.tool_format.opener, *self.tool_format.markers]
        return markers

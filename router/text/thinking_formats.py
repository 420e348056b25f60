"""The ways in which models mark their thinking."""

import re
from dataclasses import dataclass

THINKING_SWITCHES = ("enable_thinking", "thinking")  # in Qwen's templates and in DeepSeek's


@dataclass(frozen=True, slots=True)
class ThinkingFormat:
    start: str
    closer: str
    handover: str = ""  # what the model then writes before it can answer
    lead: str = ""  # white space that it writes before `start`

    @property
    def end(self) -> str:
        return self.closer + self.handover

    @property
    def empty_thought(self) -> re.Pattern[str]:
        """At the end of a prompt. Its group is the start, which some templates leave out."""
        return re.compile(rf"({re.escape(self.start)}\s*)?{re.escape(self.end)}\s*\Z")

    def markers_at_end(self, prompt: str) -> str:
        """With which it opens the thinking, closes it or both, and their white space."""
        before = prompt.rstrip().removesuffix(self.end).rstrip().removesuffix(self.start)
        return prompt[len(before) :].lstrip()

    def write(self, thought: str) -> str:
        return f"{self.start}\n{thought.strip()}\n{self.end}\n\n"


THINK_TAGS = ThinkingFormat("<think>", "</think>")
_OTHERS = (
    ThinkingFormat("[THINK]", "[/THINK]"),  # Mistral
    ThinkingFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ThinkingFormat("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),  # Harmony
)


def find_thinking_format(template_source: str) -> ThinkingFormat:
    return next((other for other in _OTHERS if other.start in template_source), THINK_TAGS)

"""Builds a chat's messages for an API that keeps a reply's thinking, text and calls apart.

The pieces of a reply are joined with nothing between them, as a chat client joins its chunks. So a
history gives the same prompt, and meets the same cache, through every API.
"""

from dataclasses import dataclass, field

from splitserve.router.core.images import Part, content_of
from splitserve.router.core.json_input import Json


@dataclass(slots=True)
class Reply:
    thinking: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self.calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def message(self) -> Json:
        optional = {"reasoning_content": "".join(self.thinking), "tool_calls": self.calls}
        message = {"role": "assistant", "content": "".join(self.text)}
        return message | {name: value for name, value in optional.items() if value}


class Transcript:
    def __init__(self) -> None:
        self.entries: list[Json | Reply] = []

    def say(self, role: str, *parts: Part) -> None:
        self.entries.append({"role": role, **content_of(parts)})

    def add_result(self, call_id: str, *parts: Part) -> None:
        self.entries.append({"role": "tool", **content_of(parts), "tool_call_id": call_id})

    def reply(self, is_new: bool = False) -> Reply:
        """The assistant's last, unless someone else has spoken since."""
        last = self.entries[-1] if self.entries else None
        if is_new or not isinstance(last, Reply):
            self.entries.append(last := Reply())
        return last

    def messages(self) -> list[Json]:
        return [entry.message() if isinstance(entry, Reply) else entry for entry in self.entries]

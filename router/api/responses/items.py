"""A conversation as a list of items. What a response puts out is valid input too."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.api.responses.tools import Tools, full_name
from splitserve.router.core.conversation import custom_arguments
from splitserve.router.core.images import ImageFile, Part
from splitserve.router.core.json_input import Json
from splitserve.router.core.transcript import Transcript
from splitserve.router.http.bodies import Items, JsonObject
from splitserve.router.http.opaque import from_opaque
from splitserve.router.http.unions import NO_HOSTED_TOOLS, NO_OTHER_MEDIA, known_types

_BEFORE_SUMMARY = "The conversation so far was replaced by this summary:"


class _Stored(JsonObject):
    model_config = ConfigDict(extra="ignore")  # so that the store keeps only what a prompt needs


class TextPart(_Stored):
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: str


class RefusalPart(_Stored):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class ImagePart(_Stored):
    type: Literal["input_image"]
    image_url: str
    """A data: URL, or one on a host that --media-hosts lists."""


_Part = TextPart | RefusalPart | ImagePart
Parts = Items[
    Annotated[
        _Part, Field(discriminator="type"), known_types(_Part, "input", "a part", NO_OTHER_MEDIA)
    ]
]


def _joined(content: str | list[_Part] | None) -> str:
    """Its text alone."""
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content or () if not isinstance(part, ImagePart))


def _read(content: str | list[_Part]) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [
        ImageFile.at(p.image_url, "input") if isinstance(p, ImagePart) else p.text for p in content
    ]


class MessageItem(_Stored):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts
    """Parts are joined by newlines."""

    @property
    def text(self) -> str:
        return _joined(self.content)


class ReasoningItem(_Stored):
    """The model reads the first of these that has any text."""

    type: Literal["reasoning"]
    encrypted_content: str | None = None
    """Another server's is ignored."""
    content: Parts | None = None
    summary: Parts | None = None

    @property
    def text(self) -> str:
        return from_opaque(self.encrypted_content) or _joined(self.content or self.summary)


class _CallItem(_Stored):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str
    """A JSON object, or as much of one as was written."""


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> Json:
        return custom_arguments(self.input)


class ResultItem(_Stored):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    """Default: that of the first call without a result."""
    output: str | Parts


class CompactionItem(_Stored):
    type: Literal["compaction"]
    encrypted_content: str
    """From /v1/responses/compact."""

    @property
    def text(self) -> str:
        if (summary := from_opaque(self.encrypted_content)) is None:
            raise InvalidRequestError("input", "a compaction item was made by another server")
        return f"{_BEFORE_SUMMARY}\n{summary}"


class ToolsItem(_Stored):
    type: Literal["additional_tools"]
    tools: Tools
    """They join the request's."""


class ItemReference(_Stored):
    type: Literal["item_reference"] = "item_reference"
    id: str
    """Of an item in the output of a stored response."""


AnyItem = (
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | ResultItem
    | CompactionItem | ToolsItem | ItemReference
)  # fmt: skip


def _implied_type(given: Json) -> str:
    return "item_reference" if "id" in given and "role" not in given else "message"


Item = Annotated[
    AnyItem,
    Field(discriminator="type"),
    known_types(AnyItem, "input", "an item", NO_HOSTED_TOOLS, _implied_type),
]


def messages_of(instructions: str | None, items: Iterable[AnyItem]) -> list[Json]:
    transcript, before = Transcript(), None
    if instructions:
        transcript.say("system", instructions)
    for item in items:
        match item:
            case MessageItem(role="assistant"):
                if ImagePart in map(type, item.content):
                    raise InvalidRequestError("input", "the assistant's message cannot have images")
                # Within one reply, thinking or a call stands between any two texts.
                transcript.reply(is_new=isinstance(before, MessageItem)).text.append(item.text)
            case MessageItem():
                transcript.say(item.role, *_read(item.content))
            case ReasoningItem():
                transcript.reply().thinking.append(item.text)
            case FunctionCallItem() | CustomCallItem():
                name = full_name(item.namespace, item.name)
                transcript.reply().add_call(item.call_id, name, item.arguments)
            case ResultItem():
                transcript.add_result(item.call_id or "", *_read(item.output))
            case CompactionItem():
                transcript.say("user", item.text)
        before = item
    return transcript.messages()

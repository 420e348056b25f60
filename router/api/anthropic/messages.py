"""A conversation in Anthropic's shape: messages that are lists of content blocks."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.images import ImageFile, Part
from splitserve.router.core.json_input import Json
from splitserve.router.core.transcript import Reply, Transcript
from splitserve.router.http.bodies import Items, JsonObject
from splitserve.router.http.opaque import from_opaque
from splitserve.router.http.unions import NO_OTHER_MEDIA, known_types


class TextBlock(JsonObject):
    type: Literal["text"]
    text: str


_TextBlocks = Items[
    Annotated[TextBlock, known_types(TextBlock, "messages", "a block", NO_OTHER_MEDIA)]
]


class TextSource(JsonObject):
    type: Literal["text"]
    data: str


class ContentSource(JsonObject):
    type: Literal["content"]
    content: str | _TextBlocks

    @property
    def data(self) -> str:
        return _joined(self.content)


_Source = TextSource | ContentSource


class DocumentBlock(JsonObject):
    type: Literal["document"]
    source: Annotated[
        _Source,
        Field(discriminator="type"),
        known_types(_Source, "messages", "a document", NO_OTHER_MEDIA),
    ]
    title: str | None = None
    context: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class SearchResultBlock(JsonObject):
    type: Literal["search_result"]
    source: str
    title: str
    content: _TextBlocks

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, _joined(self.content)])


class ToolReferenceBlock(JsonObject):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"You can now use the tool {self.tool_name}."


class InlineImage(JsonObject):
    type: Literal["base64"]
    data: str

    def read(self) -> ImageFile:
        return ImageFile.of_base64(self.data)


class RemoteImage(JsonObject):
    type: Literal["url"]
    url: str

    def read(self) -> ImageFile:
        return ImageFile.at(self.url)


_ImageSource = InlineImage | RemoteImage


class ImageBlock(JsonObject):
    type: Literal["image"]
    source: Annotated[
        _ImageSource,
        Field(discriminator="type"),
        known_types(_ImageSource, "messages", "an image", "This server stores no files"),
    ]


_Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock
_ResultBlock = _Readable | ToolReferenceBlock
ResultBlock = Annotated[
    _ResultBlock,
    Field(discriminator="type"),
    known_types(_ResultBlock, "messages", "a result's block", NO_OTHER_MEDIA),
]


class ToolResultBlock(JsonObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[ResultBlock] | None = None
    is_error: bool | None = None
    """The model reads "Error: " before the content."""

    def read(self) -> list[Part]:
        content = self.content or ""
        first, *rest = [content] if isinstance(content, str) else map(_part, content)
        if not self.is_error:
            return [first, *rest]
        return [f"Error: {first}", *rest] if isinstance(first, str) else ["Error: ", first, *rest]


class ToolUseBlock(JsonObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ThinkingBlock(JsonObject):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str | None = None
    signature: str | None = None
    """It holds the thinking if that was omitted. Another server's is ignored."""


class ChangedTool(JsonObject):
    type: Literal["tool_reference"]
    name: str


class ToolChangeBlock(JsonObject):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


_Block = _Readable | ToolResultBlock | ToolUseBlock | ThinkingBlock | ToolChangeBlock
ContentBlock = Annotated[
    _Block, Field(discriminator="type"), known_types(_Block, "messages", "a block", NO_OTHER_MEDIA)
]
_BLOCKS_OF_ROLE = {
    "user": _Readable | ToolResultBlock,
    "assistant": TextBlock | ThinkingBlock | ToolUseBlock,
    "system": TextBlock | ToolChangeBlock,
}


class InputMessage(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]
    clear_at: Literal["next_user_message", "never"] | None = None
    """When the model stops seeing a system message."""

    @property
    def blocks(self) -> list[_Block]:
        if isinstance(self.content, str):
            return [TextBlock(type="text", text=self.content)]
        return self.content

    def add_to(self, transcript: Transcript, place: int) -> None:
        blocks = self.blocks
        for block in blocks:
            if not isinstance(block, _BLOCKS_OF_ROLE[self.role]):
                problem = f"has the role {self.role}, which cannot have a {block.type} block"
                raise InvalidRequestError("messages", f"message {place} {problem}")
        if self.role == "assistant":
            _add_reply(blocks, transcript.reply())
            return
        for block in blocks:  # templates want the results right after their calls
            if isinstance(block, ToolResultBlock):
                transcript.add_result(block.tool_use_id, *block.read())
        if parts := [_part(block) for block in blocks if isinstance(block, _Readable)]:
            transcript.say(self.role, *parts)

    def tool_changes(self) -> Iterator[tuple[str, bool]]:
        """The tools that it names, and whether the model has each from then on."""
        for block in self.blocks:
            if isinstance(block, ToolChangeBlock):
                yield block.tool.name, block.type == "tool_addition"
            elif isinstance(block, ToolResultBlock) and isinstance(block.content, list):
                named = (part for part in block.content if isinstance(part, ToolReferenceBlock))
                yield from ((reference.tool_name, True) for reference in named)


def _part(block: _ResultBlock) -> Part:
    return block.source.read() if isinstance(block, ImageBlock) else block.text


def _joined(content: str | Sequence[TextBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def _add_reply(blocks: list[_Block], reply: Reply) -> None:
    for block in blocks:
        match block:
            case TextBlock():
                reply.text.append(block.text)
            case ThinkingBlock():
                reply.thinking.append(block.thinking or from_opaque(block.signature) or "")
            case ToolUseBlock():
                reply.add_call(block.id, block.name, block.input)

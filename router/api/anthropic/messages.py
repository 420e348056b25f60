"""A conversation in Anthropic's shape: messages that are lists of content blocks."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.json_input import Json
from splitserve.router.core.transcript import Reply, Transcript
from splitserve.router.http.bodies import Items, JsonObject
from splitserve.router.http.opaque import from_opaque
from splitserve.router.http.unions import ONLY_TEXT, known_types


class TextBlock(JsonObject):
    type: Literal["text"]
    text: str


_TextBlocks = Items[Annotated[TextBlock, known_types(TextBlock, "messages", "a block", ONLY_TEXT)]]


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
        known_types(_Source, "messages", "a document", ONLY_TEXT),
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


_Readable = TextBlock | DocumentBlock | SearchResultBlock
_ResultBlock = _Readable | ToolReferenceBlock
ResultBlock = Annotated[
    _ResultBlock,
    Field(discriminator="type"),
    known_types(_ResultBlock, "messages", "a result's block", ONLY_TEXT),
]


class ToolResultBlock(JsonObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[ResultBlock] | None = None
    is_error: bool | None = None
    """The model reads "Error: " before the content."""

    def read(self) -> str:
        text = _joined(self.content or "")
        return f"Error: {text}" if self.is_error else text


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
    _Block, Field(discriminator="type"), known_types(_Block, "messages", "a block", ONLY_TEXT)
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
                transcript.add_result(block.tool_use_id, block.read())
        if texts := [b.text for b in blocks if isinstance(b, _Readable)]:
            transcript.say(self.role, "\n".join(texts))

    def tool_changes(self) -> Iterator[tuple[str, bool]]:
        """The tools that it names, and whether the model has each from then on."""
        for block in self.blocks:
            if isinstance(block, ToolChangeBlock):
                yield block.tool.name, block.type == "tool_addition"
            elif isinstance(block, ToolResultBlock) and isinstance(block.content, list):
                named = (part for part in block.content if isinstance(part, ToolReferenceBlock))
                yield from ((reference.tool_name, True) for reference in named)


def _joined(content: str | Sequence[_ResultBlock]) -> str:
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

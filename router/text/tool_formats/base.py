"""What a tool format must know: how its calls are recognised, written, parsed and enforced."""

from abc import ABC, abstractmethod
from typing import Protocol

from splitserve.router.core.conversation import Tool
from splitserve.router.core.json_input import Json
from splitserve.router.text.arguments.literals import LiteralReader
from splitserve.router.text.arguments.notations import JSON, Notation, Tags
from splitserve.router.text.arguments.tags import TagReader
from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.lark_builder import LarkBuilder
from splitserve.router.text.tokenizer import Tokenizer


class CallSink(Protocol):
    """The reply's parser, to which a format reports the calls that it reads."""

    tools: dict[str, Tool]  # by name. A call of any other is text.
    has_strict_tools: bool
    is_done: bool  # no more calls are wanted
    in_markup: bool  # the format sets it while it is in what may be a call

    def start_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None:
        """The next piece of a JSON object, however the model spells it."""

    def end_call(self, is_complete: bool) -> None: ...

    def read_thinking(self) -> Reading[None]:
        """Through its closer."""


class ToolFormat(ABC):
    signature: str  # a pattern for a template's rendering of a call to `probe_call`
    opener: str  # what ends the text and begins the calls
    markers: tuple[str, ...]  # the texts in its calls that may be special tokens
    listing = ""  # how the tools are introduced, by a template of this format that writes no calls
    sample_arguments = "{...}"  # for a prompt that has to show a call
    boundary = ""  # where text pauses for `read`, if there is more to look for than the opener
    text_header = ""  # what precedes an answer. If there is one, it reads replies without tools too
    stop_tokens: tuple[str, ...] = ()  # with which a model hands over to its tools

    def for_tokenizer(self, tokenizer: Tokenizer) -> "ToolFormat":
        """The variant that a model with this tokenizer writes."""
        return self

    def call_id(self, name: str, number: int) -> str | None:
        """If the model expects it of the call with that number in a conversation."""
        return None

    @abstractmethod
    def write(self, calls: list[tuple[str, str]]) -> str:
        """Each name and its JSON arguments, for a template that cannot write calls itself."""

    def length_of_calls(self, text: str) -> int:
        """The most of this text that can be calls."""
        return len(text.partition(self.boundary or self.opener)[2])

    def read(self, cursor: Cursor, sink: CallSink, at_start: bool) -> Reading[bool]:
        """Commits the calls at the cursor, and says if there were any. If not, it is text."""
        sink.in_markup = yield from cursor.accept(self.opener)
        return sink.in_markup and (yield from self.read_after_opener(cursor, sink))

    @abstractmethod
    def read_after_opener(self, cursor: Cursor, sink: CallSink) -> Reading[bool]: ...

    @abstractmethod
    def call_grammar(self, lark: LarkBuilder, name: str, schema: Json) -> str:
        """A call of one tool. Those of all the tools make up the rule `call`."""

    @abstractmethod
    def grammar_after_opener(self, lark: LarkBuilder, several: bool) -> str:
        """One `call` or several, with what stands around and between them."""

    def answer_grammar(self, lark: LarkBuilder, calls: str, with_text: bool) -> str:
        """The opener and `calls`. `with_text` allows text before them, or in their place."""
        if with_text:
            return f"TEXT | {lark.text_through(self.opener)} {calls}"
        return f"{lark.markup(self.opener)} {calls}"


def read_arguments(
    cursor: Cursor, sink: CallSink, name: str, notation: Notation = JSON
) -> Reading[bool | None]:
    """Whether the call is complete, or None if none begins here.

    It begins once its tool is known and its arguments open. Of an incomplete one, whatever could
    not be read is left to be text.
    """

    def emit(text: str) -> None:
        cursor.commit()
        sink.add_arguments(text)

    if (tool := sink.tools.get(name)) is None:
        return None
    reader: TagReader | LiteralReader
    if isinstance(notation, Tags):
        reader = TagReader(cursor, emit, notation, tool.parameters or {})
        opens = (yield from cursor.sees(notation.before_key)) or (
            yield from cursor.sees(notation.end)
        )
    else:
        reader = LiteralReader(cursor, emit, notation)
        opens = yield from cursor.sees(notation.brackets[0])
    if not opens:
        return None
    yield from cursor.skip()
    sink.start_call(name)
    sink.end_call(is_complete := (yield from reader.arguments()))
    cursor.at = 0
    return is_complete

"""What a tool format must know: how its calls are recognised, written, parsed and enforced."""

from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

from splitserve.router.core.conversation import Tool
from splitserve.router.core.json_input import Json
from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.lark_builder import LarkBuilder
from splitserve.router.text.tokenizer import Tokenizer


class CallSink(Protocol):
    """The reply's parser, to which a format reports the calls that it reads."""

    tools: dict[str, Tool]  # by name. A call of any other is text.
    must_call: bool  # a grammar forces the calls, so they can be passed on before they are whole
    is_done: bool  # no more calls are wanted
    in_markup: bool  # the format sets it while it is in what may be a call

    def start_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None:
        """The next piece of a JSON object, however the model spells it."""

    def end_call(self) -> None: ...


class ToolFormat(ABC):
    signature: ClassVar[str]  # a pattern for a template's rendering of a call to `probe_call`
    opener: ClassVar[str]  # what ends the text and begins the calls
    markers: ClassVar[tuple[str, ...]] = ()  # the other texts in a call that may be special tokens

    def for_tokenizer(self, tokenizer: Tokenizer) -> "ToolFormat":
        """The variant that a model with this tokenizer writes."""
        return self

    @abstractmethod
    def write(self, calls: list[tuple[str, str]]) -> str:
        """Each name and its JSON arguments, for a template that cannot write calls itself."""

    def length_of_calls(self, text: str) -> int:
        """The most of this text that can be calls."""
        return len(text.partition(self.opener)[2])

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
        return f"{lark.marker(self.opener)} {calls}"

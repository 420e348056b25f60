"""Splits a reply into thinking, text and tool calls as it arrives, however it is cut."""

import random
import string
from collections.abc import Callable
from functools import partial

from splitserve.router.core.events import (
    CallArguments,
    CallEnd,
    CallStart,
    ReplyEvent,
    Text,
    Thinking,
)
from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.markup import ReplyMarkup
from splitserve.router.text.stops import StopMatcher, StopStrings

# Mistral's templates accept no other ids.
_CALL_ID_LENGTH, _CALL_ID_ALPHABET = 9, string.ascii_letters + string.digits


class ReplyParser:
    """The tool format reads the calls, and what it does not take for one is text.

    Stop strings see only the answer's text. Of a continued message, only the new thinking and
    text are passed on, but every call is, whole: a part of one would be of no use.
    """

    def __init__(
        self,
        markup: ReplyMarkup,
        stops: StopStrings | None = None,
        drops_space: bool = False,
        seed: Callable[[], bytes] = bytes,
    ) -> None:
        """With `drops_space`, the space that a tokenizer puts before a text is not the answer's.

        The calls' ids derive from `seed`.
        """
        self._seed = seed
        self._ids: random.Random | None = None
        self.is_done = False  # it has met a stop string, or has the one call that is allowed
        self.is_thinking = False
        self.in_markup = False  # in thinking, or in what may be a call
        self.tools = {tool.name: tool for tool in markup.tools}
        self.has_strict_tools = any(tool.strict for tool in markup.tools)
        self._markup = markup
        self._stops = StopMatcher(stops) if stops is not None and stops.strings else None
        self._stops_from = 0  # a stop string must end beyond this much of the pushed text
        self._drops_space = drops_space
        self._events: list[ReplyEvent] = []
        self._calls = self._complete_calls = 0
        self._cursor = Cursor(markup.given)
        # While nothing is held back: what takes plain text, and the character that could end it.
        self._shortcut: tuple[Callable[[str], None], str] | None = None
        self._reading = self._reply() if markup.markers else None
        if self._reading is not None:
            next(self._reading, None)

    @property
    def has_called(self) -> bool:
        """And every call is complete."""
        return 0 < self._calls == self._complete_calls

    def push(self, text: str, final: bool = False, may_stop: bool = True) -> None:
        """Without `may_stop`, a stop string that ends in this text is ordinary text."""
        if self._shortcut is not None and may_stop and not (final or self.is_done):
            take, alert = self._shortcut
            if alert not in text and not text[-1:].isspace():
                self._cursor.committed += len(text)
                take(text)
                return
        if self._reading is not None:
            self._cursor.append(text, final)
            # What is left of a call that is cut short becomes text, but it was a call all along.
            if not may_stop or (final and self.in_markup):
                self._stops_from = self._cursor.appended
            next(self._reading, None)
        elif self._stops is None:
            self._emit(Text, text)
        else:
            self._emit(Text, self._stops.push(text, may_stop))
            self.is_done = self._stops.stopped
        if final:
            self._end_text()

    @property
    def stop_string(self) -> str | None:
        return self._stops.match if self._stops else None

    def take(self) -> list[ReplyEvent]:
        """What has become certain since the last time."""
        events, self._events = self._events, []
        return events

    def _reply(self) -> Reading[None]:
        cursor, thinking = self._cursor, self._markup.thinking
        start = self._markup.thinking_format.start
        if thinking != "never" and ((yield from cursor.accept(start)) or thinking == "begun"):
            yield from self.read_thinking()
        if (tool_format := self._markup.tool_format) is None:
            while not self.is_done and (yield from cursor.peek()):
                self._add_text(cursor.rest())
            return
        at_start, boundary = True, tool_format.boundary or tool_format.opener
        has_more = yield from cursor.peek()
        while has_more:
            was_markup = yield from tool_format.read(cursor, self, at_start)
            self.in_markup = at_start = False
            if not was_markup:
                self._add_text((yield from cursor.plain_text(boundary)))
            has_more = "" if self.is_done else (yield from self._more(self._add_text, boundary))

    def _more(self, take: Callable[[str], None], marker: str) -> Reading[str]:
        """Waits for text that may hold the marker. Most tokens cannot, and bypass the parser."""
        self._shortcut = take, marker[0]
        character = yield from self._cursor.peek()
        self._shortcut = None
        return character

    def read_thinking(self) -> Reading[None]:
        cursor, closer = self._cursor, self._markup.thinking_format.closer
        self._end_text()
        self.in_markup = self.is_thinking = True
        yield from cursor.skip()
        cursor.commit()
        think = partial(self._emit, Thinking)
        while (yield from self._more(think, closer)) and not (yield from cursor.accept(closer)):
            think((yield from cursor.plain_text(closer)))
        self.in_markup = self.is_thinking = False
        if self._drops_space and (yield from cursor.peek()) == " ":
            cursor.at += 1
        yield from cursor.skip("\n")
        cursor.commit()

    def _add_text(self, text: str) -> None:
        """It has just been committed."""
        if self._stops is not None:
            early = max(0, self._stops_from - (self._cursor.committed - len(text)))
            text = self._stops.push(text[:early], may_stop=False) + self._stops.push(text[early:])
            self.is_done = self._stops.stopped
        self._emit(Text, text)

    def _end_text(self) -> None:
        if self._stops is not None:
            self._emit(Text, self._stops.flush())

    def _emit(self, kind: type[Text | Thinking], text: str) -> None:
        if self._events and isinstance(last := self._events[-1], kind):
            _extend(last, text)
        elif text:
            self._events.append(kind(text))

    def start_call(self, name: str) -> None:
        self._end_text()
        self._ids = self._ids or random.Random(self._seed())
        call_id = "".join(self._ids.choices(_CALL_ID_ALPHABET, k=_CALL_ID_LENGTH))
        self._events.append(CallStart(self._calls, call_id, name))
        self._calls += 1
        self.in_markup = True

    def add_arguments(self, text: str) -> None:
        if self._events and isinstance(last := self._events[-1], CallArguments):
            _extend(last, text)
        else:
            self._events.append(CallArguments(self._calls - 1, text))

    def end_call(self, is_complete: bool) -> None:
        self._events.append(CallEnd(self._calls - 1, is_complete))
        self._complete_calls += is_complete
        self.in_markup = False
        # A grammar ends the reply by itself.
        self.is_done = is_complete and not (self._markup.several_calls or self._markup.must_call)


def _extend(event: Text | Thinking | CallArguments, text: str) -> None:
    """In place, as `Cursor.append` does: a continued message brings a long call all at once."""
    whole, event.text = event.text, ""
    whole += text
    event.text = whole

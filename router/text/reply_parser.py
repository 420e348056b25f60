"""Splits a reply into thinking, text and tool calls as it arrives, however it is cut."""

from dataclasses import dataclass, field

import msgspec

from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.markup import ARGS, CALL_ID, THINK, UNTHINK, Markup, ToolFormat
from splitserve.router.text.stops import StopMatcher, Stops


@dataclass(slots=True)
class CallPart:
    index: int
    name: str = ""  # in a call's first part only
    arguments: str = ""


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[CallPart] = field(default_factory=list)


class _WrittenCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class ReplyParser:
    """A call is held back until it is known to be well formed, and otherwise becomes text.

    Where a grammar forces a call it cannot go wrong, so its arguments are passed on at once.
    Stop strings see only the answer's text. Of a continued message, only the new thinking and
    text are passed on, but every call is, whole: a part of one would be of no use.
    """

    def __init__(
        self, markup: Markup, stops: Stops | None = None, drops_space: bool = False
    ) -> None:
        """With `drops_space`, the space that a tokenizer puts before a text is not the answer's."""
        self.has_called = False  # and the last call is complete
        self.is_done = False  # it has met a stop string, or has the one call that is allowed
        self.in_markup = False  # in thinking, or in what may be a call
        self._markup = markup
        self._stops = StopMatcher(stops) if stops is not None and stops.strings else None
        self._stops_from = 0  # a stop string must end beyond this much of the pushed text
        self._drops_space = drops_space
        self._names = {tool.name for tool in markup.tools}
        self._parts = Parts()
        self._calls = 0
        self._cursor = Cursor(markup.given)
        self._reading = self._reply() if markup.markers else None
        if self._reading is not None:
            next(self._reading, None)

    def push(self, text: str, final: bool = False, may_stop: bool = True) -> None:
        """Without `may_stop`, a stop string that ends in this text is ordinary text."""
        if self._reading is not None:
            self._cursor.append(text, final)
            # A call that is cut short becomes text, but it was a call all along.
            if not may_stop or (final and self.in_markup):
                self._stops_from = self._cursor.appended
            next(self._reading, None)
        elif self._stops is None:
            self._parts.text += text
        else:
            self._parts.text += self._stops.push(text, may_stop)
            self.is_done = self._stops.stopped
        if final:
            self._end_text()

    def take(self) -> Parts:
        """What has become certain since the last time."""
        parts, self._parts = self._parts, Parts()
        return parts

    def _reply(self) -> Reading[None]:
        cursor, thinking, form = self._cursor, self._markup.thinking, self._markup.tool_format
        if thinking != "never" and ((yield from cursor.accept(THINK)) or thinking == "begun"):
            yield from self._thinking()
        if form is None:
            while not self.is_done and (yield from cursor.peek()):
                self._add_text(cursor.rest())
            return
        at_start = True
        while not self.is_done and (yield from cursor.peek()):
            if not (yield from self._group_of_calls(form, at_start)):
                self._add_text((yield from cursor.plain_text(form.opener)))
            at_start = False

    def _thinking(self) -> Reading[None]:
        cursor = self._cursor
        self.in_markup = True
        yield from cursor.skip()
        cursor.commit()
        while (yield from cursor.peek()) and not (yield from cursor.accept(UNTHINK)):
            text = yield from cursor.plain_text(UNTHINK)
            self._parts.reasoning += text
        self.in_markup = False
        if self._drops_space and (yield from cursor.peek()) == " ":
            cursor.at += 1
        yield from cursor.skip("\n")
        cursor.commit()

    def _group_of_calls(self, form: ToolFormat, at_start: bool) -> Reading[bool]:
        cursor = self._cursor
        self.in_markup = yield from cursor.accept(form.opener)
        if not self.in_markup and not (at_start and form.opener_is_optional):
            return False
        in_a_list = yield from cursor.accept("[")
        if not (yield from self._call(form)):
            return False
        while not self.is_done:
            if not (yield from cursor.accept(",")):
                yield from cursor.accept(";")
            if not (yield from self._call(form)):
                cursor.at = 0
                break
        if not self.is_done:
            yield from cursor.accept("]" if in_a_list else "")
            yield from cursor.accept(form.closer)
            yield from cursor.skip()
            cursor.commit()
        return True

    def _call(self, form: ToolFormat) -> Reading[bool]:
        yield from self._cursor.skip()
        self.in_markup = True
        read = self._forced_call if self._markup.must_call else self._whole_call
        is_call = yield from read(form)
        self.in_markup = False
        if is_call:
            self._cursor.commit()
            # A grammar ends the reply by itself.
            self.is_done = not self._markup.several_calls and not self._markup.must_call
        return is_call

    def _whole_call(self, form: ToolFormat) -> Reading[bool]:
        name, arguments = yield from self._name_and_arguments(form)
        if name not in self._names or not _is_object(arguments):
            return False
        self._begin_call(name, arguments)
        self.has_called = True
        return True

    def _name_and_arguments(self, form: ToolFormat) -> Reading[tuple[str, str]]:
        if name := (yield from self._leading_name(form)):
            return name, (yield from self._cursor.json_object()) or ""
        try:
            written = (yield from self._cursor.json_object()) or ""
            call = msgspec.json.decode(written, type=_WrittenCall)
        except (msgspec.DecodeError, RecursionError):
            return "", ""
        # With no opener, an object that only has a name is more likely an answer.
        default = "" if form.opener_is_optional else "{}"
        return call.name, bytes(call.arguments or call.parameters).decode() or default

    def _forced_call(self, form: ToolFormat) -> Reading[bool]:
        cursor = self._cursor
        if not (name := (yield from self._leading_name(form))):
            if not (yield from cursor.accept("{", '"name"', ":", '"')):
                return False
            name = yield from cursor.word()
            if not (yield from cursor.accept('"', ",", f'"{form.arguments_key}"', ":")):
                return False
        if name not in self._names:
            return False
        self._begin_call(name, "")
        self.has_called = False
        self.has_called = (yield from cursor.json_object(self._add_arguments)) is not None
        if not form.name_first:
            yield from cursor.accept("}")
        return True

    def _leading_name(self, form: ToolFormat) -> Reading[str]:
        cursor, start = self._cursor, self._cursor.at
        if form.name_first and (name := (yield from cursor.word())):
            if (yield from cursor.accept(CALL_ID)):
                yield from cursor.word()
            yield from cursor.accept(ARGS)
            return name
        cursor.at = start
        return ""

    def _add_text(self, text: str) -> None:
        """It has just been committed."""
        if self._stops is not None:
            early = max(0, self._stops_from - (self._cursor.committed - len(text)))
            text = self._stops.push(text[:early], may_stop=False) + self._stops.push(text[early:])
            self.is_done = self._stops.stopped
        self._parts.text += text

    def _end_text(self) -> None:
        if self._stops is not None:
            self._parts.text += self._stops.flush()

    def _begin_call(self, name: str, arguments: str) -> None:
        self._end_text()
        self._parts.calls.append(CallPart(self._calls, name, arguments))
        self._calls += 1

    def _add_arguments(self, text: str) -> None:
        if not self._parts.calls:
            self._parts.calls.append(CallPart(self._calls - 1))
        self._parts.calls[-1].arguments += text


def _is_object(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return False
    return True

"""Splits a reply into thinking, text and tool calls as it arrives, however it is cut."""

from dataclasses import dataclass, field

import msgspec

from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.markup import ARGS, CALL_ID, THINK, UNTHINK, Markup, ToolFormat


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
    """

    def __init__(self, markup: Markup) -> None:
        self.has_called = False  # and the last call is complete
        self.is_done = False  # it has the one call that is allowed
        self._markup = markup
        self._names = {tool.name for tool in markup.tools}
        self._parts = Parts()
        self._calls = 0
        self._cursor = Cursor()
        self._reading = self._reply() if markup.markers else None

    def push(self, text: str, final: bool = False) -> None:
        if self._reading is None:
            self._parts.text += text
        else:
            self._cursor.append(text, final)
            next(self._reading, None)

    def take(self) -> Parts:
        """What has become certain since the last time."""
        parts, self._parts = self._parts, Parts()
        return parts

    def _reply(self) -> Reading[None]:
        cursor, thinking, form = self._cursor, self._markup.thinking, self._markup.tool_format
        if thinking != "never" and ((yield from cursor.accept(THINK)) or thinking == "begun"):
            yield from self._thinking()
        if form is None:
            while text := (yield from cursor.rest()):
                self._parts.text += text
            return
        at_start = True
        while not self.is_done and (yield from cursor.peek()):
            if not (yield from self._group_of_calls(form, at_start)):
                text = yield from cursor.plain_text(form.opener)
                self._parts.text += text
            at_start = False

    def _thinking(self) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.skip()
        cursor.commit()
        while (yield from cursor.peek()) and not (yield from cursor.accept(UNTHINK)):
            text = yield from cursor.plain_text(UNTHINK)
            self._parts.reasoning += text
        yield from cursor.skip("\n")
        cursor.commit()

    def _group_of_calls(self, form: ToolFormat, at_start: bool) -> Reading[bool]:
        cursor = self._cursor
        if not (yield from cursor.accept(form.opener)) and not (
            at_start and form.opener_is_optional
        ):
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
        if self._markup.must_call:
            if not (yield from self._forced_call(form)):
                return False
        else:
            name, arguments = yield from self._whole_call(form)
            if name not in self._names or not _is_object(arguments):
                return False
            self._begin_call(name, arguments)
            self.has_called = True
        self._cursor.commit()
        # A grammar ends the reply by itself.
        self.is_done = not self._markup.several_calls and not self._markup.must_call
        return True

    def _whole_call(self, form: ToolFormat) -> Reading[tuple[str, str]]:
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

    def _begin_call(self, name: str, arguments: str) -> None:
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

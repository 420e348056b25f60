"""Qwen3-Coder, Qwen 3.5 and Nemotron 3: <tool_call><function=f><parameter=a>1</parameter>..."""

from splitserve.router.text.arguments.notations import Tags
from splitserve.router.text.cursor import Cursor, Reading
from splitserve.router.text.tool_formats.base import CallSink
from splitserve.router.text.tool_formats.marked_calls import MarkedCalls


class QwenXml(MarkedCalls):
    boundary = "<"

    def read(self, cursor: Cursor, sink: CallSink, at_start: bool) -> Reading[bool]:
        """Qwen3-Coder often forgets the opener. No grammar holds such a call to a strict schema."""
        if not (yield from cursor.sees(self.before_name)) or sink.has_strict_tools:
            return (yield from super().read(cursor, sink, at_start))
        sink.in_markup = True
        return (yield from self.read_after_opener(cursor, sink))


FORMAT = QwenXml(
    opener="<tool_call>",
    start="\n",
    before_name="<function=",
    after_name=">\n",
    notation=Tags("<parameter=", ">", "</parameter>", end="</function>", padding="\n"),
    after_arguments="\n</tool_call>",
    separator="\n<tool_call>\n",
)

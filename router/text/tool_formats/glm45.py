"""GLM 4.5 and 4.6: <tool_call>f, and then <arg_key> and <arg_value> on lines of their own."""

from splitserve.router.text.arguments.notations import Tags
from splitserve.router.text.tool_formats.marked_calls import MarkedCalls

FORMAT = MarkedCalls(
    opener="<tool_call>",
    after_name="\n",
    notation=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", end="</tool_call>"),
    separator="\n<tool_call>",
)

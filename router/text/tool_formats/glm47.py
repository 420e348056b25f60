"""GLM 4.7 and 5: <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>."""

from splitserve.router.text.arguments.notations import Tags
from splitserve.router.text.tool_formats.marked_calls import MarkedCalls

FORMAT = MarkedCalls(
    opener="<tool_call>",
    notation=Tags(
        "<arg_key>", "</arg_key><arg_value>", "</arg_value>", end="</tool_call>", separator=""
    ),
    separator="<tool_call>",
)

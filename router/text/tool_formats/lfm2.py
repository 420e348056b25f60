"""LFM 2 and 2.5: <|tool_call_start|>[f(a=1, b="text"), g()]<|tool_call_end|>."""

from splitserve.router.text.arguments.notations import PYTHON
from splitserve.router.text.tool_formats.marked_calls import MarkedCalls

FORMAT = MarkedCalls(
    opener="<|tool_call_start|>",
    start="[",
    notation=PYTHON,
    separator=", ",
    closer="]<|tool_call_end|>",
    listing="List of tools: ",
)

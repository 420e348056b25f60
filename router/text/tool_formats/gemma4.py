"""Gemma 4: <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>."""

from splitserve.router.text.arguments.notations import Literals
from splitserve.router.text.tool_formats.marked_calls import MarkedCalls

FORMAT = MarkedCalls(
    opener="<|tool_call>",
    before_name="call:",
    notation=Literals(fence='<|"|>'),
    after_arguments="<tool_call|>",
    separator="<|tool_call>",
    stop_tokens=("<|tool_response>",),
)

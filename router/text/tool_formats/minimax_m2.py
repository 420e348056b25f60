"""MiniMax M2: <minimax:tool_call><invoke name="f"><parameter name="a">1</parameter>..."""

from splitserve.router.text.arguments.notations import Tags
from splitserve.router.text.tool_formats.marked_calls import MarkedCalls

FORMAT = MarkedCalls(
    opener="<minimax:tool_call>",
    start="\n",
    before_name='<invoke name="',
    after_name='">\n',
    notation=Tags('<parameter name="', '">', "</parameter>", end="</invoke>"),
    separator="\n",
    closer="\n</minimax:tool_call>",
)

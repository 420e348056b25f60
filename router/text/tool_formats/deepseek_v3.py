"""DeepSeek V3 and R1: a name, and JSON in a fenced block."""

from splitserve.router.text.tool_formats.marked_calls import MarkedCalls

FORMAT = MarkedCalls(
    opener="<｜tool▁calls▁begin｜>",
    before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name="\n```json\n",
    after_arguments="\n```<｜tool▁call▁end｜>",
    separator="\n",
    closer="<｜tool▁calls▁end｜>",
)

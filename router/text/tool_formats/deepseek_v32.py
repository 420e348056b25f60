"""DeepSeek V3.2: DSML, whose tags say whether a value is a string."""

from splitserve.router.text.arguments.notations import Tags
from splitserve.router.text.tool_formats.marked_calls import MarkedCalls

FORMAT = MarkedCalls(
    opener="<｜DSML｜function_calls>",
    start="\n",
    before_name='<｜DSML｜invoke name="',
    after_name='">\n',
    notation=Tags(
        before_key='<｜DSML｜parameter name="',
        before_value='" string="true">',
        before_literal='" string="false">',
        after_value="</｜DSML｜parameter>",
        end="</｜DSML｜invoke>",
    ),
    separator="\n",
    closer="\n</｜DSML｜function_calls>",
)

"""DeepSeek V4: the DSML of V3.2, in another outer tag."""

from dataclasses import replace

from splitserve.router.text.tool_formats import deepseek_v32

FORMAT = replace(
    deepseek_v32.FORMAT, opener="<｜DSML｜tool_calls>", closer="\n</｜DSML｜tool_calls>"
)

"""The formats in which models write tool calls, one to a file.

To add one, write a `ToolFormat` in NAME.py, with an instance of it as `FORMAT`, and add NAME to
`ToolFormatName` in core/settings.py.
"""

import re
from importlib import import_module
from typing import get_args

from splitserve.common.base.errors import StartupError
from splitserve.router.core.settings import ToolFormatName
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_formats.base import ToolFormat

TOOL_FORMATS: dict[str, ToolFormat] = {
    name: import_module(f"{__name__}.{name}").FORMAT for name in get_args(ToolFormatName)
}
# For a model that shows none of its own: a prompt can teach it this, and a grammar hold it to it.
FALLBACK_FORMAT = TOOL_FORMATS["hermes"]


def find_tool_format(name: str, tokenizer: Tokenizer, sample_call: str = "") -> ToolFormat | None:
    """The format of the chat template's sample call, or if it writes none the one named."""
    shown = next((n for n, f in TOOL_FORMATS.items() if re.search(f.signature, sample_call)), "")
    if sample_call and name not in ("auto", shown):
        own = f"the {shown} format" if shown else "a format that the server cannot read"
        raise StartupError(
            f"--tool-format {name} contradicts the chat template, which writes tool calls in "
            f"{own}. Drop --tool-format, or give --chat-template a template in that format."
        )
    found = TOOL_FORMATS.get(shown or name)
    return found and found.for_tokenizer(tokenizer)

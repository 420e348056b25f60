"""The formats in which models write tool calls, one to a file.

To add one, write a `ToolFormat` in NAME.py, with an instance of it as `FORMAT`, and add NAME to
`ToolFormatName` in core/settings.py.
"""

import re
from importlib import import_module
from typing import get_args

from splitserve.common.base.errors import StartupError
from splitserve.router.core.settings import ToolFormatName
from splitserve.router.text.tool_formats.base import ToolFormat

TOOL_FORMATS: dict[str, ToolFormat] = {
    name: import_module(f"{__name__}.{name}").FORMAT for name in get_args(ToolFormatName)
}
# For a model that shows none of its own: a prompt can teach it this, and a grammar hold it to it.
FALLBACK_FORMAT = TOOL_FORMATS["hermes"]


def find_tool_format(name: str, sample_call: str, sample_listing: str = "") -> ToolFormat | None:
    """That of the chat template's sample call, or else the one named, or that of its tool list."""
    if not sample_call:
        listed = (f for f in TOOL_FORMATS.values() if f.listing and f.listing in sample_listing)
        return TOOL_FORMATS.get(name) or next(listed, None)
    shown = next((n for n, f in TOOL_FORMATS.items() if re.search(f.signature, sample_call)), "")
    if name not in ("auto", shown):
        own = f"the {shown} format" if shown else "a format that the server cannot read"
        raise StartupError(
            f"--tool-format {name} contradicts the chat template, which writes tool calls in "
            f"{own}. Drop --tool-format, or give --chat-template a template in that format."
        )
    return TOOL_FORMATS.get(shown)

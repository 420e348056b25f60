"""Learns how a model writes by watching what its chat template makes of sample replies."""

import re

from splitserve.common.errors import InvalidRequestError
from splitserve.router.conversation import Conversation, Tool
from splitserve.router.json_input import Json
from splitserve.router.text.chat_template import ChatTemplate
from splitserve.router.text.markup import (
    ARGS,
    HERMES,
    LLAMA3,
    MISTRAL,
    MISTRAL_WITH_ARGS,
    THINK,
    UNTHINK,
    ToolFormat,
)
from splitserve.router.text.tokenizer import Tokenizer

_SIGNS = {
    "hermes": r"<tool_call>\s*\{[^<]*probe_call",
    "mistral": r"\[TOOL_CALLS\][^\]]*probe_call",
    "llama3": r'\{"name": "probe_call", "parameters"',
}


def find_tool_format(
    name: str, template: ChatTemplate | None, tokenizer: Tokenizer
) -> ToolFormat | None:
    if name == "auto":
        call = {"id": "probe1234", "function": {"name": "probe_call", "arguments": {"a": 1}}}
        text = _sample(template, {"content": "", "tool_calls": [call]}, [Tool("probe_tool", "Hi")])
        name = next((name for name, sign in _SIGNS.items() if re.search(sign, text)), "")
    mistral = MISTRAL if tokenizer.added_id(ARGS) is None else MISTRAL_WITH_ARGS
    return {"hermes": HERMES, "llama3": LLAMA3, "mistral": mistral}.get(name)


def may_think(template: ChatTemplate | None, tokenizer: Tokenizer) -> bool:
    sample = _sample(template, {"content": "Yes.", "reasoning_content": "Hm."}, [])
    return tokenizer.added_id(UNTHINK) is not None or THINK in sample


def _sample(template: ChatTemplate | None, reply: Json, tools: list[Tool]) -> str:
    messages = [{"role": "user", "content": "Hello."}, {"role": "assistant", **reply}]
    try:
        return "" if template is None else template.render(Conversation(messages, tools))
    except InvalidRequestError:
        return ""

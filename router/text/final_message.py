"""The prompt of a conversation whose last message the model goes on with."""

import secrets
from collections.abc import Callable

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.json_input import Json
from splitserve.router.text.history import TemplateTraits, inline_thinking

# Renders the conversation with this as its last message.
Render = Callable[[Json], str]


def continued_prompt(message: Json, traits: TemplateTraits, render: Render) -> str:
    start, end = traits.thinking_format.start, traits.thinking_format.end
    if "reasoning_content" in message:
        if traits.thinking != "inline" and (prompt := _with_thinking_in_its_field(message, render)):
            return prompt
        thought = f"{start}\n{message['reasoning_content']}"
        content = inline_thinking(message, traits)["content"] if message["content"] else thought
        message = {"role": "assistant", "content": content}
    content = message["content"]
    opens = content.lstrip().startswith(start)
    has_thinking = message["role"] == "assistant" and (opens or end in content)
    # A template would strip such thinking, or put an empty one of its own before it.
    cut = _cut(message | {"content": ""} if has_thinking else message, "content", render)
    if cut is None:
        raise InvalidRequestError("continue_final_message", "the template leaves it out")
    prompt, trims = cut
    if has_thinking:
        prompt = traits.thinking_format.empty_thought.sub("" if opens else r"\1", prompt)
        # Such a model writes only the end of its thinking, as the prompt has opened it.
        if start not in content and not prompt.rstrip().endswith(start):
            prompt += traits.thinking_opener
        prompt += content
    return prompt.rstrip() if trims else prompt


def _with_thinking_in_its_field(message: Json, render: Render) -> str | None:
    """Thinking with no answer after it is left open. None if the template does not show it."""
    # After the first character, so that the template trims both ends as it otherwise would.
    tag, thought = secrets.token_hex(16), message["reasoning_content"]
    start = len(thought) - len(thought.lstrip()) + 1
    field = "content" if message["content"] else "reasoning_content"
    tagged = message | {"reasoning_content": thought[:start] + tag + thought[start:]}
    prompt, trims = _cut(tagged, field, render) or ("", False)
    if tag not in prompt:
        return None
    prompt = prompt.replace(tag, "")
    return prompt.rstrip() if trims else prompt


def _cut(message: Json, field: str, render: Render) -> tuple[str, bool] | None:
    """The prompt up to the end of that field, and whether the template trims the field."""
    end = secrets.token_hex(16)
    prompt, found, rest = render(message | {field: f"{message[field]}{end} "}).rpartition(end)
    return (prompt, not rest.startswith(" ")) if found else None

"""`splitserve chat`: a conversation in the terminal."""

import contextlib
import importlib
import re
import sys
from typing import Annotated, Any

from pydantic import Field

from splitserve.common.errors import RequestError, UnavailableError
from splitserve.common.settings import Count, Settings
from splitserve.http_stream import stream_chunks

# A model's output must not drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ChatSettings(Settings):
    url: Annotated[str, Field(pattern=r"^https?://\S+$")] = "http://127.0.0.1:8000"
    """The router's HTTP address."""
    system: str | None = None
    """A system prompt."""
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """0 is greedy. Default: the server's."""
    max_tokens: Count | None = None
    """The longest reply. Default: until the context is full."""


def chat(settings: ChatSettings) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` line editing and history
        print("/clear forgets the conversation, Ctrl-C stops a reply, and Ctrl-D leaves.")
    opening = [{"role": "system", "content": settings.system}] if settings.system else []
    history = opening
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _print_reply(settings, asked)}]
            except RequestError as error:
                if isinstance(error, UnavailableError) or not interactive:
                    raise
                print(f"error: {error}", file=sys.stderr)


def _print_reply(settings: ChatSettings, messages: list[dict[str, Any]]) -> str:
    url = settings.url.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    body = {"messages": messages, **settings.model_dump(include={"temperature", "max_tokens"})}
    reply = ""
    with contextlib.suppress(KeyboardInterrupt):
        for chunk in stream_chunks(url, body):
            reply += (text := chunk["choices"][0]["delta"].get("content") or "")
            print(_CONTROL_CHARACTERS.sub("", text), end="", flush=True)
    print()
    return reply

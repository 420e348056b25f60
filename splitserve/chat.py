"""`splitserve chat`: a conversation in the terminal."""

import asyncio
import contextlib
import importlib
import io
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from pydantic import Field

from splitserve.common.base.errors import RequestError, UnavailableError
from splitserve.common.config.settings import Count, Repeated, Secret, Settings
from splitserve.common.rpc.tls import trusting

_HELP = (
    "/image FILE shows a picture with your next message, /clear forgets the conversation,\n"
    "Ctrl-C stops a reply, and Ctrl-D leaves."
)
# A model's output must not drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ChatSettings(Settings):
    url: Annotated[str, Field(pattern=r"^(https?://)?[^\s/]+(/\S*)?$")] = "http://127.0.0.1:8000"
    """The router's HTTP address."""
    api_key: Secret = None
    """The router's API key."""
    tls_ca: Path | None = None
    """The authority of the router's certificate, or that certificate. Default: the system's."""
    system: str | None = None
    """A system prompt."""
    image: Annotated[tuple[Path, ...], Repeated] = ()
    """A picture to show with the first message. Repeatable."""
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """0 is greedy. Default: the server's."""
    max_tokens: Count | None = None
    """The longest reply. Default: until the context is full."""


def chat(settings: ChatSettings) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` line editing and history
        print(_HELP)
    opening = [{"role": "system", "content": settings.system}] if settings.system else []
    history: list[dict[str, Any]] = opening
    images = list(map(_read_image, settings.image))
    for line in _typed_lines() if interactive else map(str.strip, sys.stdin):
        if line == "/help":
            print(_HELP)
        elif line == "/clear":
            history, images = opening, []
        elif line.partition(" ")[0] == "/image":
            try:
                images.append(_read_image(Path(line.removeprefix("/image").strip(" '\""))))
            except RequestError as error:
                if not interactive:
                    raise
                print(f"error: {error}", file=sys.stderr)
        elif line:
            content = [*images, {"type": "text", "text": line}] if images else line
            asked, images = [*history, {"role": "user", "content": content}], []
            try:
                reply = _print_reply(settings, asked, interactive)
            except RequestError as error:
                if isinstance(error, UnavailableError) or not interactive:
                    raise
                print(f"error: {error}. /clear starts afresh.", file=sys.stderr)
            else:
                history = [*asked, {"role": "assistant", "content": reply}]


def _read_image(path: Path) -> dict[str, Any]:
    from splitserve.client.images import image_part

    try:
        return image_part(path)
    except OSError as error:
        raise RequestError(f"cannot read {path} ({error.strerror})") from None


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            yield input("> ").strip()
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def _print_reply(settings: ChatSettings, messages: list[dict[str, Any]], interactive: bool) -> str:
    from splitserve.http_stream import OpenAiClient  # every command imports this file

    body = {"messages": messages, **settings.model_dump(include={"temperature", "max_tokens"})}
    tls = trusting(settings.tls_ca, "--tls-ca") if settings.tls_ca else None
    url = (
        settings.url if "://" in settings.url else f"{'https' if tls else 'http'}://{settings.url}"
    )
    scheme, host, *_ = urlsplit(url)
    proxy, texts = None if proxy_bypass(host) else getproxies().get(scheme), []

    async def read() -> None:
        async with OpenAiClient(url, settings.api_key, ssl=tls or True, proxy=proxy) as server:
            async for chunk in server.stream("chat/completions", body):
                for choice in chunk.choices or ():
                    texts.append(choice.delta.get("content") or "")
                    print(_CONTROL_CHARACTERS.sub("", texts[-1]), end="", flush=True)
                    if interactive and choice.finish_reason == "length":
                        print(" [cut off]", end="")

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(read())
    print(flush=True)
    return "".join(texts)

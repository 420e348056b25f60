"""Renders conversations with a checkpoint's Jinja template, as `transformers` does."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.errors import InvalidRequestError, StartupError

Message = dict[str, Any]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens,
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template has an error on line {error.lineno} ({error.message}). "
                "Pass a correct one with --chat-template."
            ) from None

    def render(self, messages: list[Message]) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError("messages", f"the chat template refused: {error}") from None


def find_template(checkpoint: Checkpoint, override: Path | None) -> str | None:
    own = checkpoint.folder / "chat_template.jinja"
    if override is not None or own.is_file():
        return _read_template(override or own)
    for name in ("chat_template.json", "tokenizer_config.json"):
        template = checkpoint.read_json(name).get("chat_template")
        if isinstance(template, list):
            named = (entry for entry in template if isinstance(entry, dict))
            template = next((e.get("template") for e in named if e.get("name") == "default"), None)
        if isinstance(template, str):
            return template
    return None


def _read_template(path: Path) -> str:
    if not path.is_file():  # a pipe could not be read by each process that needs it
        raise StartupError(f"{path} is not a regular file. Give --chat-template a Jinja file.")
    try:
        data = path.read_bytes()
        source = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"cannot read the chat template {path} ({error}). Give --chat-template a UTF-8 file."
        ) from None
    if "messages" not in source or source.lstrip().startswith(('{"', "{\n", "{\r")):
        raise StartupError(
            f"{path} is not a template over `messages`. Give --chat-template a Jinja file."
        )
    return source


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which a model has never seen."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

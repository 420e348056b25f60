"""Renders conversations with a checkpoint's Jinja template, as `transformers` does."""

import json
import secrets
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
from splitserve.router.conversation import Conversation
from splitserve.router.json_input import Json

_PROBE = "What does the probe say?"


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: dict[str, str], source_for_tools: str | None = None
    ) -> None:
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
            self._template = self._template_for_tools = environment.from_string(source)
            if source_for_tools is not None:
                self._template_for_tools = environment.from_string(source_for_tools)
        except jinja2.TemplateSyntaxError as error:
            raise _unusable(f"has an error on line {error.lineno} ({error.message})") from None
        self._try_out()

    def render(self, chat: Conversation) -> str:
        messages = chat.messages_for_template()
        if not chat.continue_final_message:
            return self._render(chat, messages, chat.add_generation_prompt is not False)
        end = secrets.token_hex(16)
        messages[-1]["content"] = (messages[-1].get("content") or "") + end
        text, found, _ = self._render(chat, messages, False).rpartition(end)
        if not found:
            raise InvalidRequestError("continue_final_message", "the template leaves it out")
        return text

    def _render(self, chat: Conversation, messages: list[Json], add_prompt: bool) -> str:
        template = self._template_for_tools if chat.tools else self._template
        variables = {
            "documents": None,
            **chat.template_kwargs,
            "messages": messages,
            "tools": [tool.for_template() for tool in chat.tools] or None,
            "add_generation_prompt": add_prompt,
        }
        try:
            return template.render(variables)
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"the chat template refused: {error!s:.500}"
            raise InvalidRequestError("messages", problem) from None

    def _try_out(self) -> None:
        user, system = {"role": "user", "content": _PROBE}, {"role": "system", "content": "Hi."}
        for messages in ([user], [system, user]):  # some insist on a system message
            try:
                text = self.render(Conversation(messages))
            except InvalidRequestError as error:
                problem = f"fails on a simple chat ({error})"
                continue
            if '"chat_template"' in text:
                problem = "is not a template but a JSON file that holds one"
            elif _PROBE not in text:
                problem = "is not a template over `messages`: it leaves out what the user says"
            else:
                return
        raise _unusable(problem)


def load_template(
    checkpoint: Checkpoint, override: Path | None, special_tokens: dict[str, str]
) -> ChatTemplate | None:
    own = checkpoint.folder / "chat_template.jinja"
    if override is not None or own.is_file():
        return ChatTemplate(_read_template(override or own), special_tokens)
    for name in ("chat_template.json", "tokenizer_config.json"):
        found = checkpoint.read_json(name).get("chat_template")
        entries = found if isinstance(found, list) else [{"name": "default", "template": found}]
        sources = {
            str(entry.get("name")): entry["template"]
            for entry in entries
            if isinstance(entry, dict) and isinstance(entry.get("template"), str)
        }
        if "default" in sources:
            return ChatTemplate(sources["default"], special_tokens, sources.get("tool_use"))
    return None


def _unusable(problem: str) -> StartupError:
    return StartupError(f"the chat template {problem}. Give --chat-template a correct Jinja file.")


def _read_template(path: Path) -> str:
    if not path.is_file():  # a pipe could not be read by each process that needs it
        raise StartupError(f"{path} is not a regular file. Give --chat-template a Jinja file.")
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"cannot read the chat template {path} ({error}). Give --chat-template a UTF-8 file."
        ) from None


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

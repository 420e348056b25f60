"""Runs a chat template in the Jinja environment that `transformers` gives it."""

import itertools
import json
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.json_input import Json

# Some templates look through all the messages for each one, and a thread cannot be stopped.
MAX_LOOKUPS = 2**23
_lookups: ContextVar[Iterator[int]] = ContextVar("lookups")


class TemplateError(Exception):
    """The template gave no prompt, or not a whole one."""


class TemplateRefusalError(TemplateError):
    """It cannot express this conversation."""


class TemplateCrashError(TemplateError):
    """It failed in a way that its author did not intend."""


class TemplateSandbox:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = _Environment(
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
            raise TemplateCrashError(
                f"has an error on line {error.lineno} ({error.message})"
            ) from None

    def render(self, variables: Json) -> str:
        counting = _lookups.set(itertools.count())
        try:
            return self._template.render({"documents": None} | variables)
        except (TemplateRefusalError, InvalidRequestError):
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateCrashError(
                f"fails with {type(error).__name__}: {error!s:.500}"
            ) from error
        finally:
            _lookups.reset(counting)


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        _count_lookup()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _count_lookup()
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Templates written for other engines keep a queue of call ids in a list."""
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _count_lookup() -> None:
    # Jinja also looks up constants while it compiles, outside any rendering.
    if (lookups := _lookups.get(None)) and next(lookups) >= MAX_LOOKUPS:
        raise InvalidRequestError(
            "messages", f"the chat template needs over {MAX_LOOKUPS} steps for these. Send fewer"
        )


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which a model has never seen."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: object) -> NoReturn:
    raise TemplateRefusalError(f"refused: {message!s:.500}")

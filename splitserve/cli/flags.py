"""Derives flags and SPLITSERVE_* variables from settings classes, and settings from them."""

import argparse
from collections.abc import Mapping
from typing import Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError

from splitserve.cli.vllm_flags import VllmServeSettings, vllm_options
from splitserve.common.base.errors import StartupError
from splitserve.common.config.settings import Repeated, Settings, flag_name, variable_name
from splitserve.from_vllm.options import VLLM_VARIABLES, Given, translate

S = TypeVar("S", bound=Settings)

_POSITIONAL = "model"


def add_flags(parser: argparse.ArgumentParser, schema: type[Settings]) -> None:
    for name, field in schema.model_fields.items():
        description = field.description or ""
        if (
            not field.is_required()
            and field.default not in (None, ())
            and field.annotation is not bool
        ):
            values = field.default if isinstance(field.default, tuple) else [field.default]
            description += f" Default: {','.join(map(str, values))}."
        if name == _POSITIONAL:
            parser.add_argument(name, nargs="?", metavar="MODEL", help=description)
            continue
        if field.annotation is bool:
            parser.add_argument(flag_name(name), action="store_const", const=True, help=description)
            continue
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        metavar = "|".join(choices) or name.rpartition("_")[2].upper()
        action = "append" if Repeated in field.metadata else "store"
        parser.add_argument(flag_name(name), action=action, metavar=metavar, help=description)


def read_settings(schema: type[S], args: argparse.Namespace, environ: Mapping[str, str]) -> S:
    """A flag wins over its variable, and ours over vLLM's. An empty variable is unset."""
    variables = {variable_name(name): name for name in schema.model_fields}
    if schema is VllmServeSettings:
        variables = VLLM_VARIABLES | variables
    given = {name: Given(environ[key], key) for key, name in variables.items() if environ.get(key)}
    flags = {
        name: Given(value, _spelled(name))
        for name in schema.model_fields
        if (value := getattr(args, name, None)) is not None
    }
    given = translate(vllm_options(args), flags, given, flag_name)
    try:
        return schema.model_validate({name: value for name, (value, _) in given.items()})
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise StartupError(reason) from None
        name = str(first["loc"][0])
        if first["type"] == "missing":
            hint = schema.model_fields[name].description
            raise StartupError(f"{_spelled(name)} is required: {hint}") from None
        shown = "used" if name in schema.secret_names() else repr(given[name].value)
        raise StartupError(f"{given[name].source} cannot be {shown}: {reason}.") from None


def _spelled(name: str) -> str:
    return "MODEL" if name == _POSITIONAL else flag_name(name)

"""Derives flags and SPLITSERVE_* variables from settings classes, and settings from them."""

import argparse
from collections.abc import Mapping
from typing import Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError

from splitserve.common.base.errors import StartupError
from splitserve.common.config.settings import Repeated, Settings, flag_name, variable_name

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
    """A flag wins over its variable. An empty variable is unset."""
    values, sources = {}, {}
    for name in schema.model_fields:
        variable = variable_name(name)
        sources[name] = "MODEL" if name == _POSITIONAL else flag_name(name)
        if (given := getattr(args, name)) is not None:
            values[name] = given
        elif environ.get(variable):
            values[name], sources[name] = environ[variable], variable
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise StartupError(reason) from None
        name = str(first["loc"][0])
        if first["type"] == "missing":
            hint = schema.model_fields[name].description
            raise StartupError(f"{sources[name]} is required: {hint}") from None
        shown = "used" if name in schema.secret_names() else repr(values[name])
        raise StartupError(f"{sources[name]} cannot be {shown}: {reason}.") from None

"""Typed reading of a checkpoint's JSON files."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from splitserve.common.errors import StartupError

Config = TypeVar("Config", bound=BaseModel)


def parse_config(schema: type[Config], values: dict[str, Any], file: str) -> Config:
    """Refuses, by name, a value that the schema does not allow."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        reason = first["msg"].removeprefix("Value error, ")
        if first["type"] == "missing":
            problem = f"lacks {name}"
        elif name:
            problem = f"has an unsupported {name}, {first['input']!r:.80}: {reason}"
        else:
            problem = f"is not supported: {reason}"
        raise StartupError(
            f"{file} {problem}. Correct the file, or use a checkpoint that docs/models.md covers."
        ) from None

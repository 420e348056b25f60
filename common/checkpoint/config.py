"""Typed reading of a checkpoint's JSON files."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from splitserve.common.base.errors import StartupError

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
        elif first["type"] == "none_required":
            problem = f"sets {name}, which is not supported"
        elif first["type"] == "union_tag_invalid":
            known = first["ctx"]
            problem = f"has {name} of type {known['tag']!r}, not one of {known['expected_tags']}"
        elif name:
            problem = f"has an unsupported {name}, {first['input']!r:.80}: {reason}"
        else:
            problem = f"is not supported: {reason}"
        raise StartupError(
            f"{file} {problem}. Use a checkpoint that docs/models.md covers."
        ) from None

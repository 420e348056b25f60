"""Objects of a request that are told apart by their `type`."""

from collections.abc import Callable
from types import UnionType
from typing import Any, get_args

from pydantic import BaseModel, BeforeValidator

from splitserve.router.core.errors import UnsupportedFieldError
from splitserve.router.core.json_input import Json

NO_HOSTED_TOOLS = "This server has no built-in or hosted tools"
NO_OTHER_MEDIA = "This server takes no audio, video or files"


def known_types(
    union: UnionType | type[BaseModel],
    field: str,
    noun: str,
    reason: str,
    default: Callable[[Json], str] | None = None,
) -> BeforeValidator:
    """Refuses any other type by its name. `default` gives the type of an object without one."""
    members: tuple[Any, ...] = get_args(union) or (union,)
    types = [t for member in members for t in get_args(member.model_fields["type"].annotation)]

    def check(given: object) -> object:
        if not isinstance(given, dict):
            return given
        if default and given.get("type") is None:
            given = given | {"type": default(given)}
        if isinstance(kind := given.get("type"), str) and kind not in types:
            problem = f"{noun} of the type {kind!r:.100} is not supported"
            raise UnsupportedFieldError(field, f"{problem}. {reason}. Use {', '.join(types)}")
        return given

    return BeforeValidator(check)

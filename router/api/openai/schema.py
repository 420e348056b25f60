"""Reading a JSON body into a typed object, with errors that name the field."""

import json
from typing import Annotated, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.api.openai.unsupported import Table, refuse
from splitserve.router.text.served_model import ServedModel

T = TypeVar("T")


def _whole_float_as_int(value: object) -> object:
    """JSON has one number type, and some encoders write 8 as 8.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


WHOLE = BeforeValidator(_whole_float_as_int)
Integer = Annotated[int, WHOLE]
# A million bad items must not make a million errors.
Items = Annotated[list[T], Field(fail_fast=True)]


class Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", use_attribute_docstrings=True)

    unsupported: ClassVar[Table] = {}


class Body(Object):
    # Another server's name for a field, and ours. Both are declared.
    synonyms: ClassVar[dict[str, str]] = {}

    model: str | None = None
    """A served name. Default: the router's first model."""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            text = data.decode(json.detect_encoding(data))
            body = cls.model_validate_json(text)
        except UnicodeDecodeError as error:
            raise InvalidRequestError(None, f"the body must be JSON in UTF-8: {error}") from None
        except ValidationError as error:
            raise _invalid_request(error) from None
        refuse(cls.unsupported, body.model_extra or {})
        for name in cls.model_fields:
            if isinstance(part := getattr(body, name), Object):
                refuse(part.unsupported, part.model_extra or {}, within=name)
        for synonym, name in cls.synonyms.items():
            if (value := getattr(body, synonym)) is not None:
                if getattr(body, name) not in (None, value):
                    raise InvalidRequestError(synonym, f"is another name of {name}. Set one.")
                setattr(body, name, value)
        return body

    def for_model(self, model: ServedModel) -> Self:
        """With the fields settled whose meaning depends on the model."""
        return self


def _invalid_request(error: ValidationError) -> InvalidRequestError:
    problems = error.errors(include_input=False, include_url=False)
    if not problems[0]["loc"]:
        return InvalidRequestError(None, f"the body must be a JSON object: {problems[0]['msg']}")
    field = problems[0]["loc"][0]
    # Each member of a union complains. Those that got furthest know best.
    places = [(_place(p["loc"][1:]), p["msg"]) for p in problems if p["loc"][0] == field]
    place = max((place for place, _ in places), key=len)
    wanted = dict.fromkeys(m.replace("Input should be", "must be") for p, m in places if p == place)
    where = f" (at {'.'.join(place):.200})" if place else ""
    return InvalidRequestError(str(field), ", or ".join(wanted) + where)


def _place(location: tuple[int | str, ...]) -> list[str]:
    """Without the names of a union's members, such as "str", "list[int]" and "NamedChoice"."""
    parts = map(str, location)
    return [p for p in parts if p not in ("str", "int") and "[" not in p and not p[:1].isupper()]

"""JSON bodies. A request's is read into a typed object, with errors that name the field."""

import asyncio
import json
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from msgspec.json import encode
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.rpc.channels import MAX_MESSAGE_BYTES
from splitserve.router.core import request as core
from splitserve.router.core.errors import TooLargeError, UnsupportedFieldError
from splitserve.router.core.json_input import ValueCounter
from splitserve.router.text.served_model import ServedModel

T = TypeVar("T")

_BODY_SECONDS = 60


async def receive_body(request: Request, most_bytes: int = MAX_MESSAGE_BYTES) -> bytes:
    body, values = bytearray(), ValueCounter()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > most_bytes:
                    raise TooLargeError(None, f"the body exceeds {most_bytes} bytes")
                values.feed(piece)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {_BODY_SECONDS} s") from None
    return bytes(body)


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(content), status, headers, "application/json")


class Unsupported(NamedTuple):
    feature: str
    neutral: list[object]  # the values that ask for nothing, as null does


UnsupportedFields = dict[str, Unsupported]


def asking_for(feature: str, **neutral: list[object]) -> UnsupportedFields:
    return {name: Unsupported(feature, values) for name, values in neutral.items()}


def refuse(table: UnsupportedFields, given: Mapping[str, Any], within: str | None = None) -> None:
    for name, (feature, neutral) in table.items():
        if (value := given.get(name)) is not None and value not in neutral:
            problem = f"asks for {feature}, which is not supported"
            raise UnsupportedFieldError(within or name, f"{name} {problem}" if within else problem)


def _whole_float_as_int(value: object) -> object:
    """JSON has one number type, and some encoders write 8 as 8.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


WHOLE = BeforeValidator(_whole_float_as_int)
Integer = Annotated[int, WHOLE]
# A million bad items must not make a million errors.
Items = Annotated[list[T], Field(fail_fast=True)]


class JsonObject(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", use_attribute_docstrings=True)

    unsupported: ClassVar[UnsupportedFields] = {}


class Body(JsonObject):
    # Another server's name for a field, and ours. Both are declared.
    synonyms: ClassVar[dict[str, str]] = {}

    model: str | None = None
    """A served name. Default: the router's first model."""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            text = data.decode(encoding := json.detect_encoding(data))
            if not encoding.startswith("utf-8"):  # `receive_body` can count only UTF-8
                ValueCounter().feed(text.encode())
            body = cls.model_validate_json(text)
        except UnicodeDecodeError as error:
            raise InvalidRequestError(None, f"the body must be JSON in UTF-8: {error}") from None
        except ValidationError as error:
            raise _invalid_request(error) from None
        refuse(cls.unsupported, body.model_extra or {})
        for name in cls.model_fields:
            if isinstance(part := getattr(body, name), JsonObject):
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


class StreamableBody(Body):
    stream: bool | None = None
    """Answer with server-sent events."""

    @abstractmethod
    def request(self) -> core.Request: ...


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

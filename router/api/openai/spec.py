"""The OpenAPI document, made from the table of routes."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import version

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import Response

from splitserve.router.api.openai.options import GenerationBody
from splitserve.router.api.openai.shapes import Error
from splitserve.router.core.json_input import Json

_SCHEMAS = "#/components/schemas/"
_INTRODUCTION = (
    "In a request, null means unset. A bearer token is needed only if the server was started "
    "with --api-key."
)


@dataclass(frozen=True, slots=True)
class Operation:
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    summary: str
    answer: type[BaseModel] | None = None
    body: type[BaseModel] | None = None
    example: Json | None = None
    query: tuple[str, ...] = ()
    media_type: str | None = None  # of an answer that is not JSON
    acts: bool = False  # it changes something, though it takes no body

    @property
    def method(self) -> str:
        return "POST" if self.body or self.acts else "GET"


def openapi(operations: list[Operation]) -> Json:
    models: list[type[BaseModel]] = [Error]
    models += [model for o in operations for model in (o.body, o.answer) if model]
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template=_SCHEMAS + "{model}"
    )
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "splitserve",
            "version": version("splitserve"),
            "description": _INTRODUCTION,
        },
        "security": [{}, {"bearer": []}],
        "paths": {
            o.path.replace(":path}", "}"): {o.method.lower(): _describe(o)} for o in operations
        },
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation) -> Json:
    answers = {operation.media_type: {}} if operation.media_type else _content(operation.answer)
    if operation.body is not None and issubclass(operation.body, GenerationBody):
        answers["text/event-stream"] = {}
    places = dict.fromkeys(re.findall(r"\{(\w+)", operation.path), "path")
    places |= dict.fromkeys(operation.query, "query")
    description: Json = {
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}
            for name, place in places.items()
        ],
        "responses": {
            "200": {"description": "The answer", "content": answers},
            "default": {"description": "An error", "content": _content(Error)},
        },
    }
    if operation.body is not None:
        content = _content(operation.body)
        content["application/json"]["example"] = operation.example
        description["requestBody"] = {"required": True, "content": content}
    return description


def _content(model: type[BaseModel] | None) -> Json:
    return {"application/json": {"schema": {"$ref": _SCHEMAS + model.__name__} if model else {}}}

"""The OpenAPI document. Its schemas come from the very types that routes parse and encode."""

import re
from collections import defaultdict
from importlib.metadata import version

from msgspec import Struct
from msgspec.json import schema_components
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from splitserve.router.core.json_input import Json
from splitserve.router.http.api import HttpApi, Operation
from splitserve.router.http.bodies import StreamableBody

_SCHEMAS = "#/components/schemas/"
_JSON = "application/json"
_INTRODUCTION = (
    "In a request, null means unset. A bearer token is needed only if the server was started "
    "with --api-key or --tenants."
)


def openapi(operations: list[tuple[HttpApi, Operation]]) -> Json:
    types = [t for api, o in operations for t in (o.body, o.answer, api.error_type) if t]
    _, of_models = models_json_schema(
        [(t, "validation") for t in types if issubclass(t, BaseModel)],
        ref_template=_SCHEMAS + "{model}",
    )
    structs = [t for t in types if issubclass(t, Struct)]
    _, of_structs = schema_components(structs, ref_template=_SCHEMAS + "{name}")
    paths = defaultdict[str, Json](dict)
    for api, o in operations:
        paths[o.path.replace(":path}", "}")][o.method.lower()] = _describe(o, api.error_type)
    about = {"title": "splitserve", "version": version("splitserve"), "description": _INTRODUCTION}
    return {
        "openapi": "3.1.0",
        "info": about,
        "security": [{}, {"bearer": []}],
        "paths": dict(paths),
        "components": {
            "schemas": dict(**of_models["$defs"], **of_structs),  # fails if two share a name
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation, error_type: type[Struct]) -> Json:
    answers = {operation.media_type: _schema(operation.answer) if operation.answer else {}}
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
            "default": {"description": "An error", "content": {_JSON: _schema(error_type)}},
        },
    }
    if operation.body is not None:
        body = _schema(operation.body) | {"example": operation.example}
        description["requestBody"] = {"required": True, "content": {_JSON: body}}
        if issubclass(operation.body, StreamableBody):
            answers["text/event-stream"] = {}
    return description


def _schema(of: type) -> Json:
    return {"schema": {"$ref": _SCHEMAS + of.__name__}}

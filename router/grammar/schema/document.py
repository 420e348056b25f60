"""The subschemas of one schema, and the references between them."""

from typing import Any
from urllib.parse import unquote, urljoin

from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.shapes import Subschema


class Document:
    def __init__(self, root: dict[str, Any]) -> None:
        draft = str(root.get("$schema"))
        self._id_keyword = "id" if "draft-04" in draft or "draft-03" in draft else "$id"
        self._subschemas: dict[int, Subschema] = {}
        self._named: dict[tuple[str, str], object] = {("", ""): root}  # by URI and anchor
        self._index(root, "#", "")

    def subschema(self, keywords: dict[str, Any]) -> Subschema:
        return self._subschemas[id(keywords)]

    def resolve(self, schema: Subschema) -> object:
        """What its `$ref` refers to. Nothing is ever fetched."""
        uri, fragment = _join(schema.base_uri, reference := str(schema.keywords["$ref"]))
        anchor, *path = unquote(fragment).split("/")
        found = self._named.get((uri, anchor))
        for step in path:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            name = step.replace("~1", "/").replace("~0", "~")
            found = found.get(name) if isinstance(found, dict) else None
        if found is None:
            raise SchemaError(f"$ref at {schema.pointer}: this schema holds no {reference!r:.100}")
        return found

    def _index(self, value: object, pointer: str, base_uri: str) -> None:
        """A reference may lead anywhere, so every object is taken for a subschema."""
        if isinstance(value, list):
            for index, item in enumerate(value):
                self._index(item, f"{pointer}/{index}", base_uri)
        elif isinstance(value, dict):
            if isinstance(name := value.get(self._id_keyword), str):
                base_uri, anchor = _join(base_uri, name)
                self._named.setdefault((base_uri, anchor), value)
                self._named.setdefault((base_uri, ""), value)
            for keyword in ("$anchor", "$dynamicAnchor"):
                if isinstance(name := value.get(keyword), str):
                    self._named.setdefault((base_uri, name), value)
            self._subschemas[id(value)] = Subschema(value, pointer, base_uri)
            for key, member in value.items():
                self._index(member, f"{pointer}/{key}", base_uri)


def _join(base_uri: str, reference: str) -> tuple[str, str]:
    path, _, fragment = reference.partition("#")
    try:
        return urljoin(base_uri, path), fragment
    except ValueError:
        raise SchemaError(f"$id or $ref: {reference!r:.100} is not a URI") from None

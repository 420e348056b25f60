"""Limits on a client's JSON. Parsers hold the GIL, so their work is bounded before they start."""

from typing import Any

from pydantic_core import from_json, to_json

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.errors import TooLargeError

Json = dict[str, Any]

MAX_VALUES = 2**21
MAX_NODES = 2**18  # strings, arrays and objects, which cost far more than numbers
MAX_DOCUMENT_BYTES = 2**18
MAX_DOCUMENT_DEPTH = 64
_SLICE_BYTES = 2**16


class ValueCounter:
    """Counts the values of a JSON text as it arrives, and refuses too many."""

    def __init__(self, field: str | None = None) -> None:
        self._field = field
        self._commas = self._brackets = self._quotes = 0
        self._open_escape = b""

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            self._count(data[start : start + _SLICE_BYTES])
            if self._commas >= MAX_VALUES or self._brackets + self._quotes // 2 > MAX_NODES:
                raise TooLargeError(
                    self._field,
                    f"JSON may hold {MAX_VALUES} values, and {MAX_NODES} strings, arrays and "
                    "objects, at most",
                )

    def _count(self, data: bytes) -> None:
        data = (self._open_escape + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if data.endswith(b"\\") else b""
        parts = data.split(b'"')
        outside_strings = b"".join(parts[self._quotes % 2 :: 2])
        self._quotes += len(parts) - 1
        self._commas += outside_strings.count(b",")
        self._brackets += outside_strings.count(b"[") + outside_strings.count(b"{")


def read_object(text: str, field: str, counter: ValueCounter | None = None) -> Json:
    """JSON that came inside a string. Texts that share a counter share its limits."""
    data = text.encode(errors="surrogatepass")
    (counter or ValueCounter(field)).feed(data)
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequestError(field, f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(field, "must be a JSON object")
    return value


def check_document(document: Json, field: str, max_bytes: int = MAX_DOCUMENT_BYTES) -> None:
    """For the free-form parts of a request: schemas and template variables."""
    try:
        check_size(len(to_json(document)), field, max_bytes)
    except ValueError as error:
        raise InvalidRequestError(field, f"is not valid JSON: {error}") from None
    level: list[Any] = [document]
    for _ in range(MAX_DOCUMENT_DEPTH):
        members = (v for node in level for v in (node.values() if type(node) is dict else node))
        level = [member for member in members if isinstance(member, dict | list)]
    if level:
        raise InvalidRequestError(field, f"may be nested {MAX_DOCUMENT_DEPTH} levels deep at most")


def check_size(size: int, field: str, max_bytes: int = MAX_DOCUMENT_BYTES) -> None:
    if size > max_bytes:
        raise InvalidRequestError(field, f"may have {max_bytes} bytes at most, not {size}")

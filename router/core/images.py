"""Images in a chat. A mark stands for each in its message's text, and `images` lists them."""

import base64
import binascii
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from splitserve.common.base.errors import InvalidRequestError

MAX_IMAGES = 256
MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_BYTES_IN_ALL = 64 << 20
MAX_PIXELS_IN_ALL = 2**29
MAX_HELD_IMAGE_BYTES = 512 << 20  # over all the requests that a router has open

# No client can spell it, and digits outlast a template's filters.
IMAGE_MARK = f"~{secrets.randbelow(10**24):024}~"


@dataclass(slots=True)
class ImageFile:
    data: bytes = field(default=b"", repr=False)
    url: str = ""  # until it has been fetched from there

    @classmethod
    def at(cls, url: str, field: str = "messages") -> Self:
        scheme, _, rest = url.strip().partition(":")
        if scheme.lower() in ("http", "https"):
            return cls(url=url.strip())
        kind, _, encoded = rest.partition(",")
        if scheme.lower() != "data" or not kind.lower().endswith(";base64"):
            rule = "an image's URL must begin with data:image/...;base64, or with http"
            raise InvalidRequestError(field, f"{rule}. The server opens no files")
        return cls.of_base64(encoded, field)

    @classmethod
    def of_base64(cls, encoded: str, field: str = "messages") -> Self:
        try:  # as encoders write it: in lines, for URLs, or unpadded
            return cls(base64.urlsafe_b64decode(encoded + "=="))
        except (binascii.Error, ValueError):
            raise InvalidRequestError(field, "an image is not valid base64") from None


Part = str | ImageFile


def content_of(parts: Iterable[Part]) -> dict[str, object]:
    """A message's fields. Texts that follow each other are joined by a newline."""
    pieces: list[str] = []
    images, follows_text = [], False
    for part in parts:
        if isinstance(part, str):
            pieces += "\n" * follows_text, part
        else:
            pieces.append(IMAGE_MARK)
            images.append(part)
        follows_text = isinstance(part, str)
    return {"content": "".join(pieces)} | ({"images": images} if images else {})


def parts_of(content: str, images: Iterable[ImageFile]) -> list[Part]:
    """The reverse."""
    first, *texts = content.split(IMAGE_MARK)
    later = (part for pair in zip(images, texts, strict=True) for part in pair)
    return [part for part in (first, *later) if part != ""]

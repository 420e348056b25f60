"""Images that the caller has at hand, as the parts that a server takes."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def image_part(image: Any) -> dict[str, Any]:
    """Of a file's bytes, a `Path` or a Pillow image. A string is a URL, and never a path."""
    if isinstance(image, os.PathLike):
        image = Path(image).expanduser().read_bytes()
    elif hasattr(image, "save"):
        mode = "RGB" if image.mode in ("CMYK", "YCbCr", "HSV") else image.mode
        image.convert(mode).save(file := io.BytesIO(), "PNG", exif=image.getexif())
        image = file.getvalue()
    if not isinstance(image, str):
        image = f"data:image/*;base64,{base64.b64encode(image).decode()}"
    return {"type": "image_url", "image_url": {"url": image}}


def with_data_urls(content: Any) -> Any:
    """For parts in the shapes of `transformers` and vLLM, with `image` or `image_pil`."""
    if not isinstance(content, list | tuple):
        return content

    def converted(part: Any) -> Any:
        image = part.get("image", part.get("image_pil")) if isinstance(part, Mapping) else None
        return part if image is None else image_part(image)

    return list(map(converted, content))

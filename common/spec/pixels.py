"""From an image's file to the numbers that a tower takes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from splitserve.common.spec.vision import PixelSpec, Size, Tiling

MAX_PIXELS = 2**26
MAX_SIDE = 2**15  # a filter's weights take memory in proportion to it
_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_MAX_READS = 2**18  # Pillow's parsers spend time and memory on every piece, however empty
_ON_ITS_SIDE = 5, 6, 7, 8  # of EXIF's orientations


class BadImageError(ValueError):
    """Its message completes "The image ..."."""


class _File(io.BytesIO):
    _reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self._reads += 1
        if self._reads > _MAX_READS:
            raise BadImageError("is damaged (it has too many segments)")
        return super().read(size)


def stored_size(data: bytes) -> Size:
    """From the header alone."""
    with _opened(data) as image:
        return Size(*image.size)


def upright_size(data: bytes) -> Size:
    """As `decode` gives it. It reads the whole file too, but makes no copy of the pixels."""
    with _opened(data) as image:
        image.load()
        turns = image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
        return Size(*image.size[:: -1 if turns else 1])


def decode(data: bytes) -> Image.Image:
    """Upright and in RGB, with white behind whatever is transparent. Of frames, the first."""
    with _opened(data) as stored:
        image = ImageOps.exif_transpose(stored)
        stored.close()  # which frees its pixels
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def tiles_of(image: Image.Image, tiling: Tiling, spec: PixelSpec) -> Iterator[NDArray[np.float32]]:
    """Each is [height, width, channels]."""
    for size in tiling.sizes:
        image = image.resize(size, spec.resample)
    if side := tiling.tile:
        for top in range(0, image.height, side):
            for left in range(0, image.width, side):
                yield _normalised(image.crop((left, top, left + side, top + side)), spec)
        image = image.resize((side, side), spec.resample)
    yield _normalised(image, spec)


def _normalised(image: Image.Image, spec: PixelSpec) -> NDArray[np.float32]:
    levels = (np.arange(256) * spec.scale).astype(np.float32)[:, None]
    table = (levels - np.array(spec.mean, np.float32)) / np.array(spec.deviation, np.float32)
    values: NDArray[np.float32] = table[np.asarray(image), np.arange(3)]
    return values


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    too_large = f"is too large. It may have {MAX_PIXELS} pixels, and {MAX_SIDE} along a side"
    try:
        with Image.open(_File(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise BadImageError(too_large)
            yield image
    except BadImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadImageError(too_large) from None
    except UnidentifiedImageError:
        raise BadImageError("is not a PNG, JPEG, WebP or GIF file, or is damaged") from None
    except Exception as error:  # Pillow's parsers raise many types
        raise BadImageError(f"is damaged ({error!s:.100})") from None

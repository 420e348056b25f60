"""Gets the features of images: from its cache, from an encoder, or from the tower at hand."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from splitserve.common.base.errors import HandoffError, InvalidRequestError, RequestError
from splitserve.common.base.images import PromptImage
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.models.tower import Tower
from splitserve.common.spec.pixels import decode, tiles_of
from splitserve.common.spec.vision import Size

logger = logging.getLogger(__name__)

# Runs some work on the thread that may use the device.
Submit = Callable[[Callable[[], Any]], Future[Any]]
Pull = Callable[[PromptImage, CacheNamespace], Awaitable[bytes]]

_NO_MEMORY = "there is not enough memory to encode an image. Send a smaller one"


class ImageFeatures:
    """They are float32, with a row for each of an image's tokens."""

    def __init__(
        self, tower: Callable[[], Tower], submit: Submit, cache_bytes: int, step_timeout: float
    ) -> None:
        self.pull: Pull | None = None
        self.encoded = 0  # images, here
        self.waiting = 0
        self._tower = tower
        self._submit = submit
        self._capacity = cache_bytes
        self._step_timeout = step_timeout
        self._cache = OrderedDict[object, bytes]()
        self._cached_bytes = 0
        self._wanted = WeakValueDictionary[object, asyncio.Lock]()
        self._one_at_a_time = asyncio.Lock()

    def clear(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0

    async def of(self, image: PromptImage, namespace: CacheNamespace) -> bytes:
        """Those who ask for one image at once wait for the first of them."""
        key = namespace.weights, namespace.salt, image.digest
        async with self._wanted.setdefault(key, asyncio.Lock()):
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
            features = await self._pulled(image, namespace) or await self._encode(image)
            self._cache[key] = features
            self._cached_bytes += len(features)
            while self._cached_bytes > self._capacity:
                self._cached_bytes -= len(self._cache.popitem(last=False)[1])
            return features

    async def _pulled(self, image: PromptImage, namespace: CacheNamespace) -> bytes:
        try:
            return await self.pull(image, namespace) if self.pull and image.encoder else b""
        except HandoffError as error:
            logger.warning("Encoding an image here, as %r failed: %s", image.encoder, error)
            return b""

    async def _encode(self, image: PromptImage) -> bytes:
        async with self._turn():
            layers = await asyncio.to_thread(_begin, self._tower(), image)
            result = None
            while result is None:  # a layer at a time, so that steps and cancellations get between
                try:
                    async with asyncio.timeout(self._step_timeout):
                        result = await asyncio.wrap_future(self._submit(lambda: _advance(layers)))
                except TimeoutError:
                    result = RequestError("an image took too long to encode (--step-timeout)")
        if isinstance(result, RequestError):
            raise result
        self.encoded += 1
        return bytes(result)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        self.waiting += 1
        try:
            async with self._one_at_a_time:
                yield
        finally:
            self.waiting -= 1


def _begin(tower: Tower, image: PromptImage) -> Generator[None, None, Tensor]:
    vision = tower.vision
    try:
        tiling = vision.tiling(Size(*(decoded := decode(image.data)).size))
    except ValueError as error:
        raise InvalidRequestError("messages", f"an image {error}") from None
    if vision.grids(tiling) != [(run.rows, run.columns) for run in image.runs]:
        raise InvalidRequestError("messages", "an image does not fit its place in the prompt")
    try:
        return tower.encode(list(tiles_of(decoded, tiling, vision.pixels)))
    except MemoryError:
        raise RequestError(_NO_MEMORY) from None


def _advance(layers: Generator[None, None, Tensor]) -> bytes | RequestError | None:
    """Running out of memory fails the request, and not the thread that it ran on."""
    try:
        return next(layers)
    except StopIteration as end:
        return bytes(end.value.cpu().numpy().data)
    except (torch.OutOfMemoryError, MemoryError):
        return RequestError(_NO_MEMORY)
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):  # how torch says so on a CPU
            raise
        return RequestError(_NO_MEMORY)

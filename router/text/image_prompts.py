"""Gives a chat's images their tokens in its prompt."""

import hashlib
import math
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

from splitserve.common.base.errors import InvalidRequestError, RequestError, StartupError
from splitserve.common.base.images import PromptImage, Run
from splitserve.common.spec.pixels import stored_size, upright_size
from splitserve.common.spec.vision import Size, Tiling, VisionSpec
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.images import (
    IMAGE_MARK,
    MAX_IMAGE_BYTES,
    MAX_IMAGE_BYTES_IN_ALL,
    MAX_PIXELS_IN_ALL,
)
from splitserve.router.text.tokenizer import Tokenizer

Render = Callable[[Conversation], str]

_REMEMBERED_SIZES = 4096  # a chat sends its images again with every turn
_NUMBERED = f"{IMAGE_MARK[:-1]}n"


class CheckedImage(NamedTuple):
    digest: bytes
    data: bytes
    tiling: Tiling


class ImagePrompts:
    def __init__(self, vision: VisionSpec, tokenizer: Tokenizer, render: Render) -> None:
        self._vision, self._render = vision, render
        ids = [vision.token, vision.placeholder, *(vision.around or ())]
        if missing := [token for token in ids if not tokenizer.is_added(token)]:
            raise StartupError(
                f"config.json marks images with the token {missing[0]}, which the tokenizer lacks. "
                "Use the tokenizer that the model came with, or --language-model-only."
            )
        self._text_of = {id: text for text, id in tokenizer.added_ids.items()}.__getitem__
        self.spellings = frozenset(map(self._text_of, ids))
        self._placeholder = self._text_of(vision.placeholder)
        before, after = map(self._text_of, vision.around) if vision.around else ("", "")
        self._inline = before + self._placeholder + after
        self._sizes, self._lock = OrderedDict[tuple[str, bytes], Size](), threading.Lock()
        try:
            sample = render(Conversation([{"role": "user", "content": f"{IMAGE_MARK}Hello."}]))
        except RequestError:
            sample = ""
        self._takes_parts = sample.count(self._placeholder) == 1

    def check(self, chat: Conversation, salt: str) -> list[CheckedImage]:
        """In the order of the messages. Every header is judged before any image is decoded."""
        files = [(f"image {n}", image.data) for n, image in enumerate(chat.images, 1)]
        pixels = 0
        for name, data in files:
            with _blaming(name):
                if len(data) > MAX_IMAGE_BYTES:
                    raise ValueError(f"has over {MAX_IMAGE_BYTES} bytes")
                pixels += math.prod(stored_size(data))
        if pixels > MAX_PIXELS_IN_ALL or sum(len(d) for _, d in files) > MAX_IMAGE_BYTES_IN_ALL:
            limits = f"{MAX_PIXELS_IN_ALL} pixels and {MAX_IMAGE_BYTES_IN_ALL} bytes"
            raise InvalidRequestError("messages", f"the images may have {limits} in all")
        checked = []
        for name, data in files:
            with _blaming(name):
                digest = hashlib.sha256(data).digest()
                tiling = self._vision.tiling(self._upright_size((salt, digest), data))
            checked.append(CheckedImage(digest, data, tiling))
        return checked

    def tokens(self, images: list[CheckedImage]) -> int:
        return sum(math.prod(grid) for one in images for grid in self._vision.grids(one.tiling))

    def render(self, images: list[CheckedImage], chat: Conversation) -> str:
        """Puts `images` into the order of the prompt, as a template may move messages."""
        numbers = count()

        def numbered(role: str, text: str) -> str:
            return re.sub(IMAGE_MARK, lambda _: f"{_NUMBERED}{next(numbers)}~", text)

        def spelled(role: str, text: str) -> str:
            """Templates write a user's images themselves, and seldom those of other roles."""
            is_theirs = role == "user" and self._takes_parts
            return text if is_theirs else text.replace(IMAGE_MARK, self._inline)

        found = re.findall(rf"{_NUMBERED}(\d+)~", self._render(_with_texts(chat, numbered)))
        first, *rest = self._render(_with_texts(chat, spelled)).split(self._placeholder)
        if sorted(order := list(map(int, found))) != [*range(len(images))] or len(rest) != len(
            order
        ):
            raise InvalidRequestError("messages", "the chat template cannot express their images")
        images[:] = [images[number] for number in order]
        runs = (self._vision.spelling(image.tiling, self._text_of) for image in images)
        return first + "".join(run + text for run, text in zip(runs, rest, strict=True))

    def locate(self, images: list[CheckedImage], tokens: list[int]) -> tuple[PromptImage, ...]:
        places = [at for at, token in enumerate(tokens) if token == self._vision.token]
        if len(places) != self.tokens(images):
            raise InvalidRequestError("messages", "the prompt has image tokens without an image")
        left, placed = iter(places), []
        for digest, data, tiling in images:
            grids = self._vision.grids(tiling)
            runs = (Run(min(islice(left, math.prod(grid))), *grid) for grid in grids)
            placed.append(PromptImage(digest, data, tuple(runs)))
        return tuple(placed)

    def _upright_size(self, key: tuple[str, bytes], data: bytes) -> Size:
        """It decodes the whole file, so that a broken one never reaches a worker."""
        if (size := self._sizes.get(key)) is None:
            size = upright_size(data)
            with self._lock:
                self._sizes[key] = size
                if len(self._sizes) > _REMEMBERED_SIZES:
                    self._sizes.popitem(last=False)
        return size


def _with_texts(chat: Conversation, change: Callable[[str, str], str]) -> Conversation:
    messages = [
        m | {"content": change(m["role"], m["content"]), "images": []} if "images" in m else m
        for m in chat.messages
    ]
    return replace(chat, messages=messages)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequestError("messages", f"{name} {error}") from None

"""A prompt's images as wire messages, and back."""

from collections.abc import Iterable

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.base.images import PromptImage, Run
from splitserve.protos.v1.prefill_pb2 import Image, ImageRun


def image_to_proto(image: PromptImage, with_data: bool = True) -> Image:
    runs = [ImageRun(start=run.start, rows=run.rows, columns=run.columns) for run in image.runs]
    data = image.data if with_data else b""
    return Image(digest=image.digest, data=data, runs=runs, encoder=image.encoder)


def images_from_proto(messages: Iterable[Image], prompt_length: int) -> tuple[PromptImage, ...]:
    images, position = [], 0
    for one in messages:
        runs = tuple(Run(run.start, run.rows, run.columns) for run in one.runs)
        for run in runs or [Run(0, 0, 0)]:
            if not position <= run.start < run.span.stop <= prompt_length:
                raise InvalidRequestError("images", "must lie within the prompt, in order")
            position = run.span.stop
        images.append(PromptImage(one.digest, one.data, runs, one.encoder))
    return tuple(images)

"""An image, as it lies in a prompt."""

from collections.abc import Iterable

from msgspec import Struct

from splitserve.common.base.spans import Span


class Run(Struct, frozen=True, gc=False, array_like=True):
    """Adjacent tokens that stand for a grid of pixels: a whole image, or one tile of it."""

    start: int
    rows: int
    columns: int

    @property
    def span(self) -> Span:
        return Span(self.start, self.start + self.rows * self.columns)

    @property
    def shift(self) -> int:
        """What it adds to later positions under a multi-axis RoPE, where only one side counts."""
        return max(self.rows, self.columns) - self.rows * self.columns


class PromptImage(Struct, frozen=True):
    digest: bytes  # of the file
    data: bytes  # the file
    runs: tuple[Run, ...]
    encoder: str = ""  # the address of a worker that is to encode it

    @property
    def tokens(self) -> int:
        return sum(len(run.span) for run in self.runs)

    @property
    def stop(self) -> int:
        return self.runs[-1].span.stop


def digests_by_position(images: Iterable[PromptImage]) -> dict[int, bytes]:
    """What the keys of a prompt's blocks must cover, since its tokens show only images' sizes."""
    return {image.runs[0].start: image.digest for image in images}

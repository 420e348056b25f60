"""A sequence's images, as far as scheduling goes. It touches no tensor."""

from splitserve.common.base.images import PromptImage, Run, digests_by_position
from splitserve.common.base.spans import Span
from splitserve.common.scheduler.step import RunFeatures


class SequenceImages:
    def __init__(self, images: tuple[PromptImage, ...]) -> None:
        self.digests = digests_by_position(images)
        self.features: dict[bytes, bytes] = {}  # by digest, while it has yet to compute with them
        self._images = images
        self._runs = [run for image in images for run in image.runs]

    def lacking(self, position: int) -> list[PromptImage]:
        """Those whose features it must get before it can go on from there."""
        ahead = (image for image in self._images if image.stop > position)
        return list({i.digest: i for i in ahead if i.digest not in self.features}.values())

    def run_across(self, position: int) -> Run | None:
        """The one that has the token at that position."""
        return next((run for run in self._runs if position in run.span), None)

    def shift_at(self, position: int) -> int:
        return sum(run.shift for run in self._runs if run.span.stop <= position)

    def fit(self, tokens: Span, room: int) -> int:
        """Where a chunk of those tokens must end, for its features to fit in so many bytes."""
        for image in self._images:
            for run in image.runs:
                if wanted := run.span & tokens:
                    size = len(self.features[image.digest]) // image.tokens
                    if size * len(wanted) > room:
                        return wanted.start + room // size
                    room -= size * len(wanted)
        return tokens.stop

    def take(self, tokens: Span) -> tuple[RunFeatures, ...]:
        """For the chunk of those tokens."""
        parts = []
        for image in self._images:
            first = 0
            for run in image.runs:
                if wanted := run.span & tokens:
                    features = self.features[image.digest]
                    size, skipped = len(features) // image.tokens, first + wanted.start - run.start
                    parts.append((run, features[size * skipped : size * (skipped + len(wanted))]))
                first += len(run.span)
        if self._images and tokens.stop >= self._images[-1].stop:
            self.features.clear()
        return tuple(parts)

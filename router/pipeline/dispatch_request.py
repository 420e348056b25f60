"""One prompt, checked and tokenised, and whatever can generate from it."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Protocol

from splitserve.common.base.images import PromptImage
from splitserve.common.base.shares import Share
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.sampling.params import Limits, SamplingParams
from splitserve.common.wire.catalog import Catalog
from splitserve.common.wire.images import image_to_proto
from splitserve.common.wire.messages import share_to_proto, write_sampling
from splitserve.common.wire.namespace import write_namespace
from splitserve.protos.v1.decode_pb2 import Choice, DecodeRequest, DecodeResponse, Grammar
from splitserve.router.telemetry.timeline import Timeline
from splitserve.router.text.served_model import ServedModel


@dataclass(slots=True)
class TranscriptRef:
    """Where a router that takes over finds the tokens so far."""

    key: bytes = b""
    holder: int = 0  # the replica that has most lately answered, if any has


@dataclass(frozen=True, slots=True)
class DispatchRequest:
    id: str
    prompt: list[int]
    params: SamplingParams
    n: int = 1
    grammar: Grammar | None = None
    namespace: CacheNamespace = field(default_factory=CacheNamespace)
    priority: int = 0
    deadline: float | None = None  # by `time.monotonic`
    # The client gave no max_tokens, so a worker with less room than the roomiest will do.
    open_ended: bool = False
    timeline: Timeline = field(default_factory=Timeline)
    stable_tokens: int = 0  # as in `DecodeRequest`
    only_if_idle: bool = False  # it is refused if its workers have other prompts to compute
    images: tuple[PromptImage, ...] = ()
    share: Share = field(default_factory=Share)
    transcript: TranscriptRef = field(default_factory=TranscriptRef)

    def message(self) -> DecodeRequest:
        message = DecodeRequest(
            request_id=self.id,
            prompt_token_ids=self.prompt,
            choices=[Choice(index=index) for index in range(self.n)],
            grammar=self.grammar,
            priority=self.priority,
            stable_tokens=self.stable_tokens,
            images=map(image_to_proto, self.images),
            tenant=share_to_proto(self.share),
            reply_key=self.transcript.key,
        )
        write_sampling(self.params, message)
        write_namespace(self.namespace, message)
        return message


class TokenStream(Protocol):
    def responses(self) -> AsyncGenerator[DecodeResponse, None]:
        """Any prompt logprobs, and then each choice's tokens, once and in order.

        It ends when every choice has finished or been dismissed, or else raises. Closing the
        generator cancels the work.
        """

    def dismiss(self, choice: int) -> None:
        """For the reader, between two responses: it gets no more of that choice."""


class Backend(Protocol):
    """A model's workers, or an engine in this process."""

    model: ServedModel
    catalog: Catalog

    async def share_catalog(self) -> None:
        """Returns once other routers can learn of its changes."""

    def limits(self) -> Limits:
        """Raises `UnavailableError` if nothing can generate."""

    def capacity(self) -> float:
        """It would refuse a request that came while this many of the router's were open."""

    def generate(self, dispatch: DispatchRequest) -> TokenStream:
        """Nothing happens until its responses are read."""

"""What an engine is asked to compute. Nothing here changes once it has been submitted."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from splitserve.common.base.images import PromptImage
from splitserve.common.base.shares import Share
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.sampling.grammar import Grammar
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.step import NO_SLOT


@dataclass(frozen=True, slots=True)
class RemoteState:
    """What to expect from other workers, in place of computing it."""

    handoff: Literal["never", "unless_cached", "always"] = "never"  # of the whole prompt
    lendable: int = 0  # how many tokens a lender is thought to have cached


@dataclass(frozen=True, slots=True)
class ExportOptions:
    """What the reader of a handoff wants."""

    first_missing: int = 0
    snapshot: int = 0  # after how many tokens to take one more of the recurrent state
    prompt_logprobs: int | None = None


@dataclass(frozen=True, slots=True)
class EngineRequest:
    prompt: list[int]
    sampling: SamplingParams | None  # None computes the prompt for export, and samples nothing
    namespace: CacheNamespace = field(default_factory=CacheNamespace)
    # By each choice's index, the tokens that it has generated on other workers.
    choices: Mapping[int, list[int]] = field(default_factory=lambda: {0: []})
    priority: int = 0  # lower goes first
    resumed: bool = False  # from another worker, which puts it ahead of any priority
    grammar: Grammar | None = None
    remote: RemoteState = RemoteState()
    export: ExportOptions = ExportOptions()
    stable_tokens: int = 0  # a later prompt may share only so many. 0 means all
    adapter_slot: int = NO_SLOT  # where the ranks hold the namespace's adapter
    images: tuple[PromptImage, ...] = ()
    share: Share = field(default_factory=Share)

    @property
    def images_end(self) -> int:
        """A prompt with another question about the same images is likely to part from here."""
        return self.images[-1].stop if self.images else 0

    @property
    def restart_position(self) -> int:
        """The furthest that a later prompt is likely to go on from. A last token is not cached."""
        return min(self.stable_tokens or len(self.prompt), len(self.prompt) - 1)

    @property
    def prompt_logprobs(self) -> int | None:
        """If set, the prompt is scored, with this many alternatives. Scores precede any token."""
        if any(self.choices.values()):
            return None
        return (self.sampling or self.export).prompt_logprobs

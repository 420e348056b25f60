"""The fields of a generation that every API takes, under the same names."""

from typing import Annotated, Any

from pydantic import Field

from splitserve.router.core.request import Prompt, PromptBatch, Request
from splitserve.router.http.bodies import Integer, StreamableBody

_SAMPLING_FIELDS = {
    "temperature", "top_k", "top_p", "min_p", "seed", "min_tokens",
    "presence_penalty", "frequency_penalty", "repetition_penalty",
}  # fmt: skip
# An empty salt is most likely an unset variable, and would share the cache with everybody.
Salt = Annotated[str, Field(min_length=1)]


class SamplingBody(StreamableBody):
    temperature: float | None = None
    """0 is greedy."""
    top_k: Integer | None = None
    """Keep this many of the likeliest tokens. 0 and -1 keep all."""
    top_p: float | None = None
    """Keep the fewest tokens whose probabilities reach this sum."""
    min_p: float | None = None
    """Drop tokens that are less than this fraction as likely as the likeliest."""
    presence_penalty: float | None = None
    """Subtracted from the logit of each token that has been generated. From -2 to 2."""
    frequency_penalty: float | None = None
    """The same, for each time that it has been generated."""
    repetition_penalty: float | None = None
    """Above 1, makes the tokens of the prompt and the output less likely."""
    seed: Integer | None = None
    """The same seed gives the same tokens."""
    min_tokens: Integer | None = None
    """No stop token or stop string ends a choice within this many tokens."""
    ignore_eos: bool | None = None
    """Go on past the model's end-of-sequence tokens."""
    cache_salt: Salt | None = None
    """Only requests with the same salt share cached prompts."""
    priority: Integer | None = None
    """Lower goes first."""
    timeout: float | None = None
    """Seconds in which the whole reply must be generated."""

    def request_for(
        self, given: Prompt | PromptBatch, sampling: dict[str, Any], **options: Any
    ) -> Request:
        """`sampling` and `options` are the API's own part of the `Request`."""
        sampling = self.model_dump(include=_SAMPLING_FIELDS) | sampling
        return Request(
            model=self.model,
            input=given,
            sampling={name: value for name, value in sampling.items() if value is not None},
            ignore_eos=bool(self.ignore_eos),
            cache_salt=self.cache_salt or "",
            priority=self.priority or 0,
            timeout=self.timeout,
            **options,
        )

"""Log probabilities in the shapes of OpenAI's two routes, and of vLLM's prompt_logprobs.

The larger entries are encoded at once, so that a long reply is cheap to keep and to finish.
"""

from collections.abc import Iterable, Iterator

from splitserve.protos.v1.inference_pb2 import TokenLogprobs
from splitserve.router.api.openai.answers import (
    ChatLogprobs,
    CompletionLogprobs,
    PromptLogprobs,
    RankedToken,
)
from splitserve.router.core.events import PromptTokens, ReplyUpdate, Text
from splitserve.router.core.request import Request
from splitserve.router.http.logprobs import TokenSpeller, encoded, finite
from splitserve.router.text.tokenizer import TextOffsets, Tokenizer

Scored = tuple[int, TokenLogprobs | None]


class CompletionLogprobsRenderer:
    """Of one choice, whose echoed prompt comes first."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._tokenizer = tokenizer
        self._alternatives = request.sampling["logprobs"]
        self._echoes = request.echo
        self._skipped = tokenizer.specials if request.skip_special_tokens else {}
        self._length = 0  # of the text so far
        self._output: TextOffsets | None = None
        self._waiting: list[tuple[Scored, int]] = []

    def render(self, update: ReplyUpdate) -> CompletionLogprobs:
        """A token waits until the text reaches it, as a stop string may end the text first."""
        self._waiting += self._placed(update)
        for event in update.events:
            if isinstance(event, Text):
                self._length += len(event.text)
            elif isinstance(event, PromptTokens) and self._echoes:
                self._waiting += zip(_scored(event), event.text_offsets, strict=True)
        count = len(self._waiting)
        if not update.finishes_choice:
            count = sum(offset <= self._length for _, offset in self._waiting)
        ready, self._waiting = self._waiting[:count], self._waiting[count:]
        scored = [entry for entry, _ in ready]
        return CompletionLogprobs(
            tokens=[self._spell(token) for token, _ in scored],
            token_logprobs=[entry and finite(entry.logprob) for _, entry in scored],
            top_logprobs=[entry and self._top(token, entry) for token, entry in scored],
            text_offset=[min(offset, self._length) for _, offset in ready],
        )

    def _placed(self, update: ReplyUpdate) -> Iterable[tuple[Scored, int]]:
        if not (tokens := update.token_ids):
            return ()
        self._output = self._output or TextOffsets(self._length)
        shown = (b"" if t in self._skipped else self._tokenizer.token_bytes(t) for t in tokens)
        offsets = map(self._output.place, shown)
        return zip(zip(tokens, update.logprobs, strict=True), offsets, strict=True)

    def _top(self, token: int, entry: TokenLogprobs) -> dict[str, float]:
        candidates = _candidates(token, entry, self._alternatives)
        return encoded({self._spell(id): logprob for id, logprob in candidates.items()})

    def _spell(self, token: int) -> str:
        """Parts of characters are spelled in hex, so that they stay distinct as keys."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatLogprobsRenderer(TokenSpeller):
    def render(self, update: ReplyUpdate) -> ChatLogprobs:
        return ChatLogprobs(self.logprobs(update))


def prompt_logprobs(tokenizer: Tokenizer, part: PromptTokens, alternatives: int) -> PromptLogprobs:
    def describe(token: int, entry: TokenLogprobs) -> dict[str, RankedToken]:
        ranks = {other.token_id: rank for rank, other in enumerate(entry.top, 1)}
        spell = tokenizer.token_bytes
        return {
            str(id): RankedToken(logprob, ranks.get(id), spell(id).decode(errors="replace"))
            # The prompt's own token comes first, as in vLLM, and trainers rely on that.
            for id, logprob in ({token: 0.0} | _candidates(token, entry, alternatives)).items()
        }

    return [entry and encoded(describe(token, entry)) for token, entry in _scored(part)]


def _scored(part: PromptTokens) -> Iterator[Scored]:
    for at, (token, entry) in enumerate(zip(part.token_ids, part.logprobs, strict=True)):
        yield token, None if part.is_first and not at else entry


def _candidates(token: int, entry: TokenLogprobs, alternatives: int) -> dict[int, float]:
    likeliest = {other.token_id: finite(other.logprob) for other in entry.top[:alternatives]}
    return likeliest | {token: finite(entry.logprob)}

"""Log probabilities in the shapes of OpenAI's two routes, and of vLLM's prompt_logprobs.

The larger entries are encoded at once, so that a long reply is cheap to keep and to finish.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Raw
from msgspec.json import encode

from splitserve.protos.v1.inference_pb2 import GenerateResponse, TokenLogprobs
from splitserve.router.core.json_input import Json
from splitserve.router.core.request import Request
from splitserve.router.text.beginning import begins_a_text
from splitserve.router.text.offsets import Offsets
from splitserve.router.text.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # JSON has no -inf

Scored = tuple[int, TokenLogprobs | None]


class CompletionLogprobs:
    """Of one choice, whose echoed prompt comes first."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._tokenizer = tokenizer
        self._alternatives = request.sampling["logprobs"]
        self._echoes = request.echo
        self._skipped = tokenizer.specials if request.skip_special_tokens else {}
        self._length = 0  # of the text so far
        self._prompt_begun = False
        self._output: Offsets | None = None
        self._waiting: list[tuple[Scored, int]] = []

    def describe(self, response: GenerateResponse) -> Json:
        """A token waits until the text reaches it, as a stop string may end the text first."""
        self._waiting += self._placed(response)
        self._length += len(response.text)
        count = len(self._waiting)
        if not response.finish_reason:
            count = sum(offset <= self._length for _, offset in self._waiting)
        ready, self._waiting = self._waiting[:count], self._waiting[count:]
        scored = [entry for entry, _ in ready]
        return {
            "tokens": [self._spell(token) for token, _ in scored],
            "token_logprobs": [entry and _finite(entry.logprob) for _, entry in scored],
            "top_logprobs": [entry and self._top(token, entry) for token, entry in scored],
            "text_offset": [min(offset, self._length) for _, offset in ready],
        }

    def _placed(self, response: GenerateResponse) -> Iterable[tuple[Scored, int]]:
        if self._echoes and response.prompt_token_ids:
            scored = scored_prompt(response, first=not self._prompt_begun)
            self._prompt_begun = True
            return zip(scored, response.prompt_text_offsets, strict=True)
        if not (tokens := response.token_ids):
            return ()
        self._output = self._output or Offsets(self._length)
        shown = (b"" if t in self._skipped else self._tokenizer.token_bytes(t) for t in tokens)
        offsets = map(self._output.place, shown)
        return zip(zip(tokens, response.logprobs, strict=True), offsets, strict=True)

    def _top(self, token: int, entry: TokenLogprobs) -> Raw:
        candidates = _candidates(token, entry, self._alternatives)
        return Raw(encode({self._spell(id): logprob for id, logprob in candidates.items()}))

    def _spell(self, token: int) -> str:
        """Parts of characters are spelled in hex, so that they stay distinct as keys."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatLogprobs:
    """Of one choice. Its tokens are spelled as they are in its text."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.specials if request.skip_special_tokens else {}
        self._is_first = begins_a_text(request)

    def describe(self, response: GenerateResponse) -> Json:
        pairs = zip(response.token_ids, response.logprobs, strict=True)
        return {"content": [Raw(encode(self._position(token, entry))) for token, entry in pairs]}

    def _position(self, token: int, entry: TokenLogprobs) -> Json:
        top = [self._candidate(other.token_id, other.logprob) for other in entry.top]
        position = self._candidate(token, entry.logprob) | {"top_logprobs": top}
        self._is_first = self._is_first and token in self._skipped
        return position

    def _candidate(self, token: int, logprob: float) -> Json:
        tokenizer = self._tokenizer
        data = (tokenizer.first_token_bytes if self._is_first else tokenizer.token_bytes)(token)
        text = data.decode(errors="replace")
        return {"token": text, "logprob": _finite(logprob), "bytes": list(data)}


def prompt_logprobs(
    tokenizer: Tokenizer, scored: Iterator[Scored], alternatives: int
) -> Sequence[Raw | None]:
    def describe(token: int, entry: TokenLogprobs) -> Json:
        ranks = {other.token_id: rank for rank, other in enumerate(entry.top, 1)}
        return {
            str(id): {
                "logprob": logprob,
                "rank": ranks.get(id),
                "decoded_token": tokenizer.token_bytes(id).decode(errors="replace"),
            }
            for id, logprob in _candidates(token, entry, alternatives).items()
        }

    return [entry and Raw(encode(describe(token, entry))) for token, entry in scored]


def scored_prompt(response: GenerateResponse, first: bool) -> Iterator[Scored]:
    pairs = zip(response.prompt_token_ids, response.prompt_logprobs, strict=True)
    return ((token, None if first and not at else entry) for at, (token, entry) in enumerate(pairs))


def _candidates(token: int, entry: TokenLogprobs, alternatives: int) -> dict[int, float]:
    likeliest = {other.token_id: _finite(other.logprob) for other in entry.top[:alternatives]}
    return likeliest | {token: _finite(entry.logprob)}


def _finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)

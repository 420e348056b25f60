"""Log probabilities in the shapes of OpenAI's two routes, and of vLLM's prompt_logprobs.

The larger entries are encoded at once, so that a long reply is cheap to keep and to finish.
"""

from collections.abc import Iterator, Sequence

from msgspec import Raw
from msgspec.json import encode

from splitserve.protos.v1.inference_pb2 import GenerateResponse, TokenLogprobs
from splitserve.router.json_input import Json
from splitserve.router.text.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # JSON has no -inf

Scored = tuple[int, TokenLogprobs | None]


class CompletionLogprobs:
    """Of one choice, whose echoed prompt comes first."""

    def __init__(self, tokenizer: Tokenizer, alternatives: int, echo: bool, specials: bool) -> None:
        self._tokenizer = tokenizer
        self._alternatives = alternatives
        self._echoes = echo
        self._shows_specials = specials
        self._echo = ""
        self._offset = 0
        self._prompt_begun = self._output_begun = False

    def describe(self, response: GenerateResponse) -> Json:
        scored: list[Scored] = []
        offsets: list[int] = []
        if self._echoes and response.prompt_token_ids:
            scored = list(scored_prompt(response, first=not self._prompt_begun))
            offsets = [self._place_in_echo(token) for token, _ in scored]
            self._prompt_begun = True
        elif self._echoes and not self._prompt_begun:
            self._echo += response.text
        elif response.token_ids:
            if not self._output_begun:
                self._output_begun, self._offset = True, len(self._echo)
            scored = list(zip(response.token_ids, response.logprobs, strict=True))
            offsets = [self._place(token, self._shows_specials) for token, _ in scored]
        return {
            "tokens": [self._spell(token) for token, _ in scored],
            "token_logprobs": [entry and _finite(entry.logprob) for _, entry in scored],
            "top_logprobs": [entry and self._top(token, entry) for token, entry in scored],
            "text_offset": offsets,
        }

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

    def _place_in_echo(self, token: int) -> int:
        """The tokenizer may have added a special token, or a space, that the text lacks."""
        spelling = self._spell(token)
        start = self._place(token, self._echo.startswith(spelling, self._offset))
        if start == 0 and spelling.startswith(" ") and not self._echo.startswith(" "):
            self._offset -= 1
        return min(start, len(self._echo))

    def _place(self, token: int, even_if_special: bool) -> int:
        start = self._offset
        if even_if_special or not self._tokenizer.is_special(token):
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))
        return start


def chat_logprobs(tokenizer: Tokenizer, response: GenerateResponse) -> Json:
    def describe(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        text = data.decode(errors="replace")
        return {"token": text, "logprob": _finite(logprob), "bytes": list(data)}

    content = (
        describe(token, entry.logprob)
        | {"top_logprobs": [describe(other.token_id, other.logprob) for other in entry.top]}
        for token, entry in zip(response.token_ids, response.logprobs, strict=True)
    )
    return {"content": [Raw(encode(entry)) for entry in content]}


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

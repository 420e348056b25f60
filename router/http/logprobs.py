"""Log probabilities of a chat's tokens, in the shape that OpenAI's APIs share."""

from typing import TypeVar, cast

from msgspec import Raw, Struct
from msgspec.json import encode

from splitserve.protos.v1.inference_pb2 import TokenLogprobs
from splitserve.router.core.events import ReplyUpdate
from splitserve.router.core.request import Request
from splitserve.router.text.markup import begins_a_text
from splitserve.router.text.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # JSON has no -inf

T = TypeVar("T")


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class TokenSpeller:
    """Of one choice. Its tokens are spelled as they are in its text."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.specials if request.skip_special_tokens else {}
        self._is_first = begins_a_text(request)

    def logprobs(self, update: ReplyUpdate) -> list[TokenLogprob]:
        pairs = zip(update.token_ids, update.logprobs, strict=True)
        return [self._position(token, entry) for token, entry in pairs]

    def _position(self, token: int, entry: TokenLogprobs) -> TokenLogprob:
        top = [TopLogprob(*self._fields(other.token_id, other.logprob)) for other in entry.top]
        chosen = TokenLogprob(*self._fields(token, entry.logprob), top)
        self._is_first = self._is_first and token in self._skipped
        return encoded(chosen)

    def _fields(self, token: int, logprob: float) -> tuple[str, float, list[int]]:
        tokenizer = self._tokenizer
        data = (tokenizer.first_token_bytes if self._is_first else tokenizer.token_bytes)(token)
        return data.decode(errors="replace"), finite(logprob), list(data)


def encoded(value: T) -> T:
    """It can only be encoded from now on, which then is a copy."""
    return cast(T, Raw(encode(value)))


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)

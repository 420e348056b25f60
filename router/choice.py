"""One choice's tokens as text, thinking and tool calls."""

import secrets
import string
from collections.abc import Sequence

from splitserve.common.sampling.params import SamplingParams
from splitserve.protos.v1.inference_pb2 import (
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    FinishReason,
    GenerateResponse,
    TokenLogprobs,
)
from splitserve.router.request import Request
from splitserve.router.text.markup import Markup
from splitserve.router.text.reply_parser import Parts, ReplyParser
from splitserve.router.text.stream import TextStream
from splitserve.router.text.tokenizer import Tokenizer

_CALL_ID_LENGTH = 9  # Mistral's templates accept nothing but nine letters and digits


class Choice:
    def __init__(
        self,
        index: int,
        request: Request,
        params: SamplingParams,
        markup: Markup,
        tokenizer: Tokenizer,
    ) -> None:
        self._index = index
        self._params = params
        self._tokenizer = tokenizer
        self._skips_special = request.skip_special_tokens
        self._markers = {tokenizer.added_id(marker) for marker in markup.markers}
        self._text = TextStream(request.stop, request.include_stop_str_in_output)
        self._parser = ReplyParser(markup)
        self._length = 0

    def extend(
        self,
        tokens: Sequence[int],
        logprobs: Sequence[TokenLogprobs],
        ending: FinishReason.ValueType | None,
    ) -> GenerateResponse:
        """It reads token by token, so that where it stops does not depend on how they arrive."""
        before = self._length
        for token in tokens:
            self._length += 1
            self._read(self._bytes_of(token), final=False)
            if self._text.stopped or self._parser.is_done:
                ending = FINISH_REASON_STOP
                break
        count = self._length - before
        response = GenerateResponse(index=self._index, token_ids=tokens[:count])
        if logprobs:
            response.logprobs.extend(logprobs[:count])
        if ending:
            self._read(b"", final=True)
            response.finish_reason = FINISH_REASON_STOP if self._text.stopped else ending
            if response.finish_reason == FINISH_REASON_STOP and self._parser.has_called:
                response.finish_reason = FINISH_REASON_TOOL_CALLS
        _add_parts(response, self._parser.take())
        return response

    def _read(self, data: bytes, final: bool) -> None:
        may_stop = self._length > self._params.min_tokens
        self._parser.push(self._text.push(data, final, may_stop), final)

    def _bytes_of(self, token: int) -> bytes:
        hidden = token in self._params.stop_token_ids or (
            self._skips_special and self._tokenizer.is_special(token) and token not in self._markers
        )
        return b"" if hidden else self._tokenizer.token_bytes(token)


def _add_parts(response: GenerateResponse, parts: Parts) -> None:
    response.text = parts.text
    if parts.reasoning:
        response.reasoning_content = parts.reasoning
    for call in parts.calls:
        response.tool_calls.add(
            index=call.index,
            id=_new_call_id() if call.name else "",
            name=call.name,
            arguments=call.arguments,
        )


def _new_call_id() -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(secrets.choice(alphabet) for _ in range(_CALL_ID_LENGTH))

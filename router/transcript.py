"""Turns a decode worker's tokens into the messages that a client gets."""

import time

from splitserve.common.sampling.params import SamplingParams
from splitserve.protos.v1.decode_pb2 import DecodeResponse
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_STOP, GenerateResponse, Route
from splitserve.router.text.stream import TextStream
from splitserve.router.text.tokenizer import Tokenizer


class Transcript:
    def __init__(
        self,
        request_id: str,
        tokenizer: Tokenizer,
        prompt_tokens: int,
        params: SamplingParams,
        stops: list[str],
        received_at: float,
    ) -> None:
        self.tokens: list[int] = []
        self._request_id = request_id
        self._tokenizer = tokenizer
        self._prompt_tokens = prompt_tokens
        self._stop_token_ids = params.stop_token_ids
        self._text = TextStream(stops)
        self._route = Route()
        self._received_at = received_at
        self._first_token_ms = 0.0

    def extend(self, decoded: DecodeResponse) -> GenerateResponse:
        if not self.tokens:
            self._first_token_ms = self._elapsed_ms()
        if decoded.HasField("route"):
            self._route = decoded.route

        text, tokens = "", []
        for token in decoded.token_ids:
            tokens.append(token)
            if token not in self._stop_token_ids and not self._tokenizer.is_special(token):
                text += self._text.push(self._tokenizer.token_bytes(token))
            if self._text.stopped:
                break
        self.tokens += tokens
        if decoded.finish_reason:
            text += self._text.push(b"", final=True)

        response = GenerateResponse(
            request_id=self._request_id,
            text=text,
            token_ids=tokens,
            logprobs=decoded.logprobs[: len(tokens)],
            finish_reason=FINISH_REASON_STOP if self._text.stopped else decoded.finish_reason,
        )
        if response.finish_reason:
            self._summarise(response)
        return response

    def _summarise(self, last: GenerateResponse) -> None:
        last.usage.prompt_tokens = self._prompt_tokens
        last.usage.completion_tokens = len(self.tokens)
        last.usage.cached_tokens = self._prompt_tokens - self._route.computed_prompt_tokens
        last.route.CopyFrom(self._route)
        last.route.timings.first_token_ms = self._first_token_ms
        last.route.timings.total_ms = self._elapsed_ms()

    def _elapsed_ms(self) -> float:
        return 1000 * (time.perf_counter() - self._received_at)

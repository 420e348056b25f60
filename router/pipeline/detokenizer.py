"""One choice's tokens as events."""

import codecs
from collections.abc import Sequence
from functools import partial

from msgspec import msgpack

from splitserve.protos.v1.inference_pb2 import TokenLogprobs
from splitserve.router.core.events import Finish, FinishReason, ReplyUpdate
from splitserve.router.core.request import Request
from splitserve.router.pipeline.custom_inputs import CustomInputs
from splitserve.router.pipeline.dispatch_request import DispatchRequest
from splitserve.router.pipeline.preparation import Prepared
from splitserve.router.text.markup import begins_a_text
from splitserve.router.text.reply_parser import ReplyParser
from splitserve.router.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(
        self,
        index: int,
        request: Request,
        dispatch: DispatchRequest,
        prepared: Prepared,
        tokenizer: Tokenizer,
    ) -> None:
        self._index, params = index, dispatch.params
        self._min_tokens = params.min_tokens
        self._tokenizer = tokenizer
        self._shows_stop = request.include_stop_str_in_output
        self._stop_ids = params.stop_token_ids
        self._skipped = tokenizer.specials if request.skip_special_tokens else {}
        self._markers = {tokenizer.added_id(marker) for marker in prepared.markup.markers}
        self._stand_ins = prepared.stops.stand_ins
        self._is_first = begins_a_text(request)
        self._undecoded = b""  # the start of a character
        drops_space = tokenizer.drops_first_space and request.structured_output is None
        # With the prompt, or a client that gives one seed in every turn would get one id.
        origin = partial(msgpack.encode, (params.seed, index, dispatch.prompt))
        self._parser = ReplyParser(prepared.markup, prepared.stops, drops_space, origin)
        custom = [tool.name for tool in prepared.markup.tools if tool.is_custom]
        self._custom_inputs = CustomInputs(custom) if custom else None
        self._length = self._thinking_tokens = 0

    def extend(
        self, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs], ending: FinishReason | None
    ) -> ReplyUpdate:
        """It reads token by token, so that where it stops does not depend on how they arrive."""
        before, parser = self._length, self._parser
        for token in tokens:
            self._length += 1
            was_thinking = parser.is_thinking
            parser.push(self._text_of(token), may_stop=self._length > self._min_tokens)
            self._thinking_tokens += was_thinking or parser.is_thinking
            if parser.is_done:
                ending = "stop"
                break
        if ending:
            rest = self._undecoded.decode(errors="replace")
            parser.push(rest, final=True, may_stop=self._length > self._min_tokens)
        events, count = parser.take(), self._length - before
        if self._custom_inputs:
            events = self._custom_inputs.unwrap(events)
        if ending == "length" and not parser.is_done:
            events.append(Finish("length"))
        elif ending:
            events.append(Finish("tool_calls" if parser.has_called else "stop", parser.stop_string))
        tokens, logprobs, thought = tokens[:count], logprobs[:count], self._thinking_tokens
        return ReplyUpdate(self._index, events, tokens, logprobs, bool(ending), thought)

    def _text_of(self, token: int) -> str:
        is_trimmed = token in self._stop_ids and (self._parser.in_markup or not self._shows_stop)
        if is_trimmed or (token in self._skipped and token not in self._markers):
            return "" if self._parser.in_markup else self._stand_ins.get(token, "")
        spell = self._tokenizer.first_token_bytes if self._is_first else self._tokenizer.token_bytes
        data = self._undecoded + spell(token)
        text, used = codecs.utf_8_decode(data, "replace")
        self._is_first, self._undecoded = False, data[used:]
        return text

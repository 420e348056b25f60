"""Dynamo's requests as ours, and our responses as its chunks. An unset field of its is None."""

from typing import Any

from splitserve.common.base.errors import InvalidRequestError
from splitserve.protos.v1.decode_pb2 import DecodeResponse
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH, Route, TokenLogprobs
from splitserve.router.core.request import Request
from splitserve.router.core.structured_output import StructuredOutput
from splitserve.router.text.tokenizer import Tokenizer

Json = dict[str, Any]

# Dynamo's router takes a string in a KV event's extra keys for a salt only if it starts so.
_SALT_PREFIX = "dynamo-cache-salt:"
_SAMPLING = {
    "sampling_options": (
        *("temperature", "top_p", "top_k", "min_p", "seed"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    ),
    "stop_conditions": ("max_tokens", "min_tokens"),
    "output_options": ("logprobs",),
}
_STOP_TOKENS = ("stop_token_ids", "stop_token_ids_hidden", "stop_token_ids_visible")


def read_request(given: Json, tokens: list[int]) -> Request:
    """Dynamo applies stop strings itself, and then cancels."""
    groups = {name: given.get(name) or {} for name in _SAMPLING}
    options, stops = groups["sampling_options"], groups["stop_conditions"]
    guide, routing = options.get("guided_decoding") or {}, given.get("routing") or {}
    unsupported = {
        "multi_modal_data": given.get("multi_modal_data"),
        "prompt_embeds": given.get("prompt_embeds"),
        "use_beam_search": options.get("use_beam_search"),
        "structural_tag": guide.get("structural_tag"),
        "prompt_logprobs": groups["output_options"].get("prompt_logprobs") is not None,
    }
    for name, value in unsupported.items():
        if value:
            raise InvalidRequestError(name, "is not supported by splitserve under Dynamo")
    # The other choices would be cut short, and nothing would say so.
    if (options.get("n") or 1) > 1:
        raise InvalidRequestError("n", "must be 1, as Dynamo ends a stream when one choice ends")
    forms = [
        StructuredOutput.of(f"guided_{kind}", kind, guide[kind])
        for kind in ("json", "regex", "choice", "grammar")
        if guide.get(kind) not in (None, [])
    ]
    extension = (given.get("extra_args") or {}).get("nvext") or {}
    salt = routing.get("cache_salt") or extension.get("cache_salt")
    return Request(
        model=None,
        input=tokens,
        sampling={
            name: groups[group][name]
            for group, names in _SAMPLING.items()
            for name in names
            if groups[group].get(name) is not None
        },
        stop_token_ids=[token for name in _STOP_TOKENS for token in stops.get(name) or ()],
        ignore_eos=bool(stops.get("ignore_eos")),
        cache_salt=_SALT_PREFIX + salt if salt else "",
        priority=-(routing.get("priority") or 0),  # in Dynamo, higher goes first
        structured_output=forms[0] if forms else None,
    )


def chunk_of(response: DecodeResponse, tokenizer: Tokenizer) -> Json:
    chunk: Json = {"token_ids": list(response.token_ids), "index": 0}
    if response.logprobs:
        chunk["log_probs"] = [entry.logprob for entry in response.logprobs]
        chunk["top_logprobs"] = [_alternatives(entry, tokenizer) for entry in response.logprobs]
    if response.finish_reason:
        is_cut = response.finish_reason == FINISH_REASON_LENGTH
        chunk["finish_reason"] = "length" if is_cut else "stop"
    return chunk


def summary(route: Route, prompt: int, cached: int, generated: int) -> Json:
    """For the last chunk."""
    return {
        "completion_usage": {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        },
        "engine_data": {
            "prefill_worker": route.prefill_worker or None,
            "decode_worker": route.decode_worker,
            "transport": route.transport or None,
            "transferred_bytes": route.transferred_bytes,
        },
    }


def _alternatives(entry: TokenLogprobs, tokenizer: Tokenizer) -> list[Json]:
    return [
        {
            "rank": rank,
            "token_id": top.token_id,
            "token": tokenizer.decode([top.token_id]),
            "logprob": top.logprob,
        }
        for rank, top in enumerate(entry.top, 1)
    ]

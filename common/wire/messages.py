"""Our own types as wire messages, and back."""

import math
from dataclasses import asdict, fields, replace

import msgspec

from splitserve.common.base.shares import Share
from splitserve.common.base.spans import Span
from splitserve.common.cache.extent import Extent
from splitserve.common.cache.layout import PoolLayout
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.config.settings import Role
from splitserve.common.sampling.params import Limits, Sample, SamplingParams
from splitserve.common.sampling.thinking_budget import ThinkingBudget
from splitserve.common.wire.handshake import Handshake, Versions
from splitserve.protos.v1 import decode_pb2, inference_pb2, prefill_pb2, transfer_pb2, worker_pb2

# What both ends of a token feed agree on. `FeedRequest` has the rules.
FEED_WINDOW = 64  # messages that the router has yet to get
END_OF_CALL = b""
# A worker skips fields that it does not know, so one gets these options only if it lists them.
# Each has the name that clients use, and its field of `SamplingParams`.
FEATURES = {
    "allowed_token_ids": "allowed_token_ids",
    "bad_words": "bad_word_ids",
    "thinking_token_budget": "thinking_budget",
    "logprobs_mode": "processes_logprobs",
}
ORDERS = "orders"  # it keeps a catalog, and obeys it
# A worker lists these only if it has what is named, and the prompt's worker needs them too.
ADAPTERS, ROUTES, IMAGES = "adapters", "return_routed_experts", "images"
FLAGS = {
    ADAPTERS: "--max-loras",
    ROUTES: "a model with experts and --enable-return-routed-experts",
    IMAGES: "a tower",
}


def sampling_to_proto(params: SamplingParams) -> inference_pb2.SamplingParams:
    """But for those that have their own place in a `DecodeRequest`."""
    shared = inference_pb2.SamplingParams.DESCRIPTOR.fields_by_name
    names = (field.name for field in fields(params) if field.name in shared)
    return inference_pb2.SamplingParams(**{name: getattr(params, name) for name in names})


def write_sampling(params: SamplingParams, request: decode_pb2.DecodeRequest) -> None:
    request.sampling.CopyFrom(sampling_to_proto(params))
    request.bad_word_ids.extend(inference_pb2.TokenIds(ids=word) for word in params.bad_word_ids)
    if budget := params.thinking_budget:
        values = {field.name: getattr(budget, field.name) for field in fields(budget)}
        request.thinking_budget.CopyFrom(decode_pb2.ThinkingBudget(**values))


def read_sampling(request: decode_pb2.DecodeRequest) -> SamplingParams:
    message = request.sampling
    given = {field.name: value for field, value in message.ListFields()}
    for name in ("ignore_eos", "bad_words"):  # the router has turned them into tokens
        given.pop(name, None)
    given["max_tokens"] = message.max_tokens
    given["stop_token_ids"] = frozenset(message.stop_token_ids)
    given["logit_bias"] = dict(message.logit_bias)
    given["allowed_token_ids"] = frozenset(message.allowed_token_ids)
    given["bad_word_ids"] = frozenset(tuple(word.ids) for word in request.bad_word_ids)
    if request.HasField("thinking_budget"):
        budget = request.thinking_budget
        closing, spellings = tuple(budget.closing_token_ids), dict(budget.spellings)
        given["thinking_budget"] = ThinkingBudget(
            budget.tokens, budget.opener, budget.closer, closing, spellings
        )
    return SamplingParams(**given)


def features_of(params: SamplingParams) -> frozenset[str]:
    known = FEATURES | {ROUTES: ROUTES}
    return frozenset(name for name, field in known.items() if getattr(params, field))


def logprobs_to_proto(samples: list[Sample]) -> list[inference_pb2.TokenLogprobs]:
    return [
        inference_pb2.TokenLogprobs(
            logprob=sample.logprob,
            top=[inference_pb2.Candidate(token_id=id, logprob=value) for id, value in sample.top],
            routed_experts=sample.experts,
            experts_per_layer=sample.experts_per_layer,
        )
        for sample in samples
        if sample.logprob is not None
    ]


def sample_from_proto(token: int, entry: inference_pb2.TokenLogprobs) -> Sample:
    top = tuple((one.token_id, one.logprob) for one in entry.top)
    return Sample(token, entry.logprob, top, entry.routed_experts, entry.experts_per_layer)


def share_to_proto(share: Share) -> prefill_pb2.Tenant | None:
    return prefill_pb2.Tenant(name=share.tenant, weight=share.weight) if share.tenant else None


def share_from_proto(message: prefill_pb2.Tenant) -> Share:
    return Share(message.name, message.weight if 0 < message.weight < math.inf else 1)


def role_from_proto(role: worker_pb2.Role.ValueType) -> Role:
    return "prefill" if role == worker_pb2.ROLE_PREFILL else "decode"


def role_to_proto(role: Role) -> worker_pb2.Role.ValueType:
    return {"prefill": worker_pb2.ROLE_PREFILL, "decode": worker_pb2.ROLE_DECODE}[role]


def model_to_proto(limits: Limits, identity: Identity) -> worker_pb2.ServedModel:
    return worker_pb2.ServedModel(
        fingerprint=identity.fingerprint, identity=identity_to_proto(identity), **asdict(limits)
    )


def limits_from_proto(message: worker_pb2.ServedModel) -> Limits:
    return Limits(message.vocab_size, message.max_model_len, message.pool_tokens)


def identity_to_proto(identity: Identity) -> transfer_pb2.ModelIdentity:
    return transfer_pb2.ModelIdentity(**asdict(identity))


def versions_to_proto(versions: Versions) -> transfer_pb2.Versions:
    return transfer_pb2.Versions(**asdict(versions))


def handshake_from_proto(
    versions: transfer_pb2.Versions, fingerprint: bytes, identity: transfer_pb2.ModelIdentity
) -> Handshake:
    parts = Identity(identity.config, identity.weights, identity.tokenizer)
    return Handshake(Versions(versions.oldest, versions.newest), fingerprint, parts)


def span_to_proto(span: Span) -> transfer_pb2.Span:
    return transfer_pb2.Span(start=span.start, stop=span.stop)


def span_from_proto(message: transfer_pb2.Span) -> Span:
    return Span(message.start, message.stop)


def layout_to_proto(layout: PoolLayout) -> transfer_pb2.PoolLayout:
    return transfer_pb2.PoolLayout(**asdict(layout))


def layout_from_proto(message: transfer_pb2.PoolLayout) -> PoolLayout:
    layout = msgspec.convert(message, PoolLayout, from_attributes=True)
    return replace(layout, tokens_per_entry=layout.tokens_per_entry or 1)


def extent_to_proto(extent: Extent) -> transfer_pb2.Extent:
    tokens = span_to_proto(extent.tokens)
    return transfer_pb2.Extent(tokens=tokens, blocks=extent.blocks, watermark=extent.watermark)


def extent_from_proto(message: transfer_pb2.Extent) -> Extent:
    return Extent(span_from_proto(message.tokens), list(message.blocks), message.watermark)

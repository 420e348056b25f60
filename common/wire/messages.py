"""Our own types as wire messages, and back."""

from dataclasses import asdict, fields

import msgspec

from splitserve.common.base.spans import Span
from splitserve.common.cache.extent import Extent
from splitserve.common.cache.layout import PoolLayout
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.config.settings import Role
from splitserve.common.sampling.params import Limits, Sample, SamplingParams
from splitserve.common.wire.handshake import Handshake, Versions
from splitserve.protos.v1 import inference_pb2, transfer_pb2, worker_pb2

# In the initial metadata of a call of Decode.
ACCEPTED = "splitserve-accepted", "true"
# What both ends of a token feed agree on. `FeedRequest` has the rules.
FEED_WINDOW = 64  # messages that the router has yet to get
END_OF_CALL = b""


def sampling_to_proto(params: SamplingParams) -> inference_pb2.SamplingParams:
    return inference_pb2.SamplingParams(**{f.name: getattr(params, f.name) for f in fields(params)})


def sampling_from_proto(message: inference_pb2.SamplingParams) -> SamplingParams:
    given = {field.name: value for field, value in message.ListFields()}
    given.pop("ignore_eos", None)  # the router has turned it into stop tokens
    given["max_tokens"] = message.max_tokens
    given["stop_token_ids"] = frozenset(message.stop_token_ids)
    given["logit_bias"] = dict(message.logit_bias)
    return SamplingParams(**given)


def logprobs_to_proto(samples: list[Sample]) -> list[inference_pb2.TokenLogprobs]:
    return [
        inference_pb2.TokenLogprobs(
            logprob=sample.logprob,
            top=[inference_pb2.Candidate(token_id=id, logprob=value) for id, value in sample.top],
        )
        for sample in samples
        if sample.logprob is not None
    ]


def sample_from_proto(token: int, entry: inference_pb2.TokenLogprobs) -> Sample:
    return Sample(token, entry.logprob, tuple((top.token_id, top.logprob) for top in entry.top))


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
    return msgspec.convert(message, PoolLayout, from_attributes=True)


def extent_to_proto(extent: Extent) -> transfer_pb2.Extent:
    tokens = span_to_proto(extent.tokens)
    return transfer_pb2.Extent(tokens=tokens, blocks=extent.blocks, watermark=extent.watermark)


def extent_from_proto(message: transfer_pb2.Extent) -> Extent:
    return Extent(span_from_proto(message.tokens), list(message.blocks), message.watermark)

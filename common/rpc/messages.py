"""Our own types as wire messages, and back."""

from splitserve.common.cache.layout import KvLayout, Span
from splitserve.common.sampling.params import Limits, Sample, SamplingParams
from splitserve.common.settings import Role
from splitserve.protos.v1 import inference_pb2, transfer_pb2, worker_pb2


def sampling_to_proto(params: SamplingParams) -> inference_pb2.SamplingParams:
    return inference_pb2.SamplingParams(
        max_tokens=params.max_tokens,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        seed=params.seed,
        stop_token_ids=params.stop_token_ids,
        logprobs=params.logprobs,
    )


def sampling_from_proto(message: inference_pb2.SamplingParams) -> SamplingParams:
    return SamplingParams(
        max_tokens=message.max_tokens,
        temperature=message.temperature,
        top_k=message.top_k,
        top_p=message.top_p,
        seed=message.seed,
        stop_token_ids=frozenset(message.stop_token_ids),
        logprobs=message.logprobs if message.HasField("logprobs") else None,
    )


def logprobs_to_proto(samples: list[Sample]) -> list[inference_pb2.TokenLogprobs]:
    return [
        inference_pb2.TokenLogprobs(
            logprob=sample.logprob,
            top=[inference_pb2.Candidate(token_id=id, logprob=value) for id, value in sample.top],
        )
        for sample in samples
        if sample.logprob is not None
    ]


def role_to_proto(role: Role) -> worker_pb2.Role.ValueType:
    return {"prefill": worker_pb2.ROLE_PREFILL, "decode": worker_pb2.ROLE_DECODE}[role]


def model_to_proto(
    limits: Limits, fingerprint: bytes, config_digest: bytes
) -> worker_pb2.ServedModel:
    return worker_pb2.ServedModel(
        fingerprint=fingerprint,
        config_digest=config_digest,
        vocab_size=limits.vocab_size,
        max_model_len=limits.max_model_len,
        pool_tokens=limits.pool_tokens,
    )


def limits_from_proto(message: worker_pb2.ServedModel) -> Limits:
    return Limits(message.vocab_size, message.max_model_len, message.pool_tokens)


def layout_to_proto(layout: KvLayout) -> transfer_pb2.KvLayout:
    return transfer_pb2.KvLayout(
        layers=transfer_pb2.Span(start=layout.layers.start, stop=layout.layers.stop),
        heads=transfer_pb2.Span(start=layout.heads.start, stop=layout.heads.stop),
        block_size=layout.block_size,
        head_dim=layout.head_dim,
        dtype=layout.dtype,
    )


def layout_from_proto(message: transfer_pb2.KvLayout) -> KvLayout:
    return KvLayout(
        layers=Span(message.layers.start, message.layers.stop),
        heads=Span(message.heads.start, message.heads.stop),
        block_size=message.block_size,
        head_dim=message.head_dim,
        dtype=message.dtype,
    )

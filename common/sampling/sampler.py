"""Samples one token from each row of logits."""

import hashlib
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from splitserve.common.sampling.params import Sample, SamplingParams
from splitserve.kernels.ops import Draws, Ops

_LARGEST_TEMPERATURE = torch.finfo(torch.float32).max


def random_key(seed: int, position: int, choice: int = 0) -> int:
    """Keyed by position, so a draw is the same wherever and however often it is made."""
    digest = hashlib.blake2b(struct.pack("<qqq", seed, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def sample(
    ops: Ops, logits: Tensor, rows: Sequence[tuple[SamplingParams, int]]
) -> list[Sample | None]:
    """Takes each row's parameters and the position it fills. None marks logits that are broken."""
    draws = Draws(
        temperature=torch.tensor(
            [min(p.temperature, _LARGEST_TEMPERATURE) for p, _ in rows]
        ).float(),
        top_k=torch.tensor([max(p.top_k, 0) for p, _ in rows], dtype=torch.int32),
        top_p=torch.tensor([p.top_p for p, _ in rows], dtype=torch.float32),
        keys=torch.tensor([random_key(p.seed, position) for p, position in rows]),
    )
    samples: list[Sample | None] = []
    for row, token in enumerate(ops.sample(logits, draws).tolist()):
        top = rows[row][0].logprobs
        if token < 0:
            samples.append(None)
        elif top is None:
            samples.append(Sample(token))
        else:
            samples.append(_with_logprobs(ops, logits[row], token, top))
    return samples


def sample_exported(
    ops: Ops, logits: bytes, params: SamplingParams, position: int
) -> Sample | None:
    row = torch.frombuffer(bytearray(logits), dtype=torch.float32)[None]
    return sample(ops, row, [(params, position)])[0]


def _with_logprobs(ops: Ops, logits: Tensor, token: int, top: int) -> Sample:
    logprobs = logits - ops.log_sum_exp(logits[None])
    values, ids = logprobs.topk(min(top, len(logprobs)))
    best = tuple(zip(ids.tolist(), values.tolist(), strict=True))
    return Sample(token, logprobs[token].item(), best)

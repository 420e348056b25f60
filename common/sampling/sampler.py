"""Samples one token from each row of logits."""

import hashlib
import math
import struct
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from splitserve.common.device.device import Device
from splitserve.common.sampling.logprobs import sampled_logits
from splitserve.common.sampling.params import MAX_LOGPROBS, NO_ROUTES, Routes, Sample
from splitserve.common.sampling.processors import process_logits
from splitserve.common.sampling.state import Draw
from splitserve.kernels.ops import Draws, Ops

_ALTERNATIVES = 0, 20, MAX_LOGPROBS
_LARGEST_TEMPERATURE = torch.finfo(torch.float32).max


def random_key(seed: int, position: int, choice: int = 0) -> bytes:
    """Keyed by position, so a draw is the same wherever and however often it is made."""
    return hashlib.blake2b(struct.pack("<qqq", seed, choice, position), digest_size=8).digest()


def sample_tokens(ops: Ops, device: Device, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """On the device, with -1 for logits that are broken."""
    return ops.sample(process_logits(device, logits, draws), _uploaded(device, draws))


class PendingSamples:
    """Making one issues the work. `read` is for when the device has done it."""

    def __init__(
        self,
        ops: Ops,
        device: Device,
        rows: Tensor,
        draws: Sequence[Draw],
        routes: Routes = NO_ROUTES,
    ) -> None:
        logits, ids = rows.tensor_split([rows.shape[1] - routes.width], dim=1)
        self._routes = routes
        self._ids = device.download(ids.contiguous().view(torch.int32)) if routes.width else None
        processed = process_logits(device, logits, draws)
        self.tokens = ops.sample(processed, _uploaded(device, draws))
        if any(draw.scored_token >= 0 for draw in draws):
            forced = device.upload(np.array([draw.scored_token for draw in draws], np.int32))
            self.tokens = torch.where((forced < 0) | (self.tokens < 0), self.tokens, forced)
        self._on_host = device.download(self.tokens)
        # By what they ask for, as the order of ties depends on how many alternatives are found.
        kinds: dict[tuple[int, bool], dict[int, int]] = defaultdict(dict)
        for row, draw in enumerate(draws):
            if (top := draw.params.logprobs) is not None:
                found = next(count for count in _ALTERNATIVES if count >= top)
                kinds[found, draw.params.processes_logprobs][row] = top
        self._logprobs: list[tuple[dict[int, int], list[Tensor]]] = []
        for (found, is_processed), tops in kinds.items():
            asked = device.upload(np.array(list(tops), np.int64))
            tokens = self.tokens.index_select(0, asked).clamp(min=0).long()[:, None]
            own = (processed if is_processed else logits).index_select(0, asked)
            if is_processed:
                some = [draws[row] for row in tops]
                truncates = any(d.params.top_k > 0 or d.params.top_p < 1 for d in some)
                own = sampled_logits(own, _uploaded(device, some), tokens, truncates)
            logprobs = own - ops.log_sum_exp(own)[:, None]
            best = logprobs.topk(min(found, own.shape[1]))
            columns = logprobs.gather(1, tokens)[:, 0], best.indices, best.values
            self._logprobs.append((tops, list(map(device.download, columns))))

    def read(self) -> list[Sample | None]:
        """None marks logits that are broken."""
        tokens = self._on_host.tolist()
        samples = [Sample(token) if token >= 0 else None for token in tokens]
        for tops, columns in self._logprobs:
            lists = (column.tolist() for column in columns)
            for (row, top), logprob, ids, values in zip(tops.items(), *lists, strict=True):
                if tokens[row] >= 0:
                    best = zip(ids[:top], values, strict=False)
                    possible = tuple(pair for pair in best if pair[1] > -math.inf)
                    samples[row] = Sample(tokens[row], logprob, possible, *self._experts(row))
        return samples

    def _experts(self, row: int) -> tuple[bytes, int]:
        if self._ids is None or (ids := self._ids[row].numpy())[0] < 0:
            return b"", 0
        return ids.astype("<u2").tobytes(), self._routes.per_layer


def sample_exported(
    ops: Ops, device: Device, logits: bytes, draws: Sequence[Draw], routes: Routes
) -> list[Sample | None]:
    """Makes every draw from that one row."""
    with device.aside():
        row = device.upload(np.frombuffer(bytearray(logits), np.float32))
        samples = PendingSamples(ops, device, row.repeat(len(draws), 1), draws, routes)
    return samples.read()


def _uploaded(device: Device, draws: Sequence[Draw]) -> Draws:
    """In one upload."""
    rows = [draw.params for draw in draws]
    keys = b"".join([random_key(d.params.seed, d.position, d.choice) for d in draws])
    reals = np.array([[p.temperature for p in rows], [p.top_p for p in rows]], np.float64)
    reals = np.minimum(reals, _LARGEST_TEMPERATURE).astype(np.float32)
    top_k = np.maximum(np.array([p.top_k for p in rows], np.int32), 0)
    words = [np.frombuffer(keys, np.int32), reals.view(np.int32).ravel(), top_k]
    count, uploaded = len(rows), device.upload(np.concatenate(words))
    parts = uploaded.split_with_sizes([2 * count, count, count, count])
    return Draws(
        keys=parts[0].view(torch.int64),
        temperature=parts[1].view(torch.float32),
        top_p=parts[2].view(torch.float32),
        top_k=parts[3],
    )

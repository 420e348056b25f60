"""From logits to tokens, with every pass parallel over parts of the vocabulary.

Weights are positive floats, so they order as their bits do. Top-k and top-p each find their floor
by radix selection, ten bits a pass. The histograms hold integers (counts, or weights in fixed
point), so the order of the atomic additions does not show. A row skips the passes that it can.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import Draws
from splitserve.kernels.triton_ops.language import (
    INFINITY,
    Rows,
    ceil_div,
    device_function,
    is_finite,
    kernel,
    log1p,
    power_of_two,
    rows_of,
)
from splitserve.kernels.triton_ops.launcher import Launcher

_PART = tl.constexpr(2048)
_DIGITS, _DIGIT_BITS = tl.constexpr(3), tl.constexpr(10)  # the bits of 1.0 are below 2**30
_BINS = tl.constexpr(1 << _DIGIT_BITS.value)
_UNIT = tl.constexpr(2.0**40)  # a weight of 1, in fixed point


class Vocabulary(NamedTuple):
    peaks: tl.tensor  # [rows, parts], each part's largest logit; a NaN counts as infinite
    size: tl.constexpr
    parts: tl.constexpr
    padded_parts: tl.constexpr


class SamplingOps(Launcher):
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        vocabulary = self._vocabulary(logits)
        grid = rows, _ = tuple(vocabulary.peaks.shape)
        self._launch(summarise_parts, grid, rows_of(logits), vocabulary, None)
        # [rows, top-k then top-p, digits, bins]
        shape = rows, 2, _DIGITS.value, _BINS.value
        histograms = self._workspace(*shape, dtype=torch.int64).zero_()
        options = draws.temperature, draws.top_k, draws.top_p
        shared = rows_of(logits), vocabulary, histograms, *options
        for by_mass in (False, True):
            for digit in range(_DIGITS.value):
                self._launch(tally_digit, grid, *shared, digit, by_mass, warps=8)
        scores, tokens = self._workspace(*grid), self._workspace(*grid, dtype=torch.int32)
        self._launch(race_parts, grid, *shared, draws.keys, scores, tokens, warps=8)
        out = self._workspace(rows, dtype=torch.int32)
        self._launch(pick_winner, (rows,), out, vocabulary, scores, tokens, warps=1)
        return out

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        vocabulary = self._vocabulary(logits)
        grid = rows, _ = tuple(vocabulary.peaks.shape)
        totals, out = self._workspace(*grid), self._workspace(rows)
        self._launch(summarise_parts, grid, rows_of(logits), vocabulary, totals)
        self._launch(join_totals, (rows,), out, vocabulary, totals, warps=1)
        return out

    def _vocabulary(self, logits: Tensor) -> Vocabulary:
        rows, size = logits.shape
        parts = ceil_div(size, _PART.value)
        sizes = map(tl.constexpr, (size, parts, power_of_two(parts)))
        return Vocabulary(self._workspace(rows, parts), *sizes)


@device_function
def _own_logits(logits: Rows, vocabulary: Vocabulary) -> tuple[tl.tensor, tl.tensor]:
    token = tl.program_id(1) * _PART + tl.arange(0, _PART)
    row = logits.data + tl.program_id(0).to(tl.int64) * logits.stride
    return token, tl.load(row + token, token < vocabulary.size, other=-INFINITY).to(tl.float32)


@device_function
def _own_part(values: tl.tensor, vocabulary: Vocabulary) -> tl.tensor:
    return values + tl.program_id(0) * vocabulary.parts + tl.program_id(1)


@device_function
def _all_parts(values: tl.tensor, vocabulary: Vocabulary, other: tl.constexpr) -> tl.tensor:
    part = tl.arange(0, vocabulary.padded_parts)
    row = values + tl.program_id(0) * vocabulary.parts
    return tl.load(row + part, part < vocabulary.parts, other=other)


@kernel()
def summarise_parts(logits: Rows, vocabulary: Vocabulary, totals: tl.tensor) -> None:
    _, values = _own_logits(logits, vocabulary)
    peak = tl.max(tl.where(values < INFINITY, values, INFINITY))
    tl.store(_own_part(vocabulary.peaks, vocabulary), peak)
    if totals is not None:
        total = tl.sum(tl.where(values == -INFINITY, 0.0, tl.exp(values - peak)))
        tl.store(_own_part(totals, vocabulary), total)


@kernel()
def join_totals(out: tl.tensor, vocabulary: Vocabulary, totals: tl.tensor) -> None:
    peaks = _all_parts(vocabulary.peaks, vocabulary, -INFINITY)
    peak = tl.max(peaks)
    total = tl.sum(_all_parts(totals, vocabulary, 0.0) * tl.exp(peaks - peak))
    tl.store(out + tl.program_id(0), peak + tl.log(total))


@device_function
def _weights(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp(tl.div_rn(logits - peak, temperature))


@device_function
def _histogram(histograms: tl.tensor, by_mass: tl.constexpr, digit: tl.tensor) -> tl.tensor:
    row = tl.program_id(0).to(tl.int64)
    return histograms + ((2 * row + (1 if by_mass else 0)) * _DIGITS + digit) * _BINS


@device_function
def _leading_digits(
    histograms: tl.tensor, by_mass: tl.constexpr, limit: tl.tensor, digits: tl.tensor
) -> tl.tensor:
    """Of the highest floor that keeps `limit` tokens, or that share of the mass."""
    bins, prefix = tl.arange(0, _BINS), tl.zeros([], tl.int32)
    if by_mass:
        total = tl.sum(tl.load(_histogram(histograms, by_mass, 0) + bins))
        wanted = tl.ceil(limit.to(tl.float64) * total.to(tl.float64)).to(tl.int64)
        wanted = tl.maximum(wanted, 1)
    else:
        wanted = limit.to(tl.int64)
    for digit in range(digits):
        amounts = tl.load(_histogram(histograms, by_mass, digit) + bins)
        from_here_up = tl.sum(amounts) - tl.cumsum(amounts, 0) + amounts
        found = tl.max(tl.where(from_here_up >= wanted, bins, 0))
        wanted -= tl.sum(tl.where(bins > found, amounts, 0))
        prefix = prefix << _DIGIT_BITS | found
    return prefix


@kernel("temperatures", "top_ks", "top_ps", "digit")
def tally_digit(
    logits: Rows,
    vocabulary: Vocabulary,
    histograms: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    digit: tl.tensor,
    by_mass: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    temperature = tl.load(temperatures + row)
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    has_top_k = (top_k > 0) & (top_k < vocabulary.size)
    peaks = _all_parts(vocabulary.peaks, vocabulary, -INFINITY)
    peak = tl.max(peaks)
    if (temperature == 0) | ~is_finite(peak) | ~(top_p < 1 if by_mass else has_top_k):
        return
    _, values = _own_logits(logits, vocabulary)
    weights = _weights(values, peak, temperature)
    bits, shift = weights.to(tl.int32, bitcast=True), (_DIGITS - 1 - digit) * _DIGIT_BITS
    histogram = _histogram(histograms, by_mass, digit)

    # Most tokens are plainly below the floor, and would only crowd the atomic additions.
    if by_mass:
        amounts = (weights * _UNIT).to(tl.int64)
        if has_top_k:
            amounts = tl.where(
                bits >= _leading_digits(histograms, False, top_k, _DIGITS), amounts, 0
            )
        # Together these are less than the mass that is dropped, but they count towards the total.
        counted = weights >= (1 - top_p) / (2 * vocabulary.size)
        tl.atomic_add(histogram, tl.sum(tl.where(counted, 0, amounts)), digit == 0, sem="relaxed")
        prefix = _leading_digits(histograms, True, top_p, digit)
    else:
        amounts = (weights > 0).to(tl.int64)
        reaching = tl.sum((peaks[None, :] >= peaks[:, None]).to(tl.int32), axis=1)
        kth_peak = tl.max(tl.where(reaching >= top_k, peaks, -INFINITY))
        counted = weights >= _weights(kth_peak, peak, temperature) * 0.999  # exp is approximate
        prefix = _leading_digits(histograms, False, top_k, digit)
    counted &= (amounts > 0) & (bits >> shift >> _DIGIT_BITS == prefix)
    tl.atomic_add(histogram + (bits >> shift & (_BINS - 1)), amounts, counted, sem="relaxed")


@device_function
def _exponential_variates(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """From SplitMix64 at each token's step from `key`."""
    z = key.to(tl.uint64, bitcast=True) + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    uniform = (((z ^ z >> 31) >> 12).to(tl.float32) + 0.5) * 2.0**-52
    return -log1p(-uniform)


@kernel("temperatures", "top_ks", "top_ps", "keys")
def race_parts(
    logits: Rows,
    vocabulary: Vocabulary,
    histograms: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    keys: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
) -> None:
    row = tl.program_id(0)
    temperature = tl.load(temperatures + row)
    token, scores = _own_logits(logits, vocabulary)
    if temperature != 0:
        top_k, top_p, floor = tl.load(top_ks + row), tl.load(top_ps + row), tl.zeros([], tl.int32)
        if top_p < 1:
            floor = _leading_digits(histograms, True, top_p, _DIGITS)
        elif (top_k > 0) & (top_k < vocabulary.size):
            floor = _leading_digits(histograms, False, top_k, _DIGITS)
        peak = tl.max(_all_parts(vocabulary.peaks, vocabulary, -INFINITY))
        weights = _weights(scores, peak, temperature)
        stays = weights.to(tl.int32, bitcast=True) >= tl.maximum(floor, 1)
        scores = tl.where(stays, weights / _exponential_variates(tl.load(keys + row), token), -1.0)
    best = tl.max(scores)
    tl.store(_own_part(best_scores, vocabulary), best)
    first = tl.min(tl.where(scores == best, token, vocabulary.size))
    tl.store(_own_part(best_tokens, vocabulary), first)


@kernel()
def pick_winner(
    out: tl.tensor, vocabulary: Vocabulary, best_scores: tl.tensor, best_tokens: tl.tensor
) -> None:
    scores = _all_parts(best_scores, vocabulary, -INFINITY)
    tokens = _all_parts(best_tokens, vocabulary, vocabulary.size)
    winner = tl.min(tl.where(scores == tl.max(scores), tokens, vocabulary.size))
    sound = is_finite(tl.max(_all_parts(vocabulary.peaks, vocabulary, -INFINITY)))
    tl.store(out + tl.program_id(0), tl.where(sound, winner, -1))

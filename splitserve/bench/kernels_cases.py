"""What the op benchmark times: layers of Llama-8B, DeepSeek, Nemotron-H, Qwen, Kimi and LFM2."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.glu import GEGLU, SWIGLU, Glu
from splitserve.kernels.ops import (
    AttentionOptions,
    Batch,
    DeltaWeights,
    Draws,
    Entries,
    HyperWeights,
    LatentWeights,
    Ops,
    PackedStack,
    Pages,
    Plans,
    RecurrentState,
    Routing,
    ScanWeights,
)
from splitserve.kernels.quantisers import QUANTISERS

_BLOCK_SIZE = 16
_QUANTISED = "fp8", "int8", "int4"
_ROUTING = Routing(8, "softmax", normalize=True)


@dataclass(frozen=True, slots=True)
class Sizes:
    streams: int
    context: int
    prompt: int
    experts: int
    narrowing: int = 1  # divides the matrices' widths, the vocabulary and an indexer's top-k


@dataclass(frozen=True, slots=True)
class Case:
    op: str
    shape: str
    compute: Callable[[], Tensor]
    bytes: int  # the fewest that must move; 0 where arithmetic is the limit
    peer_name: str = ""
    peer: Callable[[], Tensor] | None = None
    target: str = ""


@dataclass(frozen=True, slots=True)
class Operands:
    """Both sides get the ops' activation dtype, for weights and pages too."""

    ops: Ops
    sizes: Sizes

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self.ops.activation_dtype, device=self.ops.device)

    def floats(self, *shape: int) -> Tensor:
        return self.random(*shape, dtype=torch.float32)

    def pages(
        self, tokens: int, heads: int, planes: int, width: int, dtype: torch.dtype | None = None
    ) -> Pages:
        data = self.random(tokens // _BLOCK_SIZE, heads, planes, _BLOCK_SIZE, width)
        return Pages(data.to(dtype), self.floats(*data.shape[:-1]).abs()) if dtype else Pages(data)

    def state(
        self, slots: int, heads: int, head_dim: int, groups: int, state_size: int
    ) -> RecurrentState:
        """For a convolution of four taps."""
        return RecurrentState(
            self.floats(slots, heads, state_size * head_dim),
            self.floats(slots, heads, 3 * head_dim),
            self.floats(slots, groups, 2, 3 * state_size),
            head_dim,
        )

    def stack(self, matrices: Tensor) -> PackedStack:
        count, outputs, inputs = matrices.shape
        stack = self.ops.empty_stack(count, outputs, inputs, matrices.dtype)
        for index, matrix in enumerate(matrices):
            self.ops.pack_into(stack, index, matrix.cpu())
        return stack

    def quantised(self, name: str, matrices: Tensor) -> tuple[PackedStack, int]:
        """With the bytes of one matrix."""
        count, outputs, _ = matrices.shape
        for index, part in enumerate(map(QUANTISERS[name], matrices)):
            if not index:
                stack = self.ops.empty_quantised(count, outputs, part)
            self.ops.pack_rows(stack, index, torch.arange(outputs), part)
        return stack, part.nbytes

    def batch(self, sequences: int, rows_each: int, context: int) -> Batch:
        """Each sequence's last rows. Its blocks are scattered, and it has its own state slot."""
        blocks, order = context // _BLOCK_SIZE, torch.arange(sequences)
        table = torch.randperm(sequences * blocks)
        positions = torch.arange(context - rows_each, context).repeat(sequences)
        owners = order.repeat_interleave(rows_each)
        slots = table[owners * blocks + positions // _BLOCK_SIZE] * _BLOCK_SIZE
        parts = {
            "positions": positions,
            "slots": slots + positions % _BLOCK_SIZE,
            "row_starts": torch.arange(sequences + 1) * rows_each,
            "table_starts": order * blocks,
            "block_table": table,
            "state_sources": order,
            "state_targets": torch.where(positions == context - 1, owners, -1),
        }
        moved = {name: part.to(self.ops.device, torch.int32) for name, part in parts.items()}
        # An op's first run fills the plans, as a step's first layer does for the others.
        return Batch(**moved, decode_only=rows_each == 1, plans={})


def all_cases(make: Operands) -> Iterator[Case]:
    """One at a time, so that only one case's operands are in memory."""
    sizes = make.sizes
    yield _decode_attention(make, sizes.streams, target="80% of bandwidth")
    yield _decode_attention(make, 1)
    yield _decode_attention(make, sizes.streams, torch.float8_e4m3fn)
    yield _prefill_attention(make)
    for rows in (5, sizes.streams):  # a draft's check, and the tail after a cache hit
        yield _chunk_attention(make, rows)
    yield from _other_attention(make)
    yield _latent_attention(make)
    yield from _latent_prefill(make)
    yield from _sparse_attention(make)
    yield from _compression_and_streams(make)
    for rows in (1, sizes.streams, sizes.prompt):
        yield _linear(make, rows)
    for name in _QUANTISED:
        yield from _quantised_linear(make, name)
        yield _quantised_experts(make, name)
    yield from _row_ops(make)
    for step in ((sizes.streams, 1), (1, sizes.prompt)):
        yield from _mamba(make, *step)
        yield _delta_rule(make, *step)
        yield _delta_rule(make, *step, by_row=True)
        yield _gated_conv(make, *step)
    for rows in (sizes.streams, sizes.prompt):
        yield from _experts(make, rows)
    yield from _sampling(make)


def _decode_attention(
    make: Operands, streams: int, dtype: torch.dtype | None = None, target: str = ""
) -> Case:
    context = make.sizes.context
    pages, batch = make.pages(streams * context, 8, 2, 128, dtype), make.batch(streams, 1, context)
    queries, (keys, values) = (
        make.random(streams, 32 * 128),
        make.random(2, streams, 8, context, 128),
    )
    grouped = queries.view(streams, 8, 4, 128)  # so that torch too reads each key once
    return Case(
        "attention, decode",
        f"{streams} x {context} tokens, 32/8 heads" + (", fp8" if dtype else ""),
        lambda: make.ops.attention(queries, pages, batch, 128**-0.5, None),
        pages.data.nbytes + (0 if pages.scales is None else pages.scales.nbytes),
        "SDPA, unpaged" + (" and unquantised" if dtype else ""),
        lambda: functional.scaled_dot_product_attention(grouped, keys, values),
        target,
    )


def _prefill_attention(make: Operands) -> Case:
    rows = make.sizes.prompt
    pages, batch = make.pages(rows, 8, 2, 128), make.batch(1, rows, rows)
    queries, (keys, values) = make.random(rows, 32 * 128), make.random(2, 1, 8, rows, 128)
    by_head = queries.view(1, rows, 32, 128).transpose(1, 2)
    return Case(
        "attention, prefill",
        f"{rows} tokens, 32/8 heads",
        lambda: make.ops.attention(queries, pages, batch, 128**-0.5, None),
        0,
        "SDPA, unpaged",
        lambda: functional.scaled_dot_product_attention(
            by_head, keys, values, is_causal=True, enable_gqa=True
        ),
        "0.9x of SDPA",
    )


def _chunk_attention(make: Operands, rows: int) -> Case:
    context = 8 * make.sizes.context
    pages, batch = make.pages(context, 8, 2, 128), make.batch(1, rows, context)
    queries, (keys, values) = make.random(rows, 32 * 128), make.random(2, 1, 8, context, 128)
    grouped = make.random(1, 8, 4 * rows, 128)
    return Case(
        "attention, short chunk",
        f"{rows} rows after {context - rows} tokens, 32/8 heads",
        lambda: make.ops.attention(queries, pages, batch, 128**-0.5, None),
        pages.data.nbytes,
        "SDPA, unpaged and unmasked",
        lambda: functional.scaled_dot_product_attention(grouped, keys, values),
    )


def _other_attention(make: Operands) -> Iterator[Case]:
    streams, context = make.sizes.streams, make.sizes.context
    batch = make.batch(streams, 1, context)
    for name, heads, kv_heads, width, options in [
        ("sinks", 64, 8, 64, AttentionOptions(sinks=make.floats(64))),
        ("a soft cap", 16, 4, 256, AttentionOptions(score_cap=50)),
        ("wide heads", 16, 2, 512, AttentionOptions()),
    ]:
        pages = make.pages(streams * context, kv_heads, 2, width)
        queries = make.random(streams, heads * width)
        yield Case(
            f"attention, decode with {name}",
            f"{streams} x {context} tokens, {heads}/{kv_heads} heads of {width}",
            partial(make.ops.attention, queries, pages, batch, width**-0.5, None, None, options),
            pages.data.nbytes,
        )


def _latent_prefill(make: Operands) -> Iterator[Case]:
    ops, rows, heads = make.ops, make.sizes.prompt, 16
    pages, batch = make.pages(rows, 1, 1, 576), make.batch(1, rows, rows)
    absorbed, queries = make.random(rows, heads * 576), make.random(rows, heads * 192)
    stacks = (make.stack(make.random(heads, *shape) / 16) for shape in [(512, 128), (128, 512)])
    weights, shape = LatentWeights(*stacks), f"{rows} tokens, {heads} heads"
    (keys, by_head), values = make.random(2, 1, heads, rows, 192), make.random(1, heads, rows, 128)
    yield Case(
        "attention, MLA prefill",
        shape,
        lambda: ops.latent_attention(absorbed, queries, pages, batch, 0.04, weights),
        0,
        "SDPA, already expanded",
        lambda: functional.scaled_dot_product_attention(by_head, keys, values, is_causal=True),
    )
    yield Case(
        "attention, MLA prefill, absorbed",
        shape,
        lambda: Ops.latent_attention(ops, absorbed, queries, pages, batch, 0.04, weights),
        0,
    )


def _latent_attention(make: Operands) -> Case:
    streams, context = make.sizes.streams, make.sizes.context
    pages, batch = make.pages(streams * context, 1, 1, 576), make.batch(streams, 1, context)
    queries, keys = make.random(streams, 16 * 576), make.random(streams, context, 576)
    return Case(
        "attention, MLA decode",
        f"{streams} x {context} tokens, 16 heads",
        lambda: make.ops.attention(queries, pages, batch, 0.04, None, 512),
        pages.data.nbytes,
        "bmm and softmax",
        lambda: (queries.view(streams, 16, 576) * 0.04 @ keys.mT).softmax(-1) @ keys[..., :512],
    )


def _sparse_attention(make: Operands) -> Iterator[Case]:
    """One stream of DeepSeek-V3.2."""
    ops, top_k = make.ops, 2048 // make.sizes.narrowing
    context, queries = 16 * top_k, make.random(1, 128 * 576)
    batch, shape = make.batch(1, 1, context), f"{top_k} of {context} tokens"
    keys, latents = Entries(make.pages(context, 1, 1, 128), batch), make.pages(context, 1, 1, 576)
    scoring = make.random(1, 64 * 128), make.floats(1, 64), keys, top_k, context
    select = partial(ops.select_entries, *scoring)

    def attend() -> Tensor:
        return ops.sparse_attention(queries, [Entries(latents, batch, chosen=select())], 0.04, 512)

    yield Case("select_entries", f"{shape}, 64 heads", select, keys.pages.data.nbytes)
    yield Case(
        "attention, sparse MLA decode, with its indexer",
        f"{shape}, 128 heads",
        attend,
        0,
        "our dense MLA",
        lambda: ops.attention(queries, latents, batch, 0.04, None, 512),
    )


def _compression_and_streams(make: Operands) -> Iterator[Case]:
    """A prompt of DeepSeek-V4-Flash."""
    ops, rows = make.ops, make.sizes.prompt
    inputs = Pages(make.floats(rows // _BLOCK_SIZE, 1, 2, _BLOCK_SIZE, 1024))
    compress = partial(ops.compress, inputs, make.batch(1, rows, rows), make.floats(4, 1024), 512)
    yield Case("compress", f"{rows} tokens in runs of 4", compress, inputs.data.nbytes)
    streams, logits, output = (
        make.floats(rows, 4 * 4096),
        make.floats(rows, 24),
        make.random(rows, 4096),
    )
    weights = HyperWeights(4, make.floats(24), make.floats(24), 20, 1e-6, 1e-6)

    def connect() -> Tensor:
        mixed, mixing = ops.read_streams(streams, logits, weights)
        ops.write_streams(streams, output, mixing)
        return mixed

    yield Case("read_streams, write_streams", f"{rows} x 4 x 4096", connect, 3 * streams.nbytes)


def _linear(make: Operands, rows: int) -> Case:
    outputs, inputs = 14336 // make.sizes.narrowing, 4096 // make.sizes.narrowing
    x, matrix = make.random(rows, inputs), make.random(outputs, inputs)
    packed = make.ops.pack(matrix.cpu())
    return Case(
        "linear",
        f"{rows} x {inputs} to {outputs}",
        lambda: make.ops.linear(x, packed),
        matrix.nbytes if rows <= make.sizes.streams else 0,
        "linear",
        lambda: functional.linear(x, matrix),
    )


def _quantised_linear(make: Operands, name: str) -> Iterator[Case]:
    sizes = make.sizes
    # With few outputs, it is hardest to fill a GPU.
    outputs, inputs = 4096 // sizes.narrowing, 14336 // sizes.narrowing
    matrices = make.random(1, outputs, inputs)
    stack, size = make.quantised(name, matrices)
    for rows in (1, sizes.streams, sizes.prompt):
        x = make.random(rows, inputs)
        yield Case(
            f"linear, {name}",
            f"{rows} x {inputs} to {outputs}",
            partial(make.ops.linear, x, stack.only(None)),
            size if rows <= sizes.streams else 0,
            "linear, unquantised",
            partial(functional.linear, x, matrices[0]),
            "80% of bandwidth" * (name == "fp8" and rows == 1),
        )


def _quantised_experts(make: Operands, name: str) -> Case:
    ops, rows, count = make.ops, make.sizes.streams, make.sizes.experts
    outputs, inputs = 1536 // make.sizes.narrowing, 2048 // make.sizes.narrowing
    stack, size = make.quantised(name, make.random(count, outputs, inputs))
    x, (ids, _) = make.random(rows, inputs), ops.route(make.floats(rows, count), _ROUTING)
    return Case(
        f"expert_linear, {name}",
        f"{rows} rows, {_ROUTING.top_k} of {count}, {inputs} to {outputs}",
        lambda: ops.expert_linear(x, stack, ids),
        size * len(set(ids.flatten().tolist())),
    )


def _row_ops(make: Operands) -> Iterator[Case]:
    ops, rows = make.ops, make.sizes.prompt
    x, residual, gains = make.random(rows, 4096), make.floats(rows, 4096), make.floats(4096)
    yield Case(
        "add_norm",
        f"{rows} x 4096",
        lambda: ops.add_norm(x, residual, gains, 1e-5),
        2 * (x.nbytes + residual.nbytes),
        "add, rms_norm",
        lambda: functional.rms_norm(residual.add_(x), [4096], gains, 1e-5).to(x.dtype),
    )
    both = make.random(rows, 2 * 14336)
    left, right = both.chunk(2, dim=1)
    peers: dict[str, tuple[Glu, Callable[[], Tensor]]] = {
        "silu": (SWIGLU, lambda: functional.silu(left) * right),
        "gelu": (GEGLU, lambda: functional.gelu(left, approximate="tanh") * right),
        "clamped": (
            Glu(limit=7.0, offset=1.0),
            lambda: functional.silu(left.clamp(max=7)) * (right.clamp(-7, 7) + 1),
        ),
    }
    for name, (unit, peer) in peers.items():
        ours, moved = partial(ops.glu, both, unit), both.nbytes * 3 // 2
        yield Case(f"glu, {name}", f"{rows} x 14336", ours, moved, f"{name}, mul", peer)
    gates, shape = both[:, :4096], f"{rows} x 4096"
    yield Case("sigmoid_gate", shape, lambda: ops.sigmoid_gate(x, gates), 3 * x.nbytes)
    yield Case("head_squares", shape, lambda: ops.head_squares(x, 128), x.nbytes)
    yield Case("soft_cap", shape, lambda: ops.soft_cap(residual, 30), 2 * residual.nbytes)
    qkv, table = make.random(rows, 48 * 128), make.floats(rows, 128)
    pages, batch = make.pages(rows, 8, 2, 128), make.batch(1, rows, rows)
    yield Case(
        "rope_append",
        f"{rows} tokens, 32/8 heads",
        lambda: ops.rope_append(qkv, pages, batch, table, None),
        2 * qkv.nbytes + table.nbytes,
    )
    source, target = make.pages(rows, 8, 16, 128), make.pages(rows, 8, 16, 128, torch.float8_e4m3fn)

    def copy() -> Tensor:
        ops.copy_tokens(source, batch.slots, target, batch.slots)
        return target.data

    moved = source.data.nbytes + target.data.nbytes
    yield Case("copy_tokens", f"{rows} tokens of 8 layers, to fp8", copy, moved)


def _mamba(make: Operands, sequences: int, rows_each: int) -> Iterator[Case]:
    ops, rows, shape = make.ops, sequences * rows_each, f"{sequences} x {rows_each} rows, 128 heads"
    heads, head_dim, groups, state_size = 128, 64, 8, 128
    channels = heads * head_dim + 2 * groups * state_size
    state = make.state(sequences, heads, head_dim, groups, state_size)
    batch = make.batch(sequences, rows_each, max(rows_each, _BLOCK_SIZE))
    xbc, taps = make.random(rows, channels), make.floats(4, channels)
    windows, filters = make.random(sequences, channels, rows_each + 3), make.random(channels, 1, 4)
    yield Case(
        "causal_conv",
        shape,
        lambda: ops.causal_conv(xbc, state, batch, taps, None),
        2 * (xbc.nbytes + state.conv_x.nbytes + state.conv_bc.nbytes),
        "conv1d, silu",
        lambda: functional.silu(functional.conv1d(windows, filters, groups=channels)),
    )
    dt, gate = make.random(rows, heads), make.random(rows, heads * head_dim)
    weights = ScanWeights(make.floats(heads), -make.floats(heads).abs(), make.floats(heads), (0, 9))
    yield Case(
        "scan",
        shape,
        lambda: ops.scan(xbc, dt, gate, state, batch, weights)[0],
        2 * (state.ssm.nbytes + gate.nbytes) + xbc.nbytes,
    )


def _delta_rule(make: Operands, sequences: int, rows_each: int, by_row: bool = False) -> Case:
    rows, heads, width = sequences * rows_each, 32, 128
    state = make.state(sequences, heads, width, heads // 2, width)
    batch = make.batch(sequences, rows_each, max(rows_each, _BLOCK_SIZE))
    vkq, gate = make.random(rows, 2 * heads * width), make.random(rows, heads * width)
    decays = heads * width if by_row else heads
    dt, beta = make.random(rows, decays), make.random(rows, heads)
    a, norm = -make.floats(heads).abs(), make.floats(heads, width)
    weights = DeltaWeights(make.floats(decays), a, norm, 1e-6)
    return Case(
        "delta_rule" + ", a decay for each row" * by_row,
        f"{sequences} x {rows_each} rows, {heads} heads",
        lambda: make.ops.delta_rule(vkq, dt, beta, gate, state, batch, weights),
        2 * (state.ssm.nbytes + gate.nbytes) + vkq.nbytes,
    )


def _gated_conv(make: Operands, sequences: int, rows_each: int) -> Case:
    state = RecurrentState.of_conv(make.floats(sequences, 32, 2 * 64), 64)
    batch = make.batch(sequences, rows_each, max(rows_each, _BLOCK_SIZE))
    (x, before, after), taps = make.random(3, sequences * rows_each, 2048), make.floats(3, 2048)
    return Case(
        "causal_conv, gated",
        f"{sequences} x {rows_each} rows, 2048 channels",
        lambda: make.ops.causal_conv(x, state, batch, taps, None, (before, after)),
        4 * x.nbytes + 2 * state.conv_x.nbytes,
    )


def _experts(make: Operands, rows: int) -> Iterator[Case]:
    ops, count, top_k = make.ops, make.sizes.experts, _ROUTING.top_k
    outputs, inputs = 1536 // make.sizes.narrowing, 2048 // make.sizes.narrowing
    logits = make.floats(rows, count)
    shape = f"{rows} rows, {top_k} of {count}"
    yield Case(
        "route",
        shape,
        lambda: ops.route(logits, _ROUTING)[1],
        0,
        "topk, softmax",
        lambda: logits.topk(top_k).values.softmax(dim=1),
    )
    matrices = make.random(count, outputs, inputs)
    stack = make.stack(matrices)
    x, ids = make.random(rows, inputs), ops.route(logits, _ROUTING)[0]
    used = len(set(ids.flatten().tolist()))
    even = make.random(count, rows * top_k // count, inputs)
    yield Case(
        "expert_linear",
        f"{shape}, {inputs} to {outputs}",
        lambda: ops.expert_linear(x, stack, ids),
        used * matrices[0].nbytes if rows <= make.sizes.streams else 0,
        "bmm, sorted and even",
        lambda: even @ matrices.mT,
    )
    down = make.stack(make.random(count, inputs, outputs // 2))

    def layer() -> Tensor:
        plans: Plans = {}
        hidden = ops.glu(ops.expert_linear(x, stack, ids, plans=plans), SWIGLU)
        return ops.expert_linear(hidden, down, ids, plans=plans)

    moved = used * matrices[0].nbytes * 3 // 2 if rows <= make.sizes.streams else 0
    yield Case("experts, both products", shape, layer, moved)


def _sampling(make: Operands) -> Iterator[Case]:
    ops, rows, vocabulary = make.ops, make.sizes.streams, 128256 // make.sizes.narrowing
    logits, ones = 3 * make.floats(rows, vocabulary), torch.ones(rows, device=make.ops.device)
    keys, no_top_k = torch.arange(rows, device=ops.device), (0 * ones).int()
    greedy, nucleus = Draws(0 * ones, no_top_k, ones, keys), Draws(ones, no_top_k, 0.9 * ones, keys)

    def by_sorting() -> Tensor:
        ranked, tokens = logits.softmax(dim=1).sort(descending=True)
        kept = ranked.masked_fill(ranked.cumsum(dim=1) - ranked >= 0.9, 0)
        return tokens.gather(1, (kept / torch.empty_like(kept).exponential_()).argmax(1, True))

    shape = f"{rows} x {vocabulary}"
    yield Case(
        "sample, greedy",
        shape,
        lambda: ops.sample(logits, greedy),
        logits.nbytes,
        "argmax",
        lambda: logits.argmax(dim=1),
    )
    yield Case("sample, top-p", shape, lambda: ops.sample(logits, nucleus), 0, "sort", by_sorting)

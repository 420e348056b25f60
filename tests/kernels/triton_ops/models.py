"""One layer of each of some real models, as calls to the ops. For fake tensors."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from splitserve.kernels.glu import GEGLU, SWIGLU, Glu
from splitserve.kernels.ops import (
    AppendOptions,
    AttentionOptions,
    Batch,
    DeltaWeights,
    Draws,
    Entries,
    HeadNorms,
    HyperWeights,
    LatentWeights,
    Pages,
    RecurrentState,
    Rotation,
    Routing,
    ScanWeights,
)
from splitserve.kernels.quantised import WHOLE_ROW, Factor, Quantised
from tests.support.quantised import KINDS

BLOCK_SIZE = 16
_BYTE_BY_ROW = [(torch.int8, 32), (torch.float32, WHOLE_ROW)]
# With what `--quantize` makes, and groups that cross a kernel's steps.
QUANTISED = KINDS | {
    "int4": ("int4", 0, _BYTE_BY_ROW, _BYTE_BY_ROW),
    "int6": ("int6", 0, _BYTE_BY_ROW, _BYTE_BY_ROW),
    "fp8_by_100": ("fp8", 0, [(torch.float32, 100)], []),
    "fp8": ("fp8", 0, [(torch.float32, WHOLE_ROW)], []),
}


@dataclass
class Step:
    ops: object
    rows: int
    sequences: int
    kv_dtype: torch.dtype = torch.bfloat16
    offset: int = 0  # of the indices within their buffer

    def tensor(self, *shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=self.ops.device)

    def indices(self, count):
        return self.tensor(self.offset + count, dtype=torch.int32)[self.offset :]

    def activation(self, width):
        return self.ops.empty(self.rows, width)

    def matrix(self, outputs, inputs, dtype=None):
        return self.ops.pack(torch.empty(outputs, inputs, dtype=dtype or self.ops.activation_dtype))

    def stack(self, *shape):
        return self.ops.empty_stack(*shape, self.ops.activation_dtype)

    def quantised(self, kind, count, outputs, inputs, reordered=False):
        encoding, zero, *factors = QUANTISED[kind]
        factors = [tuple(Factor(self.tensor(1, 1, dtype=d), n) for d, n in f) for f in factors]
        codes = self.tensor(1, inputs, dtype=torch.uint8)
        like = Quantised(encoding, codes, *factors, zero, np.arange(inputs) if reordered else None)
        return self.ops.empty_quantised(count, outputs, like)

    def pages(self, heads, planes, width, dtype=None, run=1):
        dtype, entries = dtype or self.kv_dtype, -(-BLOCK_SIZE // run)
        size = entries * width * dtype.itemsize
        scales = 4 * entries * (dtype.itemsize == 1)
        layer = self.tensor(8192, heads, 32, planes, size + scales, dtype=torch.uint8)[:, :, 1]
        data = layer[..., :size].view(dtype).unflatten(-1, (entries, width))
        scales = layer[..., size:].view(torch.float32) if scales else None
        return Pages(data, scales, run, BLOCK_SIZE)

    def state(self, heads, head_dim, groups, state_size):
        return RecurrentState(
            self.tensor(64, heads, 24, state_size * head_dim)[:, :, 1],
            self.tensor(64, heads, 24, 3 * head_dim)[:, :, 1],
            self.tensor(64, groups, 24, 2, 3 * state_size)[:, :, 1],
            head_dim,
        )

    @property
    def batch(self):
        rows, sequences = self.rows, self.sequences
        counts = rows, rows, sequences + 1, sequences, 8192, sequences, rows
        return Batch(*map(self.indices, counts), decode_only=rows == sequences)


def quantised_linear(step, kind, outputs=4096, inputs=14336):
    step.ops.linear(step.activation(inputs), step.quantised(kind, 1, outputs, inputs).only(None))


def quantised_layer(step, kind="block_fp8", reordered=False):
    """An 8B's narrowest and widest matrices, and Qwen3-30B-A3B's experts."""
    ops, ids = step.ops, step.tensor(step.rows, 8, dtype=torch.int32)
    quantised_linear(step, kind)
    wide = step.quantised(kind, 1, 28672, 4096, reordered).only(None)
    ops.linear(step.activation(4096), wide)
    ops.embed(step.indices(step.rows), wide)
    ops.expert_linear(step.activation(2048), step.quantised(kind, 128, 1536, 2048, reordered), ids)


def attention(step, heads, kv_heads, head_dim, window=None, **options):
    queries, pages = step.activation(heads * head_dim), step.pages(kv_heads, 2, head_dim)
    step.ops.attention(queries, pages, step.batch, 0.1, window, None, AttentionOptions(**options))


def latent_attention(step, heads):
    pages = step.pages(1, 1, 576)
    step.ops.attention(step.activation(heads * 576), pages, step.batch, 0.1, None, 512)


def rope_append(step, heads, kv_heads, norms=None):
    qkv, pages = step.activation((heads + 2 * kv_heads) * 128), step.pages(kv_heads, 2, 128)
    step.ops.rope_append(qkv, pages, step.batch, step.tensor(8192, 128), norms)


def experts(step, routing, count, hidden, width):
    ops, x = step.ops, step.activation(hidden)
    logits = ops.linear(x, step.matrix(count, hidden, torch.float32), wide=True)
    ids, weights = ops.route(logits, routing, step.batch.slots)
    activated = ops.glu(ops.expert_linear(x, step.stack(count, 2 * width, hidden), ids), SWIGLU)
    ops.combine(ops.expert_linear(activated, step.stack(count, hidden, width), ids), weights, x)


def mamba(step, heads, head_dim, groups, state_size):
    ops, batch, inner = step.ops, step.batch, heads * head_dim
    channels = inner + 2 * groups * state_size
    state = step.state(heads, head_dim, groups, state_size)
    gate, xbc, dt = step.activation(inner + channels + heads).split([inner, channels, heads], 1)
    xbc = ops.causal_conv(xbc, state, batch, step.tensor(4, channels), step.tensor(channels))
    weights = ScanWeights(*(step.tensor(heads) for _ in range(3)), (0.0, float("inf")))
    y, squares = ops.scan(xbc, dt, gate, state, batch, weights)
    ops.span_norm(y, squares, step.tensor(heads, head_dim), 1e-5, heads // groups)


def delta_net(step, heads=32, key_heads=16):
    """Qwen3.5-35B-A3B's."""
    ops, batch, state = step.ops, step.batch, step.state(heads, 128, key_heads, 128)
    widths = [(heads + 2 * key_heads) * 128, heads * 128]
    vkq, gate = step.activation(sum(widths)).split(widths, 1)
    vkq = ops.causal_conv(vkq, state, batch, step.tensor(4, widths[0]), None)
    weights = DeltaWeights(step.tensor(heads), step.tensor(heads), step.tensor(heads, 128), 1e-6)
    ops.delta_rule(vkq, *step.activation(2 * heads).chunk(2, 1), gate, state, batch, weights)


def gated_attention(step):
    """Qwen3.5-35B-A3B's."""
    gates, qkv = step.activation(36 * 256).split([16 * 256, 20 * 256], 1)
    norms, pages = HeadNorms(step.tensor(256), step.tensor(256), 1e-6), step.pages(2, 2, 256)
    queries = step.ops.rope_append(qkv, pages, step.batch, step.tensor(8192, 64), norms)
    step.ops.sigmoid_gate(queries, gates)


def gemma4(step):
    """The 31B's global attention, and the E4B's per-layer inputs."""
    ops, norms = step.ops, HeadNorms(step.tensor(512), step.tensor(512), 1e-6, step.tensor(512))
    qk, pages = step.activation(36 * 512), step.pages(4, 2, 512)
    ops.rope_append(qk, pages, step.batch, step.tensor(8192, 128), norms, AppendOptions("qk", 256))
    attention(step, 32, 4, 512)
    ops.head_squares(step.activation(42 * 256), 256)
    ops.soft_cap(step.tensor(step.sequences, 262144), 30)


def attention_options(step):
    """Those of Llama 4, gpt-oss and Gemma 2."""
    options = AppendOptions(pair_distance=1, query_scales=step.tensor(8192))
    qkv, pages = step.activation(56 * 128), step.pages(8, 2, 128)
    step.ops.rope_append(qkv, pages, step.batch, step.tensor(8192, 128), None, options)
    attention(step, 40, 8, 128, 8192, chunked=True)
    attention(step, 64, 8, 64, 128, sinks=step.tensor(64))
    attention(step, 16, 8, 256, 4096, score_cap=50)


def short_conv(step):
    """LFM2-1.2B's."""
    state = RecurrentState.of_conv(step.tensor(64, 32, 10, 2 * 64)[:, :, 1], 64)
    *gates, x = step.activation(3 * 2048).chunk(3, 1)
    step.ops.causal_conv(x, state, step.batch, step.tensor(3, 2048), None, gates)


def vision_tower(step):
    """Qwen3-VL's, whose patches see each other both ways."""
    ops, vector = step.ops, step.tensor(1152)
    ops.add_norm(None, step.tensor(step.rows, 1152), vector, 1e-6, bias=vector)
    for exact in (False, True):
        ops.gelu(step.activation(4304), exact)
    batch = replace(step.batch, horizons=step.indices(step.rows))
    ops.attention(step.activation(1152), step.pages(16, 2, 72), batch, 0.1, None)


def llama_8b(step):
    ops, head, rows = step.ops, step.matrix(128256, 4096), step.sequences
    residual = ops.embed(step.indices(step.rows), head)
    x = ops.add_norm(step.activation(4096), residual, step.tensor(4096), 1e-5)
    rope_append(step, 32, 8)
    attention(step, 32, 8, 128)
    x = ops.linear(
        ops.glu(ops.linear(x, step.matrix(28672, 4096)), SWIGLU), step.matrix(4096, 14336)
    )
    logits = ops.linear(ops.take_rows(x, step.indices(rows)), head, wide=True)
    keys = step.tensor(rows, dtype=torch.int64)
    ops.sample(logits, Draws(step.tensor(rows), step.indices(rows), step.tensor(rows), keys))
    ops.log_sum_exp(logits)
    slots = step.indices(step.rows)
    ops.copy_tokens(step.pages(8, 64, 128, torch.bfloat16), slots, step.pages(8, 64, 128), slots)


def deepseek_v3(step, heads=128):
    ops, queries = step.ops, step.activation(heads * 192)
    ops.add_norm(step.activation(7168), step.tensor(step.rows, 7168), step.tensor(7168), 1e-6)
    stacks = LatentWeights(step.stack(heads, 512, 128), step.stack(heads, 128, 512))
    absorbed, pages = ops.head_linear(queries, stacks.into_latent), step.pages(1, 1, 576)
    weights = step.tensor(8192, 64), step.tensor(512), 1e-6
    absorbed = ops.latent_append(
        queries, absorbed, step.activation(576), pages, step.batch, *weights
    )
    ops.latent_attention(absorbed, queries, pages, step.batch, 0.1, stacks)
    experts(step, Routing(8, "sigmoid", True, 2.5, step.tensor(256), 8, 4), 256, 7168, 2048)


def choose_entries(step, run, top_k):
    ops, keys = step.ops, step.pages(1, 1, 128, run=run)
    rotation = Rotation(step.tensor(8192, 64), interleaved=run > 1, trailing=run > 1)
    queries = ops.rotate_heads(step.activation(64 * 128), 128, step.batch.positions, rotation)
    ops.append_entries(step.activation(128), keys, step.batch)
    weights = step.tensor(step.rows, 64)
    return ops.select_entries(queries, weights, Entries(keys, step.batch), top_k, 163840 // run)


def deepseek_v32(step):
    latents = Entries(step.pages(1, 1, 576), step.batch, chosen=choose_entries(step, 1, 2048))
    step.ops.sparse_attention(step.activation(128 * 576), [latents], 0.1, 512)


def deepseek_v4(step):
    """Flash's two kinds of compressed layer, a hyper-connection and a hash router."""
    ops, batch, norm = step.ops, step.batch, step.tensor(512)
    rotation = Rotation(step.tensor(8192, 64), interleaved=True, trailing=True)
    queries = ops.rotate_heads(step.activation(64 * 512), 512, batch.positions, rotation, norm, 0.1)
    window = Entries(step.pages(1, 1, 512), batch, window=128)
    for run, width, chosen in [(4, 1024, choose_entries(step, 4, 512)), (128, 512, None)]:
        inputs, pages = step.pages(1, 2, width, torch.float32), step.pages(1, 1, 512, run=run)
        ops.append_entries(step.tensor(step.rows, 2 * width), inputs, batch)
        ops.append_entries(ops.compress(inputs, batch, step.tensor(run, width), 512), pages, batch)
        sources = [window, Entries(pages, batch, chosen=chosen)]
        ops.sparse_attention(queries, sources, 0.1, sinks=step.tensor(64))
    streams, logits = step.tensor(step.rows, 4 * 4096), step.tensor(step.rows, 24)
    weights = HyperWeights(4, step.tensor(24), step.tensor(24), 20, 1e-6, 1e-6)
    ops.write_streams(streams, step.activation(4096), ops.read_streams(streams, logits, weights)[1])
    routing = Routing(6, "sqrtsoftplus", True, table=step.tensor(129280, 6, dtype=torch.int32))
    ops.route(step.tensor(step.rows, 256), routing, batch.slots, step.indices(step.rows))


def kimi_linear(step):
    ops, batch, state = step.ops, step.batch, step.state(32, 128, 32, 128)
    weights = DeltaWeights(step.tensor(4096), step.tensor(32), step.tensor(32, 128), 1e-5, True)
    ops.delta_rule(*map(step.activation, (3 * 4096, 4096, 32, 4096)), state, batch, weights)
    inputs = map(step.activation, (32 * 192, 32 * 512, 576))
    ops.latent_append(*inputs, step.pages(1, 1, 576), batch, None, step.tensor(512), 1e-6)


def mimo_v2_flash(step):
    ops, batch, table = step.ops, step.batch, step.tensor(8192, 64)
    for kv_heads, window, sinks in [(4, None, None), (8, 129, step.tensor(64))]:
        qkv, pages = step.activation(64 * 192 + kv_heads * 320), step.pages(kv_heads, 2, 192)
        queries = ops.rope_append(qkv, pages, batch, table, None, AppendOptions(value_padding=64))
        ops.attention(queries, pages, batch, 0.1, window, 128, AttentionOptions(sinks=sinks))


def nemotron_h_8b(step):
    mamba(step, 128, 64, 8, 128)
    step.ops.relu_squared(step.activation(21504))


def nemotron_h_56b(step):
    mamba(step, 256, 64, 8, 256)
    attention(step, 64, 8, 128)


def other_mixtures(step):
    """gpt-oss-20b's experts, then the routers of Gemma 4, DeepSeek-V2 and a gated shared expert."""
    ops, ids = step.ops, step.tensor(step.rows, 4, dtype=torch.int32)
    stack = replace(step.quantised("mxfp4", 32, 5760, 2880), bias=step.tensor(32, 5760))
    products = ops.expert_linear(step.activation(2880), stack, ids)
    for unit in (Glu(slope=1.702, limit=7.0, offset=1.0), GEGLU):
        ops.glu(products, unit)
    for count, routing in [
        (128, Routing(8, "softmax", True, expert_scales=step.tensor(128))),
        (160, Routing(6, "softmax", False, 16, groups=8, top_groups=3)),
        (1, Routing(1, "sigmoid", False)),
    ]:
        ops.route(step.tensor(step.rows, count), routing)


def qwen3_30b_a3b(step):
    rope_append(step, 32, 4, HeadNorms(step.tensor(128), step.tensor(128), 1e-6))
    attention(step, 32, 4, 128)
    experts(step, Routing(8, "softmax", True), 128, 2048, 768)

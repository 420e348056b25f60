"""DeepSeek-V4: windows beside compressed caches, hyper-connections, and hash-routed experts."""

import contextlib
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from splitserve.common.spec.families.base import DecoderConfig, Multiplier, spelled
from splitserve.common.spec.families.parts import checked_router, listed
from splitserve.common.spec.model import (
    COMPRESSED_KV,
    INDEX_KEYS,
    CompressedAttentionSpec,
    CompressorSpec,
    HyperSpec,
    IndexerSpec,
    LayerSpec,
    MlpSpec,
    ModelNames,
    ModelSpec,
    MoeSpec,
    MtpSpec,
    RouterSpec,
)
from splitserve.common.spec.rope import DefaultRope, YarnRope, read_rope
from splitserve.kernels.glu import Glu

_Compressed = Literal["compressed_sparse_attention", "heavily_compressed_attention"]
_Kind = Literal["sliding_attention", _Compressed]
_Rate = Annotated[int, Field(gt=0, le=1024)]
_SPARSE: _Compressed = "compressed_sparse_attention"
_HEAVY: _Compressed = "heavily_compressed_attention"
_KINDS: dict[int, _Kind] = {0: "sliding_attention", 4: _SPARSE, 128: _HEAVY}  # by compress_ratios

_FROM_TRANSFORMERS = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^lm_head\.", "head."),
    (r"hc_head\.hc_", "hc_head_"),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.self_attn\.", ".attn."),
    (r"\.([qo]_[ab])_proj\.", r".w\1."),
    (r"\.q_a_norm\.", ".q_norm."),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"\.sinks$", ".attn_sink"),
    (r"\.compressor\.indexer\.(?:scorer\.)?(weights_proj|wq_b)\.", r".indexer.\1."),
    (r"\.compressor\.indexer\.", ".indexer.compressor."),
    (r"\.(attn|compressor)\.(kv|gate)_proj\.", r".\1.w\2."),
    (r"\.compressor\.kv_norm\.", ".compressor.norm."),
    (r"\.position_bias$", ".ape"),
    (r"\.mlp\.", ".ffn."),
    (r"\.e_score_correction_bias$", ".bias"),
    (r"\.shared_experts\.gate_proj\.", ".shared_experts.w1."),
    (r"\.shared_experts\.down_proj\.", ".shared_experts.w2."),
    (r"\.shared_experts\.up_proj\.", ".shared_experts.w3."),
)
# Matrices and their scales get the suffixes that they have in other families.
_SUFFIXES = (r"(hc_[a-z]+)_fn$", r"\1.weight"), (r"\.scale$", ".weight_scale_inv")


class DeepseekV4Config(DecoderConfig):
    names = ModelNames(
        embedding="embed",
        layers="layers",
        final_norm="norm",
        head="head",
        aliases=(*_FROM_TRANSFORMERS, *_SUFFIXES),
    )
    default_rotary_factor = 64 / 512

    max_position_embeddings: PositiveInt = 1048576
    num_nextn_predict_layers: NonNegativeInt = 1
    hc_mult: Annotated[int, Field(gt=0, le=16)] = 4
    hc_sinkhorn_iters: PositiveInt = 20
    hc_eps: Multiplier = 1e-6

    num_key_value_heads: Literal[1] = 1
    head_dim: PositiveInt = 512
    q_lora_rank: PositiveInt = 1024
    o_groups: PositiveInt = 8
    o_lora_rank: PositiveInt = 1024
    attention_bias: Literal[False] = False
    sliding_window: PositiveInt = 128
    # `rope_parameters` is left with the RoPE of the layers that have a compressor.
    rope_parameters: Annotated[DefaultRope | YarnRope, Field(discriminator="rope_type")]
    main_rope: DefaultRope
    rope_theta: Multiplier = 10000
    compress_rope_theta: Multiplier = 160000
    qk_rope_head_dim: PositiveInt | None = None
    partial_rotary_factor: Multiplier | None = None

    layer_types: list[_Kind] | None = None
    compress_ratios: list[Literal[0, 4, 128]] | None = None  # it goes on to the MTP layers
    compress_rates: dict[_Compressed, _Rate] | None = None
    compress_rate_csa: _Rate | None = None
    compress_rate_hca: _Rate | None = None
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 512

    intermediate_size: PositiveInt = spelled(2048, "intermediate_size", "moe_intermediate_size")
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: NonNegativeInt = 3
    n_routed_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 6
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: Multiplier = 1.5
    swiglu_limit: Multiplier = 10
    mlp_bias: Literal[False] = False

    def spec(self) -> ModelSpec:
        hyper = HyperSpec(self.hc_mult, self.hc_sinkhorn_iters, self.hc_eps)
        return replace(super().spec(), hyper=hyper)

    def layer(self, index: int) -> LayerSpec:
        attention, mlp = self._attention(self._kind(index)), self._experts(index)
        return LayerSpec(attention, mlp, mixer_norm="attn_norm", mlp_norm="ffn_norm")

    def mtp(self) -> MtpSpec | None:
        if not self.num_nextn_predict_layers:
            return None
        if any((self.compress_ratios or [])[self.num_hidden_layers :]):
            raise ValueError("compress_ratios must be 0 after num_hidden_layers entries")
        return MtpSpec(
            layers=(self.layer(self.num_hidden_layers),),
            layers_module="mtp",
            embedding_norm="mtp.0.enorm",
            hidden_norm="mtp.0.hnorm",
            projection="mtp.0.e_proj",
            hidden_projection="mtp.0.h_proj",
            final_connection="mtp.0.hc_head",
            final_norm="mtp.0.norm",
            before_norm=True,
        )

    def _kind(self, index: int) -> _Kind:
        layers = self.num_hidden_layers
        if index >= layers:
            return "sliding_attention"
        if kind := listed(self.layer_types, "layer_types", index, layers):
            return kind
        ratios = self.compress_ratios and self.compress_ratios[:layers]
        if (ratio := listed(ratios, "compress_ratios", index, layers)) is not None:
            return _KINDS[ratio]
        return _SPARSE if index > 2 and index % 2 else _HEAVY

    def _attention(self, kind: _Kind) -> CompressedAttentionSpec:
        rope = self.main_rope if kind == "sliding_attention" else self.rope_parameters
        rope.check(self.head_dim)
        if self.num_attention_heads % self.o_groups:
            raise ValueError("o_groups must divide num_attention_heads")
        spec = CompressedAttentionSpec(
            query_heads=self.num_attention_heads,
            head_dim=self.head_dim,
            query_rank=self.q_lora_rank,
            output_groups=self.o_groups,
            output_rank=self.o_lora_rank,
            window=self.sliding_window,
            rope=rope,
        )
        if kind == "sliding_attention":
            return spec
        rates = {_SPARSE: 4, _HEAVY: 128} | (self.compress_rates or {})
        rate = (self.compress_rate_csa if kind == _SPARSE else self.compress_rate_hca) or rates[
            kind
        ]
        compressor = CompressorSpec(COMPRESSED_KV, rate, self.head_dim, overlaps=kind == _SPARSE)
        if kind == _HEAVY:
            return replace(spec, compressor=compressor)
        if self.index_head_dim < rope.rotated_dim(self.head_dim):
            raise ValueError("index_head_dim must be at least qk_rope_head_dim")
        keys = replace(compressor, state=INDEX_KEYS, width=self.index_head_dim)
        indexer = IndexerSpec(self.index_n_heads, keys.width, self.index_topk, True, keys)
        return replace(spec, compressor=compressor, indexer=indexer)

    def _experts(self, index: int) -> MoeSpec:
        layers = self.num_hidden_layers
        kind = listed(self.mlp_layer_types, "mlp_layer_types", index, layers)
        hashes = kind == "hash_moe" if kind else index < min(self.num_hash_layers, layers)
        router = RouterSpec(
            experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            scoring=self.scoring_func,
            scale=self.routed_scaling_factor,
            module="ffn.gate",
            score_bias=None if hashes else "ffn.gate.bias",
            table="ffn.gate.tid2eid" if hashes else None,
        )
        unit = Glu(limit=self.swiglu_limit)
        expert = MlpSpec(self.intermediate_size, False, unit, "ffn.experts", ("w1", "w3"), "w2")
        return MoeSpec(checked_router(router), expert, replace(expert, module="ffn.shared_experts"))

    @model_validator(mode="before")
    @classmethod
    def _read_both_ropes(cls, config: dict[str, Any]) -> dict[str, Any]:
        """As published, any scaling is that of the compressed layers, and changes no amplitude."""
        factor = config.get("partial_rotary_factor")
        with contextlib.suppress(KeyError, TypeError, ArithmeticError):  # the schema names the key
            factor = factor or config["qk_rope_head_dim"] / config.get("head_dim", 512)
        ropes = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(ropes, dict):
            raise ValueError("rope_parameters must be an object")
        if not all(isinstance(ropes.get(key), dict) for key in ("main", "compress")):
            theta = {"rope_theta": config.get("compress_rope_theta") or 160000}
            ropes = {"main": {}, "compress": {"attention_factor": 1.0} | ropes | theta}
        defaults = {
            "rope_theta": config.get("rope_theta") or cls.default_theta,
            "partial_rotary_factor": factor or cls.default_rotary_factor,
        }
        return config | {
            "partial_rotary_factor": factor,
            "rope_scaling": None,
            "rope_parameters": ropes["compress"],
            "main_rope": read_rope(ropes["main"], defaults, None),
        }

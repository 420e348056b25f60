"""One rank's part of the forward pass of any `ModelSpec`, on any kernel back end."""

from functools import cache, partial

import torch
from torch import Tensor

from splitserve.common.errors import StartupError
from splitserve.common.models.layers import Attention, GatedMlp
from splitserve.common.models.loader import Loader
from splitserve.common.models.rope import rotation_table
from splitserve.common.models.spec import KV, LayerSpec, ModelSpec
from splitserve.kernels.ops import MAX_HEAD_DIM, Batch, PackedWeight, Pages


class Layer:
    def __init__(self, load: Loader, spec: LayerSpec, model: ModelSpec, rotations: Tensor) -> None:
        self.mixer_norm = load.norm("input_layernorm", model.hidden_size)
        self.mixer = Attention(load.under("self_attn"), spec.mixer, model, rotations)
        self.mlp_norm = load.norm("post_attention_layernorm", model.hidden_size)
        self.mlp = GatedMlp(load.under("mlp"), spec.mlp, model)


class Decoder:
    def __init__(self, load: Loader, spec: ModelSpec, positions: int) -> None:
        head_dim = spec.layers[0].mixer.head_dim
        if head_dim > MAX_HEAD_DIM:
            raise StartupError(
                f"head_dim {head_dim} is not supported. Use a model with {MAX_HEAD_DIM} or less."
            )
        rotations = torch.from_numpy(rotation_table(spec.rope, head_dim, positions))
        self._ops = load.ops
        self._collectives = load.collectives
        self._spec = spec
        self._vocabularies = load.partition.shares(spec.vocab_size)
        self._first_id = load.partition.share(spec.vocab_size).span.start
        own = load.partition.layers(len(spec.layers))
        names = [f"model.layers.{index}" for index in range(len(spec.layers))]
        self._layers = [Layer(load.under(names[n]), spec.layers[n], spec, rotations) for n in own]

        embedding, head = _embedding_and_head_names(load, spec)
        table = cache(partial(_load_table, load, spec))
        self._embedding = table(embedding) if own.start == 0 else None
        self._head = table(head) if own.stop == len(spec.layers) else None
        self._final_norm = load.norm("model.norm", spec.hidden_size)
        elsewhere = tuple(f"{name}." for index, name in enumerate(names) if index not in own)
        load.weights.check_all_read("model.layers.", elsewhere)

    def __call__(
        self, tokens: Tensor, pages: dict[str, list[Pages]], batch: Batch, logit_rows: Tensor
    ) -> Tensor:
        """Advances every layer's state by its rows. Rank 0 gets [len(logit_rows), vocab].

        `pages` has, for each state, an entry for each of this rank's layers that keep it.
        """
        ops, collectives, spec = self._ops, self._collectives, self._spec
        if self._embedding is None:
            residual = collectives.receive(len(tokens), spec.hidden_size)  # [rows, hidden]
        else:
            residual = collectives.sum(ops.embed(tokens, self._embedding, self._first_id))
        x = None
        for layer, layer_pages in zip(self._layers, pages[KV], strict=True):
            x = ops.add_norm(x, residual, layer.mixer_norm, spec.norm_eps)
            x = layer.mixer(x, layer_pages, batch)
            if layer is self._layers[-1] and self._head is not None:
                # Nothing from here on is cached, so only the rows that need logits go on.
                x, residual = ops.take_rows(x, logit_rows), ops.take_rows(residual, logit_rows)
            x = layer.mlp(ops.add_norm(x, residual, layer.mlp_norm, spec.norm_eps))
        if self._head is None:
            assert x is not None
            collectives.send_onward(residual, x)
            return ops.empty(0, spec.vocab_size)
        logits = ops.linear(ops.add_norm(x, residual, self._final_norm, spec.norm_eps), self._head)
        return collectives.join(logits, self._vocabularies)


def _embedding_and_head_names(load: Loader, spec: ModelSpec) -> tuple[str, str]:
    names = ["model.embed_tokens", "lm_head"]
    if spec.tied_embeddings:
        # A tied pair is saved under either name or both. Two that differ were trained apart.
        names = [name for name in names if f"{name}.weight" in load.weights] or names
        shape = load.partition.share(spec.vocab_size), spec.hidden_size
        if len(names) == 2 and torch.equal(
            *(load.weights.read(f"{n}.weight", *shape) for n in names)
        ):
            names.pop()
    return names[0], names[-1]


def _load_table(load: Loader, spec: ModelSpec, name: str) -> PackedWeight:
    return load.matrix({name: load.partition.share(spec.vocab_size)}, spec.hidden_size)

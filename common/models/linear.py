"""Matrices. Only these types know how one is stored, and how the columns' products are joined.

A layer that wants only some of a matrix's outputs names this column's `Cut` of them. One whose
inputs are spread over the columns names every column's share, and gets the whole product.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from splitserve.common.base.spans import Cut, Span
from splitserve.common.models.adapter_sites import latent_sites, linear_site
from splitserve.common.models.adapters import Site
from splitserve.common.models.division import Division, Inputs
from splitserve.common.models.loader import Loader, Rows
from splitserve.common.models.matrices import Source, float_stack, load_stacks, load_weights
from splitserve.kernels.ops import AttentionOptions, Entries, LatentWeights, Ops, PackedStack, Plans

# Nothing averages out the errors of the output head, so `--quantize` gives it finer levels.
FOR_EMBEDDINGS = {"int4": "int6", "fp8": "int8"}


class Linear:
    def __init__(
        self,
        load: Loader,
        outputs: Mapping[str, Rows],
        inputs: Inputs,
        bias: bool = False,
        order: Tensor | None = None,
        exact: bool = False,
        wide: bool = False,
    ) -> None:
        """The named matrices, stacked so that one product computes them all, in `order` if given.

        A `wide` one gives its products in float32, and an `exact` one keeps its weights so too.
        """
        self._ops, self._wide = load.ops, wide or exact
        self.division = division = Division.of(load, outputs, inputs)
        source = Source(load, division.outputs, division.inputs)
        self._site = linear_site(load, source.outputs, source.inputs, order)
        biases = _bias(source, order) if bias else None
        if exact:
            weight = load.read(source.outputs, "weight", source.inputs)
            self._parts = [load.ops.pack(weight, biases, torch.float32)]
        else:
            self._parts = load_weights(source, biases, order)

    def __call__(self, x: Tensor) -> Tensor:
        return self.division.complete(self.partial(x))

    def partial(self, x: Tensor) -> Tensor:
        """This column's part alone, for a caller that adds up several before it completes them."""
        x = self.division.operands(x)
        products = [self._ops.linear(x, part, self._wide) for part in self._parts]
        return self._site.add(x, _joined(self._ops, products))


class Embedding(Linear):
    """A row for each token, of which each rank holds a share. It is also the output head."""

    def __init__(
        self, load: Loader, name: str, tokens: int, width: int, order: Tensor | None = None
    ) -> None:
        own, self._shares = load.partition.share(tokens), load.partition.shares(tokens)
        load = replace(load, quantize=FOR_EMBEDDINGS.get(load.quantize, load.quantize))
        super().__init__(load.without_adapters(), {name: own}, width, order=order)
        [self._weight], self._collectives = self._parts, load.collectives
        self._first = own.span.start
        self.is_whole = len(self._shares) == 1

    def embed(self, ids: Tensor, scale: float = 1.0) -> Tensor:
        """All columns but one give zeros, so their sum is exact."""
        return self._collectives.all_reduce(self._ops.embed(ids, self._weight, self._first, scale))

    def logits(self, x: Tensor, site: Site | None = None) -> Tensor:
        """[rows, tokens] in float32, on column 0. The others get no rows."""
        own = self._ops.linear(x, self._weight, wide=True)
        return self._collectives.gather(site.add(x, own) if site else own, self._shares)


class ExpertLinear:
    """The same matrix of each of this replica's experts."""

    def __init__(
        self,
        load: Loader,
        count: int,
        outputs: Mapping[str, Rows],
        inputs: Inputs,
        bias: bool = False,
        order: Tensor | None = None,
    ) -> None:
        """The arguments after `count` are those of `Linear`."""
        own = load.partition.experts(count)
        self._ops, self._first = load.ops, own.start
        self.division = division = Division.of(load, outputs, inputs)
        held = division.outputs, division.inputs
        if all(load.has(f"{name}.weight") for name in outputs):  # one tensor holds every expert
            layers = (Cut(Span(expert, expert + 1), count) for expert in own)
            sources = [Source(load, *held, layer) for layer in layers]
        else:
            sources = [Source(load.under(str(expert)), *held) for expert in own]
        for expert in range(count):
            if expert not in own:
                load.leave(str(expert))
        biases = [_bias(source, order) for source in sources] if bias else []
        self._parts = load_stacks(sources, order)
        if counted := [row for row in biases if row is not None]:
            parts = torch.stack(counted).split_with_sizes([p.outputs for p in self._parts], dim=1)
            self._parts = [
                replace(stack, bias=load.place(part))
                for stack, part in zip(self._parts, parts, strict=True)
            ]

    def partial(self, x: Tensor, ids: Tensor, plans: Plans, site: Site) -> Tensor:
        """A row for each of `ids`: zeros for an expert that is held elsewhere."""
        ops, first, x = self._ops, self._first, self.division.operands(x)
        products = [ops.expert_linear(x, part, ids, first, plans) for part in self._parts]
        return site.add(x, _joined(ops, products), ids, plans)


class LatentLinear:
    """The matrix that expands a latent into each head's key and value, in its absorbed form.

    That form transposes it, across any groups that share a scale. So it is always held in floats.
    """

    def __init__(self, load: Loader, name: str, heads: Cut, widths: list[int], rank: int) -> None:
        whole = load.read({name: heads * sum(widths)}, "weight", rank)
        keys, values = whole.reshape(len(heads), -1, rank).split_with_sizes(widths, dim=1)
        self._ops = load.ops
        self._into, self._out_of = latent_sites(load, name, heads, widths, rank)
        self._heads = torch.arange(len(heads), dtype=torch.int32).to(load.ops.device)[None]
        self._weights = LatentWeights(
            float_stack(load, len(heads), keys.transpose(1, 2)),
            float_stack(load, len(heads), values),
        )

    def absorb(self, queries: Tensor) -> Tensor:
        """[rows, heads * rank]"""
        return self._by_head(queries, self._weights.into_latent, self._into)

    def attend(self, absorbed: Tensor, queries: Tensor, cache: Entries, scale: float) -> Tensor:
        """As `Ops.latent_attention`. An adapter needs the attended latents, which that hides."""
        ops, weights, pages, batch = self._ops, self._weights, cache.pages, cache.batch
        if cache.chosen is not None:
            latents = ops.sparse_attention(absorbed, [cache], scale, weights.rank)
        elif self._out_of.is_active:
            options = AttentionOptions(cache.first)
            latents = ops.attention(absorbed, pages, batch, scale, None, weights.rank, options)
        else:
            return ops.latent_attention(
                absorbed, queries, pages, batch, scale, weights, cache.first
            )
        return self._by_head(latents, weights.out_of_latent, self._out_of)

    def _by_head(self, x: Tensor, stack: PackedStack, site: Site) -> Tensor:
        y = self._ops.head_linear(x, stack)
        if not site.is_active:
            return y
        heads = self._ops.concatenate([x]).view(len(x) * stack.count, x.shape[1] // stack.count)
        return site.add(heads[:, : stack.inputs], y, self._heads)


def _bias(source: Source, order: Tensor | None) -> Tensor | None:
    """Where the products are summed, only column 0 has it, since it must count once."""
    bias = source.load.read(source.outputs, "bias", layer=source.layer)
    if isinstance(source.inputs, Cut) and source.load.partition.column:
        return None
    return bias if order is None else bias[order]


def _joined(ops: Ops, products: list[Tensor]) -> Tensor:
    return products[0] if len(products) == 1 else ops.concatenate(products)

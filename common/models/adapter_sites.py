"""Cuts an adapter's factors for a rank, as the matrices that they change are cut."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from splitserve.common.base.spans import Cut, whole
from splitserve.common.checkpoint.adapter_weights import AdapterWeights, ExpertMatrix, Factors
from splitserve.common.models.adapters import Contents, Site
from splitserve.common.models.loader import Loader, Rows, each_band
from splitserve.common.spec.model import MoeSpec


def linear_site(
    load: Loader, outputs: Mapping[str, Rows], inputs: int | Cut, order: Tensor | None = None
) -> Site:
    prefix = load.prefix  # the site must not keep the loader, and with it the files, alive

    def read(weights: AdapterWeights) -> Contents:
        return [_cut(weights, prefix, outputs, inputs, order)]

    heights = _heights(outputs) if order is None else [len(order)]
    return load.adapters.site(outputs, heights, len(whole(inputs)), read)


def expert_sites(
    load: Loader, spec: MoeSpec, width: int, *matrices: tuple[Mapping[str, Rows], int | Cut]
) -> list[Site]:
    """For the experts' input and output, given the outputs and the inputs of each.

    With expert parallelism there are none: rows go to replicas whose slots hold other adapters.
    """
    expert, count, prefix = spec.expert, spec.router.experts, load.prefix
    stacks, height = ("gate_up_proj", "up_proj", *expert.inputs), expert.width * (1 + expert.gated)
    layouts = [
        ExpertMatrix(stacks, expert.inputs, height, width, spec.interleaved),
        ExpertMatrix(("down_proj", expert.output), [expert.output], width, expert.width),
    ]

    def site(outputs: Mapping[str, Rows], inputs: int | Cut) -> Site:
        def read(weights: AdapterWeights) -> Contents:
            if outputs is matrices[0][0]:
                weights.unstack(prefix, count, layouts)
            return [_cut(weights, f"{prefix}{n}.", outputs, inputs) for n in range(count)]

        modules = () if load.partition.topology.ep else ["experts"]
        return load.adapters.site(modules, _heights(outputs), len(whole(inputs)), read, count)

    return [site(*matrix) for matrix in matrices]


def latent_sites(load: Loader, name: str, heads: Cut, widths: list[int], rank: int) -> list[Site]:
    """Into the latent and out of it, as `LatentLinear` holds the matrix."""
    rows, (keys, values), prefix = {name: heads * sum(widths)}, widths, load.prefix

    def by_head(part: Callable[[Tensor, Tensor], Factors]) -> Callable[[AdapterWeights], Contents]:
        def read(weights: AdapterWeights) -> Contents:
            [factors] = _cut(weights, prefix, rows, rank)
            return [[part(factors.a, b)] for b in factors.b.chunk(len(heads))] if factors else []

        return read

    into = by_head(lambda a, b: Factors(a, b[:keys]).transposed())
    out_of = by_head(lambda a, b: Factors(a, b[keys:]))
    return [
        load.adapters.site([name], [rank], keys, into, len(heads)),
        load.adapters.site([name], [values], rank, out_of, len(heads)),
    ]


def _heights(outputs: Mapping[str, Rows]) -> list[int]:
    return [sum(len(band) for _, band in each_band({m: rows})) for m, rows in outputs.items()]


def _cut(
    weights: AdapterWeights,
    prefix: str,
    outputs: Mapping[str, Rows],
    inputs: int | Cut,
    order: Tensor | None = None,
) -> list[Factors | None]:
    columns, parts = whole(inputs), []
    for module, rows in outputs.items():
        bands = [band for _, band in each_band({module: rows})]
        if factors := weights.read(prefix + module, bands[0].of, columns.of):
            b = torch.cat([factors.b[band.span.start : band.span.stop] for band in bands])
            a = factors.a[:, columns.span.start : columns.span.stop]
            factors = Factors(a, b if order is None else b[order])
        parts.append(factors)
    return parts

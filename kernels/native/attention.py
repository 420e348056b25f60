"""The ops that read and write pages."""

from torch import Tensor

from splitserve.kernels.library import DTYPE_IDS, Field
from splitserve.kernels.native.program import Caller, row_fields
from splitserve.kernels.ops import (
    PLAIN_APPEND,
    PLAIN_ATTENTION,
    AppendOptions,
    AttentionOptions,
    Batch,
    HeadNorms,
    Pages,
)


class AttentionOps(Caller):
    def rope_append(
        self,
        qkv: Tensor,
        pages: Pages,
        batch: Batch,
        rotations: Tensor | None,
        norms: HeadNorms | None,
        options: AppendOptions = PLAIN_APPEND,
    ) -> Tensor:
        query_heads, (pairs, distance) = options.query_heads(qkv, pages), options.pairing(rotations)
        queries = self.empty(len(qkv), query_heads * pages.data.shape[-1])
        self._call(
            "rope_append",
            **page_fields(pages),
            **row_fields(qkv=qkv),
            rows=len(qkv),
            query_heads=query_heads,
            parts=len(options.parts),
            value_padding=options.value_padding,
            positions=batch.positions,
            slots=batch.slots,
            rotations=rotations,
            pairs=pairs,
            distance=distance,
            query_scales=options.query_scales,
            query_norm=norms.query if norms else None,
            key_norm=norms.key if norms else None,
            value_norm=norms.value if norms else None,
            eps=float(norms.eps if norms else 0),
            queries=queries,
        )
        return queries

    def latent_append(
        self,
        queries: Tensor,
        absorbed: Tensor,
        latent: Tensor,
        pages: Pages,
        batch: Batch,
        rotations: Tensor | None,
        norm: Tensor,
        eps: float,
    ) -> Tensor:
        heads = absorbed.shape[1] // len(norm)
        out = self.empty(len(latent), heads * pages.data.shape[-1])
        self._call(
            "latent_append",
            **page_fields(pages),
            **row_fields(queries=queries, absorbed=absorbed, latent=latent),
            rows=len(latent),
            query_heads=heads,
            query_width=queries.shape[1] // heads,
            rank=len(norm),
            positions=batch.positions,
            slots=batch.slots,
            rotations=rotations,
            norm=norm,
            eps=float(eps),
            out=out,
        )
        return out

    def attention(
        self,
        queries: Tensor,
        pages: Pages,
        batch: Batch,
        scale: float,
        window: int | None,
        value_width: int | None = None,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Tensor:
        width = pages.data.shape[-1]
        heads, value_width = queries.shape[1] // width, value_width or width
        out = self.empty(len(queries), heads * value_width)
        self._call(
            "attention",
            **page_fields(pages),
            **row_fields(queries=queries),
            query_heads=heads,
            value_width=value_width,
            sequences=len(batch.table_starts),
            row_starts=batch.row_starts,
            positions=batch.positions,
            table_starts=batch.table_starts,
            block_table=batch.block_table,
            horizons=batch.horizons,
            scale=float(scale),
            window=window or 0,
            chunked=options.chunked,
            first_position=options.first_position,
            score_cap=float(options.score_cap or 0),
            sinks=options.sinks,
            out=out,
        )
        return out

    def copy_tokens(
        self, source: Pages, source_slots: Tensor, target: Pages, target_slots: Tensor
    ) -> None:
        source.check_copy(source_slots, target, target_slots)
        self._call(
            "copy_tokens",
            **page_fields(source, "source_"),
            **page_fields(target, "target_"),
            source_slots=source_slots,
            target_slots=target_slots,
            tokens=len(source_slots),
        )


def page_fields(pages: Pages, prefix: str = "") -> dict[str, Field]:
    pages.check()
    data, scales = pages.data, pages.scales
    _, heads, planes, block_size, width = data.shape
    fields: dict[str, Field] = {
        "data": data,
        **{f"stride_{dim}": data.stride(dim) for dim in range(3)},
        "scales": scales,
        **{f"scale_stride_{dim}": 0 if scales is None else scales.stride(dim) for dim in range(3)},
        "dtype": DTYPE_IDS[data.dtype],
        "heads": heads,
        "planes": planes,
        "block_size": block_size,
        "width": width,
    }
    return {prefix + name: value for name, value in fields.items()}

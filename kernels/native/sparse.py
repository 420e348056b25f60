"""The ops of sparse and compressed attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitserve.kernels.library import Field
from splitserve.kernels.native.attention import page_fields
from splitserve.kernels.native.program import Caller, row_fields
from splitserve.kernels.ops import Batch, Entries, Pages, Rotation


class SparseOps(Caller):
    def rotate_heads(
        self,
        x: Tensor,
        head_dim: int,
        positions: Tensor,
        rotation: Rotation,
        norm: Tensor | None = None,
        eps: float = 0.0,
    ) -> Tensor:
        out, (pairs, distance, skipped) = self.empty(*x.shape), rotation.pairing(head_dim)
        self._call(
            "rotate_heads",
            **row_fields(x=x),
            rows=len(x),
            heads=x.shape[1] // head_dim,
            head_dim=head_dim,
            positions=positions,
            rotations=rotation.table,
            pairs=pairs,
            distance=distance,
            skipped=skipped,
            lag=rotation.lag,
            backwards=rotation.backwards,
            norm=norm,
            eps=float(eps),
            out=out,
        )
        return out

    def append_entries(self, x: Tensor, pages: Pages, batch: Batch) -> None:
        self._call(
            "append_entries",
            **_cache_fields(pages, batch),
            **row_fields(x=x),
            rows=len(x),
            positions=batch.positions,
            slots=batch.slots,
        )

    def compress(self, pages: Pages, batch: Batch, bias: Tensor, width: int) -> Tensor:
        out = self.empty(len(batch.positions), width)
        fields = _cache_fields(pages, batch) | _step_fields(batch)
        self._call("compress", **fields, bias=bias, run=len(bias), entry_width=width, out=out)
        return out

    def select_entries(
        self, queries: Tensor, weights: Tensor, keys: Entries, top_k: int, most: int
    ) -> Tensor:
        out = self.empty(len(queries), top_k, torch.int32)
        self._call(
            "select_entries",
            **_source_fields(keys),
            **_step_fields(keys.batch),
            **row_fields(queries=queries, weights=weights),
            query_heads=weights.shape[1],
            top_k=top_k,
            out=out,
        )
        return out

    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[Entries],
        scale: float,
        value_width: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        width = sources[0].pages.data.shape[-1]
        heads, value_width = queries.shape[1] // width, value_width or width
        out = self.empty(len(queries), heads * value_width)
        self._call(
            "sparse_attention",
            **_source_fields(sources[0]),
            **{f"last_{name}": field for name, field in _source_fields(sources[-1]).items()},
            source_count=len(sources),
            **_step_fields(sources[0].batch),
            **row_fields(queries=queries),
            query_heads=heads,
            value_width=value_width,
            scale=float(scale),
            sinks=sinks,
            out=out,
        )
        return out


def _cache_fields(pages: Pages, batch: Batch) -> dict[str, Field]:
    return page_fields(pages) | {
        "tokens_per_entry": pages.tokens_per_entry,
        "block_tokens": pages.block_tokens,
        "table_starts": batch.table_starts,
        "block_table": batch.block_table,
    }


def _source_fields(source: Entries) -> dict[str, Field]:
    return _cache_fields(source.pages, source.batch) | {
        "first": source.first,
        "window": source.window or 0,
        **row_fields(chosen=source.chosen),
        "most_chosen": 0 if source.chosen is None else source.chosen.shape[1],
    }


def _step_fields(batch: Batch) -> dict[str, Field]:
    return {
        "rows": len(batch.positions),
        "sequences": len(batch.table_starts),
        "row_starts": batch.row_starts,
        "positions": batch.positions,
    }

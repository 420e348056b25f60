"""The parts of the recurrent mixers: Mamba-2, Gated DeltaNet and short convolutions."""

from torch import Tensor

from splitserve.kernels.library import Field
from splitserve.kernels.native.program import Caller, row_fields
from splitserve.kernels.ops import Batch, DeltaWeights, RecurrentState, ScanWeights


class RecurrentOps(Caller):
    def causal_conv(
        self,
        xbc: Tensor,
        state: RecurrentState,
        batch: Batch,
        weight: Tensor,
        bias: Tensor | None,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        out, (input_gate, output_gate) = self.empty(*xbc.shape), gates or (None, None)
        self._call(
            "causal_conv",
            **_step_fields(state, batch),
            **_band_fields("x_band", state.conv_x.unsqueeze(2)),
            **_band_fields("bc_band", state.conv_bc),
            **row_fields(xbc=xbc, input_gate=input_gate, output_gate=output_gate),
            weight=weight,
            bias=bias,
            taps=len(weight),
            out=out,
        )
        return out

    def scan(
        self,
        xbc: Tensor,
        dt: Tensor,
        gate: Tensor,
        state: RecurrentState,
        batch: Batch,
        weights: ScanWeights,
    ) -> tuple[Tensor, Tensor]:
        out, squares = self.empty(*gate.shape), self.empty(*dt.shape)
        self._call(
            "scan",
            **_step_fields(state, batch),
            **_band_fields("ssm", state.ssm.unsqueeze(2)),
            **row_fields(xbc=xbc, dt=dt, gate=gate),
            dt_bias=weights.dt_bias,
            a=weights.a,
            d=weights.d,
            dt_min=float(weights.dt_limits[0]),
            dt_max=float(weights.dt_limits[1]),
            out=out,
            squares=squares,
        )
        return out, squares

    def delta_rule(
        self,
        vkq: Tensor,
        dt: Tensor,
        beta: Tensor,
        gate: Tensor,
        state: RecurrentState,
        batch: Batch,
        weights: DeltaWeights,
    ) -> Tensor:
        out = self.empty(*gate.shape)
        self._call(
            "delta_rule",
            **_step_fields(state, batch),
            **_band_fields("ssm", state.ssm.unsqueeze(2)),
            **row_fields(vkq=vkq, dt=dt, beta=beta, gate=gate),
            dt_bias=weights.dt_bias,
            a=weights.a,
            norm=weights.norm,
            eps=float(weights.eps),
            decays_by_row=weights.decays_by_row,
            sigmoid_gate=weights.sigmoid_gate,
            out=out,
        )
        return out

    def span_norm(
        self, y: Tensor, squares: Tensor, weight: Tensor, eps: float, span: int, first: int = 0
    ) -> Tensor:
        out = self.empty(*y.shape)
        self._call(
            "span_norm",
            **row_fields(y=y, squares=squares),
            weight=weight,
            eps=float(eps),
            span=span,
            first=first,
            rows=len(y),
            heads=len(weight),
            head_dim=weight.shape[1],
            out=out,
        )
        return out


def _step_fields(state: RecurrentState, batch: Batch) -> dict[str, Field]:
    return {
        "heads": state.heads,
        "head_dim": state.head_dim,
        "groups": state.groups,
        "state_size": state.state_size,
        "sequences": len(batch.state_sources),
        "row_starts": batch.row_starts,
        "sources": batch.state_sources,
        "targets": batch.state_targets,
    }


def _band_fields(name: str, band: Tensor) -> dict[str, Field]:
    """From [slots, heads, planes, width]."""
    return {
        name: band,
        **{f"{name}_stride_{dim}": band.stride(dim) for dim in range(3)},
        **{f"{name}_size_{dim}": band.shape[dim] for dim in range(1, 4)},
    }

"""Mamba-2, as in Mamba-Codestral: no attention and no MLP."""

import math
from typing import Literal

from pydantic import PositiveInt

from splitserve.common.spec.families.base import ModelConfig, Multiplier
from splitserve.common.spec.families.parts import BACKBONE, StepLimits, Taps, checked_mamba
from splitserve.common.spec.model import LayerSpec, MambaSpec, ModelSpec


class Mamba2Config(ModelConfig):
    """`norm_before_gate` is not read. Mamba-Codestral sets it, and yet gates before its norm."""

    names = BACKBONE

    num_hidden_layers: PositiveInt
    num_heads: PositiveInt = 128
    head_dim: PositiveInt = 64
    expand: PositiveInt = 2
    n_groups: PositiveInt = 8
    state_size: PositiveInt = 128
    conv_kernel: Taps = 4
    time_step_limit: StepLimits = (0, math.inf)
    use_bias: bool = False
    use_conv_bias: bool = True
    layer_norm_epsilon: Multiplier = 1e-5
    # The architecture has no limit, and published configs state none.
    max_position_embeddings: PositiveInt = 32768
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm: Literal[True] = True

    def spec(self) -> ModelSpec:
        if self.num_heads * self.head_dim != self.expand * self.hidden_size:
            raise ValueError("num_heads * head_dim must equal expand * hidden_size")
        mamba = MambaSpec(
            heads=self.num_heads,
            groups=self.n_groups,
            head_dim=self.head_dim,
            state_size=self.state_size,
            taps=self.conv_kernel,
            step_limits=self.time_step_limit,
            conv_bias=self.use_conv_bias,
            projection_bias=self.use_bias,
        )
        layer = LayerSpec(checked_mamba(mamba, "num_heads", "n_groups"), None, mixer_norm="norm")
        return self.model(
            layers=(layer,) * self.num_hidden_layers,
            norm_eps=self.layer_norm_epsilon,
            context=self.max_position_embeddings,
            context_is_limit=False,
        )
